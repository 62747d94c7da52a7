// Shows results as images, players and text, each with what came back and how that differs from the request.
import { labelOf } from "./controls.js";
import { element, reveal } from "./dom.js";

const PLAYERS = { image: "img", audio: "audio", video: "video" };

export const inSeconds = (seconds) => `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;

export function clearResults(node) {
  for (const link of node.querySelectorAll("a")) URL.revokeObjectURL(link.href);
  node.replaceChildren();
}

// Adds the result to the node, and scrolls to it if it `isNew`.
export function addResult(node, result, isNew) {
  const [caption, notes] = [element("figcaption"), element("div", { className: "stack" })];
  const parts = result.items.map(partOf);
  const links = parts.flatMap(({ link }) => link ?? []);
  const footer = element("footer", {}, ...links, result.id ? element("span", {}, `id ${result.id}`) : "");
  const figure = element("figure", {}, ...parts.flatMap(({ view }) => view ?? []), caption, footer, notes);
  const describe = (media = {}) => {
    const [width, height] = [media.naturalWidth ?? media.videoWidth, media.naturalHeight ?? media.videoHeight];
    const measured = { size: width && `${width}x${height}`, duration: media.duration };
    const facts = factsOf(result, measured).filter(Boolean);
    caption.replaceChildren(...facts.flatMap((fact) => [" · ", element("span", {}, fact)]).slice(1));
    const texts = notesOn(result, measured).filter(Boolean);
    notes.replaceChildren(...texts.map((text) => element("p", { className: "note" }, text)));
    if (isNew) reveal(figure);
  };
  // The size and the length are those of the file itself, as an async endpoint states neither.
  for (const type of ["load", "loadedmetadata"]) figure.addEventListener(type, ({ target }) => describe(target), true);
  node.append(figure);
  describe();
}

function factsOf({ caption, body, frames = body.num_frames, steps, seconds, firstSound }, { size, duration }) {
  return [
    caption,
    size,
    frames && counted(frames, "frame"),
    Number.isFinite(duration) && `${inSeconds(duration)} long`,
    steps && counted(steps, "step"),
    "seed" in body && `seed ${body.seed}`,
    firstSound && `first sound after ${inSeconds(firstSound)}`,
    `took ${inSeconds(seconds)}`,
  ];
}

function notesOn({ body, shrunk, ignored, frames, isTruncated }, { size }) {
  const askedSize = body.size?.match(/\d+/g)?.join("x");
  return [
    ...shrunk.map(({ note }) => note),
    askedSize && size && askedSize !== size && `You asked for ${askedSize}, and the model made ${size}.`,
    body.num_frames && frames && body.num_frames !== frames &&
      `You asked for ${counted(body.num_frames, "frame")}, and the model made ${frames}.`,
    ignored.length && `The server ignored: ${ignored.map(labelOf).join(", ")}`,
    isTruncated && "It was cut short at the limit on tokens.",
    body.x_vector_only_mode && "The voice was cloned from the sound alone. Type what the clip says for a closer match.",
  ];
}

const counted = (count, noun) => `${count} ${noun}${Number(count) === 1 ? "" : "s"}`;

// Returns the `view` that shows an item, and the `link` that saves it.
function partOf(item) {
  if (!(item instanceof Blob)) return { view: element("p", { className: "text" }, item) };
  const [kind, format] = item.type.split(/[/;]/);
  // Anything else, SVG above all, could run as a page of this origin if it were opened.
  const isPlayable = kind in PLAYERS && !format.includes("xml");
  const src = URL.createObjectURL(isPlayable ? item : new Blob([item], { type: "application/octet-stream" }));
  const link = element("a", { href: src, download: `output.${isPlayable ? format : "bin"}` }, "Save");
  if (!isPlayable) return { link };
  return { link, view: element(PLAYERS[kind], { src, controls: true, alt: "The generated image" }) };
}
