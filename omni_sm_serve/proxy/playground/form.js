// Builds a task's form, and the requests that it describes.
import { controlFor, tickBox, valuesOf } from "./controls.js";
import { change, element } from "./dom.js";
import { kindOf } from "./files.js";
import { remember } from "./storage.js";
import { CHAT, SPEECH } from "./tasks.js";
import { VoicePicker } from "./voices.js";

export class RequestForm {
  #task;
  #inputs = {};
  #voices;
  #adapters;
  #compare = tickBox("Compare with the base model, same seed");
  #stream;

  constructor(task, adapters, upstream) {
    this.#task = task;
    const names = task.fields.flatMap((name) => (name === "messages" ? [name, "attachments"] : [name]));
    this.nodes = names.map((name) => {
      if (name === "voice") return (this.#voices = new VoicePicker(task, upstream)).node;
      const { input, node } = controlFor(name);
      this.#inputs[name] = input;
      return node;
    });
    this.#adapters = "lora" in task.schema ? adapters.map((name) => adapterRow(name, task.route !== CHAT)) : [];
    if (this.#adapters.length) this.nodes.push(this.#adapterBox());
    if (task.route === SPEECH && !upstream.is_async) {
      this.#stream = tickBox("Stream it, and play it as it arrives", true);
      this.nodes.push(this.#stream.node);
    }
  }

  // Lists the voices, and fills the form as it was before the reload.
  async load(storage) {
    await this.#voices?.load();
    const inputs = [
      ...Object.entries({ ...this.#inputs, ...this.#voices?.inputs }),
      ...this.#adapters.flatMap(({ name, tick, scale }) => [[`scale ${name}`, scale], [`tick ${name}`, tick]]),
      ["compare", this.#compare.input],
      ["stream", this.#stream?.input],
    ];
    // The order matters, as a scale ticks its adapter.
    for (const [name, input] of inputs) if (input) await remember(input, `input ${name}`, storage);
  }

  // Points out the first input that is wrong, and returns whether there is none. An unused scale does not count.
  reportValidity() {
    const used = [...Object.values(this.#inputs), ...this.#chosen.map((row) => row.scale)];
    return used.every((input) => !input || input.reportValidity());
  }

  // Returns the requests to send, with captions. A comparison adds one for the base model, with the same seed.
  async requests() {
    const request = { caption: "", body: await this.#body(), isStreamed: this.#stream?.input.checked };
    const chosen = this.#chosen;
    if (!chosen.length) return [request];
    const lora = chosen.map(({ name, scale }) => (scale ? { name, scale: scale.valueAsNumber } : name));
    const caption = chosen.map(({ name, scale }) => (scale ? `${name} at ${scale.value}` : name)).join(" + ");
    // Naming none would give the default adapter, if there is one.
    const off = this.#task.route === CHAT ? {} : { lora: { name: chosen[0].name, scale: 0 } };
    const base = { ...request, caption: "Base model", body: { ...request.body, ...off } };
    const asked = { ...request, caption, body: { ...request.body, lora: lora.length > 1 ? lora : lora[0] } };
    return this.#compare.input.checked ? [asked, base] : [asked];
  }

  get #chosen() {
    return this.#adapters.filter((row) => row.tick.checked);
  }

  async #body() {
    const { attachments = [], ...body } = { ...valuesOf(this.#inputs), ...this.#voices?.fields() };
    for (const [name, field] of Object.entries(this.#task.schema)) if ("const" in field) body[name] = field.const;
    body.messages &&= [{ role: "user", content: await contentOf(body.messages, [attachments].flat()) }];
    // The proxy's default is MP3, and the shown code's would be WAV.
    if (this.#task.route === SPEECH) body.response_format = "wav";
    // The server does not say which seed it drew.
    if (this.#inputs.seed) body.seed ??= Math.floor(Math.random() * 1e6);
    return body;
  }

  #adapterBox() {
    this.#compare.input.onchange = ({ target }) => {
      if (target.checked && !this.#chosen.length) change(this.#adapters[0].tick, { checked: true });
    };
    const rows = element("div", { className: "adapters" }, ...this.#adapters.map((row) => row.node));
    return element("fieldset", { className: "wide" }, element("legend", {}, "Adapters"), rows, this.#compare.node);
  }
}

function adapterRow(name, hasScale) {
  const { input: tick, node } = tickBox(name);
  const ariaLabel = `Scale of ${name}`;
  const scale = hasScale && element("input", { type: "number", step: "any", value: 1, required: true, ariaLabel });
  if (scale) scale.oninput = () => scale.value && change(tick, { checked: true });
  return { name, tick, scale, node: element("div", { className: "adapter" }, node, scale || "") };
}

async function contentOf(text, files) {
  const parts = files.map(async (file) => {
    const type = `${await kindOf(file)}_url`;
    return { type, [type]: { url: file } };
  });
  return parts.length ? [...(await Promise.all(parts)), { type: "text", text }] : text;
}
