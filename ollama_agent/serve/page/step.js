// The card for one request and its reply, live or recorded.

import { code, el, fold, indented, set } from "./dom.js";

export function usageText({ prompt_tokens, output_tokens, seconds }) {
  return `${prompt_tokens} in · ${output_tokens} out · ${seconds.toFixed(1)} s`;
}

export function row(label, content, className = label) {
  return el("div", `row ${className}`, el("span", "label", label), el("div", "content", content));
}

export const callRow = ({ text, recovered }) => row(recovered ? "recovered" : "call", text, "call");

const pictureRow = (src) => row("image", set(el("img"), { src, alt: "An image in the conversation" }), "picture");

export const findingRow = ({ text }) => row("finding", text, "pending");

// A result that was cut is shown as the model got it.
export function resultRows({ status, result, cut_result, pictures = [], is_answer }) {
  const label = is_answer ? "answer" : status === "ok" ? "result" : status;
  const uncut = cut_result ? [fold("The result before it was cut", "", () => el("div", "content", result))] : [];
  return [row(label, cut_result ?? result, `result ${status}`), ...uncut, ...pictures.map(pictureRow)];
}

export function stepCard(title) {
  const [usage, body, footer] = [el("span", "muted usage"), el("div", "body"), el("footer")];
  const card = el("article", "step", el("h3", "", el("span", "title", title), usage), body, footer);
  const addJson = (title, load) => footer.append(fold(title, "", async () => code(indented(await load()))));
  return { card, usage, body, footer, addJson };
}

// `cardOf` draws a step that the call sent. Without it, those are left out.
export function recordedCallRows(call, cardOf) {
  const isWaiting = call.status === "pending";
  return [
    callRow(call),
    cardOf && call.steps.length > 0 && el("div", "inner", call.steps.map(cardOf)),
    call.paused && row("paused", isWaiting ? "It waits for a decision." : "The run paused here, and was resumed.", "pending"),
    ...(call.result !== null && !isWaiting ? resultRows(call) : []),
  ];
}

function messageRows({ role, text, calls, pictures }) {
  return [text && row(role, text, "said"), ...pictures.map(pictureRow), ...calls.map(callRow)];
}

export function recordedCard(title, step, cardOf) {
  const parts = stepCard(title);
  parts.usage.textContent = usageText(step.usage);
  const rows = [
    ...step.notes.map((note) => row("note", note)),
    step.endpoint !== "/api/chat" && row("endpoint", step.endpoint, "note"),
    ...Object.entries(step.new_setup).map(([name, value]) => value && row(name, value, "setup")),
    step.nested && !(cardOf && step.called_by) && row("note", "Sent by a tool."),
    step.delay && row("slow", step.delay.message, "pending"),
    ...[...step.said, ...step.added].flatMap(messageRows),
    step.thinking && fold("Thinking", "thinking recorded", () => el("div", "content", step.thinking)),
    step.text && row(step.is_answer ? "answer" : "text", step.text),
    ...step.calls.flatMap((call) => recordedCallRows(call, cardOf)),
    step.error && row("error", step.error, "failed"),
    step.run_error && step.run_error !== step.error && row("run ended", step.run_error, "failed"),
    ...step.findings.map(findingRow),
  ];
  parts.body.append(...rows.filter(Boolean));
  return parts;
}
