// An evaluation: each model's score, and a table of its cases.

import { get } from "./api.js";
import { badge, el, link, plural, set } from "./dom.js";
import { href } from "./route.js";
import { heading } from "./run.js";

const percent = (share) => `${Math.round(share * 100)}%`;

// What needs attention comes first.
const rank = ({ passed, change }) => (passed ? 2 : 0) + (change ? 0 : 1);

function trialRow(trial, hasRepeats) {
  const title = hasRepeats ? `${trial.case} #${trial.repeat}` : trial.case;
  const calls = (texts) => texts.map((text) => el("code", "", text));
  const compared = trial.fixture && trial.baseline_fixture && href({ name: trial.baseline_fixture, with: trial.fixture });
  const isMismatch = trial.calls_right === false;
  return el(
    "tr",
    "",
    el("td", "", trial.passed ? badge("passed", "good") : badge("failed", "bad")),
    set(el("th", "", trial.fixture ? link(href({ name: trial.fixture }), "", title) : title, el("div", "note", trial.prompt)), { scope: "row" }),
    el(
      "td",
      "happened",
      [...new Set([...trial.problems, trial.error])].map((text) => text && el("div", "bad", text)),
      calls(trial.calls),
      isMismatch && el("div", "note", "Expected ", trial.expected?.length ? calls(trial.expected) : "no call"),
      trial.answer && el("div", "content note", trial.answer),
    ),
    el("td", "", compared && link(compared, "", "Difference"), trial.change && badge(trial.change, trial.change === "fixed" ? "good" : "bad")),
  );
}

function againstBaseline({ model, fixed, broken, p_value }) {
  const chance = fixed.length + broken.length ? ` (p = ${Number(p_value.toPrecision(2))})` : "";
  return `Against ${model} in the baseline: ${fixed.length} fixed, ${broken.length} broken${chance}.`;
}

function modelSection(model, hasBaseline) {
  const parts = { "with a call": model.with_call, "without a call": model.without_call, answers: model.answers };
  const figures = [
    `95% interval ${model.interval.map(percent).join(" to ")}`,
    ...Object.entries(parts).flatMap(([label, [right, total]]) => (total ? [`${label} ${right}/${total}`] : [])),
    ...(model.errors ? [plural(model.errors, "error")] : []),
    plural(model.tokens, "token"),
    `${model.seconds.toFixed(1)} s`,
  ];
  const hasRepeats = model.trials.some(({ repeat }) => repeat > 1);
  const head = el("tr", "", ["Result", "Case", "What happened", hasBaseline && "Baseline"].map((title) => el("th", "", title)));
  const rows = model.trials.toSorted((a, b) => rank(a) - rank(b)).map((trial) => trialRow(trial, hasRepeats));
  return el(
    "section",
    "scores",
    el("h3", "", `${model.model}: ${model.passed} of ${model.total} passed (${percent(model.share)})`),
    el("p", "note", figures.join(" · ")),
    model.comparison && el("p", "note", againstBaseline(model.comparison)),
    el("table", "", el("thead", "", head), el("tbody", "", rows)),
  );
}

export async function evaluationView({ evaluation: name }) {
  const { models, baseline } = await get("evaluation", { name });
  const hasDifferences = models.some(({ trials }) => trials.some((trial) => trial.baseline_fixture));
  const advice = " To open the differences, serve a folder that holds both with --fixtures.";
  return [
    heading(name),
    baseline && el("p", "note", `Compared with the baseline in ${baseline}.`, !hasDifferences && advice),
    models.map((model) => modelSection(model, Boolean(baseline))),
  ];
}
