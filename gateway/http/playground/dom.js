// Whatever a model or a person wrote reaches the page as a text node, and never as markup.

const BIDI_CONTROLS = /[\u202a-\u202e\u2066-\u2069]/g;
const PASSAGE = 2000; // characters, after which the next newline starts another passage

export const $ = (id) => document.getElementById(id);

// Bidirectional controls could make a call read as another than it is.
export function visible(text) {
  return text.replace(BIDI_CONTROLS, (control) => `\\u${control.charCodeAt(0).toString(16)}`);
}

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.map((child) => (typeof child === "string" ? visible(child) : child)));
  return node;
}

export function button(label, onclick) {
  return element("button", { type: "button", onclick }, label);
}

// Streamed text is kept in passages, so that a frame lays out only the last and not all of it.
export function extend(pre, text) {
  const last = pre.lastChild ?? pre.appendChild(element("span", {}, ""));
  const cut = last.firstChild.length > PASSAGE ? text.indexOf("\n") + 1 : 0;
  last.firstChild.appendData(visible(cut ? text.slice(0, cut) : text));
  if (cut) pre.append(element("span", {}, text.slice(cut)));
}

// Shift+Enter still starts a new line, and an input method still gets its own Enter.
export function onEnter(field, act) {
  field.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) act();
  };
}
