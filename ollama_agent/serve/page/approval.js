// The panel that asks about one write.

import { post } from "./api.js";
import { noteApproval } from "./conversation.js";
import { button, byId, el, set, settle } from "./dom.js";
import { follow } from "./scrolling.js";

const ANSWERS = {
  approved: "Approved.",
  denied: "Denied.",
  expired: "This approval expired, so the write did not run.",
};

export function approvalPanel({ id, call, lines, earlier }, onAnswer) {
  const decide = async (approve) => {
    byId("message").focus();
    buttons.hidden = true;
    if (approve) noteApproval(id);
    try {
      await post("approval", { id, approve });
      if (buttons.isConnected) onAnswer();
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
  const warning = earlier && el("p", "warn", `This is a repeat. ${earlier}`);
  const given = lines.length > 0 && el("pre", "", lines.map((line) => el("div", "", `${line}\n`)));
  const node = el("div", "approval", el("strong", "", `${call.name} wants to write`), warning, given, buttons, status);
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
  follow(false);
  node.scrollIntoView({ block: "nearest" });
}
