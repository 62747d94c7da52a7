// Asks the model what it does, and makes a tab for each of those tasks.
import { get } from "./api.js";
import { button, show } from "./dom.js";
import { openStorage } from "./storage.js";
import { Tab } from "./tab.js";
import { tasksOf } from "./tasks.js";

const [about, nav, main] = ["#about", "nav", "main"].map((selector) => document.querySelector(selector));

async function start() {
  const upstream = await get("/playground/upstream.json");
  upstream.isContainer = upstream.target.includes("://");
  show(about, `${upstream.target} · asking the model what it does…`);
  const [schema, models] = await Promise.all([get("/openapi.json"), get("/v1/models")]);
  const tasks = tasksOf(schema);
  if (!tasks.length) throw new Error("This model has none of the routes that the playground knows.");
  const adapters = models.data.filter((card) => card.parent).map((card) => card.id);
  const model = models.data.find((card) => !card.parent)?.id;
  const name = [upstream.target, upstream.component, upstream.tenant && `tenant ${upstream.tenant}`, model];
  // Another proxy may later get this port, and must not show this one's results.
  const storage = await openStorage(...name);
  const tabs = [];
  for (const task of tasks) {
    const tab = new Tab(task, adapters, upstream, await openStorage(...name, task.route));
    await tab.load();
    tabs.push({ node: tab.node, title: task.title, opener: button(task.title, { onclick: () => choose(task.title) }) });
  }
  const choose = (chosen) => {
    for (const { node, title, opener } of tabs) {
      node.hidden = title !== chosen;
      opener.ariaPressed = title === chosen;
    }
    storage.set("tab", chosen);
  };
  const last = await storage.get("tab");
  choose((tabs.find(({ title }) => title === last) ?? tabs[0]).title);
  show(about, name.filter(Boolean).join(" · "));
  nav.append(...tabs.map(({ opener }) => opener));
  main.append(...tabs.map(({ node }) => node));
}

start().catch((error) => {
  show(about, "");
  show(document.getElementById("error"), `${error.message}\nReload the page to try again.`);
});
