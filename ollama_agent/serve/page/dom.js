// Build elements. Strings only ever become text nodes.

const SETTLE_MS = 500;

export const byId = (id) => document.getElementById(id);

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export const set = Object.assign;

export const link = (href, className, ...children) => set(el("a", className, ...children), { href });

export const badge = (text, tone) => el("span", `badge ${tone}`, text);

export const errorBox = (text) => set(el("p", "error", text), { role: "alert" });

// Indents JSON that came as one line. Parsing it would round its numbers, so only spaces are added.
export function indented(text) {
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  if (text.trim().includes("\n")) return text;
  let depth = 0;
  const newline = (change) => `\n${"  ".repeat((depth += change))}`;
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*\]|\{\s*\}|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return token + newline(1);
    if (token === "}" || token === "]") return newline(-1) + token;
    return { ",": `,${newline(0)}`, ":": ": " }[token] ?? token.trim();
  });
}

// Replaces only the children that have changed, and opens again the folds that were open in those.
export function patch(parent, nodes) {
  const foldsIn = (node) => [...(node.matches("details") ? [node] : []), ...node.querySelectorAll("details")];
  const keyOf = (fold) => `${fold.closest("[id]")?.id} ${fold.firstChild.textContent}`;
  const wereOpen = new Set([...parent.querySelectorAll("details[open]")].map(keyOf));
  nodes.forEach((node, at) => {
    const old = parent.children[at];
    node.drawnAs = node.outerHTML;
    if (old?.drawnAs === node.drawnAs) return;
    if (old) old.replaceWith(node);
    else parent.append(node);
    for (const fold of foldsIn(node)) fold.open = wereOpen.has(keyOf(fold));
  });
  while (parent.children.length > nodes.length) parent.lastChild.remove();
}

export const code = (text) => set(el("pre", "", text), { tabIndex: 0 });

export const button = (label, className, onclick) => set(el("button", className, label), { type: "button", onclick });

// `fill` runs when it is first opened, so what is folded away costs nothing.
export function fold(title, className, fill) {
  const node = el("details", className, el("summary", "", title));
  const open = async () => {
    try {
      node.append(await fill());
    } catch (error) {
      node.append(errorBox(error.message));
    }
  };
  node.addEventListener("toggle", open, { once: true });
  return node;
}

// A button that appears under the pointer must not take a click that was meant for another.
export function settle(node) {
  node.ariaDisabled = "true";
  clearTimeout(node.settling);
  node.settling = setTimeout(() => (node.ariaDisabled = null), SETTLE_MS);
  node.addEventListener("click", dropStrayClick, { capture: true });
  return node;
}

function dropStrayClick(event) {
  if (event.currentTarget.ariaDisabled || event.detail > 1) {
    event.preventDefault();
    event.stopImmediatePropagation();
  }
}
