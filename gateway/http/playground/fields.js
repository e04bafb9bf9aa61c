// How the page points at one of its fields: by its label, with a fault under it, or with the focus.

import { $, element, visible } from "./dom.js";

export const labelOf = (field) => field.labels[0]?.textContent ?? field.ariaLabel;

// On a narrow screen the settings take the conversation's place.
export function showSettings(shown) {
  $("toggle").ariaExpanded = String(shown);
}

export function goTo(field) {
  showSettings($("settings").contains(field));
  field.focus();
}

// An empty fault takes the mark away.
export function mark(field, fault) {
  field.ariaInvalid = fault ? "true" : null;
  const line = $(`${field.id}-fault`);
  if (line) line.textContent = visible(fault);
}

export function markIgnored(replay) {
  $("replay").hidden = !replay;
  const word = replay ? "ignored" : "";
  for (const tag of document.querySelectorAll(".ignored")) tag.textContent = word;
}

for (const label of document.querySelectorAll(".field label")) {
  const { control } = label;
  const remarks = [element("p", { id: `${control.id}-fault`, className: "fault" })];
  if ("live" in label.parentNode.dataset) {
    remarks.push(element("span", { id: `${control.id}-ignored`, className: "ignored" }));
  }
  control.after(...remarks);
  control.setAttribute("aria-describedby", remarks.map(({ id }) => id).join(" "));
}
