// The settings, checked and written as the fields of a request.

import { $ } from "./dom.js";
import { goTo, mark } from "./fields.js";

export const SETTINGS = [...$("settings").querySelectorAll("[name]")];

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
export function checkSettings(fields = SETTINGS) {
  for (const field of fields) mark(field, faultOf(field));
}

export function settingsAreValid() {
  checkSettings();
  const faulty = SETTINGS.find((field) => field.ariaInvalid);
  if (faulty) goTo(faulty);
  return !faulty;
}

// A field that is left empty is not sent, so the gateway's own default holds.
export function requestBody(messages) {
  const chosen = (id, read = Number) => ($(id).value === "" ? undefined : read($(id).value));
  const { tools } = readTools();
  const system = chosen("system", (content) => [{ role: "system", content }]) ?? [];
  return {
    model: chosen("model", String),
    messages: [...system, ...messages],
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
