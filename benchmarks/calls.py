"""Score the first round of calls that would really run, for the plain request and our defaults."""

import argparse
import functools
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from bfcl import Case, is_right, read_cases
from harness import print_table
from recordings import OPTIONS, replay_or_record

from ollama_agent import Agent, Client, IncompleteReply, LimitReached, Tool, Usage
from ollama_agent.events import Request


class Outcome(NamedTuple):
    calls: list[tuple[str, dict[str, Any]]]
    usage: Usage
    has_failed: bool = False


def plain(case: Case, model: str, **fixture: Any) -> Outcome:
    """What a client gets that sends the tools as they are and runs whatever comes back."""
    payload = {"model": model, "messages": case.messages, "tools": case.tools}
    reply = Client().stream(payload | {"stream": False, "options": OPTIONS}, **fixture).finish()
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in reply.calls]
    return Outcome(calls, reply.usage, reply.is_cut_off or not (calls or reply.text.strip()))


def ours(case: Case, model: str, **fixture: Any) -> Outcome:
    agent = Agent(
        model, [Tool.from_schema(tool, lambda **_: "done") for tool in case.tools], options=OPTIONS
    )
    *history, question = case.messages
    has_failed = False
    with agent.events(question["content"], history=history, **fixture) as events:
        try:
            for event in events:
                if isinstance(event, Request) and any(
                    c.status == "ok" for c in events.so_far.calls
                ):
                    break
        except (IncompleteReply, LimitReached):
            has_failed = True
    ran = [(call.name, call.arguments) for call in events.so_far.calls if call.status == "ok"]
    return Outcome(ran, events.so_far.usage, has_failed)


def row(cases: list[Case], outcomes: list[Outcome]) -> list[str]:
    def right(needs_call: bool) -> str:
        pairs = zip(cases, outcomes, strict=True)
        marks = [is_right(case, o.calls) for case, o in pairs if bool(case.expected) == needs_call]
        return f"{sum(marks)}/{len(marks)}"

    def mean(name: str) -> float:
        return statistics.mean(getattr(outcome.usage, name) for outcome in outcomes)

    overall = statistics.mean(map(is_right, cases, (outcome.calls for outcome in outcomes)))
    costs = f"{mean('requests'):.2f}", f"{mean('prompt_tokens'):.0f}", f"{mean('seconds'):.1f}"
    return [
        right(True),
        right(False),
        f"{overall:.1%}",
        str(sum(o.has_failed for o in outcomes)),
        *costs,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="a BFCL file, one case a line")
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--start", type=int, default=0, help="skip this many cases")
    parser.add_argument("--stop", type=int, help="end before this case")
    parser.add_argument("--fixtures", type=Path, default=Path(".cache/calls"))
    args = parser.parse_args()

    cases = read_cases(args.cases)[args.start : args.stop]
    # Interleaved in pairs: drift hits all rows alike, and no request follows its cached twin.
    results = {(model, client): [] for client in (plain, ours) for model in args.model}
    batches = [cases[at : at + 2] for at in range(0, len(cases), 2)]
    for number, batch in enumerate(batches):
        for (model, client), outcomes in results.items():
            for case in batch:
                path = args.fixtures / model.replace(":", "_") / client.__name__ / case.id
                outcomes.append(replay_or_record(path, functools.partial(client, case, model)))
        print(f"{min(2 * number + 2, len(cases))}/{len(cases)} cases", file=sys.stderr)

    header = ["Model", "Request", "Right, call needed", "Right, none needed", "Overall"]
    print_table(
        [*header, "No usable reply", "Requests", "Prompt tokens", "Seconds"],
        [
            [f"`{m}`", c.__name__, *row(cases, results[m, c])]
            for m in args.model
            for c in (plain, ours)
        ],
    )


if __name__ == "__main__":
    main()
