// Builds a task's controls, and the request that they describe. A File in the request stands for that file's contents.
import { element } from "./dom.js";
import { CHAT } from "./tasks.js";

const text = (placeholder = "") => ({ type: "text", placeholder });
const whole = (min) => ({ type: "number", min, step: 1, placeholder: "default" });
const decimal = { type: "number", min: 0, step: "any", placeholder: "default" };
const file = (accept) => ({ type: "file", accept });

const CONTROLS = {
  prompt: ["Prompt"],
  input: ["Text"],
  messages: ["Message"],
  negative_prompt: ["Negative prompt", text(), "wide"],
  instructions: ["Instructions", text("A calm, low voice"), "wide"],
  ref_text: ["What the clip says", text(), "wide"],
  language: ["Language", text("default")],
  size: ["Size", text("such as 512x512")],
  num_inference_steps: ["Steps", whole(1)],
  num_frames: ["Frames", whole(1)],
  fps: ["Frames a second", whole(1)],
  max_tokens: ["Most tokens", whole(1)],
  max_new_tokens: ["Most tokens", whole(1)],
  seed: ["Seed", { ...whole(0), max: Number.MAX_SAFE_INTEGER, placeholder: "random" }],
  guidance_scale: ["Guidance", decimal],
  audio_length: ["Seconds", decimal],
  speed: ["Speed", decimal],
  temperature: ["Temperature", decimal],
  image: ["Image to edit", { ...file("image/*"), multiple: true, required: true }, "wide"],
  mask_image: ["Mask", file("image/*"), "wide"],
  input_reference: ["Image to start from", file("image/*,video/*"), "wide"],
  ref_audio: ["Clip to clone, 1 to 30 s", file("audio/*"), "wide"],
  attachments: ["Attachments", { ...file("image/*,audio/*,video/*"), multiple: true }, "wide"],
};

export class RequestForm {
  constructor(task, voices, adapters) {
    this.task = task;
    const names = task.fields.flatMap((name) => (name === "messages" ? [name, "attachments"] : [name]));
    const shown = names.filter((name) => name !== "voice" || voices.length);
    this.inputs = Object.fromEntries(shown.map((name) => [name, inputFor(name, voices)]));
    this.nodes = shown.map((name) => labelled(name, this.inputs[name]));
    this.adapters = "lora" in task.schema ? adapters.map((name) => adapterRow(name, task.route !== CHAT)) : [];
    this.compare = element("input", { type: "checkbox" });
    this.compare.onchange = () => {
      if (this.compare.checked && !this.adapters.some((row) => row.tick.checked)) this.adapters[0].tick.checked = true;
    };
    if (this.adapters.length) this.nodes.push(this.#adapterBox());
  }

  // Returns the requests to send, with captions. A comparison adds one for the base model, with the same seed.
  requests() {
    const body = this.#body();
    const chosen = this.adapters.filter((row) => row.tick.checked);
    if (!chosen.length) return [{ caption: "", body }];
    const lora = chosen.map(({ name, scale }) => (scale ? { name, scale: scale.valueAsNumber } : name));
    const caption = chosen.map(({ name, scale }) => (scale ? `${name} at ${scale.value}` : name)).join(" + ");
    // Naming none would give the default adapter, if there is one.
    const off = this.task.route === CHAT ? {} : { lora: { name: chosen[0].name, scale: 0 } };
    const base = { caption: "Base model", body: { ...body, ...off } };
    const asked = { caption, body: { ...body, lora: lora.length > 1 ? lora : lora[0] } };
    return this.compare.checked ? [asked, base] : [asked];
  }

  #body() {
    const given = Object.entries(this.inputs).filter(([, input]) => input.value !== "");
    const fixed = Object.entries(this.task.schema).filter(([, field]) => "const" in field);
    const { attachments = [], ...body } = Object.fromEntries([
      ...given.map(([name, input]) => [name, valueOf(input)]),
      ...fixed.map(([name, field]) => [name, field.const]),
    ]);
    if (body.messages) body.messages = [{ role: "user", content: contentOf(body.messages, [attachments].flat()) }];
    // Ask for WAV, which the boto3 code gets. The proxy's default is MP3.
    if (this.task.route === "/v1/audio/speech") body.response_format = "wav";
    if (this.inputs.seed) body.seed ??= Math.floor(Math.random() * 1e6);
    return body;
  }

  #adapterBox() {
    return element(
      "fieldset",
      {},
      element("legend", {}, "Adapters"),
      element("div", { className: "adapters" }, ...this.adapters.map((row) => row.node)),
      element("label", { className: "tick" }, this.compare, "Compare with the base model, same seed"),
    );
  }
}

function inputFor(name, voices) {
  if (name === "voice") return element("select", {}, ...voices.map((value) => element("option", { value }, value)));
  const properties = CONTROLS[name][1];
  return properties ? element("input", properties) : element("textarea", { rows: 3, required: true });
}

function labelled(name, input) {
  const [title, properties, width] = CONTROLS[name] ?? ["Voice", {}];
  return element("label", { className: properties ? (width ?? "") : "wide" }, title, input);
}

function adapterRow(name, hasScale) {
  const tick = element("input", { type: "checkbox" });
  const ariaLabel = `Scale of ${name}`;
  const scale = hasScale && element("input", { type: "number", step: "any", value: 1, required: true, ariaLabel });
  if (scale) scale.oninput = () => (tick.checked = true);
  const label = element("label", { className: "tick" }, tick, name);
  return { name, tick, scale, node: element("div", { className: "adapter" }, label, scale || "") };
}

function valueOf(input) {
  if (input.type === "file") return input.files.length > 1 ? [...input.files] : input.files[0];
  return input.type === "number" ? input.valueAsNumber : input.value;
}

function contentOf(text, files) {
  const parts = files.map((file) => {
    const type = `${file.type.match(/^(audio|video)/)?.[0] ?? "image"}_url`;
    return { type, [type]: { url: file } };
  });
  return parts.length ? [...parts, { type: "text", text }] : text;
}
