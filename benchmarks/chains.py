"""Tasks in which a second call needs the first one's result. The tasks are model-labelled."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from harness import OPTIONS

from ollama_agent import Agent, Call, Tool
from ollama_agent.evals import Case, ExpectedCall, evaluate
from ollama_agent.evals.cases import call_fits
from ollama_agent.evals.report import share_text, table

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


def attempt(task: dict[str, Any], agent: Agent, folder: Path) -> tuple[bool, bool, int]:
    """Whether the second call was right, whether an answer came, and the number of requests."""
    second = task["steps"][1]
    wanted = ExpectedCall(name=second["name"], arguments={second["parameter"]: second["takes"]})
    agent = agent.replace(tools=make_tools(*task["steps"]))
    (trial,) = evaluate(agent, [Case(prompt=task["prompt"])], record=folder).models[0].trials
    is_right = any(call_fits(wanted, Call(**call)) for call in trial.calls)
    return is_right, trial.error is None, trial.requests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sound", default="smollm2-tools", help="the model to match")
    parser.add_argument("--forgetful", default="smollm2-forgetful")
    parser.add_argument("--fixtures", type=Path, default=Path(".cache/chains"))
    args = parser.parse_args()

    rows = [("model", "adapt", "both calls right", "ended in an answer", "requests")]
    for model, adapt in [(args.sound, True), (args.forgetful, False), (args.forgetful, True)]:
        agent, outcomes = Agent(model, options=OPTIONS, adapt=adapt), []
        for number, task in enumerate(TASKS, start=1):
            outcomes.append(attempt(task, agent, args.fixtures / f"adapt-{adapt}" / str(number)))
            print(f"{model}, adapt={adapt}: {number}/{len(TASKS)}", file=sys.stderr)
        right, answered, requests = map(sum, zip(*outcomes, strict=True))
        counts = (share_text((count, len(TASKS))) for count in (right, answered))
        rows.append((model, "on" if adapt else "off", *counts, requests / len(TASKS)))
    print(table(rows))


if __name__ == "__main__":
    main()
