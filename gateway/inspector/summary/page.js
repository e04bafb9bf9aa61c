// The list of turns. Strings from tapes are set only as text, never as HTML.
const ROWS = 100;

const byId = (id) => document.getElementById(id);
const turns = JSON.parse(byId("data").textContent);
const everyTurn = [...turns.keys()];
const searched = turns.map(({ request, name, model, verdict, time, marks, tools, repairs, notes }) =>
  [request, name, model, verdict, time, marks, tools, repairs, notes].join("\n").toLowerCase(),
);
const picks = [...document.querySelectorAll(".pick")];
let matches = [];

// What the reader has chosen lives in the browser's history, so Back, Forward and a reload keep it.
// `pick` is the place of the number that was clicked, and `turn` that of the turn in the viewer.
const NOTHING = { pick: null, find: "", turn: null };
let shown = {};

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function row(place) {
  const turn = turns[place];
  const marks = turn.marks ?? [];
  const line = element(
    "summary",
    "",
    element("b", marks.includes("failed") ? "bad" : "", turn.verdict),
    element("span", "marks", marks.filter((mark) => mark !== "failed").join(", ")),
    element("code", "", turn.model),
    element("code", "note", turn.request ?? turn.name),
    element("time", "", turn.time),
  );
  const made = element("details", "turn", line);
  made.addEventListener("toggle", () => made.append(account(place)), { once: true });
  return made;
}

function account(place) {
  const { notes = [], tools, last, tokens = 0, path } = turns[place];
  const list = element("dl", "");
  const add = (term, ...parts) => list.append(element("dt", "", term), element("dd", "", ...parts));
  for (const [heading, ...parts] of notes) {
    add(heading, ...parts.map((part, at) => (at % 2 ? element("code", "quote", part) : part)));
  }
  if (tools) add("calls", element("code", "", tools.join(", ")));
  if (last) add("ends with", element("code", "", last));
  const command = element("code", "command", `burstgate inspect ${path}`);
  const count = `${tokens.toLocaleString("en")} token${tokens === 1 ? "" : "s"}`;
  const packed = byId(`page-${place}`);
  if (packed) {
    const open = element("button", "open", `Show its ${count}`);
    open.addEventListener("click", () => choose({ turn: place }));
    add("tokens", open);
  } else {
    add("tokens", `This page has no room for its ${count}. The command below shows them.`);
  }
  add("command", command);
  return list;
}

async function view(place) {
  const viewer = byId("viewer");
  const packed = byId(`page-${place}`)?.textContent;
  viewer.querySelector("iframe")?.remove();
  if (!packed) return viewer.close();
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  // Without a base of its own, a frame's links would lead to this page.
  const srcdoc = `<base href="about:srcdoc">${await new Response(stream).text()}`;
  if (shown.turn !== place) return; // the reader has moved on meanwhile
  viewer.append(Object.assign(element("iframe", ""), { title: "One turn", sandbox: "", srcdoc }));
  viewer.showModal();
}

function showMore() {
  const list = byId("list");
  list.append(...matches.slice(list.children.length, list.children.length + ROWS).map(row));
  byId("more").hidden = list.children.length === matches.length;
}

function filter() {
  const picked = picks[shown.pick];
  for (const each of picks) each.ariaPressed = String(each === picked);
  if (byId("find").value !== shown.find) byId("find").value = shown.find;
  const words = shown.find.toLowerCase().split(/\s+/).filter(Boolean);
  const among = picked ? picked.dataset.turns.split(" ").map(Number) : everyTurn;
  matches = among.filter((place) => words.every((word) => searched[place].includes(word)));
  const chosen = picked?.dataset.choice;
  const count = `${matches.length.toLocaleString("en")} of ${turns.length.toLocaleString("en")}`;
  byId("count").textContent = chosen ? `${count}: ${chosen}` : count;
  byId("clear").hidden = !picked && !words.length;
  byId("list").replaceChildren();
  showMore();
  if (matches.length === 1) byId("list").firstChild.open = true;
}

function show(state) {
  const earlier = shown;
  shown = state ?? NOTHING;
  if (shown.pick !== earlier.pick || shown.find !== earlier.find) filter();
  if (shown.turn !== earlier.turn) view(shown.turn);
}

function choose(change, how = "pushState") {
  history[how]({ ...shown, ...change }, "");
  show(history.state);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".unfold")) {
    for (const folded of target.parentNode.querySelectorAll("tr")) folded.hidden = false;
    target.remove();
  }
  const button = target.closest(".pick");
  if (button) {
    choose({ pick: button === picks[shown.pick] ? null : picks.indexOf(button), find: "" });
    byId("turns").scrollIntoView();
  }
});
byId("find").oninput = ({ target }) => choose({ find: target.value }, "replaceState");
byId("to-find").onclick = (event) => {
  event.preventDefault();
  byId("find").focus();
};
byId("clear").onclick = () => choose(NOTHING);
byId("more").onclick = showMore;
byId("viewer").onclose = ({ target }) => {
  if (!target.open && shown.turn !== null) choose({ turn: null });
};
window.onpopstate = ({ state }) => show(state);
show(history.state);
