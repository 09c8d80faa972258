// Requests to the service. An error with `isRefusal` is the service's own, so nothing has run.

import { askForToken, authorization } from "./token.js";

export async function post(path, body, signal) {
  return request(path, { method: "POST", body: JSON.stringify(body), signal });
}

export async function get(path, query = {}) {
  return (await request(`${path}?${new URLSearchParams(query)}`)).json();
}

export async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = part.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

async function request(path, options) {
  const headers = { "content-type": "application/json", ...authorization() };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new Error("Cannot reach the service. Check that it is still running.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    await askForToken();
    return request(path, options);
  }
  const { error } = await response.json().catch(() => ({}));
  // A gateway's error, or a crash, says nothing of what the service has done.
  const facts = { status: response.status, isRefusal: Boolean(error) && response.status < 500 };
  throw Object.assign(new Error(error ?? `The service answered ${response.status}.`), facts);
}
