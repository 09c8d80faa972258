// The service's token: its header, and the form that asks for it.

import { byId } from "./dom.js";

let asking = null;

export function authorization() {
  const token = sessionStorage.getItem("token");
  if (!token) return {};
  // A header holds bytes, and no control characters.
  const bytes = new TextEncoder().encode(token.replace(/\p{Cc}/gu, "?"));
  return { authorization: `Bearer ${String.fromCharCode(...bytes)}` };
}

// Resolves when a token has been entered. Requests that are refused together share one form.
export function askForToken() {
  return (asking ??= new Promise((resolve) => {
    const [form, input, focused] = [byId("sign-in"), byId("token"), document.activeElement];
    byId("wrong-token").hidden = sessionStorage.getItem("token") === null;
    form.hidden = false;
    input.value = "";
    input.focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("token", input.value.trim());
      form.hidden = true;
      focused.focus();
      asking = null;
      resolve();
    };
  }));
}
