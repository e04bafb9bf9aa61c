// The model picker, and the status beside it. The list needs the key, so it also tests the key.

import { api } from "./api.js";
import { $, button, visible } from "./dom.js";
import { goTo, mark, markIgnored } from "./fields.js";
import { recall, remember } from "./settings.js";

const TYPING_PAUSE = 400; // ms without a keystroke, after which a key is tried

let cards = [];
let listing = null; // the latest request for the list: its `key`, and when it is `done`
let typing = null;

// The model's `name`, how many `pictures` it can be shown, and whether it is a `replay`, if that is known.
export function chosenModel() {
  const card = cards.find(({ id }) => id === $("model").value);
  return card ? { name: card.id, ...card.burstgate } : {};
}

// A request waits for the list. Otherwise one that is sent just after the key would name no model.
export function modelsListed() {
  return listing.key === $("key").value && cards.length ? listing.done : listModels();
}

export function keyFault() {
  return $("key").value.trim() ? "The API key is wrong." : "Enter the API key.";
}

function listModels() {
  clearTimeout(typing);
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
}

$("model").onchange = () => {
  remember($("model"));
  showChoice();
};
$("key").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(listModels, TYPING_PAUSE);
};
$("key").onchange = () => listing.key === $("key").value || listModels();
// An adapter may have been loaded meanwhile.
$("model").onfocus = window.onfocus = listModels;
listModels();
