// The fixtures view: keep the list fresh, and open what the URL names.

import { get } from "./api.js";
import { comparisonView } from "./comparison.js";
import { byId, el, errorBox, patch } from "./dom.js";
import { editorView } from "./editor.js";
import { evaluationView } from "./evaluation.js";
import { fillList, markCurrent, setUpList } from "./list.js";
import { currentRoute } from "./route.js";
import { heading, runView } from "./run.js";

const POLL_MS = 2000;
const NOTHING = { fixtures: [], evaluations: [] };

const [view, detail] = [byId("fixtures-view"), byId("detail")];
let canSend = false;
let listing = NOTHING;
let visit = new AbortController();

function content(route, leaving) {
  if (route.evaluation) return evaluationView(route);
  if (route.name && route.edit && canSend) return editorView(route, leaving);
  if (route.name) return (route.with ? comparisonView : runView)(route, canSend);
  const advice = "Choose one to see its steps, or to compare it with another. Those under the folder given as --fixtures are listed first, as they are recorded.";
  return [heading("Recorded runs"), el("p", "muted", advice)];
}

async function draw(route, isUpdate = false) {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const nodes = await Promise.resolve(content(route, signal)).catch((error) => [errorBox(error.message)]);
  if (signal.aborted) return false;
  if (!isUpdate) detail.replaceChildren();
  patch(detail, nodes.flat().filter(Boolean));
  byId(`step-${route.step}`)?.classList.add("linked");
  return true;
}

async function open(route) {
  const name = route.evaluation ?? route.name;
  view.classList.toggle("is-open", Boolean(name));
  document.title = `${name ?? "Fixtures"} · ollama-agent`;
  markCurrent(name);
  if (!(await draw(route))) return;
  const linked = detail.querySelector(".linked");
  byId("pane").scrollTop = 0;
  (linked ?? detail.querySelector(".opens-here"))?.scrollIntoView({ block: linked ? "start" : "nearest" });
  const isInList = document.activeElement.matches("aside *") && document.activeElement.offsetParent;
  if (!isInList) (name ? linked ?? detail.querySelector("h2") : byId("search"))?.focus({ preventScroll: true });
}

async function refresh() {
  const [before, route] = [listing, currentRoute()];
  listing = await get("fixtures");
  if (JSON.stringify(listing) !== JSON.stringify(before)) fillList(listing);
  const versions = ({ fixtures, evaluations }) =>
    String([...fixtures, ...evaluations].filter(({ name }) => [route.name, route.with, route.evaluation].includes(name)).map(({ version, failure }) => [version, failure]));
  const isStale = before !== NOTHING && versions(before) !== versions(listing);
  if (isStale && !route.edit && JSON.stringify(route) === JSON.stringify(currentRoute())) await draw(route, true);
}

async function poll() {
  if (!view.hidden && !document.hidden) {
    try {
      await refresh();
    } catch (error) {
      byId("count").textContent = error.message;
      listing = NOTHING;
    }
  }
  setTimeout(poll, POLL_MS);
}

export function setUpFixtures({ can_send }) {
  canSend = can_send;
  setUpList();
  let polling = null;
  return (route) => {
    polling ??= poll();
    open(route);
  };
}
