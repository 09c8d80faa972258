"""Read the Berkeley Function Calling Leaderboard's cases as cases for `evaluate`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ollama_agent.evals import Case, ExpectedCall

_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
RESULT = "done"


class Toolbox(NamedTuple):
    tools: list[dict[str, Any]]
    cases: list[Case]
    examples: list[list[dict[str, Any]]]


def read(path: Path) -> Iterator[Toolbox]:
    """A line is one case with its own tools, or a set of tools with `examples` and `cases`."""
    for line in filter(str.strip, path.read_text("utf-8-sig").splitlines()):
        row = json.loads(line)
        yield Toolbox(
            [_tool(function) for function in row["function"]],
            [_case(each) for each in row.get("cases", [row])],
            [_example(each) for each in row.get("examples", ())],
        )


def _case(row: dict[str, Any]) -> Case:
    asked = row["question"]
    *history, question = [{"content": asked}] if isinstance(asked, str) else asked[0]
    calls = [ExpectedCall(name=name, arguments=_choices(allowed)) for name, allowed in _calls(row)]
    return Case(
        id=row["id"],
        prompt=question["content"],
        history=history,
        calls=calls,
        first_round=True,
        match="bfcl",
    )


def _calls(row: dict[str, Any]) -> list[tuple[str, dict[str, list[Any]]]]:
    return [(_name(name), each) for call in row["ground_truth"] for name, each in call.items()]


def _choices(value: Any) -> Any:
    """An object lists each key's allowed values. An empty string allows leaving the key out."""
    if isinstance(value, dict):
        return {
            key: {"any_of": _choices(each), "optional": "" in each} for key, each in value.items()
        }
    return list(map(_choices, value)) if isinstance(value, list) else value


def _example(row: dict[str, Any]) -> list[dict[str, Any]]:
    """A run with the first allowed value of each needed argument. The data has no results."""
    calls = [
        {
            "function": {
                "name": name,
                "arguments": {k: v[0] for k, v in allowed.items() if "" not in v},
            }
        }
        for name, allowed in _calls(row)
    ]
    question = {"role": "user", "content": row["question"]}
    if not calls:
        return [question, {"role": "assistant", "content": "I cannot do that with these tools."}]
    return [
        question,
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "content": RESULT} for _ in calls),
        {"role": "assistant", "content": "Done."},
    ]


def _name(name: str) -> str:
    return name.replace(".", "_")


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    converted = {"name": _name(function["name"]), "parameters": _schema(function["parameters"])}
    return {"type": "function", "function": function | converted}


def _schema(schema: dict[str, Any]) -> dict[str, Any]:
    converted = dict(schema)
    if (kind := converted.pop("type", "any")) != "any":
        converted = {"type": _TYPES.get(kind, kind), **converted}
    if "items" in schema:
        converted["items"] = _schema(schema["items"])
    if "properties" in schema:
        converted["properties"] = {
            name: _schema(each) for name, each in schema["properties"].items()
        }
    return converted
