// Shows the inspector's view of a tape. A link cannot carry the key in a header, so this page
// fetches the view, and then gives up its place to it.
//
// It is served at /inspector?tape=PATH, and at the tape's own address to a browser with no key.

import { api } from "./api.js";
import { $ } from "./dom.js";

const TAPE_PATH = /\/v1\/tapes\/[\w-]+$/; // the key goes nowhere else, and nothing else is shown
const USAGE = "Add ?tape=/v1/tapes/… to this address, with the tape that an error names.";
const ENTER_KEY = "Enter the API key.";
const LOCKED = ["invalid_api_key", "http_401"]; // the second is this very page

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
    const response = await api(path, key, { headers: { accept: "text/html" } });
    const html = markup.createHTML(await response.text());
    const view = new DOMParser().parseFromString(html, "text/html");
    document.documentElement.replaceWith(view.documentElement);
  } catch (error) {
    if (LOCKED.includes(error.code)) askForKey(key ? "The API key is wrong." : ENTER_KEY);
    else $("status").textContent = error.message;
  }
}

function askForKey(status) {
  $("status").textContent = status;
  $("unlock").hidden = false;
  $("key").select();
}

// Both paths are relative, so that they stay on this origin and under a proxy's prefix.
const own = location.pathname.match(TAPE_PATH)?.[0].split("/").pop();
const named = new URLSearchParams(location.search).get("tape")?.match(TAPE_PATH)?.[0].slice(1);
const tapePath = own ?? named;
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  showTape(tapePath, $("key").value);
};
if (!tapePath) $("status").textContent = USAGE;
else if (own) askForKey(ENTER_KEY);
else showTape(tapePath, playgroundKey());
