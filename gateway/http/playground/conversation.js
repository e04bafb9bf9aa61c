// The conversation. A request holds exactly the cards that are not marked as left out.
//
// What the user sends is an attempt, which joins the conversation only if it gets a good reply.
// Otherwise a prompt that was refused once would be sent, and refused, on every later turn.

import { ApiError, api, chunksOf } from "./api.js";
import { $, button, element, onEnter } from "./dom.js";
import { explain } from "./faults.js";
import { listModels } from "./models.js";
import {
  blindness, countWithheld, imagesRead, markWithheld, returnImages, takeImages, thumbnail,
  waitingImages,
} from "./images.js";
import { loadSession, saveSession } from "./session.js";
import {
  goTo, labelOf, mark, requestSettings, settingsAreValid, showSettings,
} from "./settings.js";
import { Results, Turn } from "./turn.js";

const RELOADED = { code: "stopped", message: "The page was reloaded during this turn." };

let messages = [];
let records = []; // one for each turn, with all that it takes to show that turn again
let results = null; // the form for the last reply's calls, if it has any
let latest = null; // the last turn's attempt
let running = null; // the AbortController of the turn that is being prepared or streamed

function stop() {
  running?.abort();
}

function startAfresh() {
  stop();
  setRunning(null);
  [messages, records, results, latest] = [[], [], null, null];
  $("log").replaceChildren();
  save();
}

function sendMessage() {
  return run(() => {
    if (!$("prompt").value.trim() && !waitingImages().length) return null;
    if (blindness()) return goTo($("model"));
    const draft = { text: $("prompt").value, images: takeImages() };
    $("prompt").value = "";
    return attemptOf(results?.typed ? results.messages() : [], draft);
  });
}

function sendResults() {
  return run(() => attemptOf(results.messages(), null));
}

// Puts the cards on the page. `answers` are the results of calls, and `draft` is the user's own.
function attemptOf(answers, draft) {
  const cards = answers.map(({ content }) => card("tool", content));
  if (draft) cards.push(card("user", draft.text, draft.images));
  $("log").append(...cards);
  const said = draft ? [...answers, userMessage(draft)] : answers;
  return { answers, draft, cards, said, skipsCalls: results?.open && !answers.length };
}

function userMessage({ text, images }) {
  const lost = { type: "text", text: "[An image is no longer available.]\n" };
  const parts = images.map(({ url }) => (url ? { type: "image_url", image_url: { url } } : lost));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: images.length ? parts : text };
}

function card(className, text, images = []) {
  return element(
    "article",
    { className },
    ...images.map(thumbnail),
    element("pre", {}, text),
    element("small", { className: "left-out", hidden: true }, "left out of the conversation"),
  );
}

function setLeftOut({ cards, answers }, leftOut) {
  for (const each of cards) each.lastChild.hidden = !leftOut;
  results?.close(answers.length > 0 && !leftOut);
}

function setRunning(controller) {
  running = controller;
  if (!controller && document.activeElement === $("stop")) $("send").focus();
  $("send").ariaDisabled = String(controller !== null); // unlike `disabled`, this keeps the focus
  $("stop").hidden = controller === null;
}

// Runs a turn, unless one is running. `prepare` returns the attempt, or nothing if there is none.
async function run(prepare) {
  if (running) return;
  const controller = new AbortController();
  setRunning(controller);
  const wanted = $("model").value;
  try {
    // List the models again: the gateway may have learnt how many images its engine takes.
    await Promise.race([
      Promise.all([listModels(), imagesRead()]),
      new Promise((resolve) => (controller.signal.onabort = resolve)),
    ]);
    if (wanted && wanted !== $("model").value) return; // the status says why
    const attempt = !controller.signal.aborted && settingsAreValid() && prepare();
    if (attempt) await runTurn(attempt, controller);
  } finally {
    if (running === controller) setRunning(null);
  }
}

async function runTurn(attempt, controller) {
  // That control is about to be removed.
  if ($("log").contains(document.activeElement)) $("prompt").focus();
  const { answers, draft } = attempt;
  const [count, fresh] = [countImages([...messages, ...attempt.said]), draft?.images.length ?? 0];
  const record = {
    answers,
    draft,
    isRetry: attempt === latest,
    settings: requestSettings(),
    withheld: countWithheld(count, answers.length || blindness(fresh) ? 0 : fresh),
    blindness: blindness(count),
    failure: RELOADED, // until the turn ends
  };
  const { turn, body } = begin(attempt, record);
  const options = { method: "POST", signal: controller.signal };
  const post = (to, sent) => api(to, $("key").value, { ...options, body: JSON.stringify(sent) });
  let failure = null;
  try {
    // After a tool's result the gateway withholds an unfit image. Sent alone, it is refused.
    const alone = { model: body.model, messages: attempt.said.slice(-1) };
    if (answers.length && fresh) await post("tokenize", alone);
    const response = await post("v1/chat/completions", body);
    record.requestId = response.headers.get("x-request-id");
    for await (const chunk of chunksOf(response)) turn.absorb(chunk);
  } catch (error) {
    const unreadable = { code: "unreadable_reply" };
    failure = { ...(error instanceof ApiError ? error : unreadable), message: error.message };
  }
  if (running !== controller) return; // a new chat has begun
  if (failure?.code === "connection_lost") listModels(); // which tries until the gateway is back
  record.failure = failure;
  const { text, field } = conclude(attempt, record);
  if (field) mark(field, text);
  save();
}

