// The chat view: send turns, learn how each ended, and show which of them the model will see.

import { drawAttention } from "./approval.js";
import { setDraft, setUpComposer, showRunning } from "./composer.js";
import { addEvent, addTurn, clear, conversation, endingIn, forgetRecording, isEnding, save } from "./conversation.js";
import { button, byId, el } from "./dom.js";
import { endingOf, laterEndingOf, streamed } from "./running.js";
import { follow, setUpScrolling } from "./scrolling.js";
import { turnView } from "./turn.js";
import { waitFor } from "./waiting.js";

const ASK_EVERY_MS = 1000;
const LEAVING = "A write in this chat may still be under way. A new chat will not show how it ends. Start one anyway?";

const select = byId("agent");
const views = new Map();
let agents = [];
let running = null;
let asking = null;

const unended = () => conversation.turns.find((turn) => !endingIn(turn));
const stillWriting = () => conversation.turns.filter((turn) => endingIn(turn)?.is_writing);

function draw(turn) {
  const view = turnView(turn);
  views.set(turn, view);
  byId("welcome").hidden = true;
  byId("log").append(view.node);
  turn.events.forEach(view.show);
}

function mark(turn, className, text, ...actions) {
  const { node } = views.get(turn);
  const fate = el("div", "fate", el("span", "note", text), actions);
  if (node.querySelector(".fate")?.isEqualNode(fate)) return;
  node.querySelector(".fate")?.remove();
  node.className = `turn ${className}`;
  if (text) node.append(fate);
}

function markFate(turn) {
  const ending = endingIn(turn);
  const edit = button("Edit", "small", () => setDraft([conversation.draft, turn.question].join("\n").trim()));
  if (!ending) return;
  if (turn.isCrowdedOut) {
    mark(turn, "dropped", "Dropped to make room in the context window. The model no longer sees this turn.");
  } else if (ending.type === "done") {
    if (turn.messages) mark(turn, "", "");
    else mark(turn, "dropped", "Only a recording: the model will not see this turn.");
  } else if (turn.messages) {
    const more = ending.may_have_written ? " It may have made further calls, which the page did not see." : "";
    mark(turn, "", `The model will see this message and its calls, so you can ask it to continue.${more}`);
  } else if (ending.may_have_written) {
    mark(turn, "unknown", "The model will not see this turn, though a write may have run in it. Check that before you send this again.", edit);
  } else {
    const retry = button("Retry", "small", async () => (await send(turn.question)) && byId("message").focus());
    const later = conversation.turns.slice(conversation.turns.indexOf(turn) + 1);
    const mayBeDone = later.some(({ events }) => events.some((event) => event.may_write || event.may_have_written));
    mark(turn, "dropped", "Dropped: the model will not see this turn.", !mayBeDone && retry, edit);
  }
}

function show(turn, event) {
  const view = views.get(turn);
  const wasAsking = turn.events.at(-1)?.type === "approval";
  if (event.type !== "unknown") addEvent(turn, event);
  view.show(event);
  if (event.type === "approval") drawAttention(view.node.querySelector(".approval:not(.closed)"));
  else if (event.type === "unknown") mark(turn, "unknown", `The page does not know how this turn ended. ${event.why} It keeps asking.`);
  else if (wasAsking || event.type === "error") follow();
  if (isEnding(event)) conversation.turns.forEach(markFate);
}

function showIdle() {
  if (running) return;
  waitFor(unended() ? "Asking the service how the turn ended" : stillWriting().length > 0 ? "Waiting for a write to end" : "");
}

// Asks about a turn whose stream is gone, and about writes that have outlasted their turns.
function catchUp() {
  const askAll = async () => {
    const lost = !running && unended();
    const ending = lost && (await endingOf(lost, conversation.history));
    if (views.has(lost)) show(lost, ending);
    for (const turn of stillWriting()) {
      const later = await laterEndingOf(turn);
      if (views.has(turn) && !later.is_writing) show(turn, { ...later, type: "later" });
    }
    showIdle();
  };
  return (asking ??= askAll().finally(() => (asking = null)));
}

async function run(fields, path, body) {
  const [turn, controller] = [addTurn(fields), (running = new AbortController())];
  draw(turn);
  showRunning(true);
  waitFor("Waiting for the model");
  follow();
  for await (const event of streamed(path, { ...body, turn: turn.id }, controller.signal)) {
    if (running === controller) show(turn, event);
  }
  if (running !== controller) return;
  const is_stop = controller.signal.aborted;
  turn.stop ??= { is_stop, error: is_stop ? "Stopped." : "The connection to the service broke off." };
  save();
  running = null;
  showRunning(false);
  showIdle();
  await asking;
  if (unended()) catchUp();
}

async function send(message) {
  if (!running && unended()) await catchUp();
  if (running || unended()) return false;
  forgetRecording();
  conversation.turns.forEach(markFate);
  const { agent, history } = conversation;
  const mayWrite = agents.find(({ name }) => name === agent).may_write;
  run({ question: message, mayWrite }, "agent/stream", { message, history, agent, ask: true });
  return true;
}

function reset() {
  const mayBeWriting = unended()?.events.some((event) => event.may_write) || stillWriting().length > 0;
  if (mayBeWriting && !confirm(LEAVING)) return;
  running?.abort();
  running = null;
  showRunning(false);
  clear();
  views.clear();
  showIdle();
  byId("log").replaceChildren();
  byId("welcome").hidden = false;
  byId("scroller").scrollTop = 0;
  byId("message").focus();
}

// A copy of the tab gets the conversation too, but not `stop`, and so leaves the turn running.
function leave() {
  if (running) unended().stop = { error: "Stopped, because the page was reloaded." };
  save();
}

export function setUpChat({ agents: served, recordings, recorded_model }) {
  agents = served;
  const choose = (wanted) => {
    const { name, model, tools } = agents.find(({ name }) => name === wanted) ?? agents[0];
    conversation.agent = select.value = name;
    byId("about").textContent = `${model} · ${tools.join(", ") || "no tools"}`;
  };
  select.replaceChildren(...agents.map(({ name }) => new Option(name)));
  select.onchange = () => choose(select.value);
  choose(conversation.agent);

  const note = `Replayed from a recording of ${recorded_model}. No model is running.`;
  for (const { name, agent, question } of recordings) {
    const label = [el("strong", "", name), el("span", "muted clipped", question)];
    const replay = () => {
      choose(agent);
      run({ question, note, recordingOf: agent }, "replay", { recording: name });
      byId("message").focus();
    };
    byId("recordings").append(button(label, "", replay));
  }
  byId("about-recordings").hidden = recordings.length === 0;
  byId("reset").onclick = reset;
  setUpComposer(send, () => running?.abort());
  setUpScrolling();
  window.addEventListener("pagehide", leave);
  conversation.turns.forEach(draw);
  conversation.turns.forEach(markFate);
  showIdle();
  catchUp();
  setInterval(catchUp, ASK_EVERY_MS);

  return () => {
    document.title = "ollama-agent";
    if (conversation.turns.length) follow();
    byId("message").focus();
  };
}
