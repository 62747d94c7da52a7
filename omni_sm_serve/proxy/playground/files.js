// Converts between files and the base64 that requests and replies hold. A File in a request stands for its contents.
export const bytesOf = (base64) => Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));

export const blobOf = (base64, type) => new Blob([bytesOf(base64)], { type });

export const inlined = (body) => withFiles(body, dataUrlOf);

// Returns a copy of the value, with each File in it replaced by `change(file, field)`.
export async function withFiles(value, change, field) {
  if (value instanceof File) return change(value, field);
  if (Array.isArray(value)) return Promise.all(value.map((item) => withFiles(item, change, field)));
  if (typeof value !== "object") return value;
  const entries = Object.entries(value).map(async ([name, item]) => [name, await withFiles(item, change, name)]);
  return Object.fromEntries(await Promise.all(entries));
}

export function filesIn(value) {
  if (value instanceof File) return [value];
  return typeof value === "object" ? Object.values(value).flatMap(filesIn) : [];
}

// Returns "image", "audio" or "video". A browser types a file by its suffix, so it calls every .webm or .mp4 a video.
export async function kindOf(file) {
  if (!file.type.startsWith("video/")) return file.type.startsWith("audio/") ? "audio" : "image";
  const video = Object.assign(document.createElement("video"), { preload: "metadata", src: URL.createObjectURL(file) });
  const kind = await new Promise((resolve) => {
    video.onloadedmetadata = () => resolve(video.videoWidth ? "video" : "audio");
    video.onerror = () => resolve("video"); // the server says what is wrong
  });
  URL.revokeObjectURL(video.src);
  return kind;
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}
