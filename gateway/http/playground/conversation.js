// The conversation. A request holds exactly the cards that are not marked as left out.
//
// What the user sends is an attempt, which joins the conversation only if it gets a good reply.
// Otherwise a prompt that was refused once would be sent, and refused, on every later turn.

import { ApiError, api, chunksOf } from "./api.js";
import { $, button, element, onEnter } from "./dom.js";
import { explain } from "./faults.js";
import { goTo, labelOf, mark, showSettings } from "./fields.js";
import { modelsListed } from "./models.js";
import {
  blindness, hasImages, imagesRead, returnImages, takeImages, thumbnail,
} from "./images.js";
import { requestBody, settingsAreValid } from "./settings.js";
import { Results, Turn } from "./turn.js";

let messages = [];
let results = null; // the form for the last reply's calls, if it has any
let running = null; // the AbortController of the turn that is being prepared or streamed

function stop() {
  running?.abort();
}

function startAfresh() {
  stop();
  setRunning(null);
  [messages, results] = [[], null];
  $("log").replaceChildren();
}

function sendMessage() {
  return run(() => {
    if (!$("prompt").value.trim() && !hasImages()) return null;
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
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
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

// Runs a turn, unless one is running. `begin` returns the attempt, or nothing if there is none.
async function run(begin) {
  if (running) return;
  const controller = new AbortController();
  setRunning(controller);
  try {
    await Promise.race([
      Promise.all([modelsListed(), imagesRead()]),
      new Promise((resolve) => (controller.signal.onabort = resolve)),
    ]);
    const attempt = !controller.signal.aborted && settingsAreValid() && begin();
    if (attempt) await runTurn(attempt, controller);
  } finally {
    if (running === controller) setRunning(null);
  }
}

async function runTurn(attempt, controller) {
  const fromLog = $("log").contains(document.activeElement); // that control is about to be removed
  document.querySelector(".offers")?.remove();
  setLeftOut(attempt, false);
  if (fromLog) $("send").focus();
  follow();
  const body = requestBody([...messages, ...attempt.said]);
  const turn = new Turn(body);
  const unseen = blindness(countImages(body.messages));
  let requestId, failure;
  try {
    const options = { method: "POST", body: JSON.stringify(body), signal: controller.signal };
    const response = await api("v1/chat/completions", $("key").value, options);
    requestId = response.headers.get("x-request-id");
    if (unseen) turn.note(`${unseen} It got a note in place of each that it was not shown.`);
    for await (const chunk of chunksOf(response)) turn.absorb(chunk);
  } catch (error) {
    const unreadable = { code: "unreadable_reply", message: error.message };
    failure = error instanceof ApiError ? error : unreadable;
  }
  if (running !== controller) return; // a new chat has begun
  if (failure) leaveOut(attempt, turn, failure, requestId ?? failure.requestId);
  else keep(attempt, turn, requestId);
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
  if (field) {
    mark(field, text);
    offers.append(button(`Go to ${labelOf(field)}`, () => goTo(field)));
  }
  turn.fail(error, text, offers, requestId);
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
