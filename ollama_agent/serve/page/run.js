// One fixture: what went wrong, and then its steps.

import { get } from "./api.js";
import { badge, byId, el, link, plural, set } from "./dom.js";
import { listed, outcomeBadge } from "./list.js";
import { href } from "./route.js";
import { recordedCallRows, recordedCard, row, usageText } from "./step.js";

export const heading = (text, ...beside) => el("div", "heading", set(el("h2", "", text), { tabIndex: -1 }), beside);

export const runBadge = (run) => outcomeBadge({ ...run, problems: run.problems.length }) ?? badge("ok", "good");

export const runFacts = (run) => [...run.models, plural(run.steps.length, "step"), usageText(run.usage)].join(" · ");

export function fixtureCard(title, name, step, canSend, cardOf) {
  const { card, footer, addJson } = recordedCard(title, step, cardOf);
  const bodies = () => get(`fixture/${step.step}`, { name });
  addJson("Request JSON", async () => (await bodies()).request);
  addJson("Response JSON", async () => (await bodies()).response);
  if (canSend) footer.append(link(href({ name, edit: step.step }), "", "Edit and send"));
  return card;
}

// Returns the fixtures that a text may mean: by their whole name, the end of it, or any part.
function fixturesNamed(text) {
  const names = [...byId("names").options].map(({ value }) => value);
  const tests = [(name) => name === text, (name) => name.endsWith(`/${text}`), (name) => name.includes(text)];
  return tests.map((fits) => names.filter(fits)).find((found) => found.length > 0) ?? [];
}

export function comparePicker(name, other = "") {
  const input = set(el("input"), { value: other, placeholder: "another fixture", autocomplete: "off" });
  const miss = set(el("p", "note bad"), { role: "alert" });
  input.setAttribute("list", "names");
  const open = async () => {
    await listed();
    const text = input.value.trim();
    const found = text ? fixturesNamed(text) : [""];
    if (found.length === 1) location.hash = href({ name, with: found[0] });
    else miss.textContent = found.length ? `${found.length} fixtures fit. Type more of the name.` : "No fixture has this name.";
  };
  input.onkeydown = (event) => void (event.key === "Enter" && open());
  input.oninput = (event) => {
    miss.textContent = "";
    const isPicked = !event.inputType || event.inputType === "insertReplacementText";
    if (isPicked) open();
  };
  return el("div", "picker", el("label", "", "Compare with", input), miss);
}

export const failureRows = (failure) => failure.map(([label, text]) => row(label, ["expected", "actual"].includes(label) ? el("code", "", text) : text, "said"));

function failedCase({ failed_in, failure }) {
  const back = link(href({ evaluation: failed_in }), "", "its evaluation");
  return el("section", "problems bad", el("h3", "", "This case failed in ", back), el("div", "made", failureRows(failure)));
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
    run.failed_in && failedCase(run),
    problems.length > 0 && el("section", `problems ${tone}`, el("h3", "", "What went wrong"), el("ul", "", problems)),
    resumed.length > 0 && el("article", "step", el("h3", "", "Resumed from an earlier pause"), el("div", "body", resumed)),
    cards,
  ];
}
