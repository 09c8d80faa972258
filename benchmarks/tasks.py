"""Count the whole tasks that each client gets done, judged by the answer and by what was changed.

Each outcome is appended to a file as it comes, so the command resumes where it stopped.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from domains import SETS, Domain, Task, effects
from harness import print_table

from ollama_agent import Agent, Client, Tool
from ollama_agent.wire.host import resolve

MAX_STEPS = 10
MAX_TOKENS = 300
MODELS = ("smollm2-tools", "granite-tools", "smollm3-tools")
OPTIONS: dict[str, Any] = {"temperature": 0, "num_predict": MAX_TOKENS}


def plain(model: str, domain: Domain, prompt: str) -> str:
    """The usual loop: run what the server returns, until it returns no call."""
    tools = {tool.name: tool for tool in map(Tool, [*domain.reads, *domain.writes])}
    messages = [{"role": "system", "content": domain.system}, {"role": "user", "content": prompt}]
    request = {"model": model, "tools": [tool.schema for tool in tools.values()], "stream": False}
    for _ in range(MAX_STEPS):
        fields = {"messages": messages, "options": OPTIONS, "think": False}
        messages.append(reply := Client().chat(request | fields)["message"])
        if not reply.get("tool_calls"):
            return reply["content"]
        for function in (call["function"] for call in reply["tool_calls"]):
            try:
                result = json.dumps(tools[function["name"]](**function["arguments"]))
            except TypeError as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "content": result, "tool_name": function["name"]})
    raise RuntimeError(f"no answer after {MAX_STEPS} steps")


def pydantic_ai(model: str, domain: Domain, prompt: str) -> str:
    import pydantic_ai
    from pydantic_ai.models.ollama import OllamaModel
    from pydantic_ai.providers.ollama import OllamaProvider

    # Ollama reads `max_tokens`, and not the newer field that pydantic-ai sends.
    body = {"reasoning_effort": "none", "max_tokens": MAX_TOKENS}
    agent = pydantic_ai.Agent(
        OllamaModel(model, provider=OllamaProvider(base_url=f"{resolve().url}/v1")),
        instructions=domain.system,
        tools=[*domain.reads, *domain.writes],
        model_settings={"temperature": 0, "extra_body": body},
    )
    limits = pydantic_ai.UsageLimits(request_limit=MAX_STEPS)
    return agent.run_sync(prompt, usage_limits=limits).output


def ours(model: str, domain: Domain, prompt: str, **settings: Any) -> str:
    tools = [*domain.reads, *(Tool(each, writes=True) for each in domain.writes)]
    agent = Agent(model, tools, system=domain.system, options=OPTIONS, think=False, **settings)
    return agent.run(prompt, approve=lambda call: True).text


CLIENTS: dict[str, Callable[[str, Domain, str], str]] = {
    "plain": plain,
    "pydantic-ai": pydantic_ai,
    "default": ours,
    "native": partial(ours, calling="native"),
    "json": partial(ours, calling="json"),
}


def attempt(client: str, model: str, domain: Domain, task: Task) -> dict[str, Any]:
    effects.clear()
    answer, error, started = "", "", time.monotonic()
    try:
        answer = CLIENTS[client](model, domain, task.prompt)
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    has_facts = all(re.search(rf"(?<![\w.])({each})(?!\w)", answer, re.I) for each in task.says)
    is_done = has_facts and bool(answer.strip()) and effects == list(task.changes)
    outcome = {"is_done": is_done, "answer": answer, "error": error, "effects": list(effects)}
    return outcome | {"seconds": round(time.monotonic() - started, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default="held-out")
    parser.add_argument("--model", action="append")
    parser.add_argument("--client", action="append", choices=CLIENTS)
    parser.add_argument("--outcomes", type=Path, default=Path(".cache/tasks.jsonl"))
    args = parser.parse_args()
    args.outcomes.parent.mkdir(exist_ok=True)
    args.outcomes.touch()
    known = {tuple(each["of"]): each for each in map(json.loads, args.outcomes.open())}

    rows = []
    for model in args.model or MODELS:
        clients = args.client or ["plain", "pydantic-ai", "native", "json"]
        for client in clients:
            outcomes = []
            for domain in SETS[args.set].values():
                for task in domain.tasks:
                    if (key := (model, client, task.prompt)) not in known:
                        known[key] = {"of": key, **attempt(client, model, domain, task)}
                        with args.outcomes.open("a") as file:
                            print(json.dumps(known[key]), file=file)
                    outcomes.append(known[key])
                    print(f"{model}, {client}: task {len(outcomes)}", file=sys.stderr)
            done, errors = (sum(bool(o[field]) for o in outcomes) for field in ("is_done", "error"))
            rows.append([model, client, *map(str, (done, len(outcomes) - done - errors, errors))])
    print_table(["Model", "Client", "Done", "Wrong, with no error", "Errors"], rows)


if __name__ == "__main__":
    main()
