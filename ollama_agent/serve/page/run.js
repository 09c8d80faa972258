// One fixture: what went wrong, and then its steps.

import { get } from "./api.js";
import { badge, el, link, plural, set } from "./dom.js";
import { outcomeBadge } from "./list.js";
import { href } from "./route.js";
import { recordedCallRows, recordedCard, usageText } from "./step.js";

export const heading = (text, ...beside) => el("div", "heading", set(el("h2", "", text), { tabIndex: -1 }), beside);

export const runBadge = (run) => outcomeBadge(run.outcome, run.problems.length) ?? badge("ok", "good");

export const runFacts = (run) => [...run.models, plural(run.steps.length, "step"), usageText(run.usage)].join(" · ");

export function fixtureCard(title, name, step, canSend, cardOf) {
  const { card, footer, addJson } = recordedCard(title, step, cardOf);
  const bodies = () => get(`fixture/${step.step}`, { name });
  addJson("Request JSON", async () => (await bodies()).request);
  addJson("Response JSON", async () => (await bodies()).response);
  if (canSend) footer.append(link(href({ name, edit: step.step }), "", "Edit and send"));
  return card;
}

export function comparePicker(name, other = "") {
  const input = set(el("input"), { value: other, placeholder: "another fixture", autocomplete: "off" });
  input.setAttribute("list", "names");
  const open = () => (location.hash = href({ name, with: input.value.trim() }));
  input.onkeydown = (event) => void (event.key === "Enter" && open());
  input.oninput = (event) => {
    const isPicked = !event.inputType || event.inputType === "insertReplacementText";
    if (isPicked) open();
  };
  return el("label", "picker", "Compare with", input);
}

export async function runView({ name }, canSend) {
  const run = await get("fixture", { name });
  const stepLink = (step) => step > 0 && link(href({ name, step }), "", `Step ${step}`);
  const problems = run.problems.map(({ step, text }) => el("li", "", stepLink(step), el("span", "content", text)));
  const undrawn = new Set(run.steps.map(({ step }) => step));
  const cardOf = (number) => {
    if (!undrawn.delete(number)) return null;
    const card = fixtureCard(stepLink(number), name, run.steps[number - 1], canSend, cardOf);
    return set(card, { id: `step-${number}`, tabIndex: -1 });
  };
  const resumed = run.resumed_calls.flatMap((call) => recordedCallRows(call, cardOf));
  const cards = run.steps.map(({ step }) => cardOf(step));
  const tone = run.outcome === "failed" ? "bad" : "warn";
  return [
    heading(name, runBadge(run), comparePicker(name)),
    el("p", "note", runFacts(run), run.server && ` · Ollama ${run.server}`),
    problems.length > 0 && el("section", `problems ${tone}`, el("h3", "", "What went wrong"), el("ul", "", problems)),
    resumed.length > 0 && el("article", "step", el("h3", "", "Resumed from an earlier pause"), el("div", "body", resumed)),
    cards,
  ];
}
