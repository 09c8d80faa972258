// Edit a recorded request, send it, and compare the reply; or see its rendered prompt.

import { get, post } from "./api.js";
import { changeList } from "./comparison.js";
import { button, code, el, errorBox, indented, link, set, settle } from "./dom.js";
import { href } from "./route.js";
import { heading } from "./run.js";
import { findingRow, recordedCard } from "./step.js";

// Edits outlast a visit to another view.
const drafts = new Map();

function replies({ verdict, runs, pairs: [{ changes }], response }, recorded) {
  const cards = [["Recorded", recorded], ["New", response]].map(([title, body], side) => {
    const { card, addJson } = recordedCard(title, { ...runs[side].steps[0], said: [] });
    addJson("Response JSON", () => body);
    return card;
  });
  return [
    el("h3", "", verdict),
    el("div", "pair", cards),
    changeList(changes),
  ];
}

function renderedPrompt({ prompt, is_converted, findings }) {
  const note = is_converted && el("p", "note", "This is the prompt of the /api/chat request that says the same.");
  return [el("h3", "", "Rendered prompt"), note, findings.map(findingRow), code(prompt)];
}

export async function editorView({ name, edit }, leaving) {
  const [step, key] = [Number(edit), `${edit} ${name}`];
  const recorded = await get(`fixture/${step}`, { name });
  const text = set(el("textarea", "editor"), { ariaLabel: "Request", spellcheck: false, value: drafts.get(key) ?? indented(recorded.request) });
  const output = set(el("div", "stack"), { role: "status" });
  const show = (...nodes) => {
    output.replaceChildren(el("div", "stack", ...nodes));
    output.scrollIntoView({ block: "nearest" });
  };
  let asking = null;

  const ask = async (path, draw) => {
    const question = `${path} ${text.value}`;
    if (asking?.question === question && !asking.signal.aborted) return;
    asking?.abort();
    const own = (asking = set(new AbortController(), { question }));
    const { signal } = own;
    const cancel = () => {
      asking.abort();
      show(el("p", "note", "Stopped."));
      text.focus();
    };
    show(el("div", "actions", el("span", "note", "Waiting for Ollama…"), settle(button("Stop", "small", cancel))));
    try {
      const response = await post(path, { name, step, request: text.value }, AbortSignal.any([signal, leaving]));
      show(...draw(await response.json()));
    } catch (error) {
      if (!signal.aborted) show(errorBox(error.message));
    }
    own.question = null;
  };
  const isSecondClick = (event) => event?.detail > 1;
  const send = (event) => isSecondClick(event) || ask("send", (answer) => replies(answer, recorded.response));
  const render = (event) => isSecondClick(event) || ask("prompt", renderedPrompt);
  const revert = () => {
    asking?.abort();
    output.replaceChildren();
    text.value = indented(recorded.request);
    drafts.delete(key);
  };
  text.oninput = () => drafts.set(key, text.value);
  text.onkeydown = (event) => void (event.key === "Enter" && (event.ctrlKey || event.metaKey) && send());

  return [
    heading(`Edit the request of step ${step}`),
    el("p", "note", "From ", link(href({ name, step }), "", name), ". It is sent exactly as written. No tool runs, and the fixture stays as it is."),
    text,
    el("div", "actions", button("Send", "primary", send), button("Show prompt", "", render), button("Revert", "", revert)),
    output,
  ];
}
