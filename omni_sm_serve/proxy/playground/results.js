// Shows the results as images, players and text.
import { element } from "./dom.js";

const PLAYERS = { image: "img", audio: "audio", video: "video" };
const results = document.getElementById("results");

export function clearResults() {
  for (const link of results.querySelectorAll("a")) URL.revokeObjectURL(link.href);
  results.replaceChildren();
}

export function addResult(items, caption) {
  const nodes = items.flatMap((item) => (item instanceof Blob ? media(item) : element("p", { className: "text" }, item)));
  results.append(element("figure", {}, element("figcaption", {}, caption), ...nodes));
}

function media(blob) {
  const [kind, format] = blob.type.split(/[/;]/);
  // Anything else, SVG above all, could run as a page of this origin if it were opened.
  const isPlayable = kind in PLAYERS && !format.includes("xml");
  const src = URL.createObjectURL(isPlayable ? blob : new Blob([blob], { type: "application/octet-stream" }));
  const link = element("a", { href: src, download: `output.${isPlayable ? format : "bin"}` }, "Save");
  return isPlayable ? [element(PLAYERS[kind], { src, controls: true, alt: "The generated image" }), link] : [link];
}
