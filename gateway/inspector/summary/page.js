// The list of turns. Strings from tapes are set only as text, never as HTML.
const ROWS = 100;

const byId = (id) => document.getElementById(id);
const turns = JSON.parse(byId("data").textContent);
const everyTurn = [...turns.keys()];
const searched = turns.map(({ request, name, model, verdict, time, marks, tools, repairs, notes }) =>
  [request, name, model, verdict, time, marks, tools, repairs, notes].join("\n").toLowerCase(),
);
let picked = null; // the number that was clicked
let matches = [];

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
    open.addEventListener("click", () => view(packed.textContent));
    add("tokens", open);
  } else {
    add("tokens", `This page has no room for its ${count}. The command below shows them.`);
  }
  add("command", command);
  return list;
}

async function view(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  // Without a base of its own, a frame's links would lead to this page.
  const srcdoc = `<base href="about:srcdoc">${await new Response(stream).text()}`;
  const viewer = byId("viewer");
  viewer.querySelector("iframe")?.remove();
  viewer.append(Object.assign(element("iframe", ""), { title: "One turn", sandbox: "", srcdoc }));
  viewer.showModal();
}

function showMore() {
  const list = byId("list");
  list.append(...matches.slice(list.children.length, list.children.length + ROWS).map(row));
  byId("more").hidden = list.children.length === matches.length;
}

function filter() {
  const words = byId("find").value.toLowerCase().split(/\s+/).filter(Boolean);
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

function pick(button) {
  picked?.setAttribute("aria-pressed", "false");
  picked = button;
  picked?.setAttribute("aria-pressed", "true");
  byId("find").value = "";
  filter();
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".unfold")) {
    for (const folded of target.parentNode.querySelectorAll("tr")) folded.hidden = false;
    target.remove();
  }
  const button = target.closest(".pick");
  if (button) {
    pick(button === picked ? null : button);
    byId("turns").scrollIntoView();
  }
});
byId("find").addEventListener("input", filter);
byId("clear").addEventListener("click", () => pick(null));
byId("more").addEventListener("click", showMore);
filter();
