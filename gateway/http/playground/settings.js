// The settings: how the page points at one, and how they are checked, sent and stored.

import { $, element, visible } from "./dom.js";

export const SETTINGS = [...$("settings").querySelectorAll("[name]")];

export const labelOf = (field) => field.labels[0]?.textContent ?? field.ariaLabel;

// On a narrow screen the settings take the conversation's place.
export function showSettings(shown) {
  $("toggle").ariaExpanded = String(shown);
}

export function goTo(field) {
  showSettings($("settings").contains(field));
  field.focus();
  $(`${field.id}-fault`)?.scrollIntoView({ block: "nearest" });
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

function readTools() {
  try {
    const tools = JSON.parse($("tools").value.trim() || "[]");
    return Array.isArray(tools) ? { tools } : { fault: "The tools must be a JSON list." };
  } catch (error) {
    return { fault: `This is not JSON. ${error.message}` };
  }
}

function faultOf(field) {
  if (field.id === "tools") return readTools().fault ?? "";
  if (field.id === "choice" && field.value === "required" && readTools().tools?.length === 0) {
    return "A call cannot be required with no tools. Add one under Tools, or choose auto.";
  }
  if (field.validity.valid) return "";
  return `This must be a ${field.step === "any" ? "" : "whole "}number, ${field.min} or more.`;
}

// Marks what is wrong, and only that.
function checkSettings(fields = SETTINGS) {
  for (const field of fields) mark(field, faultOf(field));
}

export function settingsAreValid() {
  checkSettings();
  const faulty = SETTINGS.find((field) => field.ariaInvalid);
  if (faulty) goTo(faulty);
  return !faulty;
}

// A request, as yet with no conversation. A field that is left empty is not sent, so the gateway's
// own default holds.
export function requestSettings() {
  const chosen = (id, read = Number) => ($(id).value === "" ? undefined : read($(id).value));
  const { tools } = readTools();
  const system = chosen("system", (content) => [{ role: "system", content }]) ?? [];
  return {
    model: chosen("model", String),
    messages: system,
    stream: true,
    stream_options: { include_usage: true },
    tools: tools.length ? tools : undefined,
    tool_choice: chosen("choice", (choice) => (choice === "auto" ? undefined : choice)),
    max_tokens: chosen("limit"),
    temperature: chosen("temperature"),
    thinking_token_budget: chosen("budget"),
    chat_template_kwargs: chosen("thinking", (on) => ({ enable_thinking: on === "true" })),
    burstgate: { recover: chosen("recover"), tool_deltas: chosen("deltas", String), report: true },
  };
}

$("settings").onsubmit = (event) => event.preventDefault();
for (const field of SETTINGS) {
  field.addEventListener("input", () => checkSettings([field, $("choice")]));
}

// The settings outlive the tab. The key does not.
//
// Each setting is stored as the text of its field, and only while it differs from the default. So
// there is no storage format to migrate, and a stored value is checked like a typed one.

const PREFIX = "burstgate.playground.";
const values = () => new Map(SETTINGS.map((field) => [field, field.value]));
const DEFAULTS = values();

let replaced = null; // the values that the defaults took the place of, until the next edit

export function recall(field) {
  try {
    return localStorage.getItem(PREFIX + field.id);
  } catch {
    return null; // the browser forbids storage, which `remember` will say
  }
}

export function remember(field) {
  try {
    localStorage.removeItem(PREFIX + field.id);
    if (field.value !== DEFAULTS.get(field)) localStorage.setItem(PREFIX + field.id, field.value);
  } catch {
    $("kept").textContent = "This browser could not store a setting, so a reload will lose it.";
    $("kept").className = "bad";
  }
}

function fill(valueOf) {
  for (const field of SETTINGS) {
    field.value = valueOf(field) ?? DEFAULTS.get(field);
    if (field.selectedIndex === -1) field.value = DEFAULTS.get(field);
  }
  checkSettings();
}

function offerUndo(earlier) {
  replaced = earlier;
  $("defaults").textContent = earlier ? "Undo" : "Restore defaults";
}

$("defaults").onclick = () => {
  const [wanted, now] = [replaced ?? DEFAULTS, values()];
  fill((field) => wanted.get(field));
  SETTINGS.forEach(remember);
  offerUndo(replaced ? null : now);
};
for (const field of SETTINGS) {
  field.addEventListener("input", () => {
    remember(field);
    offerUndo(null);
  });
}
fill(recall);
