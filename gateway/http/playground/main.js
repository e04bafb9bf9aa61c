// The playground's own controls.

import { sendMessage, startAfresh, stop } from "./conversation.js";
import { $, onEnter } from "./dom.js";
import { goTo, showSettings } from "./fields.js";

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
