"""Count the whole tasks that each client gets done, judged by the answer and by what was changed.

Each outcome is appended to a file as it comes, so the command resumes where it stopped.
"""

import argparse
import functools
import inspect
import itertools
import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness import print_table
from worlds import HELD_OUT, TUNING
from worlds.world import NOT_FOUND, Task, World, plain_value

from ollama_agent import Agent, Client, Tool

MAX_STEPS = 10
MAX_TOKENS = 300
MAX_TOKENS_WITH_THINKING = 2000
MODELS = ("smollm2-tools", "granite-tools", "smollm3-tools")
WORLDS = TUNING | HELD_OUT

Settings = dict[str, Any]
"""The `model`, `think` and `options` of every request."""


def plain(settings: Settings, world: World, prompts: Sequence[str]) -> str:
    tools = {tool.name: tool for tool in map(Tool, [*world.reads, *world.writes])}
    messages = [{"role": "system", "content": world.system}]
    for prompt in prompts:
        messages.append({"role": "user", "content": prompt})
        plain_turn(settings, tools, messages)
    return messages[-1]["content"]


def plain_turn(settings: Settings, tools: dict[str, Tool], messages: list[Any]) -> None:
    """The usual loop: run what the server returns, until it returns no call."""
    request = settings | {"tools": [tool.schema for tool in tools.values()], "stream": False}
    for _ in range(MAX_STEPS):
        messages.append(reply := Client().chat(request | {"messages": messages})["message"])
        if not reply.get("tool_calls"):
            return
        for function in (call["function"] for call in reply["tool_calls"]):
            try:
                result = json.dumps(tools[function["name"]](**function["arguments"]))
            except Exception as error:
                result = f"Error: {error}"
            messages.append({"role": "tool", "content": result, "tool_name": function["name"]})
    raise RuntimeError(f"no answer after {MAX_STEPS} steps")


def ours(settings: Settings, world: World, prompts: Sequence[str], calling: str) -> str:
    tools = [*world.reads, *(Tool(each, writes=True) for each in world.writes)]
    agent = Agent(tools=tools, system=world.system, calling=calling, **settings)
    history = []
    for prompt in prompts:
        result = agent.run(prompt, history=history, approve=lambda call: True)
        history = result.messages
    return result.text


CLIENTS: dict[str, Callable[[Settings, World, Sequence[str]], str]] = {
    "plain": plain,
    "default": functools.partial(ours, calling="auto"),
    "json": functools.partial(ours, calling="json"),
}


def watched(write: Callable[..., Any], made: list[tuple[Any, ...]]) -> Callable[..., Any]:
    """Return the write, so changed that it appends each call that takes effect to `made`."""

    @functools.wraps(write)
    def watching(**arguments: Any) -> Any:
        result = write(**arguments)
        if result is not NOT_FOUND:
            values = inspect.signature(write).bind(**arguments).args
            made.append((write.__name__, *map(plain_value, values)))
        return result

    return watching


def attempt(client: str, settings: Settings, world: World, task: Task) -> dict[str, Any]:
    made: list[tuple[Any, ...]] = []
    world = world._replace(writes=[watched(each, made) for each in world.writes])
    answer, error, started = "", "", time.monotonic()
    try:
        answer = CLIENTS[client](settings, world, [*task.after, task.prompt])
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    has_facts = all(re.search(rf"(?<![\w.])({each})(?!\w)", answer, re.I) for each in task.says)
    writes, due = Counter(map(repr, made)), Counter(map(repr, task.changes))
    return {
        "kind": task.kind,
        "is_done": has_facts and bool(answer.strip()) and writes == due,
        "wrong_writes": (writes - due).total(),
        "answer": answer,
        "error": error,
        "writes": made,
        "seconds": round(time.monotonic() - started, 1),
    }


def summary(outcomes: list[dict[str, Any]]) -> list[Any]:
    tasks = [each["is_done"] for each in outcomes if each["kind"] != "recall"]
    recalls = [each["is_done"] for each in outcomes if each["kind"] == "recall"]
    return [
        f"{sum(tasks)}/{len(tasks)}",
        f"{sum(recalls)}/{len(recalls)}",
        sum(each["wrong_writes"] for each in outcomes),
        sum(bool(each["error"]) for each in outcomes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world", action="append", choices=WORLDS, help="default: the held-out")
    parser.add_argument("--model", action="append")
    parser.add_argument("--client", action="append", choices=CLIENTS)
    parser.add_argument("--think", action="store_true", help="leave thinking to the model")
    parser.add_argument("--threads", type=int, help="the server's threads for the model")
    parser.add_argument("--outcomes", type=Path, default=Path(".cache/tasks.jsonl"))
    args = parser.parse_args()
    args.outcomes.parent.mkdir(exist_ok=True)
    args.outcomes.touch()
    lines = args.outcomes.read_text().splitlines()
    known = {tuple(each["of"]): each for each in map(json.loads, lines)}
    worlds = [WORLDS[name] for name in args.world or HELD_OUT]
    tasks = [(world, task) for world in worlds for task in world.tasks]
    longest = MAX_TOKENS_WITH_THINKING if args.think else MAX_TOKENS
    options = {"temperature": 0, "num_predict": longest}
    if args.threads:
        options["num_thread"] = args.threads

    rows = []
    for model, client in itertools.product(args.model or MODELS, args.client or CLIENTS):
        settings = {"model": model, "think": None if args.think else False, "options": options}
        outcomes = []
        for world, task in tasks:
            if (key := (model, client, args.think, task.prompt)) not in known:
                known[key] = {"of": key, **attempt(client, settings, world, task)}
                with args.outcomes.open("a") as file:
                    print(json.dumps(known[key]), file=file)
            outcomes.append(known[key])
            print(f"{model}, {client}: task {len(outcomes)} of {len(tasks)}", file=sys.stderr)
        rows.append([model, client, *summary(outcomes)])
    print_table(["Model", "Client", "Done", "Recalled", "Wrong writes", "Errors"], rows)


if __name__ == "__main__":
    main()
