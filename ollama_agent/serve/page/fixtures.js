import { api, byId, callRow, el, resultRow, row, stepCard, usageText } from "./parts.js";

const get = async (path, query) => (await api(`${path}?${new URLSearchParams(query)}`)).json();

function recordedStep(step, name, changes, side) {
  if (!step) return el("p", "note", `${name} has no such step.`);
  const { card, usage, body, addJson } = stepCard(step.step);
  usage.textContent = `${name} · ${usageText(step.usage)}`;
  body.append(
    ...step.notes.map((note) => row("note", note)),
    ...step.said.map(({ role, content }) => row(role, content)),
    ...(step.thinking ? [row("thinking", step.thinking, "thinking")] : []),
    ...(step.text ? [row(step.is_answer ? "answer" : "text", step.text)] : []),
    ...step.calls.flatMap((call) => [callRow(call), ...(call.result === null ? [] : [resultRow(call.status, call.result)])]),
    ...(step.error ? [row("error", step.error, "failed")] : []),
    ...changes.map(({ part, path, excerpts }) =>
      el("div", "change", el("span", "muted", `${part} · ${path}`), el(side ? "ins" : "del", "", excerpts[side])),
    ),
  );
  addJson("Request JSON", step.request);
  addJson("Response JSON", step.response);
  return card;
}

async function show() {
  const chosen = () => [byId("left").value, byId("right").value].filter(Boolean);
  const names = chosen();
  const [verdict, steps] = [byId("verdict"), byId("steps")];
  try {
    const stories = await Promise.all(names.map((name) => get("fixture", { name })));
    const diff = names[1] && (await get("diff", { a: names[0], b: names[1] }));
    if (String(chosen()) !== String(names)) return;
    const [{ models, outcome, usage, error }] = stories;
    verdict.textContent = diff ? diff.verdict : [...models, outcome, usageText(usage), error].filter(Boolean).join(" · ");
    steps.className = diff ? "pair" : "";
    const length = Math.max(...stories.map((story) => story.steps.length));
    const cards = Array.from({ length }, (_, at) => {
      const changes = diff ? diff.changes.filter(({ step }) => step === at + 1) : [];
      return stories.map((story, side) => recordedStep(story.steps[at], names[side], changes, side));
    });
    steps.replaceChildren(...cards.flat());
  } catch (error) {
    verdict.textContent = error.message;
    steps.replaceChildren();
  }
}

export function setUpFixtures({ fixtures }) {
  byId("left").replaceChildren(...fixtures.map((name) => new Option(name)));
  byId("right").replaceChildren(new Option("nothing", ""), ...fixtures.map((name) => new Option(name)));
  byId("left").onchange = byId("right").onchange = show;
  show();
}
