// Calls the model through the proxy, and reads its replies.
import { blobOf, inlined } from "./files.js";

// Returns the response, or throws an error that has its `status`. That is 0 if nothing answered.
export async function call(path, options) {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  const headers = { ...options?.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw Object.assign(new Error("The proxy does not answer. Is it still running?"), { status: 0 });
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const message = `${response.status}: ${reply.error?.message ?? response.statusText}`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = async (path, options) => (await call(path, options)).json();

export async function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return call(path, { method: "POST", headers, body: JSON.stringify(await inlined(body)), signal });
}

// Makes one call, and returns its `items`, which are Blobs and texts, with what the server says about them.
export async function generate(route, body, signal) {
  const response = await post(route, body, signal);
  const attributes = attributesOf(response);
  const blob = await response.blob().catch(() => {
    throw new Error("The reply broke off. Generate again.");
  });
  if (!blob.type.includes("json")) return { ...attributes, items: [blob] };
  const reply = JSON.parse(await blob.text());
  return {
    ...attributes,
    items: itemsOf(reply),
    ignored: reply.ignored_fields ?? attributes.ignored, // an async endpoint returns no attributes
    isTruncated: reply.choices?.some((choice) => choice.finish_reason === "length"),
  };
}

// Returns what a reply's custom attributes say, such as `id=5d1c;ignored=steps+voice_id;usage=images:1+steps:4`.
export function attributesOf(response) {
  const header = response.headers.get("X-Amzn-SageMaker-Custom-Attributes") ?? "";
  const stated = Object.fromEntries(header.split(/[;,]/).map((pair) => pair.trim().split("=")));
  const listed = (name) => stated[name]?.split("+").map(decodeURIComponent) ?? [];
  const usage = Object.fromEntries(listed("usage").map((count) => count.split(":")));
  return {
    id: stated.id,
    ignored: listed("ignored"),
    frames: Number(stated.num_frames ?? usage.frames) || undefined,
    steps: usage.steps,
    isTruncated: stated.truncated === "true",
  };
}

function itemsOf(reply) {
  const images = (reply.data ?? []).map((image) => blobOf(image.b64_json, `image/${reply.output_format ?? "png"}`));
  const answers = (reply.choices ?? []).flatMap(({ message }) => [
    typeof message.content === "string" && message.content,
    message.audio?.data && blobOf(message.audio.data, "audio/wav"),
  ]);
  const items = [...images, ...answers].filter(Boolean);
  return items.length ? items : [JSON.stringify(reply, null, 2)];
}
