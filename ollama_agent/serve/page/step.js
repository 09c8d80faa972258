// The card for one request and its reply, live or recorded.

import { code, el, fold } from "./dom.js";

export function usageText({ prompt_tokens, output_tokens, seconds }) {
  return `${prompt_tokens} in · ${output_tokens} out · ${seconds.toFixed(1)} s`;
}

export function row(label, content, className = label) {
  return el("div", `row ${className}`, el("span", "label", label), el("div", "content", content));
}

export const callRow = ({ text, recovered }) => row(recovered ? "recovered" : "call", text, "call");

export const resultRow = ({ status, result }) => row(status === "ok" ? "result" : status, result, `result ${status}`);

export function stepCard(title) {
  const [usage, body, footer] = [el("span", "muted usage"), el("div", "body"), el("footer")];
  const card = el("article", "step", el("h3", "", el("span", "clipped", title), usage), body, footer);
  const addJson = (title, load) => footer.append(fold(title, "", async () => code(await load())));
  return { card, usage, body, footer, addJson };
}

export function recordedCard(title, step) {
  const parts = stepCard(title);
  parts.usage.textContent = usageText(step.usage);
  const rows = [
    ...step.notes.map((note) => row("note", note)),
    ...step.said.map(({ role, content }) => row(role, content, "said")),
    step.thinking && row("thinking", step.thinking),
    step.text && row(step.is_answer ? "answer" : "text", step.text),
    ...step.calls.flatMap((call) => [callRow(call), call.result !== null && resultRow(call)]),
    step.error && row("error", step.error, "failed"),
  ];
  parts.body.append(...rows.filter(Boolean));
  return parts;
}
