import { setUpChat } from "./chat.js";
import { setUpFixtures } from "./fixtures.js";
import { api, byId } from "./parts.js";

function showView() {
  const current = location.hash === "#fixtures" ? "fixtures" : "chat";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === current ? "page" : null;
    byId(`${name}-view`).hidden = name !== current;
  }
}

async function start() {
  byId("sign-in").hidden = byId("problem").hidden = true;
  try {
    const index = await (await api("index")).json();
    setUpChat(index);
    setUpFixtures(index);
    window.onhashchange = showView;
    showView();
    byId("message").focus();
  } catch (error) {
    const needsToken = error.status === 401;
    byId("sign-in").hidden = !needsToken;
    byId("problem").hidden = needsToken && !sessionStorage.getItem("token");
    byId("problem").textContent = needsToken ? "That token is not right." : error.message;
    byId("token").focus();
  }
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  start();
};
start();
