// The settings outlive a reload, and so does a message that is not sent yet. The key does not.
//
// A setting is stored by itself as the text of its field, and only while it differs from the default.
// So there is no format to outgrow, and a bad value is no worse than one that was typed.

import { $ } from "./dom.js";
import { SETTINGS, checkSettings } from "./settings.js";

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

// A message belongs to its tab, and is gone with it.
try {
  $("prompt").value = sessionStorage.getItem(PREFIX + "prompt") || $("prompt").value;
  window.onpagehide = () => {
    sessionStorage.removeItem(PREFIX + "prompt");
    sessionStorage.setItem(PREFIX + "prompt", $("prompt").value);
  };
} catch {
  // The browser forbids storage.
}
