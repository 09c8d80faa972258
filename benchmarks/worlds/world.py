"""What a world and its tasks are made of.

A tool's result is plain data, with no hint of what to do next. No write changes the data.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

DECLINES = (
    r"not|\w+n['\u2019]t|no|none|nothing|unable|cannot|sorry|unknown|which"
    r"|could you|please (provide|give|specify|tell)"
)
"""The pattern of an answer which says that something does not exist, or asks back."""


class Task(NamedTuple):
    kind: Literal["none", "one", "parallel", "dependent", "write", "missing", "follow-up", "recall"]
    prompt: str
    says: tuple[str, ...] = ()
    """Patterns that the answer must have, as whole words in any case."""
    changes: tuple[tuple[Any, ...], ...] = ()
    """All the writes that it must make, each as a tool's name and its arguments in lower case."""
    after: tuple[str, ...] = ()
    """The user's earlier turns, which the model answers first."""


class World(NamedTuple):
    system: str
    reads: list[Callable[..., Any]]
    writes: list[Callable[..., Any]]
    tasks: list[Task]


def plain_value(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def pick(table: dict[Any, Any], key: Any, what: str) -> Any:
    """Return a row, or raise."""
    if plain_value(key) not in table:
        raise LookupError(f"no such {what}")
    return table[plain_value(key)]


NOT_FOUND = {"error": "not found"}


def find(table: dict[Any, Any], key: Any) -> Any:
    """Return a row, or an error as plain data, which no client can tell from a result."""
    return table.get(plain_value(key), NOT_FOUND)


def change(table: dict[Any, Any], key: Any) -> Any:
    return {"ok": True} if plain_value(key) in table else NOT_FOUND
