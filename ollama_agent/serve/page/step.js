// The card for one request and its reply, live or recorded.

import { code, el, fold, plural } from "./dom.js";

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

export function recordedCallRows(call) {
  const isWaiting = call.status === "pending";
  return [
    callRow(call),
    call.paused && row("paused", isWaiting ? "It waits for a decision." : "The run paused here, and was resumed.", "pending"),
    call.result !== null && !isWaiting && resultRow(call),
  ];
}

function messageRows({ role, text, calls, images }) {
  const content = [text, images && `[${plural(images, "image")}]`].filter(Boolean).join(" ");
  return [content && row(role, content, "said"), ...calls.map(callRow)];
}

export function recordedCard(title, step) {
  const parts = stepCard(title);
  parts.usage.textContent = usageText(step.usage);
  const rows = [
    ...step.notes.map((note) => row("note", note)),
    step.endpoint !== "/api/chat" && row("endpoint", step.endpoint, "note"),
    step.nested && row("note", "Sent by a tool."),
    step.delay && row("slow", step.delay.message, "pending"),
    ...[...step.said, ...step.added].flatMap(messageRows),
    step.thinking && row("thinking", step.thinking),
    step.text && row(step.is_answer ? "answer" : "text", step.text),
    ...step.calls.flatMap(recordedCallRows),
    step.error && row("error", step.error, "failed"),
    step.run_error && step.run_error !== step.error && row("run ended", step.run_error, "failed"),
  ];
  parts.body.append(...rows.filter(Boolean));
  return parts;
}
