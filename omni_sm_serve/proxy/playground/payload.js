// Makes a request fit SageMaker's payload limit by shrinking its images, as a phone's photo is often over it.
import { filesIn, withFiles } from "./files.js";

const REALTIME_BYTES = 6 * 2 ** 20;
const ASYNC_INLINE_BYTES = 128_000;
const LONGEST_SIDES = [3072, 2048, 1536, 1024, 768, 512, 384, 256];
// The shown code shrinks with another encoder, whose files may be somewhat larger.
const HEADROOM = 0.8;
// The server counts a brightness from 250 as white, and green alone is then over this.
const WHITE = 240;
export const JPEG_QUALITY = 90;

// Returns the `body` to send, and what was `shrunk` in it. Throws if it cannot fit.
export async function fitted(body, upstream) {
  const limit = limitOf(upstream);
  if (sizeOf(body) <= limit) return { body, shrunk: [] };
  for (const side of LONGEST_SIDES) {
    const shrunk = [];
    const smaller = await withFiles(body, async (file, field) => {
      const copy = file.size > limit / 50 && (await scaled(file, side, field === "mask_image"));
      if (!copy || copy.blob.size >= file.size) return file;
      const { name } = file;
      shrunk.push({ name, width: copy.width, height: copy.height, note: noteOn(file, copy, limit) });
      return new File([copy.blob], name, { type: copy.blob.type });
    });
    const room = side === LONGEST_SIDES.at(-1) ? limit : HEADROOM * limit;
    if (sizeOf(smaller) <= room) return { body: smaller, shrunk };
  }
  const [largest] = filesIn(body).sort((a, b) => b.size - a.size);
  throw new Error(
    `The request comes to ${amount(sizeOf(body))}, and this endpoint takes ${amount(limit)}.` +
      (largest ? ` Choose a smaller file than ${largest.name}, which grows by a third on the way.` : "") +
      (upstream.is_async ? " A proxy with --s3-input can send more." : ""),
  );
}

function limitOf(upstream) {
  if (upstream.isContainer || upstream.s3_input) return Infinity;
  return upstream.is_async ? ASYNC_INLINE_BYTES : REALTIME_BYTES;
}

function sizeOf(body) {
  const dataUrls = filesIn(body).map((file) => 4 * Math.ceil(file.size / 3) + file.type.length + 40);
  // A stream adds a field, and the proxy may add another.
  return dataUrls.reduce((sum, size) => sum + size, new Blob([JSON.stringify(body)]).size + 100);
}

// Returns an upright copy with no side over `side`, or null if the browser cannot make a true one.
async function scaled(file, side, isMask) {
  const image = file.type !== "image/gif" && (await createImageBitmap(file).catch(() => null));
  if (!image) return null;
  const factor = Math.min(1, side / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((length) => Math.max(1, Math.round(length * factor)));
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, width, height);
  image.close();
  // A canvas blackens what is transparent, and a white mask with a hole would then be read as strokes.
  if (isMask && hasAlpha(context) && showsOnlyWhite(context)) return null;
  const type = isMask || (file.type !== "image/jpeg" && hasAlpha(context)) ? "image/png" : "image/jpeg";
  return { width, height, blob: await context.canvas.convertToBlob({ type, quality: JPEG_QUALITY / 100 }) };
}

function hasAlpha(context) {
  const { data } = context.getImageData(0, 0, context.canvas.width, context.canvas.height);
  for (let index = 3; index < data.length; index += 4) if (data[index] < 255) return true;
  return false;
}

function showsOnlyWhite(context) {
  const { data } = context.getImageData(0, 0, context.canvas.width, context.canvas.height);
  for (let index = 0; index < data.length; index += 4) {
    if (data[index + 3] >= 128 && data[index + 1] < WHITE) return false;
  }
  return true;
}

function noteOn(file, { width, height, blob }, limit) {
  const change = `from ${amount(file.size)} to ${amount(blob.size)} at ${width}x${height}`;
  return `${file.name} was shrunk ${change}, so that the request fits the endpoint's ${amount(limit)}.`;
}

const amount = (bytes) => (bytes < 1e6 ? `${Math.round(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
