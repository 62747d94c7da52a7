// Makes a video as a job. The job lives on the server, so the page can follow it again after any fault or reload.
import { attributesOf, call, get, post } from "./api.js";

const POLL_MS = 700;
const LONGEST_PAUSE_MS = 5000;
const ANSWER_MS = 15_000;
const DELETE_ATTEMPTS = 3;
// A reply that breaks off has no status. The engine answers 409 while it ends a render.
const TRANSIENT = [undefined, 0, 408, 409, 429, 502, 503, 504];
const UNKNOWN_JOB =
  "The server no longer has this job. It has expired or was deleted, the server has restarted, " +
  "or the endpoint has several instances and no store.";

const pathOf = (job) => `/v1/videos/${encodeURIComponent(job.id)}`;

// Returns the new job. This call cannot be aborted, as only the job's id can stop the job.
export async function createJob(body) {
  const response = await post("/v1/videos", body);
  return { ...attributesOf(response), id: (await response.json()).id };
}

// Waits for the job's video, through any number of transient faults. An error has `isFinal` if no video can come.
export async function followJob(job, signal, onState) {
  let failures = 0;
  for (;;) {
    try {
      const video = await get(pathOf(job), { signal: AbortSignal.any([signal, AbortSignal.timeout(ANSWER_MS)]) });
      if (video.status === "failed") throw Object.assign(new Error(video.error?.message), { status: 500 });
      if (video.status === "completed") {
        onState("Downloading", 100);
        const blob = await (await call(`${pathOf(job)}/content`, { signal })).blob();
        return { ...job, items: [blob], secondsOnServer: video.completed_at - video.created_at };
      }
      failures = 0;
      onState(video.status === "queued" ? "Queued" : "Generating", video.progress);
    } catch (error) {
      signal.throwIfAborted();
      if (!TRANSIENT.includes(error.status)) throw explained(error);
      failures += 1;
      onState(`${error.status ? `The server answered ${error.status}` : "No answer"}. Asking again`);
    }
    await pause(failures, signal);
  }
}

// Deletes the job, which ends its render.
export async function deleteJob(job) {
  for (let attempt = 1; ; attempt++) {
    try {
      return await call(pathOf(job), { method: "DELETE", signal: AbortSignal.timeout(ANSWER_MS) });
    } catch (error) {
      if (error.status === 404) return;
      if (!TRANSIENT.includes(error.status) || attempt === DELETE_ATTEMPTS) throw error;
    }
    await pause(0);
  }
}

function explained({ status, message }) {
  if ([401, 403].includes(status)) return new Error(`${message}\nThe job is kept. Reload the page to follow it again.`);
  return Object.assign(new Error(status === 404 ? UNKNOWN_JOB : `The job failed. ${message}`), { isFinal: true });
}

// Waits longer after each failure. An abort ends the wait, and the next call then throws.
function pause(failures, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, Math.min(POLL_MS * 1.5 ** failures, LONGEST_PAUSE_MS));
    if (signal) signal.onabort = resolve;
  });
}
