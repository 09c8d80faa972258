"""Score the first round of calls that would really run, for the plain request and for ours."""

import argparse
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import bfcl
from harness import OPTIONS

from ollama_agent import Agent, Call, Client, FixtureError, ReplayMismatch, Tool
from ollama_agent.calling.recovery import served_calls
from ollama_agent.evals import ModelScore, Trial, evaluate
from ollama_agent.evals.report import comparison_lines, score_rows, table
from ollama_agent.evals.trial import judge


def plain(box: bfcl.Toolbox, model: str, folder: Path) -> Iterator[Trial]:
    """What a client gets that sends the tools as they are, and runs whatever comes back."""
    for case in box.cases:
        messages = [*case.history, {"role": "user", "content": case.prompt}]
        payload = {"model": model, "messages": messages, "tools": box.tools}
        send = functools.partial(Client().stream, payload | {"stream": False, "options": OPTIONS})
        reply = None
        with suppress(FixtureError, ReplayMismatch):
            reply = send(replay=folder / case.id).finish()
        reply = reply or send(record=folder / case.id).finish()
        is_usable = not reply.is_cut_off and (reply.calls or reply.text.strip())
        trial = judge(
            case, served_calls(reply), reply.text, None if is_usable else "No usable reply."
        )
        trial.tokens, trial.seconds = reply.usage.total_tokens, reply.usage.seconds
        yield trial


def ours(box: bfcl.Toolbox, model: str, folder: Path, examples: object = ()) -> list[Trial]:
    tools = [Tool.from_schema(tool, lambda **_: bfcl.RESULT) for tool in box.tools]
    agent = Agent(model, tools, options=OPTIONS, examples=examples)
    trials = evaluate(agent, box.cases, record=folder).models[0].trials
    # An evaluation also fails an invalid call that was never corrected. Here only what ran counts.
    for case, trial in zip(box.cases, trials, strict=True):
        ran = judge(case, [Call(**call) for call in trial.calls], trial.answer, trial.error)
        trial.passed, trial.calls_right = ran.passed, ran.calls_right
    return trials


def examples(box: bfcl.Toolbox, model: str, folder: Path) -> list[Trial]:
    return ours(box, model, folder, box.examples)


def main() -> None:
    ways = {way.__name__: way for way in (plain, ours, examples)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="a BFCL file, one case or set of tools a line")
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--request", action="append", choices=ways, help="default: all that apply")
    parser.add_argument("--start", type=int, default=0, help="skip this many lines")
    parser.add_argument("--stop", type=int, help="end before this line")
    parser.add_argument("--fixtures", type=Path, default=Path(".cache/calls"))
    args = parser.parse_args()

    boxes = list(bfcl.read(args.cases))[args.start : args.stop]
    for model in args.model:
        scores = []
        for name in args.request or list(ways)[: 3 if boxes[0].examples else 2]:
            trials: list[Trial] = []
            for number, box in enumerate(boxes, start=1):
                trials += ways[name](box, model, args.fixtures / name / model.replace(":", "_"))
                print(f"{model}, {name}: {number}/{len(boxes)}", file=sys.stderr)
            scores.append(ModelScore.of(f"{model}, {name}", trials))
        print(table(score_rows(scores)))
        for score in scores[1:]:
            score.compare_with(scores[0])
            print(f"\n{score.model}:", *comparison_lines(score.comparison), sep="\n")


if __name__ == "__main__":
    main()
