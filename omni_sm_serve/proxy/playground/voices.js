// Lets the user choose a voice, clone one from a clip, and save or delete such a voice.
// The clip is one of the choices, so that it can never overrule another.
import { call, get, post } from "./api.js";
import { controlFor, inPageWords, valuesOf } from "./controls.js";
import { button, change, element, reveal, show } from "./dom.js";
import { fitted } from "./payload.js";
import { VOICES } from "./tasks.js";

// No voice's name has a slash.
const [CLIP, DEFAULT] = ["/clip", "/default"];

export class VoicePicker {
  #select = element("select", { oninput: () => this.#showChoice() });
  #delete = button("Delete", { title: "Delete this voice", onclick: () => this.#attempt(() => this.#deleteVoice()) });
  #message = element("p", { role: "status", hidden: true });
  #uploaded = [];
  #needsClip = false;
  #isBusy = false;
  #task;
  #upstream;
  #clipBox;

  constructor(task, upstream) {
    [this.#task, this.#upstream] = [task, upstream];
    const [clip, words, name, consent] = ["ref_audio", "ref_text", "name", "consent"].map(controlFor);
    if (this.#needsWords) words.input.placeholder = "word for word";
    this.inputs = {
      voice: this.#select,
      ref_audio: clip.input,
      ref_text: words.input,
      name: name.input,
      consent: consent.input,
    };
    const save = button("Save the voice", { className: "wide", onclick: () => this.#attempt(() => this.#saveVoice()) });
    const fields = element("div", { className: "fields" }, name.node, consent.node, save);
    fields.onkeydown = (event) => {
      if (event.key !== "Enter" || event.target === save) return;
      event.preventDefault(); // it would generate
      save.click();
    };
    const saving = element("details", {}, element("summary", {}, "Keep it as a voice"), fields);
    saving.hidden = !task.savesVoices;
    this.#clipBox = element("fieldset", {}, clip.node, words.node, saving);
    const label = element("label", {}, "Voice", this.#select);
    const choice = element("div", { className: "with-button" }, label, this.#delete);
    this.node = element("div", { className: "stack wide" }, choice, this.#clipBox, this.#message);
  }

  // Lists the voices. If that fails, a clip or the default voice can still be used.
  async load() {
    const listing = await get(`${VOICES}?limit=1000`).catch((error) => {
      this.#say(`The voices could not be listed. ${error.message}`, "error");
      return {};
    });
    this.#uploaded = (listing.uploaded_voices ?? []).map(({ name }) => name);
    const isUploaded = (name) => this.#uploaded.some((other) => other.toLowerCase() === name.toLowerCase());
    const builtIn = (listing.voices ?? []).filter((name) => !isUploaded(name));
    const clones = "ref_audio" in this.#task.schema;
    // A model that can speak without a clip lists a voice, if only "default".
    this.#needsClip = clones && "voices" in listing && !builtIn.length;
    const options = [...builtIn, ...this.#uploaded].map((name) => new Option(name, name));
    if (!builtIn.length && !this.#needsClip) options.unshift(new Option("The model's default", DEFAULT));
    if (clones) options.push(new Option("Clone a clip…", CLIP));
    this.#select.replaceChildren(...options);
    this.#showChoice();
  }

  // Returns the fields that choose the voice in a request.
  fields() {
    const { voice } = valuesOf(this.inputs);
    if (voice !== CLIP) return voice === DEFAULT ? {} : { voice };
    const { ref_audio, ref_text } = this.#clip();
    if (ref_text?.trim()) return { ref_audio, ref_text };
    // Such a model, Qwen3-TTS Base, clones without the clip's words only if it is told to.
    return this.#needsClip ? { ref_audio, x_vector_only_mode: true } : { ref_audio };
  }

  #clip() {
    const { ref_audio, ref_text } = valuesOf(this.inputs);
    if (!ref_audio) throw new Error("Choose a clip to clone.");
    if (this.#needsWords && !ref_text?.trim()) throw new Error("Type what the clip says. This model needs that.");
    return { ref_audio, ref_text };
  }

  get #needsWords() {
    return Boolean(this.#task.schema.ref_text?.minLength);
  }

  #showChoice() {
    if (this.#select.selectedIndex < 0) this.#select.selectedIndex = 0; // the stored choice has been deleted since
    this.#clipBox.hidden = this.#select.value !== CLIP;
    this.#delete.hidden = !this.#uploaded.includes(this.#select.value);
  }

  async #saveVoice() {
    const { ref_audio, ref_text } = this.#clip();
    const { name = "", consent = "" } = valuesOf(this.inputs);
    if (!name.trim()) throw new Error("Give the voice a name.");
    if (!consent.trim()) throw new Error("Say where the speaker's consent is on record. Any text will do.");
    const voice = { name: name.trim(), consent, audio_sample: ref_audio, ...(ref_text && { ref_text }) };
    const { body } = await fitted(voice, this.#upstream);
    this.#say("Saving…");
    const response = await post(VOICES, body).catch((error) => {
      if (error.status !== 409) throw error;
      const exists = `The voice “${voice.name}” exists.`;
      if (confirm(`${exists} Replace it?`)) return post(VOICES, { ...body, overwrite: true });
      throw new Error(`${exists} Choose another name.`);
    });
    const saved = (await response.json()).name;
    await this.#listAndChoose(saved, `Saved “${saved}”.`);
  }

  async #deleteVoice() {
    const name = this.#select.value;
    if (!confirm(`Delete the voice “${name}” for everyone who uses it?`)) return;
    await call(`${VOICES}/${encodeURIComponent(name)}`, { method: "DELETE" });
    await this.#listAndChoose("", `Deleted “${name}”.`);
  }

  async #listAndChoose(value, message) {
    this.#say("");
    await this.load();
    this.#select.focus(); // the button that had the focus is about to be hidden
    change(this.#select, { value });
    this.#say(`${message} ${this.#message.textContent}`.trim());
  }

  async #attempt(action) {
    if (this.#isBusy) return;
    this.#isBusy = true;
    await action().catch((error) => this.#say(inPageWords(error.message), "error"));
    this.#isBusy = false;
    reveal(this.#message);
  }

  #say(text, className = "notice") {
    show(Object.assign(this.#message, { className }), text);
  }
}
