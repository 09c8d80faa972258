// The conversation, kept across reloads. `history` is the service's text, and is never read here.

const KEY = `conversation ${location.pathname}`;

const blank = () => ({ history: "[]", turns: [] });

export const conversation = { agent: "", draft: "", ...blank(), ...JSON.parse(sessionStorage.getItem(KEY)) };

export const isEnding = (event) => ["done", "error"].includes(event?.type);

export function clear() {
  Object.assign(conversation, blank());
  save();
}

export function addTurn(fields) {
  const id = Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(16).padStart(8, "0")).join("");
  // `messages` counts what the turn has in the history.
  const turn = { id, ...fields, events: [], messages: 0, isCrowdedOut: false };
  conversation.turns.push(turn);
  save();
  return turn;
}

export function addEvent(turn, event) {
  const last = turn.events.at(-1);
  if ("text" in event && last?.type === event.type) last.text += event.text;
  else turn.events.push({ ...event, history: undefined, calls: undefined });
  if (isEnding(event)) {
    conversation.history = event.history ?? conversation.history;
    crowdOut(event.messages_dropped ?? 0);
    turn.messages = event.messages_added ?? 0;
    save();
  }
}

function crowdOut(count) {
  for (const turn of conversation.turns) {
    const lost = Math.min(count, turn.messages);
    turn.isCrowdedOut ||= lost > 0;
    turn.messages -= lost;
    count -= lost;
  }
}

// Storage is small, and most of a conversation is its steps' JSON, so that goes first.
export function save() {
  for (const replacer of [undefined, (key, value) => (key === "body" ? "" : value)]) {
    try {
      sessionStorage.setItem(KEY, JSON.stringify(conversation, replacer));
      return;
    } catch {
      sessionStorage.removeItem(KEY);
    }
  }
}
