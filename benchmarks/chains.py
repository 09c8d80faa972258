"""Tasks in which a second call needs the first one's result. The tasks are model-labelled."""

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any

from harness import print_table
from recordings import OPTIONS, replay_or_record

from ollama_agent import Agent, IncompleteReply, LimitReached, Tool

TASKS = json.loads(Path(__file__).with_name("chains.json").read_text())["tasks"]


def make_tool(step: dict[str, str]) -> Tool[..., str]:
    def answer(**arguments: str) -> str:
        is_known = arguments[step["parameter"]].casefold() == step["takes"].casefold()
        return step["returns"] if is_known else f"Unknown {step['parameter']}."

    parameters = {
        "type": "object",
        "properties": {step["parameter"]: {"type": "string"}},
        "required": [step["parameter"]],
    }
    return Tool.from_schema(
        {"name": step["name"], "description": step["description"], "parameters": parameters}, answer
    )


def attempt(task: dict[str, Any], model: str, adapt: bool, **fixture: Any) -> tuple[bool, bool]:
    """Whether the second call got the first one's result, and whether an answer came."""
    agent = Agent(
        model, list(map(make_tool, task["steps"])), options=OPTIONS, adapt=adapt, max_steps=6
    )
    try:
        result = agent.run(task["prompt"], **fixture)
    except (IncompleteReply, LimitReached):
        return False, False
    return any(call.output == task["steps"][1]["returns"] for call in result.calls), True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", required=True)
    parser.add_argument("--fixtures", type=Path, default=Path(".cache/chains"))
    args = parser.parse_args()

    rows = []
    for model in args.model:
        for adapt in (False, True):
            outcomes = []
            for number, task in enumerate(TASKS, start=1):
                path = args.fixtures / model.replace(":", "_") / f"adapt-{adapt}" / str(number)
                outcomes.append(
                    replay_or_record(path, functools.partial(attempt, task, model, adapt))
                )
                print(f"{model}, adapt={adapt}: {number}/{len(TASKS)}", file=sys.stderr)
            counts = (f"{sum(marks)}/{len(TASKS)}" for marks in zip(*outcomes, strict=True))
            rows.append([f"`{model}`", "on" if adapt else "off", *counts])
    print_table(["Model", "`adapt`", "Both calls right", "Ended in an answer"], rows)


if __name__ == "__main__":
    main()
