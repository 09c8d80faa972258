// Two fixtures: both outcomes, and then the steps that differ. The rest is folded.

import { get } from "./api.js";
import { el, fold, link, set } from "./dom.js";
import { href } from "./route.js";
import { comparePicker, fixtureCard, heading, runBadge, runFacts } from "./run.js";

const MOST_CHANGES = 8;

function hunkRows({ line, old, new: now }) {
  const pair = el("div", "pair", el("del", "", old.join("\n")), el("ins", "", now.join("\n")));
  return line ? [el("span", "note", `line ${line}`), pair] : [pair];
}

function changeRow({ part, path, hunks }) {
  return el("div", "change", el("span", "note", `${part} · ${path}`), hunks.flatMap(hunkRows));
}

export function changeList(changes) {
  const rest = changes.slice(MOST_CHANGES);
  const more = rest.length > 0 && fold(`${rest.length} more`, "", () => el("div", "changes", rest.map(changeRow)));
  return changes.length > 0 && el("div", "changes", changes.slice(0, MOST_CHANGES).map(changeRow), more);
}

// Names without the folders that they share, which would crowd out what tells them apart.
function shortNames(names) {
  const [a, b] = names.map((name) => name.split("/"));
  const shared = a.findIndex((part, at) => part !== b[at] || at === Math.min(a.length, b.length) - 1);
  return [a, b].map((parts) => parts.slice(shared).join("/"));
}

function outcome(name, label, run) {
  const said = run.error ?? run.answer ?? run.problems.at(-1)?.text ?? (run.paused ? "It waits for a decision." : "It ends without an answer.");
  const title = el("h3", "", set(link(href({ name }), "clipped", label), { title: name }), runBadge(run));
  return el("section", "outcome", title, el("div", run.error ? "content bad" : "content", said), el("p", "note", runFacts(run)));
}

// Runs of steps in a row: one for each step that differs, and one for those between.
function spans(length, differs) {
  const found = [];
  for (let step = 1; step <= length; step++) {
    if (!differs(step) && found.at(-1)?.isSame) found.at(-1).steps.push(step);
    else found.push({ isSame: !differs(step), steps: [step] });
  }
  return found;
}

export async function comparisonView({ name, with: other, step: wanted }, canSend) {
  const { verdict, changes, runs } = await get("diff", { a: name, b: other });
  const names = [name, other];
  const labels = shortNames(names);
  const lengths = runs.map(({ steps }) => steps.length);
  const byStep = Map.groupBy(changes, ({ step }) => step);

  const stepRow = (number) => {
    const cards = runs.map(({ steps }, side) => {
      const step = steps[number - 1];
      return step ? fixtureCard(labels[side], names[side], step, canSend) : el("p", "absent note", `${labels[side]} has no step ${number}.`);
    });
    const title = el("h3", "", link(href({ name, with: other, step: number }), "", `Step ${number}`));
    const node = el("section", "compared", title, changeList(byStep.get(number) ?? []), el("div", "pair", cards));
    return set(node, { id: `step-${number}`, tabIndex: -1 });
  };
  const differs = (step) => byStep.has(step) || step > Math.min(...lengths);
  const rows = spans(Math.max(...lengths), (step) => differs(step) || step === Number(wanted)).map(({ isSame, steps }) => {
    if (!isSame) return stepRow(steps[0]);
    const title = steps.length > 1 ? `Steps ${steps[0]} to ${steps.at(-1)}` : `Step ${steps[0]}`;
    const state = changes.some(({ step }) => step < steps[0]) ? "no new differences" : "the same";
    return fold(`${title}: ${state}`, "same", () => el("div", "stack", steps.map(stepRow)));
  });
  rows.find((row) => row.id)?.querySelector(".change")?.classList.add("opens-here");

  return [
    heading(set(el("span", "", verdict), { id: "verdict" }), comparePicker(name, other)),
    el("div", "pair", runs.map((run, side) => outcome(names[side], labels[side], run))),
    changeList(byStep.get(0) ?? []),
    rows,
  ];
}
