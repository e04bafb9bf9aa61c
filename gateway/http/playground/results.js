// The form in which the user plays the tools, under the calls of a turn.

import { element, onEnter } from "./dom.js";

export class Results {
  #calls;
  #fields;
  #form;
  #unanswered = element("p", { className: "note", hidden: true }, "Left without a result.");

  constructor(calls, send) {
    this.#calls = calls;
    this.#fields = calls.map(() => element("textarea", { rows: 1 }));
    const labels = calls.map((call, n) =>
      element("label", {}, `Result of ${(call.function ?? call.custom).name}`, this.#fields[n]),
    );
    const row = element(
      "div",
      { className: "row" },
      element("button", { className: "primary" }, "Send results"),
      element("small", {}, "A result that you type also goes with your next message."),
    );
    this.#form = element("form", { className: "results" }, ...labels, row);
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      send();
    };
    this.#fields.forEach((field, n) => {
      const next = this.#fields[n + 1];
      onEnter(field, () => (next ? next.focus() : send()));
    });
    this.node = element("div", {}, this.#form, this.#unanswered);
  }

  get open() {
    return !this.#form.hidden;
  }

  get typed() {
    return this.open && this.#fields.some(({ value }) => value !== "");
  }

  // One for each call, since some formats pair them by their order.
  messages() {
    const texts = this.#fields.map(({ value }) => value);
    return this.#calls.map(({ id }, n) => ({ role: "tool", tool_call_id: id, content: texts[n] }));
  }

  close(answered) {
    this.#form.hidden = true;
    this.#unanswered.hidden = answered;
    this.node.hidden = answered;
  }

  // With what was typed before.
  reopen() {
    this.#form.hidden = this.node.hidden = false;
    this.#unanswered.hidden = true;
  }

  focus() {
    this.#fields[0].focus();
  }
}
