// Start the page, and show the view that the URL names.

import { get } from "./api.js";
import { setUpChat } from "./chat.js";
import { byId, set } from "./dom.js";
import { setUpFixtures } from "./fixtures.js";
import { currentRoute } from "./route.js";

try {
  const index = await get("index");
  const views = { chat: setUpChat(index), fixtures: setUpFixtures(index) };
  window.onhashchange = () => {
    const route = currentRoute();
    for (const link of document.querySelectorAll("nav a")) {
      const name = link.hash.slice(1);
      link.ariaCurrent = name === route.view ? "page" : null;
      byId(`${name}-view`).hidden = name !== route.view;
    }
    views[route.view](route);
  };
  window.onhashchange();
} catch (error) {
  set(byId("problem"), { hidden: false, textContent: error.message });
}
