// The card of one assistant turn.

import { $, element, extend, onEnter } from "./dom.js";

const LEGS = {
  budget: "Cut at the thinking budget. The gateway closed the reasoning there.",
  recovery: "Recovered. The model gave no answer or valid call, so the gateway had it go on.",
  rewrite: "Written again. A call could not be read, so the gateway had the model rewrite it.",
  quoted_stop: "The model quoted a stop token, so the gateway had it go on.",
  loop: "Recovered from a loop. The reasoning repeated itself, so the gateway closed it.",
  failover: "Failed over. An engine was lost, so the gateway went on from where it stopped.",
};
const IN_VAIN = "The gateway tried a recovery, which did not save the turn.";

export class Turn {
  message = { role: "assistant", content: "" };
  #body;
  #started = performance.now();
  #times = {}; // in ms since the start: of the `first` output, and of the `end`
  #verdict = null;
  #usage = null;
  #model = null;
  #report = { legs: [], repairs: [] };
  #texts = new Map(); // a block's <pre>, by "reasoning", "content" or a call's index
  #footer = element("footer", {}, "waiting for the engine");

  constructor(body) {
    this.#body = body;
    this.node = element("article", { className: "assistant", ariaBusy: "true" }, this.#footer);
    $("log").append(this.node);
  }

  absorb({ choices: [choice], usage, model }) {
    this.#model = model;
    this.#usage = usage ?? this.#usage;
    this.#verdict = choice?.finish_reason ?? this.#verdict;
    this.#report = choice?.burstgate ?? this.#report;
    const { message } = this;
    const delta = choice?.delta ?? {};
    const reasoning = delta.reasoning ?? delta.reasoning_content;
    if (reasoning) {
      message.reasoning = (message.reasoning ?? "") + reasoning;
      this.#write("reasoning", reasoning);
    }
    if (delta.content) {
      message.content += delta.content;
      this.#write("content", delta.content);
    }
    for (const { index, ...part } of delta.tool_calls ?? []) {
      const { name, arguments: text, input } = part.function ?? part.custom;
      message.tool_calls ??= [];
      if (part.id) message.tool_calls[index] = part;
      else message.tool_calls[index].function.arguments += text;
      this.#write(index, text ?? input, "call", element("code", {}, name ?? ""));
    }
  }

  // All that the card shows of the reply, as plain data for `restore`.
  toJSON() {
    const calls = this.message.tool_calls?.map((call, index) => ({ ...call, index }));
    const delta = { ...this.message, tool_calls: calls };
    const choices = [{ delta, finish_reason: this.#verdict, burstgate: this.#report }];
    const times = { end: this.#elapsed(), ...this.#times };
    return { chunk: { choices, usage: this.#usage, model: this.#model }, times };
  }

  restore({ chunk, times }) {
    this.#times = times;
    this.absorb(chunk);
  }

  add(node) {
    this.#footer.before(node);
  }

  note(text) {
    this.add(element("p", { className: "note" }, text));
  }

  succeed(requestId) {
    this.#noteReport(LEGS);
    if (this.#verdict === "length") this.note("Cut short by Max tokens, or by a full context.");
    this.#end(this.#verdict, "good", requestId);
  }

  // `offers` is the row of what the user can do next.
  fail({ code, tape }, text, offers, requestId) {
    this.#noteReport({ ...LEGS, recovery: IN_VAIN, loop: IN_VAIN });
    const row = element("div", { className: "row" }, offers);
    if (tape) {
      // The inspector takes the key from its opener, so the key is never in a URL.
      const link = { href: `inspector?tape=${encodeURI(tape)}`, target: "_blank", rel: "opener" };
      row.append(element("a", link, "Open in the inspector"));
    }
    const parts = [element("code", {}, code), element("p", { role: "alert" }, text), row];
    this.add(element("div", { className: "error" }, ...parts));
    this.#end("left out of the conversation", "bad", requestId);
  }

  #noteReport(sentences) {
    const { legs, repairs } = this.#report;
    for (const sentence of new Set(legs.map((cause) => sentences[cause]))) {
      if (sentence) this.note(sentence);
    }
    if (repairs.length) {
      const kinds = [...new Set(repairs)].join(", ");
      this.note(`Repaired. The gateway mended a slip in the model's markup: ${kinds}.`);
    }
  }

  #write(key, text, phase = key, name = "") {
    this.#times.first ??= this.#elapsed();
    if (!this.#texts.size) this.#footer.textContent = "streaming";
    if (!this.#texts.has(key)) {
      this.#texts.set(key, element("pre", {}));
      const parts = [element("summary", {}, `${phase} `, name), this.#texts.get(key)];
      this.add(element("details", { className: phase, open: true }, ...parts));
    }
    extend(this.#texts.get(key), text);
  }

  #elapsed() {
    return performance.now() - this.#started;
  }

  #end(verdict, className, requestId) {
    this.#times.end ??= this.#elapsed();
    const seconds = (ms) => `${(ms / 1000).toFixed(2)} s`;
    const { prompt_tokens: read, completion_tokens: written } = this.#usage ?? {};
    const facts = [
      this.#model,
      written && (read ? `${read} tokens in, ${written} out` : `${written} tokens out`),
      this.#times.first && `first output at ${seconds(this.#times.first)}`,
      `ended at ${seconds(this.#times.end)}`,
    ];
    const request = element(
      "details",
      { className: "request" },
      element("summary", {}, requestId ?? "request"),
      element("pre", {}, JSON.stringify(this.#body, abridged, 2)),
    );
    this.#footer.replaceChildren(
      element("b", { className }, verdict),
      ...facts.filter(Boolean).map((fact) => element("span", {}, fact)),
      request,
    );
    this.node.ariaBusy = "false";
  }
}

// An image is megabytes of base64.
function abridged(key, value) {
  return key === "image_url" && value?.url ? { url: `${value.url.slice(0, 48)}…` } : value;
}

// The form in which the user plays the tools, under the calls of a turn.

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

  // A result for every call, since some formats pair results with calls by their order.
  messages() {
    const texts = this.#fields.map(({ value }) => value);
    return this.#calls.map(({ id }, n) => ({ role: "tool", tool_call_id: id, content: texts[n] }));
  }

  fill(messages) {
    messages.forEach(({ content }, n) => (this.#fields[n].value = content));
  }

  close(answered) {
    this.#form.hidden = true;
    this.#unanswered.hidden = answered;
    this.node.hidden = answered;
  }

  // Shows the form again, with what was typed before.
  reopen() {
    this.#form.hidden = this.node.hidden = false;
    this.#unanswered.hidden = true;
  }

  focus() {
    this.#fields[0].focus();
  }
}
