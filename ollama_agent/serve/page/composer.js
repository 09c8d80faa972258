// The message box, with Send and Stop.

import { post } from "./api.js";
import { conversation } from "./conversation.js";
import { byId, settle } from "./dom.js";

const WARM_AFTER_MS = 1000;
const WARM_EVERY_MS = 30_000;

const message = byId("message");
let warming = null;
let warmed = { agent: "", at: 0 };

export function setDraft(text) {
  conversation.draft = message.value = text;
  message.focus();
}

export function showRunning(isRunning) {
  const [shown, hidden] = (isRunning ? ["stop", "send"] : ["send", "stop"]).map(byId);
  if (document.activeElement === hidden) message.focus();
  hidden.hidden = true;
  settle(shown).hidden = false;
}

// `send` resolves to whether it took the text.
export function setUpComposer(send, stop) {
  message.value = conversation.draft;
  message.oninput = () => {
    conversation.draft = message.value;
    warming ??= setTimeout(warm, WARM_AFTER_MS);
  };
  message.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  byId("composer").onsubmit = async (event) => {
    event.preventDefault();
    const text = message.value.trim();
    if (text && (await send(text))) setDraft(message.value.replace(text, "").trimStart());
  };
  byId("stop").onclick = stop;
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !byId("chat-view").hidden) stop();
  });
}

function warm() {
  const { agent } = conversation;
  warming = null;
  if (!message.value || (warmed.agent === agent && Date.now() - warmed.at < WARM_EVERY_MS)) return;
  warmed = { agent, at: Date.now() };
  post("warm", { agent }).catch(() => {});
}
