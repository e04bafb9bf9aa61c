// The model picker, and the status beside it. The list needs the key, so it also tests the key.

import { api } from "./api.js";
import { $, button, visible } from "./dom.js";
import { goTo, mark, markIgnored, recall, remember } from "./settings.js";

const TYPING_PAUSE = 400; // ms without a keystroke, after which a key is tried
const RETRY_PAUSE = 2000; // ms between tries, while the gateway does not answer

let cards = [];
let listing = null; // the latest request for the list: its `key`, and when it is `done`
let timer = null; // for the next request

// The model's `name`, how many `pictures` it can be shown, and whether it is a `replay`.
// Empty until the gateway has listed its models.
export function chosenModel() {
  const card = cards.find(({ id }) => id === $("model").value);
  return card ? { name: card.id, ...card.burstgate } : {};
}

export function keyFault() {
  return $("key").value.trim() ? "The API key is wrong." : "Enter the API key.";
}

function listLater(pause) {
  clearTimeout(timer);
  timer = setTimeout(listModels, pause);
}

export function listModels() {
  clearTimeout(timer);
  const mine = (listing = { key: $("key").value });
  const ifLatest = (show) => (result) => (listing === mine ? show(result) : listing.done);
  mine.done = api("v1/models", mine.key)
    .then((response) => response.json())
    .then(ifLatest(showModels), ifLatest(showRefusal));
  return mine.done;
}

function showModels({ data }) {
  const wanted = $("model").value || recall($("model"));
  const names = (list) => JSON.stringify(list.map(({ id }) => id));
  if (names(data) !== names(cards)) $("model").replaceChildren(...data.map(optionFor));
  cards = data;
  const kept = data.find(({ id }) => id === wanted);
  $("model").value = (kept ?? data[0]).id;
  $("model").hidden = false;
  mark($("key"), "");
  showChoice();
  if (wanted && !kept) {
    $("status").textContent = visible(`${wanted} is no longer served, so ${data[0].id} is chosen.`);
    if (recall($("model"))) remember($("model"));
  }
}

function optionFor({ id, parent }) {
  return new Option(visible(parent ? `${id} (adapter of ${parent})` : id), id);
}

function showChoice() {
  const { replay } = chosenModel();
  $("status").textContent = replay ? "Replies come from tapes." : "";
  markIgnored(replay);
  mark($("model"), "");
  $("model").dispatchEvent(new Event("chosen"));
}

function showRefusal(error) {
  const locked = error.code === "invalid_api_key";
  $("status").replaceChildren(locked ? button(keyFault(), () => goTo($("key"))) : error.message);
  if (locked) mark($("key"), keyFault());
  else if (error.code !== "foreign_origin") listLater(RETRY_PAUSE);
}

$("model").onchange = () => {
  remember($("model"));
  showChoice();
};
$("key").oninput = () => listLater(TYPING_PAUSE);
$("key").onchange = () => listing.key === $("key").value || listModels();
// An adapter may have been loaded meanwhile.
$("model").onfocus = window.onfocus = listModels;
listModels();
