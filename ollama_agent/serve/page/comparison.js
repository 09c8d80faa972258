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
  const title = el("h3", "", set(link(href({ name }), "title", label), { title: name }), runBadge(run));
  return el("section", "outcome", title, el("div", run.error ? "content bad" : "content", said), el("p", "note", runFacts(run)));
}

// Runs of pairs in a row: one for each pair that differs, and one for those between.
function spans(pairs, differs) {
  const found = [];
  for (const pair of pairs) {
    if (!differs(pair) && found.at(-1)?.isSame) found.at(-1).pairs.push(pair);
    else found.push({ isSame: !differs(pair), pairs: [pair] });
  }
  return found;
}

const numberOf = ({ steps }) => steps[1] ?? steps[0];

export async function comparisonView({ name, with: other, step: wanted }, canSend) {
  const { verdict, findings, changes, pairs, runs } = await get("diff", { a: name, b: other });
  const names = [name, other];
  const labels = shortNames(names);

  const isTaken = (pair) => pair.steps[1] === null && pairs.some(({ steps }) => steps[1] === pair.steps[0]);
  const pairRow = (pair) => {
    const [number, steps] = [numberOf(pair), runs.map((run, side) => run.steps[pair.steps[side] - 1])];
    if (pair.is_after_inner) return el("section", "compared", el("h3", "", `Results of step ${number}`), changeList(pair.changes));
    const caller = (steps[1] ?? steps[0]).called_by;
    const cards = steps.map((step, side) => {
      if (step) return fixtureCard(labels[side], names[side], step, canSend);
      return el("p", "absent note", `${labels[side]} has no ${caller ? "such step" : `step ${number}`}.`);
    });
    const inside = caller && el("span", "muted", `, inside a call of step ${caller.step}`);
    // Each side numbers its own steps, so a number alone could name two.
    const side = steps[1] ? "" : ` of ${labels[0]}`;
    const anchor = isTaken(pair) ? `${number}-first` : number;
    const title = el("h3", "", link(href({ name, with: other, step: anchor }), "", `Step ${number}${side}`), inside);
    const node = el("section", caller ? "compared inner" : "compared", title, changeList(pair.changes), el("div", "pair", cards));
    return set(node, { id: `step-${anchor}`, tabIndex: -1 });
  };
  const differs = (pair) => pair.changes.length > 0 || pair.steps.includes(null) || numberOf(pair) === Number(wanted);
  let hasDiffered = changes.length > 0;
  const rows = spans(pairs, differs).map(({ isSame, pairs }) => {
    hasDiffered ||= pairs[0].changes.length > 0;
    if (!isSame) return pairRow(pairs[0]);
    const [first, last] = [pairs[0], pairs.at(-1)].map(numberOf);
    const title = pairs.length > 1 ? `Steps ${first} to ${last}` : `Step ${first}`;
    return fold(`${title}: ${hasDiffered ? "no new differences" : "the same"}`, "same", () => el("div", "stack", pairs.map(pairRow)));
  });
  rows.find((row) => row.matches(".compared"))?.querySelector(".change")?.classList.add("opens-here");

  return [
    heading(set(el("span", "", verdict), { id: "verdict" }), comparePicker(name, other)),
    el("div", "pair", runs.map((run, side) => outcome(names[side], labels[side], run))),
    findings.map(({ side, text }) => el("p", "note warn", `Only in ${labels[side === "old" ? 0 : 1]}: ${text}`)),
    changeList(changes),
    rows,
  ];
}