// A live turn and a restored one both begin and conclude here.
function begin(attempt, record) {
  document.querySelector(".offers")?.remove();
  setLeftOut(attempt, false);
  markWithheld(record.withheld);
  follow();
  const { settings } = record;
  const body = { ...settings, messages: [...settings.messages, ...messages, ...attempt.said] };
  const turn = (record.turn = new Turn(body));
  if (record.withheld) turn.note(`${record.blindness} A note stands in for each that is withheld.`);
  records.push(record);
  latest = attempt;
  return { turn, body };
}

// Returns a failure's explanation.
function conclude(attempt, { turn, failure, requestId }) {
  if (failure) return leaveOut(attempt, turn, failure, requestId ?? failure.requestId);
  keep(attempt, turn, requestId);
  return {};
}

function countImages(sent) {
  return sent.flatMap(({ content }) => content).filter((part) => part.image_url).length;
}

function keep(attempt, turn, requestId) {
  messages.push(...attempt.said, turn.message);
  turn.succeed(requestId);
  results = turn.message.tool_calls ? new Results(turn.message.tool_calls, sendResults) : null;
  if (results) turn.add(results.node);
}

function leaveOut(attempt, turn, error, requestId) {
  setLeftOut(attempt, true);
  if (attempt.skipsCalls) results.reopen();
  const { text, field } = explain(error);
  const edit = button("Edit", () => {
    offers.remove();
    takeBack(attempt);
  });
  const retry = button("Retry", () => run(() => again(attempt)));
  const offers = element("div", { className: "offers" }, retry, edit);
  if (field) offers.append(button(`Go to ${labelOf(field)}`, () => goTo(field)));
  turn.fail(error, text, offers, requestId);
  return { text, field };
}

// Any tool result that has been typed meanwhile is sent too, as with any message.
function again(attempt) {
  return results?.typed ? attemptOf(results.messages(), attempt.draft) : attempt;
}

// Puts a failed attempt back in its fields, ahead of anything that has been typed since.
function takeBack({ answers, draft }) {
  if (draft) {
    $("prompt").value = [draft.text, $("prompt").value].filter(Boolean).join("\n");
    returnImages(draft.images);
  }
  results?.reopen();
  (answers.length ? results : $("prompt")).focus();
}

// The conversation outlives a reload, and so does what is typed but not sent.

function save() {
  const draft = { text: $("prompt").value, images: waitingImages() };
  saveSession({ records, draft, typed: results?.messages() ?? [] });
}

function restore({ records: saved, draft, typed }) {
  for (const { turn: reply, ...record } of saved) {
    results?.fill(record.answers);
    const attempt = record.isRetry ? latest : attemptOf(record.answers, record.draft);
    begin(attempt, record).turn.restore(reply);
    conclude(attempt, record);
  }
  results?.fill(typed);
  $("prompt").value = draft.text;
  returnImages(draft.images);
}

// The page follows a stream until the reader scrolls up.

let following = true;
let scrolledTo = 0;

function follow() {
  following = true;
}

$("scroller").onscroll = ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
  const atEnd = scrollHeight - scrollTop - clientHeight < 24;
  following = atEnd || (following && scrollTop >= scrolledTo);
  scrolledTo = scrollTop;
};
const growth = new ResizeObserver(() => {
  if (following) $("scroller").scrollTop = $("scroller").scrollHeight;
});
growth.observe($("log"));
growth.observe($("scroller"));

// The playground's own controls.

$("composer").onsubmit = (event) => {
  event.preventDefault();
  sendMessage();
};
onEnter($("prompt"), sendMessage);
$("stop").onclick = stop;
$("reset").onclick = () => {
  startAfresh();
  goTo($("prompt"));
};
$("toggle").onclick = () => showSettings($("toggle").ariaExpanded === "false");

// A click moves things, so the second of a double click would land on whatever has come there.
function dropSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(#toggle), a")) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", dropSecondClick, { capture: true });

window.onpagehide = save;
try {
  const saved = loadSession();
  if (saved) restore(saved);
} catch {
  startAfresh();
  $("unsaved").textContent = "The stored conversation could not be read, so this is a new one.";
}
