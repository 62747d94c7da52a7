// Calls the model through the proxy. A result is a list of Blobs and texts, with the fields that the server ignored.
import { VIDEO } from "./tasks.js";

const POLL_MS = 700;
const FAILED_POLLS = 30;

async function call(path, options) {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  const headers = { ...options?.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The proxy does not answer. Is it still running?");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const message = `${response.status}: ${reply.error?.message ?? response.statusText}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = async (path, options) => (await call(path, options)).json();

export async function generate(route, body, { asJob, signal, onProgress }) {
  const isJob = asJob && route === VIDEO;
  const request = { method: "POST", headers: { "Content-Type": "application/json" } };
  request.body = JSON.stringify(await inlined(body));
  // A job is stopped by deleting it, which takes its id.
  const response = await call(isJob ? "/v1/videos" : route, isJob ? request : { ...request, signal });
  const attributes = response.headers.get("X-Amzn-SageMaker-Custom-Attributes") ?? "";
  const ignored = attributes.match(/(?:^|,)ignored=([^,]*)/)?.[1].split("+").map(decodeURIComponent) ?? [];
  const items = isJob ? [await videoOf(await response.json(), signal, onProgress)] : await itemsOf(response);
  return { items, ignored };
}

async function videoOf(job, signal, onProgress) {
  const path = `/v1/videos/${encodeURIComponent(job.id)}`;
  let failures = 0;
  while (job.status !== "completed") {
    if (job.status === "failed") throw new Error(`The job failed: ${job.error?.message}`);
    onProgress(job.status === "queued" ? "Queued" : "Generating", job.progress);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (signal.aborted) await call(path, { method: "DELETE" });
    signal.throwIfAborted();
    try {
      [job, failures] = [await get(path), 0];
    } catch (error) {
      if (![429, 502, 503, 504].includes(error.status) || ++failures > FAILED_POLLS) throw error;
    }
  }
  return (await call(`${path}/content`, { signal })).blob();
}

async function itemsOf(response) {
  if (!response.headers.get("Content-Type")?.includes("json")) return [await response.blob()];
  const reply = await response.json();
  const images = (reply.data ?? []).map((image) => blobOf(image.b64_json, `image/${reply.output_format ?? "png"}`));
  const answers = (reply.choices ?? []).flatMap(({ message }) => [
    typeof message.content === "string" && message.content,
    message.audio?.data && blobOf(message.audio.data, "audio/wav"),
  ]);
  const items = [...images, ...answers].filter(Boolean);
  return items.length ? items : [JSON.stringify(reply, null, 2)];
}

const blobOf = (base64, type) => new Blob([Uint8Array.from(atob(base64), (char) => char.charCodeAt(0))], { type });

async function inlined(value) {
  if (value instanceof File) return dataUrlOf(value);
  if (Array.isArray(value)) return Promise.all(value.map(inlined));
  if (typeof value !== "object") return value;
  const values = await inlined(Object.values(value));
  return Object.fromEntries(Object.keys(value).map((name, index) => [name, values[index]]));
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}
