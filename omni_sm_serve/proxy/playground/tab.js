// Runs one task's tab: it sends the form's requests one after another, and stops them.
// A run is its `waiting` requests and its `results` so far. It is stored while it has a job, so a reload carries it on.
import { generate } from "./api.js";
import { inPageWords } from "./controls.js";
import { RequestForm } from "./form.js";
import { createJob, deleteJob, followJob } from "./jobs.js";
import { Output } from "./output.js";
import { fitted } from "./payload.js";
import { inSeconds } from "./results.js";
import { Player, streamSpeech } from "./speech.js";
import { VIDEO } from "./tasks.js";

const STOPPED = "Stopped. The server was told to end the work.";
const STOPPED_JOB = "Stopped. The job is deleted.";
const STOPPED_WAITING =
  "Stopped waiting. SageMaker cannot withdraw a call, so the model may go on with it, and that can delay the next one.";

const secondsSince = (time) => (Date.now() - time) / 1000;

export class Tab {
  node = document.importNode(document.getElementById("tab").content.firstElementChild, true);
  #player = new Player(() => this.#stopping || this.#output.hideWork());
  #route;
  #upstream;
  #storage;
  #form;
  #output;
  // It is set while a run is under way.
  #stopping;

  constructor(task, adapters, upstream, storage) {
    [this.#route, this.#upstream, this.#storage] = [task.route, upstream, storage];
    this.#form = new RequestForm(task, adapters, upstream);
    this.#output = new Output(this.node, task.route, upstream);
    this.node.querySelector(".fields").append(...this.#form.nodes);
    this.node.querySelector("form").onsubmit = (event) => {
      event.preventDefault();
      if (!this.#stopping && this.#form.reportValidity()) this.#run(() => this.#newRun());
    };
    this.node.querySelector(".stop").onclick = () => {
      this.#stopping?.abort();
      this.#output.showState("Stopping");
      this.#player.stop();
    };
    this.node.addEventListener("play", () => this.#player.stop(), true);
  }

  // Brings back the form, the last results and the open job from before the reload.
  async load() {
    await this.#form.load(this.#storage);
    const results = (await this.#storage.get("results")) ?? [];
    results.forEach((result, index) => this.#output.add(result, { isFirst: !index }));
    const run = await this.#storage.get("run");
    if (run) this.#run(() => run);
  }

  async #newRun() {
    const requests = await this.#form.requests();
    const waiting = requests.map(async (request) => ({ ...request, ...(await fitted(request.body, this.#upstream)) }));
    return { waiting: await Promise.all(waiting), results: [] };
  }

  async #run(makeRun, message = {}) {
    const { signal } = this.#setStopping(new AbortController());
    this.#player.stop();
    this.#output.showState("Preparing");
    this.#output.showWork(Date.now());
    this.#output.say(message);
    let run;
    try {
      run = await makeRun();
      while (run.waiting.length) await this.#sendNext(run, signal);
      this.#end({});
    } catch (error) {
      this.#player.stop();
      if (signal.aborted) return this.#stop(run);
      if (error.isFinal) await this.#storage.set("run", null);
      this.#end({ error: inPageWords(error.message) });
    }
  }

  async #sendNext(run, signal) {
    signal.throwIfAborted();
    const [request] = run.waiting;
    const isResumed = Boolean(request.job);
    request.began ??= Date.now();
    this.#output.showState("Generating");
    this.#output.showWork(request.began);
    const reply = await this.#replyTo(request, run, signal);
    // The time for which the page was closed does not count.
    const seconds = (isResumed && reply.secondsOnServer) || secondsSince(request.began);
    run.results.push({ ...run.waiting.shift(), ...reply, seconds });
    await this.#storage.set("results", run.results);
    await this.#storage.set("run", run.waiting.length && request.job ? run : null);
    this.#output.add(run.results.at(-1), { isFirst: run.results.length === 1, isNew: true });
  }

  async #replyTo(request, run, signal) {
    if (this.#route === VIDEO && !this.#upstream.is_async) {
      request.job ??= await createJob(request.body);
      await this.#storage.set("run", run);
      return followJob(request.job, signal, (text, percent) => this.#output.showState(text, percent));
    }
    if (!request.isStreamed) return generate(this.#route, request.body, signal);
    return streamSpeech(request.body, this.#player, signal, () => {
      request.firstSound ??= secondsSince(request.began);
      this.#output.showState(`Playing, first sound after ${inSeconds(request.firstSound)}`);
    });
  }

  // Ends a run whose call has been aborted, and says what that has done to the model's work.
  async #stop(run) {
    const { job, began, firstSound } = run?.waiting[0] ?? {};
    try {
      if (job) await deleteJob(job);
    } catch (error) {
      return this.#run(() => run, { error: `The job could not be stopped, and goes on. ${error.message}` });
    }
    await this.#storage.set("run", null);
    const reachesModel = this.#upstream.isContainer || firstSound;
    this.#end({ notice: job ? STOPPED_JOB : !began ? "Stopped." : reachesModel ? STOPPED : STOPPED_WAITING });
  }

  #end(message) {
    this.#setStopping(undefined);
    // Speech is made faster than it is spoken, and Stop stays to silence the rest.
    if (this.#player.isPlaying) this.#output.showState("Playing");
    else this.#output.hideWork();
    this.#output.say(message);
  }

  #setStopping(controller) {
    // A button that is truly disabled would lose the focus.
    this.node.querySelector(".generate").ariaDisabled = Boolean(controller);
    return (this.#stopping = controller);
  }
}
