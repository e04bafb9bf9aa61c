// The images that wait to go with the next message. Each is a `name` and a data `url`.
// In the conversation, one that a reload has lost has no `url`.

import { $, button, element, visible } from "./dom.js";
import { chosenModel } from "./models.js";
import { showSettings } from "./settings.js";

const SIGNATURES = {
  png: /^\x89PNG/,
  jpeg: /^\xff\xd8\xff/,
  webp: /^RIFF.{4}WEBP/s,
  gif: /^GIF8/,
  bmp: /^BM/,
};
const LARGEST_MIB = 20; // the gateway's limit
const LOST = "was too large to keep over the reload";

let waiting = [];
let refused = []; // a sentence for each of the latest files that was not attached
let reading = Promise.resolve(); // files are read one after another, so that they keep their order

export const imagesRead = () => reading;
export const waitingImages = () => waiting;

export function takeImages() {
  const taken = waiting;
  setImages([]);
  return taken;
}

export function returnImages(images) {
  const lost = images.filter(({ url }) => !url).map(({ name }) => `${name} ${LOST}.`);
  setImages([...images.filter(({ url }) => url), ...waiting], lost);
}

export function thumbnail({ name, url }) {
  if (!url) return element("figure", {}, element("figcaption", {}, `${name} ${LOST}.`));
  const image = element("img", { src: url, alt: visible(name), title: visible(name) });
  return element("figure", {}, image, element("figcaption", {}));
}

// How many of a request's images the model is not shown. They are the oldest, which the gateway
// leaves out in batches (gateway/models/attachments.py), but never the `fresh` ones just sent.
export function countWithheld(count, fresh) {
  const { pictures } = chosenModel();
  if (!(count > pictures)) return 0;
  const batch = Math.max(Math.floor(pictures / 2), 1);
  return Math.min(Math.ceil((count - pictures) / batch) * batch, count - fresh);
}

export function markWithheld(withheld) {
  const captions = $("log").querySelectorAll("article:has(> .left-out[hidden]) img + figcaption");
  captions.forEach((caption, n) => {
    caption.textContent = n < withheld ? "not shown to the model in the latest turn" : "";
  });
}

// Why the chosen model cannot be shown so many images, if it cannot.
export function blindness(count = waiting.length) {
  const { name, pictures, replay } = chosenModel();
  if (!(count > pictures)) return "";
  if (replay) return "A replay cannot see images.";
  if (!pictures) return `${name} cannot see images.`;
  return `${name} can see only ${pictures === 1 ? "one image" : `${pictures} images`} at once.`;
}

function setImages(images, refusals = []) {
  [waiting, refused] = [images, refusals];
  $("images").replaceChildren(...images.map(preview));
  showTrouble();
}

function showTrouble() {
  const blind = blindness() && `${blindness()} Remove what you attached, or choose another model.`;
  $("trouble").textContent = visible([...refused, blind].join("\n").trim());
}

function preview(image) {
  const remove = button("×", () => {
    setImages(waiting.filter((each) => each !== image));
    $("attach").focus();
  });
  remove.ariaLabel = visible(`Remove ${image.name}`);
  return element("li", {}, thumbnail(image), remove);
}

// A file's name may lie about its type, so its first bytes decide, as they do in the gateway.
async function readImage(file) {
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer()));
  const type = Object.keys(SIGNATURES).find((each) => SIGNATURES[each].test(start));
  if (!type) return { refusal: "is not a PNG, JPEG, WebP, GIF or BMP image" };
  if (file.size > LARGEST_MIB << 20) return { refusal: `is larger than ${LARGEST_MIB} MiB` };
  (await createImageBitmap(file)).close();
  const reader = new FileReader();
  reader.readAsDataURL(file.slice(0, file.size, `image/${type}`));
  await new Promise((onload, onerror) => Object.assign(reader, { onload, onerror }));
  return { url: reader.result };
}

function attach([...files]) {
  reading = reading.then(async () => {
    const [read, refusals] = [[], []];
    for (const file of files) {
      const unreadable = () => ({ refusal: "is damaged, or cannot be read" });
      const { url, refusal } = await readImage(file).catch(unreadable);
      if (url) read.push({ name: file.name, url });
      else refusals.push(`${file.name} ${refusal}, so it is not attached.`);
    }
    setImages([...waiting, ...read], refusals);
  });
  showSettings(false);
}

$("attach").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // or the same file could not be chosen again
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Text that is copied from a spreadsheet or a document comes with an image of itself.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
};
// Accept a drop anywhere on the page, or the browser would leave the page to show the file.
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("composer").classList.toggle("target", event.type === "dragover");
  if (event.type === "drop") attach(event.dataTransfer.files);
};
$("model").addEventListener("chosen", showTrouble);
