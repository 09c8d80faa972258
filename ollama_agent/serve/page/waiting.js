// Say what the page is waiting for, in the header, where both views show it.

import { byId } from "./dom.js";

const MARK = "Approval needed · ";

let since = 0;

// An empty text ends the wait. One for the user also marks the tab's title.
export function waitFor(text, isForUser = false) {
  if (text === byId("awaited").textContent) return;
  since = Date.now();
  byId("awaited").textContent = text;
  byId("waiting").hidden = !text;
  byId("waiting").classList.toggle("warn", isForUser);
  tick();
}

function tick() {
  const seconds = Math.floor((Date.now() - since) / 1000);
  byId("waited").textContent = seconds < 2 ? "" : seconds < 120 ? `${seconds} s` : `${Math.floor(seconds / 60)} min`;
  const title = MARK.repeat(byId("waiting").classList.contains("warn")) + document.title.replace(MARK, "");
  if (title !== document.title) document.title = title;
}

setInterval(tick, 1000);
