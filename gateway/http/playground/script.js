// Whatever a model or a person wrote reaches the page as a text node, and never as markup.

const $ = (id) => document.getElementById(id);
const BIDI_CONTROLS = /[\u202a-\u202e\u2066-\u2069]/g;
const PASSAGE = 2000; // characters, after which the next newline starts another passage

const messages = []; // the conversation; a turn joins it only with a good verdict
let running = null; // the AbortController of the turn that is streaming

// Bidirectional controls could make a call read as another than it is.
function visible(text) {
  return text.replace(BIDI_CONTROLS, (control) => `\\u${control.charCodeAt(0).toString(16)}`);
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return node;
}

// The settings.

function showSettings(shown) {
  $("toggle").ariaExpanded = String(shown);
}

function readTools() {
  let tools = [];
  let fault = "";
  try {
    tools = JSON.parse($("tools").value.trim() || "[]");
    if (!Array.isArray(tools)) fault = "The tools must be a JSON list.";
  } catch (error) {
    fault = `This is not JSON. ${error.message}`;
  }
  $("tools").setCustomValidity(fault);
  $("fault").textContent = fault;
  return tools;
}

function settingsAreValid() {
  readTools();
  if (!$("settings").checkValidity()) showSettings(true);
  return $("settings").reportValidity();
}

// A field that is left empty is not sent, so the gateway's own default holds.
function requestBody() {
  const chosen = (id, read = Number) => ($(id).value === "" ? undefined : read($(id).value));
  const tools = readTools();
  const system = chosen("system", (content) => [{ role: "system", content }]) ?? [];
  return {
    model: chosen("models", String),
    messages: [...system, ...messages],
    stream: true,
    stream_options: { include_usage: true },
    ...(tools.length ? { tools, tool_choice: $("choice").value } : {}),
    max_tokens: chosen("limit"),
    temperature: chosen("temperature"),
    thinking_token_budget: chosen("budget"),
    chat_template_kwargs: chosen("thinking", (on) => ({ enable_thinking: on === "true" })),
    burstgate: { recover: chosen("recover"), tool_deltas: chosen("deltas", String) },
  };
}

// The API.

class ApiError extends Error {
  constructor({ code, message, retryable }) {
    super(message);
    Object.assign(this, { code, retryable });
  }
}

async function api(path, options = {}, onId = () => {}) {
  const key = $("key").value.trim();
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  // The path is relative, so the page also works under a proxy's prefix.
  const response = await fetch(path, { ...options, headers });
  onId(response.headers.get("x-request-id"));
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const unknown = { code: `http_${response.status}`, message: "The answer is not the gateway's." };
  throw new ApiError(error?.code ? error : unknown);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = read.value.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line.startsWith("data: [DONE]")) return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The stream broke off.");
}

async function showModel() {
  const key = $("key").value;
  let status;
  try {
    const { data } = await (await api("v1/models")).json();
    const kept = data.find(({ id }) => id === $("models").value) ?? data[0];
    $("models").replaceChildren(...data.map(({ id }) => new Option(id, id)));
    $("models").parentNode.hidden = data.length === 1;
    status = $("models").value = kept.id;
  } catch (error) {
    const refused = error.code === "invalid_api_key";
    status = !refused ? error.message : key ? "The API key is wrong." : "Enter the API key.";
  }
  if (key === $("key").value) $("model").textContent = status;
}

// Streamed text is kept in passages, so that a frame lays out only the last and not all of it.
function extend(pre, text) {
  const last = pre.lastChild ?? pre.appendChild(element("span", {}, ""));
  const cut = last.firstChild.length > PASSAGE ? text.indexOf("\n") + 1 : 0;
  last.firstChild.appendData(visible(cut ? text.slice(0, cut) : text));
  if (cut) pre.append(element("span", {}, text.slice(cut)));
}

// One assistant turn on the page.

class Turn {
  message = { role: "assistant", content: "" };
  #started = performance.now();
  #firstToken = null;
  #verdict = null;
  #usage = null;
  #texts = new Map(); // a block's <pre>, by "reasoning", "content" or a call's index
  #footer = element("footer", {}, "waiting for the engine");

