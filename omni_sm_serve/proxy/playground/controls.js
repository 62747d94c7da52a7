// Defines the control for each field of a request.
import { button, change, element } from "./dom.js";

const text = (placeholder = "") => ({ type: "text", placeholder });
const whole = (min) => ({ type: "number", min, step: 1, placeholder: "default" });
const decimal = { type: "number", min: 0, step: "any", placeholder: "default" };
const file = (accept) => ({ type: "file", accept });

const CONTROLS = {
  prompt: ["Prompt"],
  input: ["Text"],
  messages: ["Message"],
  negative_prompt: ["Negative prompt", text(), "wide"],
  instructions: ["Instructions", text("such as: a calm, low voice"), "wide"],
  ref_text: ["What the clip says", text("optional, for a closer match"), "wide"],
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
  ref_audio: ["Clip to clone, 1 to 30 s", file("audio/*,.webm"), "wide"],
  attachments: ["Attachments", { ...file("image/*,audio/*,video/*"), multiple: true }, "wide"],
  name: ["Name", text()],
  consent: ["Speaker's consent", text("such as form 17")],
};

export const labelOf = (name) => (Object.hasOwn(CONTROLS, name) ? CONTROLS[name][0] : name);

// Returns a message of the server's with the page's labels in place of field names. Plain words stay as they are.
export function inPageWords(message) {
  return message.replace(/'?\b([a-z]+(?:_[a-z]+)+)\b'?/g, (found, word) => {
    const name = word === "audio_sample" ? "ref_audio" : word;
    return name in CONTROLS ? `“${labelOf(name).split(",")[0]}”` : found;
  });
}

// Returns the field's `input`, and the `node` that shows it with its label.
export function controlFor(name) {
  const [title, properties, width = ""] = CONTROLS[name];
  const input = properties ? element("input", properties) : element("textarea", { rows: 3, required: true });
  const label = element("label", { className: properties ? width : "wide" }, title, input);
  return { input, node: input.type === "file" ? removable(input, label, title) : label };
}

export function tickBox(title, checked = false) {
  const input = element("input", { type: "checkbox", checked });
  return { input, node: element("label", { className: "tick wide" }, input, title) };
}

// Returns the values of the inputs that have one.
export function valuesOf(inputs) {
  const given = Object.entries(inputs).filter(([, input]) => input.value !== "");
  return Object.fromEntries(given.map(([name, input]) => [name, valueOf(input)]));
}

function valueOf(input) {
  if (input.type === "file") return input.files.length > 1 ? [...input.files] : input.files[0];
  return input.type === "number" ? input.valueAsNumber : input.value;
}

function removable(input, label, title) {
  const remove = button("Remove", { hidden: true, title: `Remove the file from “${title}”` });
  remove.onclick = () => {
    input.focus();
    change(input, { value: "" });
  };
  input.oninput = () => (remove.hidden = !input.files.length);
  return element("div", { className: "with-button wide" }, label, remove);
}
