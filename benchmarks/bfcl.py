"""Read and score cases in the Berkeley Function Calling Leaderboard's format."""

import itertools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class Case(NamedTuple):
    id: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    expected: list[tuple[str, dict[str, list[Any]]]]


def read_cases(path: Path) -> list[Case]:
    rows = [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    return [
        Case(
            row["id"],
            row["question"][0],
            [_tool(function) for function in row["function"]],
            [
                (_name(name), allowed)
                for call in row["ground_truth"]
                for name, allowed in call.items()
            ],
        )
        for row in rows
    ]


def is_right(case: Case, calls: list[tuple[str, dict[str, Any]]]) -> bool:
    return len(calls) == len(case.expected) and any(
        all(
            name == wanted and _fits(arguments, allowed)
            for (name, arguments), (wanted, allowed) in zip(order, case.expected, strict=True)
        )
        for order in itertools.permutations(calls)
    )


def _fits(arguments: Any, allowed: dict[str, list[Any]]) -> bool:
    """An empty string among the allowed values means that the argument may be left out."""
    return (
        isinstance(arguments, dict)
        and arguments.keys() <= allowed.keys()
        and all(
            any(_equals(arguments[name], value) for value in values)
            if name in arguments
            else "" in values
            for name, values in allowed.items()
        )
    )


def _equals(given: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return _fits(given, wanted)
    if isinstance(wanted, list):
        return (
            isinstance(given, list)
            and len(given) == len(wanted)
            and all(map(_equals, given, wanted))
        )
    if isinstance(wanted, str) and isinstance(given, str):
        return _plain(given) == _plain(wanted)
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def _plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower()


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
