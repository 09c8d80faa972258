import { api, asText, button, byId, callRow, el, resultRow, row, stepCard, usageText } from "./parts.js";

let history = [];
let running = null;
let recordedModel;

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function approvalPanel({ id, call, arguments: exact }) {
  const decide = async (approve) => {
    actions.replaceChildren(approve ? "Approved." : "Denied.");
    byId("message").focus();
    await api("approval", { id, approve }).catch((error) => actions.replaceChildren(error.message));
  };
  const actions = el("div", "actions", button("Approve", "primary", () => decide(true)), button("Deny", "", () => decide(false)));
  const panel = el("div", "approval", el("strong", "", `${call.name} wants to write`), el("pre", "", exact), actions);
  // The panel takes the focus, not a button, so that a stray Enter approves nothing.
  Object.assign(panel, { tabIndex: -1, role: "group", ariaLabel: `Approve ${call.name}?` });
  return panel;
}

function turnView(turn) {
  let step;
  let open = {};
  const unanswered = [];
  const write = (kind, text) => {
    open[kind] ??= step.body.appendChild(row(kind, "", kind));
    open[kind].lastChild.append(text);
  };
  return {
    request({ step: number, body }) {
      [step, open] = [stepCard(number), {}];
      step.usage.textContent = "waiting for the model…";
      step.addJson("Request JSON", body);
      turn.append(step.card);
    },
    response({ body, usage }) {
      step.usage.textContent = usageText(usage);
      if (body) step.addJson("Response JSON", body);
    },
    text: ({ text }) => write("text", text),
    thinking: ({ text }) => write("thinking", text),
    tool_call: ({ call }) => unanswered.push({ id: call.id, node: step.body.appendChild(callRow(call)) }),
    tool_result: ({ call }) => unanswered.shift().node.after(resultRow(call.status, call.output)),
    approval(event) {
      const panel = approvalPanel(event);
      const waiting = unanswered.find(({ id }) => id === event.call.id);
      waiting.node.after(panel);
      waiting.node = panel;
      panel.focus();
    },
    adjusted: ({ reason }) => turn.append(el("p", "note", reason)),
    retry({ reason }) {
      open.text?.classList.add("void");
      turn.append(el("p", "note", reason));
    },
    done() {
      open.text.classList.add("answer");
      open.text.firstChild.textContent = "answer";
    },
    error({ error }) {
      if (step?.usage.textContent.endsWith("…")) step.usage.textContent = "";
      for (const stale of turn.querySelectorAll(".approval button")) stale.disabled = true;
      turn.append(el("p", "error", error));
    },
  };
}

// A stopped turn is forgotten unless it called something, or the model would repeat a write.
function stoppedTurn(question, calls) {
  const told = ({ status, output }) => (status === "pending" ? "Outcome unknown: the run was stopped." : asText(output));
  const rounds = calls.flatMap((call) => [
    { role: "assistant", content: "", tool_calls: [{ id: call.id, function: { name: call.name, arguments: call.arguments } }] },
    { role: "tool", content: told(call), tool_name: call.name, tool_call_id: call.id },
  ]);
  return rounds.length ? [{ role: "user", content: question }, ...rounds] : [];
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

async function run(question, path, body, isLive) {
  const scroller = byId("scroller");
  const turn = el("section", "turn", el("p", "question", question));
  if (!isLive) turn.append(el("p", "note", `Replayed from a recording of ${recordedModel}. No model is running.`));
  const view = turnView(turn);
  byId("welcome").hidden = true;
  byId("log").append(turn);
  turn.scrollIntoView({ block: "end" });
  setRunning(new AbortController());
  const calls = new Map();
  let last;
  try {
    for await (last of eventsOf(await api(path, body, running.signal))) {
      if (last.call) calls.set(`${turn.childElementCount} ${last.call.id}`, last.call);
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
      view[last.type](last);
      if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
    }
    if (!["done", "error"].includes(last?.type)) throw new Error("The connection closed before the answer.");
  } catch (error) {
    view.error({ error: error.name === "AbortError" ? "Stopped." : error.message });
  }
  if (isLive && turn.isConnected) history = last?.history ?? [...history, ...stoppedTurn(question, [...calls.values()])];
  setRunning(null);
}

export function setUpChat({ agents, recordings, recorded_model }) {
  recordedModel = recorded_model;
  const [select, message] = [byId("agent"), byId("message")];
  const reset = () => {
    running?.abort();
    history = [];
    const { model, tools } = agents.find(({ name }) => name === select.value);
    byId("about").textContent = `${model} · ${tools.join(", ") || "no tools"}`;
    byId("log").replaceChildren();
    byId("welcome").hidden = false;
  };
  select.replaceChildren(...agents.map(({ name }) => new Option(name)));
  select.onchange = byId("reset").onclick = reset;
  reset();

  byId("recordings").replaceChildren(
    ...Object.entries(recordings).map(([recording, question]) => {
      const choice = button(el("strong", "", recording), "", () => {
        message.focus();
        run(question, "replay", { recording }, false);
      });
      choice.append(el("span", "muted", question));
      return choice;
    }),
  );
  byId("stop").onclick = () => running?.abort();
  message.onkeydown = (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("composer").requestSubmit();
  };
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    const text = message.value.trim();
    if (running || !text) return;
    message.value = "";
    run(text, "agent/stream", { message: text, history, agent: select.value, ask: true }, true);
  };
}
