// The panel that asks about one write.

import { post } from "./api.js";
import { button, byId, el, set, settle } from "./dom.js";

const ANSWERS = {
  approved: "Approved.",
  denied: "Denied.",
  expired: "This approval expired, so the write did not run.",
};

export function approvalPanel({ id, call, arguments: exact, repeat }) {
  const decide = async (approve) => {
    byId("message").focus();
    buttons.hidden = true;
    try {
      await post("approval", { id, approve });
      close(approve ? "approved" : "denied");
    } catch (error) {
      if (!buttons.isConnected) return;
      status.textContent = error.message;
      buttons.hidden = error.status === 404;
    }
  };
  // Without an answer, the turn has ended, and the call's result says what became of it.
  const close = (answer) => {
    if (node.contains(document.activeElement)) byId("message").focus();
    if (answer) status.textContent = ANSWERS[answer];
    buttons.remove();
    node.classList.add("closed");
  };
  const status = set(el("p", "answer-given"), { role: "status" });
  const buttons = el(
    "div",
    "actions",
    settle(button("Approve", "primary", () => decide(true))),
    settle(button("Deny", "", () => decide(false))),
  );
  const warning = repeat && el("p", "warn", "This is a repeat: the same write has already run in this turn.");
  const node = el("div", "approval", el("strong", "", `${call.name} wants to write`), warning, el("pre", "", exact), buttons, status);
  set(node, { tabIndex: -1, role: "group", ariaLabel: `Approve ${call.name}?` });
  node.onkeydown = (event) => {
    const isTyping = event.key.length === 1 && !(event.ctrlKey || event.metaKey);
    if (event.target === node && isTyping) byId("message").focus();
  };
  return { node, close };
}

// The panel takes the focus, not a button, so that a stray Enter approves nothing.
export function drawAttention(node) {
  const isBusy = byId("message").value || document.activeElement === byId("agent");
  if (!isBusy) node.focus({ preventScroll: true });
  node.scrollIntoView({ block: "nearest" });
}
