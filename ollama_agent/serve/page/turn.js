// Draw one turn from its events, as they arrive or after a reload.

import { approvalPanel } from "./approval.js";
import { el, errorBox } from "./dom.js";
import { callRow, resultRows, row, stepCard, usageText } from "./step.js";
import { answerRow, growing, thinkingBox } from "./text.js";
import { waitFor } from "./waiting.js";

const NOT_KNOWN = { status: "unknown", result: "The service did not say whether this ran." };
const SEE_OUTER = { status: "stopped", result: "The result of the call around it says what became of this." };

export function turnView({ question, note }) {
  const node = el("section", "turn", el("p", "question", question), note && el("p", "note", note));
  return { node, show: runView(node) };
}

// Returns a function that draws an event of one run: the turn's own, or an inner agent's.
function runView(node) {
  const calls = [];
  let step = null;
  let isWaiting = false;
  let [text, thinking] = [null, null];

  const place = () => step?.body ?? node;
  const open = () => calls.filter(({ isAnswered }) => !isAnswered);
  const unanswered = (id) => open().find((call) => call.id === id);
  const addCall = (id, shown) => {
    const call = { id, name: shown.text.split("(")[0], outcome: el("div", "made") };
    call.node = place().appendChild(el("div", "made", callRow(shown), call.outcome));
    calls.push(call);
  };
  const addResult = (call, shown, approval) => {
    call.isAnswered = true;
    call.panel?.close(approval);
    call.inner?.({ type: "ended" });
    call.isExpired ||= approval === "expired";
    if (!call.isExpired && call.result !== shown.result) call.outcome.replaceChildren(...resultRows(shown));
    call.result = shown.result;
  };
  const waitForCalls = () => open().length > 0 && waitFor(`Running ${open().map(({ name }) => name).join(", ")}`);
  const endStep = (state) => {
    if (isWaiting) step.usage.textContent = state;
    isWaiting = false;
    thinking?.end();
  };
  // The last event lists every call, and so fills in what a broken stream missed.
  const catchUp = (shown = []) => {
    for (const each of shown.slice(calls.length)) addCall(null, each);
    calls.forEach((call, at) => (shown[at] || !call.isAnswered) && addResult(call, shown[at] ?? NOT_KNOWN));
  };

  const handlers = {
    request({ step: number, body }) {
      [step, text, thinking, isWaiting] = [stepCard(`Step ${number}`), null, null, true];
      step.usage.textContent = "waiting for the model…";
      if (body) step.addJson("Request JSON", () => body);
      node.append(step.card);
      waitFor("Waiting for the model");
    },
    response({ status, body, usage }) {
      endStep(status === 200 ? usageText(usage) : `status ${status}`);
      if (body) step.addJson("Response JSON", () => body);
    },
    text(event) {
      if (!text) {
        thinking?.end();
        const node = place().appendChild(row("text", ""));
        text = { node, add: growing(node.lastChild) };
      }
      text.add(event.text);
      waitFor("The model is writing");
    },
    thinking(event) {
      if (!thinking) place().append((thinking = thinkingBox()).node);
      thinking.add(event.text);
      if (isWaiting) waitFor("The model is thinking");
    },
    tool_call({ call, shown }) {
      endStep("");
      text = null;
      addCall(call.id, shown);
      waitForCalls();
    },
    tool_result({ call, shown, approval }) {
      addResult(unanswered(call.id), shown, approval);
      waitForCalls();
    },
    nested({ call_id, event }) {
      const call = unanswered(call_id);
      (call.inner ??= runView(call.node.insertBefore(el("div", "inner"), call.outcome)))(event);
    },
    approval(event) {
      const delegated = open().find(({ inner }) => inner);
      if (delegated) return delegated.inner(event);
      const call = unanswered(event.call.id);
      call.panel = approvalPanel(event, waitForCalls);
      call.outcome.before(call.panel.node);
      waitFor(`Waiting for you to approve ${call.name}`, true);
    },
    adjusted: ({ reason }) => node.append(el("p", "note", reason)),
    retry({ reason }) {
      endStep("failed");
      text?.node.classList.add("void");
      text = null;
      place().append(row("note", reason));
    },
    done({ result, html, shown }) {
      endStep("");
      catchUp(shown);
      text?.node.remove();
      place().append(answerRow(result, html));
    },
    error({ error, shown, is_stop }) {
      endStep(is_stop ? "stopped" : "failed");
      text?.node.classList.add("void");
      if (text) text.node.firstChild.textContent = "dropped";
      catchUp(shown);
      node.append(is_stop ? el("p", "stopped", error) : errorBox(error));
    },
    // These three are the page's own: an inner run is over, the stream is gone, a write has ended late.
    ended() {
      endStep("stopped");
      for (const call of open()) addResult(call, SEE_OUTER);
    },
    unknown(event) {
      endStep("not known");
      for (const { panel, inner } of open()) {
        panel?.close();
        inner?.(event);
      }
    },
    later: ({ shown }) => catchUp(shown),
  };
  return (event) => handlers[event.type]?.(event);
}
