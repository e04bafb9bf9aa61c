// Keeps the conversation in sessionStorage, which only this tab and origin can read.
//
// A browser allows some 5 MB there. So the text is stored first, and then each image that still
// fits, the latest first.

import { $ } from "./dom.js";

const SESSION = "burstgate.playground.session";

// The session, with `change` applied to each image. Only a draft has images.
function withImages({ records, draft, typed }, change) {
  const changed = (each) => each && { ...each, images: each.images.map(change) };
  const turns = records.map((record) => ({ ...record, draft: changed(record.draft) }));
  return { records: turns, draft: changed(draft), typed };
}

export function saveSession(session) {
  const numbers = new Map(); // by URL, so that an image which is sent again is stored once
  const text = JSON.stringify(
    withImages(session, ({ name, url }) => {
      if (url && !numbers.has(url)) numbers.set(url, numbers.size);
      return { name, number: numbers.get(url) };
    }),
  );
  forgetSession();
  if (!store(SESSION, text)) {
    const loses = session.records.length > 0;
    $("unsaved").textContent = loses ? "This chat cannot be stored, so a reload will lose it." : "";
    return;
  }
  const lost = [...numbers].reverse().filter(([url, n]) => !store(`${SESSION}.${n}`, url)).length;
  const some = lost === 1 ? "one image" : `${lost} images`;
  $("unsaved").textContent = lost ? `Storage is full. A reload will keep all but ${some}.` : "";
}

// Null if there is none. Throws if it is damaged.
export function loadSession() {
  const session = JSON.parse(fetchStored(SESSION));
  const whole = ({ name, number }) => ({ name, url: fetchStored(`${SESSION}.${number}`) });
  return session && withImages(session, whole);
}

function store(key, value) {
  try {
    sessionStorage.setItem(key, value);
    return true;
  } catch {
    return false; // it is full, or the browser forbids storage
  }
}

function fetchStored(key) {
  try {
    return sessionStorage.getItem(key);
  } catch {
    return null;
  }
}

function forgetSession() {
  try {
    const ours = Object.keys(sessionStorage).filter((key) => key.startsWith(SESSION));
    for (const key of ours) sessionStorage.removeItem(key);
  } catch {
    // `store` will fail too, and say so.
  }
}
