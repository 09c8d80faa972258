"""Check that installed models' prompts hold every part of a conversation, once.

    python scripts/check_templates.py [MODEL...]

An agent runs scripted conversations, and the Ollama at OLLAMA_HOST renders the requests that it
makes. Each model is loaded, but nothing is generated. Exits 1 if a prompt is not sound.
"""

import json
import sys
from collections.abc import Iterator
from typing import Any, Literal

import httpx
from pydantic import BaseModel

from ollama_agent import Agent, AgentError, tool
from ollama_agent.cli.diagnose import worked_around
from ollama_agent.quirks.model import RENDERS_SINCE, ModelInfo
from ollama_agent.wire import messages as wire
from ollama_agent.wire.host import resolve


class Shelf(BaseModel):
    row: int
    label: str


@tool(name="find-item")
def find_item(query: str, size: Literal["S", "L"] = "S", code: int | str = 0) -> str:
    """FIRST_TOOL finds <one> item & its id."""
    return "FIRST_RESULT"


def get_stock(item: str, shelves: list[Shelf] | None = None, near: Shelf | None = None) -> str:
    """SECOND_TOOL counts an item."""
    return "SECOND_RESULT"


FIRST = wire.assistant("Looking.", calls=[wire.call("a", "find-item", {"query": "FIRST_CALL"})])
SECOND = wire.assistant("", calls=[wire.call("b", "get_stock", {"item": "SECOND_CALL"})])
ANSWER = wire.assistant("THE_ANSWER")
EXAMPLE = [
    wire.user("EXAMPLE_QUESTION"),
    wire.assistant("", calls=[wire.call("c", "get_stock", {"item": "EXAMPLE_CALL"})]),
    wire.result("c", "get_stock", "EXAMPLE_RESULT"),
    wire.assistant("EXAMPLE_ANSWER"),
]
# A name, the agent's settings, the run's keywords, and the model's replies.
CONVERSATIONS: list[tuple[str, dict[str, Any], dict[str, Any], list[wire.Message]]] = [
    ("two rounds", {}, {}, [FIRST, SECOND, ANSWER]),
    ("no system text", {"system": None}, {}, [FIRST, SECOND, ANSWER]),
    ("examples", {"examples": [EXAMPLE]}, {}, [FIRST, SECOND, ANSWER]),
    ("typed answer", {}, {"output": int}, [FIRST, ANSWER, wire.assistant("3")]),
    ("single round", {"single_round": True}, {}, [FIRST, ANSWER]),
]
PARTS = [
    *("THE_SYSTEM", "THE_QUESTION", "THE_ANSWER"),
    *(f"{nth}_{part}" for nth in ("FIRST", "SECOND") for part in ("TOOL", "CALL", "RESULT")),
    *(f"EXAMPLE_{part}" for part in ("QUESTION", "CALL", "RESULT", "ANSWER")),
]


class Renderer:
    """Passes look-ups on. A chat request is only rendered, and gets the next of `replies`."""

    def __init__(self, http: httpx.Client) -> None:
        self.http = http
        self.replies: list[wire.Message] = []
        self.rendered: list[tuple[str, str]] = []

    def __call__(self, request: httpx.Request) -> httpx.Response:
        payload = json.loads(request.content) if request.content else None
        is_chat = request.url.path.endswith("/api/chat") and "_debug_render_only" not in payload
        sent = payload | {"_debug_render_only": True} if is_chat else payload
        response = self.http.request(request.method, request.url, json=sent)
        if not (is_chat and response.is_success):
            return httpx.Response(response.status_code, content=response.content)
        prompt = response.json()["_debug_info"]["rendered_template"]
        self.rendered.append((request.content.decode(), prompt))
        return httpx.Response(200, json={"message": self.replies.pop(0), "done": True})


def problems(agent: Agent, renderer: Renderer) -> Iterator[str]:
    for name, settings, keywords, replies in CONVERSATIONS:
        renderer.replies, renderer.rendered = list(replies), []
        agent.replace(**settings).run("THE_QUESTION", **keywords)
        for step, (request, prompt) in enumerate(renderer.rendered, start=1):
            for part in PARTS:
                if (count := prompt.count(part)) != (part in request):
                    yield f"{name}, step {step}: {part} is in the prompt {count} times"


def check(model: str, http: httpx.Client) -> bool:
    renderer = Renderer(http)
    transport = httpx.MockTransport(renderer)
    agent = Agent(model, [find_item, get_stock], system="THE_SYSTEM", transport=transport)
    try:
        found = list(problems(agent, renderer))
    except AgentError as error:
        found = [str(error)]
    print(f"{model}: {'NOT SOUND' if found else 'sound'}")
    for problem in found:
        print(f"  {problem}")
    if agent.model_info and agent.model_info.template:
        for defect in worked_around(agent.model_info.template):
            print(f"  Worked around: {defect}")
    return not found


def local_tool_models(http: httpx.Client) -> Iterator[str]:
    for entry in http.get("/api/tags").json()["models"]:
        if not entry.get("remote_host"):
            shown = http.post("/api/show", json={"model": entry["name"]}).json()
            if "tools" in shown.get("capabilities", ()):
                yield entry["name"]


def main(models: list[str]) -> None:
    host = resolve()
    with httpx.Client(
        base_url=host.url, headers=host.headers, trust_env=not host.is_loopback, timeout=600
    ) as http:
        if ModelInfo(http.get("/api/version").json()["version"]).predates(RENDERS_SINCE):
            sys.exit("This Ollama cannot show prompts. Upgrade to 0.11.5 or later.")
        installed = sorted(local_tool_models(http))
        chosen = [model if ":" in model else f"{model}:latest" for model in models] or installed
        if unusable := set(chosen) - set(installed):
            sys.exit(f"{min(unusable)} is not an installed, local model that can call tools.")
        results = [check(model, http) for model in chosen]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except httpx.TransportError as error:
        sys.exit(f"Cannot reach Ollama: {error}. Start it, or set OLLAMA_HOST.")
