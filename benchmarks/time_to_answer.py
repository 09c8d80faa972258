"""Time a live answer from an agent with eight tools: a plain loop against both of our modes."""

import argparse
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from harness import OPTIONS, print_table
from pydantic import BaseModel

from ollama_agent import Agent, Client, Tool
from ollama_agent.examples import shop

CLIENTS = ("plain", "native", "json")
OTHER_TOOLS = {
    "get_stock": ("Get how many of an item are in stock.", "item", "The item's name."),
    "get_order": ("Get the status of an order.", "order_id", "The order's id, such as A-17."),
    "get_hours": ("Get the opening hours of a branch.", "branch", "The branch's town."),
    "find_branch": ("Find the branch nearest to an address.", "address", "A street and a town."),
    "get_returns": ("Get the rules for returning a kind of goods.", "kind", "The kind of goods."),
    "get_delivery": ("Get the days that a delivery takes.", "postcode", "Where it is sent."),
    "get_points": ("Get a customer's loyalty points.", "customer_id", "The customer's number."),
}


class Price(BaseModel):
    item: str
    rupees: int


def make_agent(model: str) -> Agent:
    tools = [Tool(shop.get_price)]
    for name, (description, parameter, meaning) in OTHER_TOOLS.items():
        properties = {parameter: {"type": "string", "description": meaning}}
        parameters = {"type": "object", "properties": properties, "required": [parameter]}
        definition = {"name": name, "description": description, "parameters": parameters}
        tools.append(Tool.from_schema(definition, lambda **_: "unknown"))
    return shop.agent.replace(model=model, tools=tools, options=OPTIONS, think=False)


def plain(agent: Agent, question: str, output: Any = None, single_round: bool = False) -> str:
    """The usual loop. A typed answer is asked for straight after the results, without tools."""
    messages = [{"role": "system", "content": agent.system}, {"role": "user", "content": question}]
    fields = {"tools": [tool.schema for tool in agent.toolbox.values()]}
    base = {"model": agent.model, "stream": False, "options": OPTIONS, "think": False}
    while True:
        messages.append(reply := Client().chat(base | fields | {"messages": messages})["message"])
        if "tool_calls" not in reply:
            return reply["content"]
        for function in (call["function"] for call in reply["tool_calls"]):
            result = agent.toolbox[function["name"]](**function["arguments"])
            messages.append({"role": "tool", "content": result})
        if output or single_round:
            fields = {"format": output.model_json_schema()} if output else {}


def ours(agent: Agent, question: str, output: Any = None, single_round: bool = False) -> str:
    return agent.replace(single_round=single_round).run(question, output=output).text


def evict(model: str) -> None:
    """Leave the model loaded, with another prompt in its cache."""
    other = [{"role": "system", "content": "Say no."}, {"role": "user", "content": "Yes?"}]
    Client().chat({"model": model, "messages": other, "options": {"num_predict": 1}})


def timed(loop: Callable[..., str], agent: Agent, item: str, **options: Any) -> float:
    """Return the seconds to a right answer. A wrong one has no time."""
    started = time.perf_counter()
    answer = loop(agent, f"What is the price of the {item}?", **options)
    if str(shop.PRICES[item]) not in answer.replace(",", ""):
        print(f"a wrong answer: {answer!r}", file=sys.stderr)
        return math.nan
    return time.perf_counter() - started


def measure(client: str, model: str, is_quick: bool) -> dict[str, float]:
    agent = make_agent(model).replace(calling="json" if client == "json" else "native")
    ask = functools.partial(timed, plain if client == "plain" else ours, agent)
    evict(model)
    times = {"First answer": ask("shoes")}
    if is_quick:
        return times | {"A later answer": ask("hat")}
    times["First answer, after `warm()`"] = times["First answer"]
    if client != "plain":
        evict(model)
        agent.warm()
        times["First answer, after `warm()`"] = ask("shoes")
    times["A later answer"] = ask("hat")
    # Each is timed after a run of its own kind, as in a program that makes only those.
    ask("bag", output=Price)
    times["A later typed answer"] = ask("hat", output=Price)
    ask("shoes", single_round=True)
    times["A later answer with `single_round`"] = ask("hat", single_round=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smollm2-tools")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only plain and JSON, with no warming")
    args = parser.parse_args()
    clients = ["plain", "json"] if args.quick else CLIENTS
    rounds = []
    for number in range(1, args.repeat + 1):
        rounds.append({client: measure(client, args.model, args.quick) for client in clients})
        print(f"round {number}:", rounds[-1], file=sys.stderr)
    rows = []
    for title in rounds[0]["plain"]:
        theirs, *own = (statistics.mean(r[client][title] for r in rounds) for client in clients)
        rows.append([title, f"{theirs:.1f} s", *(f"{t:.1f} s ({t / theirs:.2f})" for t in own)])
    print_table(["", *clients], rows)


if __name__ == "__main__":
    main()
