// The conversation, kept across reloads. `history` is the service's text, and is never read here.

const KEY = `conversation ${location.pathname}`;

const blank = () => ({ history: "[]", turns: [] });

export const conversation = { agent: "", draft: "", ...blank(), ...JSON.parse(sessionStorage.getItem(KEY)) };

export const isEnding = (event) => ["done", "error"].includes(event?.type);

export const endingIn = (turn) => turn.events.findLast(isEnding);

export function clear() {
  Object.assign(conversation, blank());
  save();
}

export function addTurn(fields) {
  const id = Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(16).padStart(8, "0")).join("");
  // `messages` counts what the turn has in the history, and `approved` has the ids of approvals.
  const turn = { id, ...fields, events: [], approved: [], messages: 0, isCrowdedOut: false };
  conversation.turns.push(turn);
  save();
  return turn;
}

export function addEvent(turn, event) {
  if (!joinText(turn.events.at(-1), event)) turn.events.push({ ...structuredClone(event), history: undefined, calls: undefined });
  if (isEnding(event)) {
    conversation.history = event.history ?? conversation.history;
    crowdOut(event.messages_dropped ?? 0);
    turn.messages = event.messages_added ?? 0;
  } else if (event.type === "later") {
    endingIn(turn).is_writing = false;
    // After further turns, the service puts the outcome into the history that it is sent.
    const later = conversation.turns.slice(conversation.turns.indexOf(turn) + 1);
    if (later.every((each) => endingIn(each) && !each.messages)) conversation.history = event.history ?? conversation.history;
  }
  if (isEnding(event) || event.type === "later" || event.may_write) save();
}

function joinText(last, event) {
  if (last?.type !== event.type) return false;
  if (event.type === "nested") return last.call_id === event.call_id && joinText(last.event, event.event);
  if ("text" in event) last.text += event.text;
  return "text" in event;
}

// It is noted before it is sent, since it may arrive even if no answer does.
export function noteApproval(id) {
  conversation.turns.at(-1).approved.push(id);
  save();
}

// A recording can only be the first turn. It goes on live only with its own agent, and if it claims no write.
export function forgetRecording() {
  const [{ recordingOf, events } = {}, ...later] = conversation.turns;
  const isFit = recordingOf === conversation.agent && !events.some((event) => event.may_write);
  if (!recordingOf || isFit || later.some(({ messages }) => messages)) return;
  conversation.history = blank().history;
  conversation.turns[0].messages = 0;
}

function crowdOut(count) {
  for (const turn of conversation.turns) {
    const lost = Math.min(count, turn.messages);
    turn.isCrowdedOut ||= lost > 0;
    turn.messages -= lost;
    count -= lost;
  }
}

// Storage is small. What is only shown goes, step by step, so that the history and the calls stay.
const keeping = (longest) => (key, value) => {
  if (["body", "pictures", "output", "arguments"].includes(key)) return undefined;
  if (key === "html" && value?.length > longest) return undefined;
  return ["result", "text"].includes(key) && value?.length > longest ? `${value.slice(0, longest)}…` : value;
};

export function save() {
  for (const replacer of [undefined, keeping(20_000), keeping(100)]) {
    try {
      sessionStorage.setItem(KEY, JSON.stringify(conversation, replacer));
      return;
    } catch {
      sessionStorage.removeItem(KEY);
    }
  }
}
