// Get a turn's events, and learn how it ended. Only the service can write history.

import { eventsOf, post } from "./api.js";
import { isEnding } from "./conversation.js";

const STOPPED = 499;
const PATIENCE_MS = 5000;

const ask = async (path, body) => (await post(path, body, AbortSignal.timeout(PATIENCE_MS))).json();

// If the stream breaks off or is aborted, there is no last event.
export async function* streamed(path, body, signal) {
  try {
    for await (const event of eventsOf(await post(path, body, signal))) {
      yield event;
      if (isEnding(event)) return;
    }
  } catch (error) {
    if (error.isRefusal) yield { type: "error", error: error.message };
  }
}

// Returns the last event, or why it is not known. A turn that this tab has left is stopped first.
export async function endingOf(turn, history) {
  const { stop } = turn;
  try {
    const ending = await ask(stop ? "stop" : "turn", { turn: turn.id }).catch((error) => {
      if (error.isRefusal && error.status === 404) return recovered(turn, history);
      throw error;
    });
    if (ending.type === "running") return { type: "unknown", why: "It is still running, in another tab." };
    return ending.status === STOPPED ? { ...ending, ...stop } : ending;
  } catch (error) {
    return { type: "unknown", why: error.isRefusal ? error.message : "The service cannot be reached." };
  }
}

async function recovered({ question, events, approved, stop, mayWrite }, history) {
  const seen = events.flatMap((event) => event.seen ?? []);
  const asked = events.findLast(({ type }) => type === "approval");
  // A copy of the tab has not seen the end, so the original may have approved.
  const is_unapproved = Boolean(stop && asked && !approved.includes(asked.id));
  const ending = await ask("recover", { message: question, history, seen, is_unapproved }).catch((error) => {
    if (error.isRefusal) return { type: "error", error: error.message };
    throw error;
  });
  return { ...ending, may_have_written: mayWrite };
}

// Returns the last event again, with what has become of a write that outlasted the turn.
export async function laterEndingOf(turn) {
  try {
    return await ask("turn", { turn: turn.id });
  } catch (error) {
    return { is_writing: !error.isRefusal };
  }
}
