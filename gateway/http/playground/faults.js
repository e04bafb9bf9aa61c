// The gateway's errors name a request's fields and its own flags. Here they get the page's words.

import { $ } from "./dom.js";
import { chosenModel, keyFault } from "./models.js";
import { SETTINGS, labelOf } from "./settings.js";

const REMEDIES = {
  context_length_exceeded:
    " Shorten the message, the system prompt or the tools, or start a new chat.",
  body_too_large: " Send fewer or smaller images, or less text, or start a new chat.",
};
const QUOTED = /((?<!\w)'[^']*'|"[^"]*")/; // what a model or a person wrote, which stays as it is

// An error's `text`, and the `field` at fault if there is one.
export function explain({ code, message, param }) {
  if (code === "invalid_api_key") return { text: keyFault(), field: $("key") };
  const field = param ? fieldOf(param) : undefined;
  const named = param && message.startsWith(`${param}: `);
  const whole = named ? placeOf(param, field) + message.slice(param.length) : message;
  const parts = whole.split(QUOTED);
  const text = parts.map((part, n) => (n % 2 ? part : reworded(part))).join("");
  return { text: text.replace(/^prompt is/, "The prompt is") + (REMEDIES[code] ?? ""), field };
}

function fieldOf(param) {
  if (param === "model") return $("model");
  const name = param.split("[")[0];
  return SETTINGS.find((field) => field.name === name || field.name.split(".").includes(name));
}

function placeOf(param, field) {
  const [, tool, within] = param.match(/^tools\[(\d+)\]\.?(.*)/) ?? [];
  if (tool) return `Tools, entry ${Number(tool) + 1}${within && `, ${within}`}`;
  if (field) return labelOf(field);
  // A message's images come before its text.
  const [, part] = param.match(/^messages\[\d+\]\.content\[(\d+)\]/) ?? [];
  return part ? `Image ${Number(part) + 1}` : "The conversation";
}

function reworded(text) {
  const live = !chosenModel().replay;
  const recover = ` With ${live ? "" : "a live model and "}Recovery tries at 1, $1`;
  return text
    .replace(/ With --recover 1 ([^.]*\.)/, recover)
    .replace(/ Compact the history[^.]*\./, "")
    .replace(/ With --on-truncation [^.]*\./, "")
    .replace("Allow more tokens", "Raise Max tokens")
    .replace(", or set a thinking budget", live ? ", or set a Thinking budget" : "")
    .replace(/\b[a-z]+(_[a-z]+)+\b/g, (name) => (fieldOf(name) ? labelOf(fieldOf(name)) : name));
}
