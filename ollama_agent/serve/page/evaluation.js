// An evaluation: each model's score, and a table of its cases.

import { get } from "./api.js";
import { badge, el, link, set } from "./dom.js";
import { href } from "./route.js";
import { failureRows, heading } from "./run.js";

// What needs attention comes first.
const rank = ({ passed, change }) => (passed ? 2 : 0) + (change ? 0 : 1);

function trialRow(trial, hasRepeats) {
  const title = hasRepeats ? `${trial.case} #${trial.repeat}` : trial.case;
  const compared = trial.fixture && trial.baseline_fixture && href({ name: trial.baseline_fixture, with: trial.fixture });
  const passing = [trial.calls && el("code", "", trial.calls), trial.answer && el("div", "content note", trial.answer)];
  return el(
    "tr",
    "",
    el("td", "", trial.passed ? badge("passed", "good") : badge("failed", "bad")),
    set(el("th", "", trial.fixture ? link(href({ name: trial.fixture }), "", title) : title, el("div", "note", trial.prompt)), { scope: "row" }),
    el("td", "happened", trial.passed ? passing : failureRows(trial.failure)),
    el("td", "", compared && link(compared, "", "Difference"), trial.change && badge(trial.change, trial.change === "fixed" ? "good" : "bad")),
  );
}

function modelSection({ model, passed, total, figures, comparison, trials }) {
  const hasRepeats = trials.some(({ repeat }) => repeat > 1);
  const head = el("tr", "", ["Result", "Case", "What happened", comparison.length > 0 && "Change"].map((title) => el("th", "", title)));
  const rows = trials.toSorted((a, b) => rank(a) - rank(b)).map((trial) => trialRow(trial, hasRepeats));
  return el(
    "section",
    "scores",
    el("h3", "", `${model}: ${passed} of ${total} passed`),
    el("p", "note", figures.join(" · ")),
    comparison.length > 0 && el("p", "content note", comparison.join("\n")),
    el("table", "cases", el("thead", "", head), el("tbody", "", rows)),
  );
}

export async function evaluationView({ evaluation: name }) {
  const { models, baseline } = await get("evaluation", { name });
  const hasDifferences = models.some(({ trials }) => trials.some((trial) => trial.baseline_fixture));
  const advice = " To open the differences, serve a folder that holds both with --fixtures.";
  return [
    heading(name),
    baseline && el("p", "note", `Compared with the baseline in ${baseline}.`, !hasDifferences && advice),
    models.map(modelSection),
  ];
}
