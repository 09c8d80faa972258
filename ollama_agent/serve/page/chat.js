// The chat view: send turns, and show which of them the model will see.

import { drawAttention } from "./approval.js";
import { setDraft, setUpComposer, showRunning } from "./composer.js";
import { addEvent, addTurn, clear, conversation, isEnding, save } from "./conversation.js";
import { button, byId, el } from "./dom.js";
import { run, stop } from "./running.js";
import { turnView } from "./turn.js";

const NEAR_END_PX = 80;

const [scroller, select] = [byId("scroller"), byId("agent")];
const views = new Map();
let running = null;

const scrollToEnd = () => (scroller.scrollTop = scroller.scrollHeight);

function draw(turn) {
  const view = turnView(turn);
  views.set(turn, view);
  byId("welcome").hidden = true;
  byId("log").append(view.node);
  turn.events.forEach(view.show);
}

function markFate(turn) {
  const { node } = views.get(turn);
  const ending = turn.events.at(-1);
  const mark = (className, text, ...actions) => {
    node.querySelector(".fate")?.remove();
    node.className = `turn ${className}`;
    node.append(el("div", "fate", el("span", "note", text), actions));
  };
  if (turn.isCrowdedOut) {
    mark("dropped", "Dropped to make room in the context window. The model no longer sees this turn.");
  } else if (ending?.type === "error" && turn.messages) {
    mark("", "The model will see this message and its calls, so you can ask it to continue.");
  } else if (ending?.type === "error") {
    const retry = button("Retry", "small", () => send(turn.question) && byId("message").focus());
    const edit = button("Edit", "small", () => setDraft([conversation.draft, turn.question].join("\n").trim()));
    mark("dropped", "Dropped: the model will not see this turn.", retry, edit);
  }
}

async function follow(turn, eventsUntil) {
  const [view, controller] = [views.get(turn), (running = new AbortController())];
  showRunning(true);
  scrollToEnd();
  for await (const event of eventsUntil(controller.signal)) {
    if (running !== controller) return;
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
    addEvent(turn, event);
    view.show(event);
    if (isEnding(event)) conversation.turns.forEach(markFate);
    if (event.type === "approval") drawAttention(view.node.querySelector(".approval:not(.closed)"));
    else if (isAtEnd || event.type === "error") scrollToEnd();
  }
  if (running !== controller) return;
  running = null;
  showRunning(false);
}

function start(fields, path, body) {
  if (running) return false;
  const turn = addTurn(fields);
  draw(turn);
  follow(turn, (signal) => run(path, { ...body, turn: turn.id }, signal));
  return true;
}

function send(message) {
  const { agent, history } = conversation;
  return start({ question: message }, "agent/stream", { message, history, agent, ask: true });
}

function reset() {
  running?.abort();
  running = null;
  showRunning(false);
  clear();
  views.clear();
  byId("log").replaceChildren();
  byId("welcome").hidden = false;
  scroller.scrollTop = 0;
  byId("message").focus();
}

function restore() {
  conversation.turns.forEach(draw);
  conversation.turns.forEach(markFate);
  const last = conversation.turns.at(-1);
  if (!last || isEnding(last.events.at(-1))) return;
  follow(last, async function* () {
    yield await stop(last.id, "Stopped, because the page was reloaded.");
  });
}

export function setUpChat({ agents, recordings, recorded_model }) {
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
      start({ question, note }, "replay", { recording: name });
      byId("message").focus();
    };
    byId("recordings").append(button(label, "", replay));
  }
  byId("reset").onclick = reset;
  setUpComposer(send, () => running?.abort());
  // Leaving aborts the stream, and the next visit asks how the turn ended.
  window.addEventListener("pagehide", save);
  restore();

  return () => {
    document.title = "ollama-agent";
    if (conversation.turns.length) scrollToEnd();
    byId("message").focus();
  };
}
