// Shows the inspector's view of the tape that `?tape=` names. A link cannot carry the key in a
// header, so this page fetches the view, and then gives up its place to it.

import { api } from "./api.js";
import { $ } from "./dom.js";

const TAPE_PATH = /^\/v1\/tapes\/[\w-]+$/; // the key goes nowhere else, and nothing else is shown
const USAGE = "Add ?tape=/v1/tapes/… to this address, with the tape that an error names.";

// The gateway wrote the markup, and has escaped the model's text in it.
const fromGateway = { createHTML: (html) => html };
const markup = window.trustedTypes?.createPolicy("inspector", fromGateway) ?? fromGateway;

function playgroundKey() {
  try {
    return opener.document.getElementById("key").value;
  } catch {
    return ""; // no playground opened this page
  }
}

async function showTape(path, key) {
  try {
    const response = await api(path.slice(1), key, { headers: { accept: "text/html" } });
    const html = markup.createHTML(await response.text());
    const view = new DOMParser().parseFromString(html, "text/html");
    document.documentElement.replaceWith(view.documentElement);
  } catch (error) {
    const locked = error.code === "invalid_api_key";
    if (locked) $("status").textContent = key ? "The API key is wrong." : "Enter the API key.";
    else $("status").textContent = error.message;
    $("unlock").hidden = !locked;
    $("key").focus();
  }
}

const tapePath = new URLSearchParams(location.search).get("tape") ?? "";
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  showTape(tapePath, $("key").value);
};
if (TAPE_PATH.test(tapePath)) showTape(tapePath, playgroundKey());
else $("status").textContent = USAGE;
