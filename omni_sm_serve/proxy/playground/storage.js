// Keeps the form, the open job and the last result over a reload. It uses IndexedDB, which can hold files.
import { change } from "./dom.js";

const STORE = "values";

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

// Returns `get` and `set` for the values under `prefix`. Where the browser allows no storage, they keep nothing.
export async function openStorage(...prefix) {
  const keyOf = (name) => JSON.stringify([...prefix, name]);
  try {
    const opening = indexedDB.open("omni-sm-serve");
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    const database = await done(opening);
    const store = (mode) => database.transaction(STORE, mode).objectStore(STORE);
    return {
      get: (name) => done(store("readonly").get(keyOf(name))).catch(() => undefined),
      set: (name, value) =>
        new Promise((resolve) => {
          const { transaction } = store("readwrite").put(value, keyOf(name));
          transaction.oncomplete = transaction.onabort = resolve;
          transaction.commit();
        }),
    };
  } catch {
    return { get: async () => undefined, set: async () => {} };
  }
}

// Gives the input its stored value, and stores each change.
export async function remember(input, name, storage) {
  const property = { checkbox: "checked", file: "files" }[input.type] ?? "value";
  const stored = await storage.get(name);
  if (stored !== undefined) change(input, { [property]: property === "files" ? fileListOf(stored) : stored });
  input.addEventListener("input", () => storage.set(name, property === "files" ? [...input.files] : input[property]));
}

function fileListOf(files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  return transfer.files;
}
