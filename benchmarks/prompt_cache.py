"""Compare prompt evaluation over a live conversation: a plain loop against our defaults."""

import argparse
import statistics

from harness import print_table

from ollama_agent import Agent, Client
from ollama_agent.events import Response
from ollama_agent.examples import shop
from ollama_agent.wire.reply import Reply

QUESTIONS = ["How much are the shoes?", "How much is the hat?"]


def plain(agent: Agent) -> list[Reply]:
    messages, replies = [{"role": "system", "content": agent.system}], []
    base = {"model": agent.model, "tools": [agent.toolbox["get_price"].schema], "stream": False}
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        while messages[-1]["role"] != "assistant":
            payload = base | {"messages": messages, "options": dict(agent.options)}
            replies.append(reply := Client().stream(payload).finish())
            messages.append(reply.merged()["message"])
            results = (shop.get_price(**call["function"]["arguments"]) for call in reply.calls)
            messages += [{"role": "tool", "content": result} for result in results]
    return replies


def ours(agent: Agent) -> list[Reply]:
    history, replies = [], []
    for question in QUESTIONS:
        with agent.events(question, history=history) as events:
            replies += [Reply.parse(event.body) for event in events if isinstance(event, Response)]
        history = events.result.messages
    return replies


def measure(loop, model: str) -> list[float]:
    # Another conversation first, so that both loops start from a cold cache.
    other = [{"role": "system", "content": "Say no."}, {"role": "user", "content": "Yes?"}]
    Client().chat({"model": model, "messages": other, "options": {"num_predict": 1}})
    replies = loop(shop.agent.replace(model=model))

    def total(metric: str) -> int:
        return sum(reply.metric(metric) for reply in replies)

    seconds = (total(metric) / 1e9 for metric in ("prompt_eval_duration", "load_duration"))
    per_token = total("eval_duration") / 1e6 / total("eval_count")
    return [
        len(replies),
        total("prompt_eval_count"),
        *seconds,
        per_token,
        sum(r.size for r in replies),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()
    rows = []
    for model in args.model:
        rounds = [
            {loop: measure(loop, model) for loop in (plain, ours)} for _ in range(args.repeat)
        ]
        for loop in (plain, ours):
            middles = map(statistics.median, zip(*(each[loop] for each in rounds), strict=True))
            rows.append(
                [f"`{model}`", loop.__name__, *(f"{round(value, 1):,}" for value in middles)]
            )
    header = [
        "Requests",
        "Prompt tokens",
        "Prompt evaluation, s",
        "Loading, s",
        "ms a token out",
        "Bytes received",
    ]
    print_table(["Model", "Loop", *header], rows)


if __name__ == "__main__":
    main()
