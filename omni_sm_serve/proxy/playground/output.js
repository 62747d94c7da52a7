// Shows one tab's progress, messages, results and code.
import { pythonCode } from "./code.js";
import { reveal, show } from "./dom.js";
import { addResult, clearResults } from "./results.js";

const COPIED_MS = 2000;

export class Output {
  #part;
  #codeOf;
  #clock;

  constructor(node, route, upstream) {
    this.#part = (name) => node.querySelector(`.${name}`);
    this.#codeOf = (result) => pythonCode(route, result, upstream);
    this.#part("copy").onclick = () => this.#copy();
  }

  // Shows the progress bar and Stop, with a clock that has run since `began`.
  showWork(began) {
    clearInterval(this.#clock);
    const tick = () => show(this.#part("clock"), `${Math.floor((Date.now() - began) / 1000)} s`);
    this.#clock = setInterval(tick, 200);
    tick();
    this.#part("working").hidden = false;
    reveal(this.#part("working"));
  }

  hideWork() {
    clearInterval(this.#clock);
    if (document.activeElement === this.#part("stop")) this.#part("generate").focus({ preventScroll: true });
    this.#part("working").hidden = true;
  }

  showState(text, percent) {
    show(this.#part("state"), percent ? `${text}, ${percent}%` : text);
    if (percent) this.#part("progress").value = percent;
    else this.#part("progress").removeAttribute("value");
  }

  // Shows an error or a notice in place of the last one.
  say({ error, notice }) {
    for (const [name, text] of Object.entries({ failure: error, outcome: notice })) {
      show(this.#part(name), text);
      if (text) reveal(this.#part(name));
    }
  }

  // Adds a result. The first of a run replaces those of the last, and gives the code.
  add(result, { isFirst, isNew }) {
    if (isFirst) {
      clearResults(this.#part("results"));
      this.#part("program").textContent = this.#codeOf(result);
      [this.#part("code").hidden, this.#part("empty").hidden] = [false, true];
    }
    addResult(this.#part("results"), result, isNew);
  }

  async #copy() {
    const [button, program] = [this.#part("copy"), this.#part("program")];
    try {
      await navigator.clipboard.writeText(program.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(program);
      button.textContent = "Selected. Press Ctrl+C";
    }
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  }
}
