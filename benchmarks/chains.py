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


def make_tools(first: dict[str, str], second: dict[str, str]) -> list[Tool[..., str]]:
    """Results point to the next step. Without that, the test model does no task on any template."""
    needed, then = second["parameter"], second["name"]
    found = f"{needed}: {first['returns']}. Now call {then} with this {needed}."
    retry = f"Now call {then} with the {needed} that {first['name']} returned."
    return [make_tool(first, found, ""), make_tool(second, second["returns"], retry)]


def make_tool(step: dict[str, str], result: str, advice: str) -> Tool[..., str]:
    name = step["parameter"]

    def answer(**arguments: str) -> str:
        is_known = arguments[name].casefold() == step["takes"].casefold()
        return result if is_known else f"Unknown {name}. {advice}"

    parameters = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
    return Tool.from_schema(
        {"name": step["name"], "parameters": parameters}, answer, description=step["description"]
    )


def attempt(task: dict[str, Any], model: str, adapt: bool, **fixture: Any) -> tuple[bool, bool]:
    """Whether the second call got the first one's result, and whether an answer came."""
    agent = Agent(model, make_tools(*task["steps"]), options=OPTIONS, adapt=adapt, max_steps=4)
    try:
        result, has_answered = agent.run(task["prompt"], **fixture), True
    except (IncompleteReply, LimitReached) as error:
        result, has_answered = error.result, False
    return any(call.output == task["steps"][1]["returns"] for call in result.calls), has_answered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sound", default="smollm2-tools", help="the model to match")
    parser.add_argument("--forgetful", default="smollm2-forgetful")
    parser.add_argument("--fixtures", type=Path, default=Path(".cache/chains"))
    args = parser.parse_args()

    rows = []
    for model, adapt in [(args.sound, True), (args.forgetful, False), (args.forgetful, True)]:
        outcomes = []
        for number, task in enumerate(TASKS, start=1):
            path = args.fixtures / model.replace(":", "_") / f"adapt-{adapt}" / str(number)
            outcomes.append(replay_or_record(path, functools.partial(attempt, task, model, adapt)))
            print(f"{model}, adapt={adapt}: {number}/{len(TASKS)}", file=sys.stderr)
        counts = (f"{sum(marks)}/{len(TASKS)}" for marks in zip(*outcomes, strict=True))
        rows.append([f"`{model}`", "on" if adapt else "off", *counts])
    print_table(["Model", "`adapt`", "Both calls right", "Ended in an answer"], rows)


if __name__ == "__main__":
    main()
