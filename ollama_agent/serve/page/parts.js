// Requests and elements that both views use. Strings only ever become text nodes.

export const byId = (id) => document.getElementById(id);

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

export function button(label, className, onClick) {
  const node = el("button", className, label);
  node.type = "button";
  node.addEventListener("click", onClick);
  return node;
}

export async function api(path, body, signal) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(`api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `The service answered ${response.status}.`), { status: response.status });
}

export function usageText({ prompt_tokens, output_tokens, seconds }) {
  return `${prompt_tokens} in · ${output_tokens} out · ${seconds.toFixed(1)} s`;
}

export function row(label, content, className = "") {
  return el("div", `row ${className}`, el("span", "label", label), el("div", "content", content));
}

export function callRow(call) {
  const listed = Object.entries(call.arguments ?? {}).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  return row(call.recovered ? "recovered" : "call", `${call.name}(${listed.join(", ")})`, "call");
}

export const asText = (output) => (typeof output === "string" ? output : JSON.stringify(output));

export function resultRow(status, output) {
  return row(status === "ok" ? "result" : status, asText(output), `result ${status}`);
}

export function stepCard(number) {
  const usage = el("span", "muted usage");
  const body = el("div", "body");
  const footer = el("footer");
  const card = el("article", "step", el("h3", "", `Step ${number}`, usage), body, footer);
  const addJson = (title, text) => {
    const pre = el("pre", "", text);
    pre.tabIndex = 0;
    footer.append(el("details", "", el("summary", "", title), pre));
  };
  return { card, usage, body, addJson };
}