  constructor(body) {
    this.body = body;
    this.node = element("article", { className: "assistant", ariaBusy: "true" }, this.#footer);
    $("log").append(this.node);
  }

  absorb({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    this.#verdict = choice?.finish_reason ?? this.#verdict;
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
    for (const { index, id, function: part } of delta.tool_calls ?? []) {
      message.tool_calls ??= [];
      const opened = { id, type: "function", function: { name: part.name, arguments: "" } };
      const call = (message.tool_calls[index] ??= opened).function;
      call.arguments += part.arguments ?? "";
      this.#write(index, part.arguments ?? "", "call", element("code", {}, call.name));
    }
  }

  succeed() {
    this.#end(this.#verdict, "good");
    if (this.message.tool_calls) this.#footer.before(resultsForm(this.message.tool_calls));
  }

  fail(error) {
    const stopped = error.name === "AbortError";
    const code = error instanceof ApiError ? error.code : stopped ? "stopped" : "connection_lost";
    const advice = error.retryable === false ? " Change the settings before you retry." : "";
    const retry = element("button", { type: "button", className: "pending" }, "Retry");
    retry.onclick = () => settingsAreValid() && runTurn();
    const text = stopped ? "You stopped this turn." : error.message + advice;
    const parts = [element("code", {}, code), element("p", {}, text), retry];
    this.#footer.before(element("div", { className: "error", role: "alert" }, ...parts));
    this.#end("left out of the conversation", "bad");
  }

  #write(key, text, phase = key, name = "") {
    if (this.#firstToken === null) {
      this.#firstToken = performance.now();
      this.#footer.textContent = "streaming";
    }
    if (!this.#texts.has(key)) {
      this.#texts.set(key, element("pre", {}));
      const parts = [element("summary", {}, `${phase} `, name), this.#texts.get(key)];
      this.#footer.before(element("details", { className: phase, open: true }, ...parts));
    }
    extend(this.#texts.get(key), text);
  }

  #end(verdict, className) {
    const since = (time) => `${((time - this.#started) / 1000).toFixed(2)} s`;
    const usage = this.#usage;
    const facts = [
      usage && `${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out`,
      this.#firstToken && `first output at ${since(this.#firstToken)}`,
      `ended at ${since(performance.now())}`,
    ];
    const request = element(
      "details",
      { className: "request" },
      element("summary", {}, this.requestId ?? "request"),
      element("pre", {}, JSON.stringify(this.body, null, 2)),
    );
    this.#footer.replaceChildren(
      element("b", { className }, verdict),
      ...facts.filter(Boolean).map((fact) => element("span", {}, fact)),
      request,
    );
    this.node.ariaBusy = "false";
  }
}

function resultsForm(calls) {
  const fields = calls.map(() => element("textarea", { rows: 1 }));
  const labels = calls.map(({ function: { name } }, n) =>
    element("label", {}, `Result of ${name}`, fields[n]),
  );
  const button = element("button", { className: "primary" }, "Send results");
  const form = element("form", { className: "results pending" }, ...labels, button);
  form.onsubmit = (event) => {
    event.preventDefault();
    if (!settingsAreValid()) return;
    calls.forEach(({ id }, n) => say({ role: "tool", tool_call_id: id, content: fields[n].value }));
    runTurn();
  };
  return form;
}

// The conversation.

function say(message) {
  messages.push(message);
  $("log").append(element("article", { className: message.role }, element("pre", {}, message.content)));
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = controller !== null;
  $("stop").hidden = controller === null;
}

async function runTurn() {
  for (const offer of document.querySelectorAll(".pending")) offer.remove();
  const turn = new Turn(requestBody());
  setRunning(new AbortController());
  following = true;
  try {
    const options = { method: "POST", body: JSON.stringify(turn.body), signal: running.signal };
    const response = await api("v1/chat/completions", options, (id) => (turn.requestId = id));
    for await (const chunk of chunksOf(response)) turn.absorb(chunk);
    messages.push(turn.message);
    turn.succeed();
  } catch (error) {
    turn.fail(error);
  } finally {
    setRunning(null);
  }
}

// The page follows a stream until the reader scrolls up.
let following = true;
let scrolledTo = 0;
$("scroller").onscroll = ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
  const atEnd = scrollHeight - scrollTop - clientHeight < 24;
  following = atEnd || (following && scrollTop >= scrolledTo);
  scrolledTo = scrollTop;
};
new ResizeObserver(() => {
  if (following) $("scroller").scrollTop = $("scroller").scrollHeight;
}).observe($("log"));

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !$("prompt").value.trim() || !settingsAreValid()) return;
  say({ role: "user", content: $("prompt").value });
  $("prompt").value = "";
  runTurn();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => running?.abort();
$("reset").onclick = () => {
  running?.abort();
  messages.length = 0;
  $("log").replaceChildren();
  showSettings(false);
  $("prompt").focus();
};
$("toggle").onclick = () => showSettings($("toggle").ariaExpanded === "false");
$("settings").onsubmit = (event) => event.preventDefault();
$("tools").oninput = readTools;
$("key").onchange = $("models").onchange = showModel;
showModel();
