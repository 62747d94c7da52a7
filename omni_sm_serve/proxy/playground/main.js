import { generate, get } from "./api.js";
import { boto3Code } from "./code.js";
import { element, show } from "./dom.js";
import { RequestForm } from "./form.js";
import { addResult, clearResults } from "./results.js";
import { tasksOf } from "./tasks.js";

const byId = (id) => document.getElementById(id);
const secondsSince = (began) => `${((performance.now() - began) / 1000).toFixed(1)} s`;

async function start() {
  const upstream = await get("/playground/upstream.json");
  show("about", `${upstream.target} · asking the model what it does…`);
  const [schema, models] = await Promise.all([get("/openapi.json"), get("/v1/models")]);
  const tasks = tasksOf(schema);
  if (!tasks.length) throw new Error("This model has none of the routes that the playground knows.");
  const voices = tasks.some((task) => task.fields.includes("voice")) ? await voiceNames() : [];
  const adapters = models.data.filter((card) => card.parent).map((card) => card.id);
  show("about", `${upstream.target} · ${models.data.find((card) => !card.parent)?.id ?? ""}`);
  const buttons = tasks.map((task) => {
    const form = new RequestForm(task, voices, adapters);
    const button = element("button", { type: "button", onclick: () => choose(button, form, upstream) }, task.title);
    return button;
  });
  byId("tasks").append(...buttons);
  buttons[0].click();
}

async function voiceNames() {
  try {
    return (await get("/v1/audio/voices?limit=1000")).voices;
  } catch (error) {
    show("error", `The voices could not be listed. ${error.message}`);
    return [];
  }
}

function choose(button, form, upstream) {
  for (const other of byId("tasks").children) other.ariaPressed = other === button;
  byId("controls").replaceChildren(...form.nodes);
  byId("form").hidden = false;
  byId("form").onsubmit = (event) => {
    event.preventDefault();
    run(form.task.route, form.requests(), upstream);
  };
}

async function run(route, requests, upstream) {
  const stopping = new AbortController();
  byId("stop").onclick = () => stopping.abort();
  byId("code").hidden = false;
  byId("code").querySelector("pre").textContent = boto3Code(route, requests[0].body, upstream);
  show("error", "");
  show("ignored", "");
  clearResults();
  setBusy(true);
  try {
    for (const request of requests) await send(route, request, !upstream.is_async, stopping.signal);
  } catch (error) {
    show("error", error.name === "AbortError" ? "Stopped." : error.message);
  } finally {
    setBusy(false);
  }
}

async function send(route, { caption, body }, asJob, signal) {
  const began = performance.now();
  const bar = byId("working").querySelector("progress");
  let state = "Generating";
  const onProgress = (name, percent) => {
    state = percent ? `${name}, ${percent}%` : name;
    if (percent) bar.value = percent;
  };
  bar.removeAttribute("value");
  const clock = setInterval(() => show("state", `${state}, ${secondsSince(began)}`), 100);
  try {
    const { items, ignored } = await generate(route, body, { asJob, signal, onProgress });
    addResult(items, [caption, "seed" in body && `seed ${body.seed}`, secondsSince(began)].filter(Boolean).join(" · "));
    if (ignored.length) show("ignored", `The server ignored: ${ignored.join(", ")}`);
  } finally {
    clearInterval(clock);
  }
}

function setBusy(isBusy) {
  byId("generate").disabled = isBusy;
  byId("working").hidden = !isBusy;
  show("state", "");
}

start().catch((error) => {
  show("about", "");
  show("error", `${error.message}\nReload the page to try again.`);
});
