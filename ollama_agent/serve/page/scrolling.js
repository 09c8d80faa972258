// Keep the end of the conversation in view, until the user scrolls up.

import { byId } from "./dom.js";

const NEAR_END_PX = 80;

const scroller = byId("scroller");
let isFollowing = true;

export function follow(shouldFollow = true) {
  isFollowing = shouldFollow;
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
}

export function setUpScrolling() {
  let top = 0;
  scroller.onscroll = () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
    if (isAtEnd || scroller.scrollTop < top) isFollowing = isAtEnd;
    top = scroller.scrollTop;
  };
  // What the user unfolds is to be read from its start.
  scroller.onclick = (event) => void (event.target.matches("summary") && follow(false));
  // It runs once a frame at most, however many tokens came.
  new ResizeObserver(() => byId("log").hasChildNodes() && follow(isFollowing)).observe(byId("log"));
}
