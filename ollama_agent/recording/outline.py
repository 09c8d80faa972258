"""One file of a fixture as lines for `git diff`, which change only where the content does."""

from collections.abc import Iterator
from typing import Any

from .._util import jsonio
from ..payloads.load import Payload
from . import lone
from .jsondiff import Differ, JsonPath

_FIRST_KEYS = ("model", "role", "name")
_DIFFER = Differ(profile="git")


def outline(payload: Payload) -> Iterator[str]:
    """Yield indented `key: value` lines, without what `diff` ignores and without token counts."""
    return _lines("", lone.as_chat(payload), ())


def _lines(label: str, value: Any, path: JsonPath) -> Iterator[str]:
    indent = "  " * (len(path) - 1)
    if isinstance(value, dict | list) and value:
        if path:
            yield f"{indent}{label}"
        # List items have no numbers, so that one more of them does not change the rest.
        for key, item in _in_order(value) if isinstance(value, dict) else enumerate(value):
            if not _DIFFER.is_ignored((*path, key)):
                inner = "-" if isinstance(key, int) else f"{jsonio.compact(key)[1:-1]}:"
                yield from _lines(inner, item, (*path, key))
    elif isinstance(value, str) and "\n" in value:
        yield f"{indent}{label}"
        yield from (f"{indent}  | {line}" for line in value.split("\n"))
    else:
        yield f"{indent}{label} {jsonio.compact(value)}"


def _in_order(value: dict[str, Any]) -> list[tuple[str, Any]]:
    """Sort an object's keys, since Ollama orders a call's arguments at random."""
    return sorted(value.items(), key=lambda pair: (pair[0] not in _FIRST_KEYS, pair[0]))
