// The searchable list of evaluations and fixtures. It is one tab stop; arrow keys move within it.

import { badge, byId, el, link, plural, set } from "./dom.js";
import { href } from "./route.js";

const [list, search] = [byId("list"), byId("search")];
let groups = [];
let current = "";

const firstFill = Promise.withResolvers();

export const listed = () => firstFill.promise;

export function outcomeBadge({ outcome, problems, failed_in }) {
  if (failed_in) return badge("failed", "bad");
  if (outcome !== "ok") return badge(outcome, ["failed", "damaged"].includes(outcome) ? "bad" : "warn");
  return problems ? badge(plural(problems, "problem"), "warn") : null;
}

function item(query, { name, about, models = [], words = "" }, mark) {
  const parts = name.split("/");
  const [last, folder] = [parts.pop(), parts.slice(2).join("/")];
  const title = el("span", "item-title", el("span", "title", last), mark);
  const notes = [[folder, ...models].filter(Boolean).join(" · "), about].map((text) => text && el("span", "note clipped", text));
  const node = set(link(href(query), "item", title, notes), { title: name, tabIndex: -1 });
  return { node, name, words: `${name} ${about} ${words} ${mark?.textContent ?? ""}`.toLowerCase() };
}

const fixtureItem = (fixture) => item({ name: fixture.name }, fixture, outcomeBadge(fixture));

const evaluationItem = (each) => item({ evaluation: each.name }, each, each.failed ? badge(`${each.failed} failed`, "bad") : outcomeBadge(each));

export function fillList({ fixtures, evaluations }) {
  const focused = list.contains(document.activeElement) && document.activeElement.title;
  const groupOf = ({ name, is_own }) => {
    if (!is_own) return "Examples";
    return evaluations.some((each) => name.startsWith(`${each.name}/`)) ? "Runs of evaluations" : "Your fixtures";
  };
  const grouped = { Evaluations: evaluations.map(evaluationItem), "Your fixtures": [], "Runs of evaluations": [], Examples: [] };
  for (const fixture of fixtures) grouped[groupOf(fixture)].push(fixtureItem(fixture));
  const isFirstFill = groups.length === 0;
  groups = Object.entries(grouped).map(([title, items]) => {
    const nodes = items.map(({ node }) => node);
    return { items, node: el("section", "", el("h2", "", title), nodes) };
  });
  list.replaceChildren(...groups.map(({ node }) => node));
  byId("names").replaceChildren(...fixtures.map(({ name }) => new Option(name)));
  firstFill.resolve();
  if (isFirstFill) markCurrent(current);
  else filter();
  visible().find(({ name }) => name === focused)?.node.focus({ preventScroll: true });
}

export function markCurrent(name) {
  current = name;
  filter();
  list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
}

const visible = () => groups.flatMap(({ items }) => items).filter(({ node }) => !node.hidden);

function filter() {
  const wanted = search.value.toLowerCase().split(/\s+/);
  for (const group of groups) {
    for (const { node, name, words } of group.items) {
      const hidden = !wanted.every((word) => words.includes(word));
      set(node, { hidden, tabIndex: -1, ariaCurrent: name === current ? "true" : null });
    }
    group.node.hidden = group.items.every(({ node }) => node.hidden);
  }
  const [shown, total] = [visible(), groups.flatMap(({ items }) => items).length];
  (shown.find(({ name }) => name === current) ?? shown[0])?.node.setAttribute("tabindex", 0);
  byId("count").textContent = search.value ? `${shown.length} of ${total} match` : "";
}

export function setUpList() {
  search.oninput = filter;
  search.parentElement.onkeydown = (event) => {
    const stops = [search, ...visible().map(({ node }) => node)];
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Enter" && event.target === search) stops[1]?.click();
    if (!move) return;
    event.preventDefault();
    stops[stops.indexOf(event.target) + move]?.focus();
  };
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input, textarea") || !search.offsetParent) return;
    event.preventDefault();
    search.focus();
  });
}
