// Get a turn's events. There is always a last one, and only the service can write history into it.

import { eventsOf, post } from "./api.js";
import { isEnding } from "./conversation.js";

const STOPPED = 499;
const PAUSES_MS = [0, 500, 1500];

export async function* run(path, body, signal) {
  try {
    for await (const event of eventsOf(await post(path, body, signal))) {
      yield event;
      if (isEnding(event)) return;
    }
  } catch (error) {
    if (error.status) return yield { type: "error", error: error.message };
  }
  yield await stop(body.turn, signal.aborted ? null : "The connection to the service broke off.");
}

// Without a `cause`, the user asked for it.
export async function stop(turn, cause) {
  const stopped = { type: "error", error: cause ?? "Stopped.", is_stop: !cause };
  for (const pause of PAUSES_MS) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    try {
      const ending = await (await post("stop", { turn })).json();
      return ending.status === STOPPED ? { ...ending, ...stopped } : ending;
    } catch (error) {
      if (error.status) return stopped;
    }
  }
  return { type: "error", error: "Cannot reach the service. Check that it is still running." };
}
