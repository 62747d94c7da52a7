// Streams speech, and plays it as it arrives. It comes as events, which unlike bare audio can report an error or a cut.
import { attributesOf, post } from "./api.js";
import { bytesOf } from "./files.js";
import { SPEECH } from "./tasks.js";

const LEAD_SECONDS = 0.05;
const BROKE_OFF = "The speech broke off before its end. Generate again.";

// Returns the whole speech as a WAV. `onSound` is called with each part that is given to the player.
export async function streamSpeech(body, player, signal, onSound) {
  const response = await post(SPEECH, { ...body, stream_format: "sse" }, signal);
  const wav = new GrowingWav();
  for await (const event of eventsOf(response)) {
    if (event.error) throw new Error(`The speech broke off. ${event.error.message}`);
    if (event.type === "speech.audio.done") {
      return { ...attributesOf(response), items: [wav.blob()], isTruncated: event.truncated };
    }
    const samples = event.audio && wav.add(bytesOf(event.audio));
    if (samples?.length) {
      player.play(samples, wav.format);
      onSound();
    }
  }
  throw new Error(BROKE_OFF);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

// Collects a WAV from parts that are split at any byte. A stream's header has no true lengths, so `blob` writes them.
class GrowingWav {
  format;
  #header;
  #parts = [];
  #rest = new Uint8Array();

  // Returns the new samples. There are none unless they have 16 bits, as every stream's do.
  add(bytes) {
    this.#rest = joined(this.#rest, bytes);
    if (!this.#header && !this.#readHeader()) return null;
    const part = this.#rest.slice(0, this.#rest.length - (this.#rest.length % this.format.frameBytes));
    this.#rest = this.#rest.slice(part.length);
    this.#parts.push(part);
    return this.format.bits === 16 ? new Int16Array(part.buffer) : null;
  }

  blob() {
    if (!this.#header) throw new Error(BROKE_OFF);
    const data = new Blob(this.#parts);
    const view = new DataView(this.#header.buffer);
    view.setUint32(4, this.#header.length - 8 + data.size, true);
    view.setUint32(this.#header.length - 4, data.size, true);
    return new Blob([this.#header, data], { type: "audio/wav" });
  }

  #readHeader() {
    const view = new DataView(this.#rest.buffer);
    const nameAt = (start) => String.fromCharCode(...this.#rest.subarray(start, start + 4));
    let format;
    for (let start = 12; start + 8 <= view.byteLength; start += 8 + view.getUint32(start + 4, true)) {
      if (nameAt(start) === "fmt ") format = start + 8;
      if (nameAt(start) !== "data") continue;
      const [channels, frameBytes, bits] = [2, 12, 14].map((offset) => view.getUint16(format + offset, true));
      this.format = { channels, frameBytes, bits, rate: view.getUint32(format + 4, true) };
      [this.#header, this.#rest] = [this.#rest.slice(0, start + 8), this.#rest.slice(start + 8)];
      return true;
    }
    return false;
  }
}

function joined(first, second) {
  const bytes = new Uint8Array(first.length + second.length);
  bytes.set(first);
  bytes.set(second, first.length);
  return bytes;
}

// Plays parts of speech one after another, with no gap while they come in time.
export class Player {
  #context;
  #endsAt = 0;
  #onSilence;

  constructor(onSilence) {
    this.#onSilence = onSilence;
  }

  get isPlaying() {
    return Boolean(this.#context);
  }

  play(samples, { channels, rate }) {
    // At another rate, each part would be resampled by itself, which clicks.
    const context = (this.#context ??= new AudioContext({ sampleRate: rate }));
    const buffer = context.createBuffer(channels, samples.length / channels, rate);
    for (let channel = 0; channel < channels; channel++) {
      const values = buffer.getChannelData(channel);
      for (let index = 0; index < values.length; index++) values[index] = samples[index * channels + channel] / 32768;
    }
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    const startsAt = this.#endsAt > context.currentTime ? this.#endsAt : context.currentTime + LEAD_SECONDS;
    const endsAt = (this.#endsAt = startsAt + buffer.duration);
    source.onended = () => this.#context === context && this.#endsAt === endsAt && this.stop();
    source.start(startsAt);
  }

  stop() {
    this.#context?.close();
    [this.#context, this.#endsAt] = [undefined, 0];
    this.#onSilence();
  }
}
