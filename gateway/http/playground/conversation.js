// The conversation. A request holds exactly the cards that are not marked as left out.
//
// What the user sends is an attempt. It joins the conversation together with a good reply, and
// otherwise is left out with the bad one: a prompt that was refused would be refused for ever.

import { ApiError, api, chunksOf } from "./api.js";
import { $, button, element } from "./dom.js";
import { explain } from "./faults.js";
import { goTo, labelOf, mark } from "./fields.js";
import { modelsListed } from "./models.js";
import {
  blindness, hasPictures, picturesRead, returnPictures, takePictures, thumbnail,
} from "./pictures.js";
import { Results } from "./results.js";
import { follow } from "./scroll.js";
import { requestBody, settingsAreValid } from "./settings.js";
import { Turn } from "./turn.js";

let messages = [];
let results = null; // the form for the last reply's calls, if it has any
let running = null; // the AbortController of the turn that is being prepared or streamed

export function stop() {
  running?.abort();
}

export function startAfresh() {
  stop();
  setRunning(null);
  [messages, results] = [[], null];
  $("log").replaceChildren();
}

export function sendMessage() {
  return run(() => {
    if (!$("prompt").value.trim() && !hasPictures()) return null;
    if (blindness()) return goTo($("model"));
    const draft = { text: $("prompt").value, pictures: takePictures() };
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
  if (draft) cards.push(card("user", draft.text, draft.pictures));
  $("log").append(...cards);
  const said = draft ? [...answers, userMessage(draft)] : answers;
  return { answers, draft, cards, said, skipsCalls: results?.open && !answers.length };
}

function userMessage({ text, pictures }) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: pictures.length ? parts : text };
}

function card(className, text, pictures = []) {
  return element(
    "article",
    { className },
    ...pictures.map(thumbnail),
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
  $("send").ariaDisabled = String(controller !== null); // it keeps its place and the focus
  $("stop").hidden = controller === null;
}

// One at a time. `begin` gives the attempt, or nothing if there is none to make.
async function run(begin) {
  if (running) return;
  const controller = new AbortController();
  setRunning(controller);
  try {
    await Promise.race([
      Promise.all([modelsListed(), picturesRead()]),
      new Promise((resolve) => (controller.signal.onabort = resolve)),
    ]);
    const attempt = !controller.signal.aborted && settingsAreValid() && begin();
    if (attempt) await runTurn(attempt, controller);
  } finally {
    if (running === controller) setRunning(null);
  }
}

async function runTurn(attempt, controller) {
  const fromLog = $("log").contains(document.activeElement); // from a control that is about to go
  document.querySelector(".offers")?.remove();
  setLeftOut(attempt, false);
  if (fromLog) $("send").focus();
  follow();
  const body = requestBody([...messages, ...attempt.said]);
  const turn = new Turn(body);
  const unseen = blindness(countPictures(body.messages));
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

function countPictures(sent) {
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

// A result that has been typed meanwhile goes with it, as with any message.
function again(attempt) {
  return results?.typed ? attemptOf(results.messages(), attempt.draft) : attempt;
}

// Back into the fields that it was typed in, ahead of anything that has been typed since.
function takeBack({ answers, draft }) {
  if (draft) {
    $("prompt").value = [draft.text, $("prompt").value].filter(Boolean).join("\n");
    returnPictures(draft.pictures);
  }
  results?.reopen();
  (answers.length ? results : $("prompt")).focus();
}
