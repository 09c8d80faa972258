// A model's text: as it arrives, as reasoning that folds away, and as a finished answer.

import { button, el, set } from "./dom.js";
import { row } from "./step.js";

const BLOCK = 1000;
const COPIED_MS = 1500;

// Returns a function that adds text. It is kept in short blocks, so that only the last is laid out again.
export function growing(node) {
  let block = null;
  return (text) => {
    for (const piece of text.split(/(?<=\n)/)) {
      const isFull = !block || block.length > (block.data.endsWith("\n") ? BLOCK : 4 * BLOCK);
      if (isFull) block = node.appendChild(el("div")).appendChild(new Text());
      block.appendData(piece);
    }
  };
}

export function thinkingBox() {
  const [summary, lines] = [el("summary", "", "Thinking…"), el("div")];
  const node = set(el("details", "thinking", summary, set(el("div", "content", lines), { tabIndex: 0 })), { open: true });
  let isUsers = false;
  summary.onclick = () => void (isUsers = true);
  const end = () => {
    summary.textContent = "Thinking";
    node.open &&= isUsers;
  };
  return { node, add: growing(lines), end };
}

// `html` is the service's rendering, in which the model's own markup is text.
export function answerRow(text, html) {
  const node = row("answer", html ? "" : text);
  if (html) set(node.lastChild, { innerHTML: html }).classList.add("markdown");
  for (const pre of node.querySelectorAll("pre")) {
    const block = el("div", "code-block");
    pre.replaceWith(block);
    block.append(copyButton(pre.textContent.replace(/\n$/, ""), "Copy the code"), set(pre, { tabIndex: 0 }));
  }
  for (const table of node.querySelectorAll("table")) {
    const frame = set(el("div", "table-frame"), { tabIndex: 0 });
    table.replaceWith(frame);
    frame.append(table);
  }
  node.append(copyButton(text, "Copy the answer"));
  return node;
}

function copyButton(text, title) {
  const node = button("Copy", "small copy", async () => {
    node.textContent = (await copy(text)) ? "Copied" : "Not copied";
    setTimeout(() => (node.textContent = "Copy"), COPIED_MS);
  });
  return set(node, { title });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that comes over plain HTTP from another machine has no `navigator.clipboard`.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  return document.execCommand("copy");
}
