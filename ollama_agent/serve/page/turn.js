// Draw one turn from its events, as they arrive or after a reload.

import { approvalPanel } from "./approval.js";
import { el, errorBox } from "./dom.js";
import { callRow, resultRows, row, stepCard, usageText } from "./step.js";

const NOT_KNOWN = { status: "unknown", result: "The service did not say whether this ran." };

export function turnView({ question, note }) {
  const node = el("section", "turn", el("p", "question", question), note && el("p", "note", note));
  return { node, show: runView(node) };
}

// Returns a function that draws an event of one run: the turn's own, or an inner agent's.
function runView(node) {
  const starting = node.appendChild(el("p", "note", "Waiting for the model…"));
  const calls = [];
  let step = null;
  let isWaiting = false;
  let texts = {};

  const place = () => step?.body ?? node;
  const write = (kind, text) => (texts[kind] ??= place().appendChild(row(kind, ""))).lastChild.append(text);
  const unanswered = (id) => calls.find((call) => call.id === id && !call.isAnswered);
  const addCall = (id, shown) => {
    const call = { id, node: place().appendChild(el("div", "made", callRow(shown))) };
    calls.push(call);
    return call;
  };
  const addResult = (call, shown, approval) => {
    call.isAnswered = true;
    call.panel?.close(approval);
    call.inner?.({ type: "ended" });
    if (approval !== "expired") call.node.append(...resultRows(shown));
  };
  const endStep = (state) => {
    if (isWaiting) step.usage.textContent = state;
    isWaiting = false;
  };
  // The last event lists every call, and so fills in what a broken stream missed.
  const catchUp = (shown = []) => {
    for (const each of shown.slice(calls.length)) addCall(null, each);
    calls.forEach((call, at) => call.isAnswered || addResult(call, shown[at] ?? NOT_KNOWN));
  };

  const handlers = {
    request({ step: number, body }) {
      [step, texts, isWaiting] = [stepCard(`Step ${number}`), {}, true];
      step.usage.textContent = "waiting for the model…";
      if (body) step.addJson("Request JSON", () => body);
      node.append(step.card);
    },
    response({ status, body, usage }) {
      endStep(status === 200 ? usageText(usage) : `status ${status}`);
      if (body) step.addJson("Response JSON", () => body);
    },
    text: ({ text }) => write("text", text),
    thinking: ({ text }) => write("thinking", text),
    tool_call({ call, shown }) {
      texts = {};
      addCall(call.id, shown);
    },
    tool_result: ({ call, shown, approval }) => addResult(unanswered(call.id), shown, approval),
    nested({ call_id, event }) {
      const call = unanswered(call_id);
      (call.inner ??= runView(call.node.appendChild(el("div", "inner"))))(event);
    },
    ended() {
      endStep("stopped");
      catchUp();
    },
    approval(event) {
      const delegated = calls.find(({ inner, isAnswered }) => inner && !isAnswered);
      if (delegated) return delegated.inner(event);
      const call = unanswered(event.call.id);
      call.panel = approvalPanel(event);
      call.node.append(call.panel.node);
    },
    adjusted: ({ reason }) => node.append(el("p", "note", reason)),
    retry({ reason }) {
      endStep("failed");
      texts.text?.classList.add("void");
      place().append(row("note", reason));
    },
    done({ result, shown }) {
      endStep("");
      catchUp(shown);
      texts.text?.remove();
      place().append(row("answer", result));
    },
    error({ error, shown, is_stop }) {
      endStep(is_stop ? "stopped" : "failed");
      for (const unsent of Object.values(texts)) {
        unsent.classList.add("void");
        unsent.firstChild.textContent = "dropped";
      }
      catchUp(shown);
      node.append(is_stop ? el("p", "stopped", error) : errorBox(error));
    },
  };
  return (event) => {
    starting.remove();
    handlers[event.type]?.(event);
  };
}
