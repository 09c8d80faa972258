// What is shown is in the URL: #chat, or #fixtures with name, step, with, edit or evaluation.

export function currentRoute() {
  const [view, query] = location.hash.slice(1).split(/\?(.*)/);
  return { ...Object.fromEntries(new URLSearchParams(query)), view: view === "fixtures" ? view : "chat" };
}

export function href(query) {
  const given = Object.entries(query).filter(([, value]) => value);
  return `#fixtures?${new URLSearchParams(given).toString().replaceAll("%2F", "/")}`;
}
