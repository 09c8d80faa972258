"""Make text from models, tools and servers fit to print."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic_core import ValidationError


# Controls other than tab and newline, line separators, bidirectional overrides and surrogates.
_UNSAFE = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Escape whatever could drive a terminal. The escapes are JSON's, so JSON keeps its meaning."""
    return re.sub(_UNSAFE, lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def one_line(text: str, limit: int = 300) -> str:
    """Return untrusted text as one printable line of at most `limit` characters."""
    line = " ".join(text[: limit * 4].split())
    is_whole = len(line) <= limit and len(text) <= limit * 4
    return printable(line if is_whole else line[: limit - 1] + "…")


def fenced(lines: Iterable[str], language: str = "") -> str:
    """Return a Markdown code block that none of its lines can end, after a blank line."""
    body = "\n".join(lines)
    fence = "`" + max(["``", *re.findall(r"`+", body)], key=len)
    return f"\n{fence}{language}\n{body}\n{fence}"


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, as in "2 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spell_path(path: Iterable[str | int]) -> str:
    """Return a place in a JSON value, such as `messages[0].content`."""
    parts = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return "".join(parts).removeprefix(".")


def first_problem(error: "ValidationError", *root: str | int) -> tuple[str, str]:
    """Return where pydantic found its first problem, as a path below `root`, and what it is."""
    problem = error.errors()[0]
    return spell_path([*root, *problem["loc"]]), problem["msg"]


def call_text(name: str, arguments: object, limit: int | None = 300) -> str:
    """Write a call as `name(key=value)`. With no limit it is exact, down to the spaces."""
    if isinstance(arguments, dict):
        listed = ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
    else:
        listed = _json(arguments)
    text = f"{name}({listed})"
    return printable(text) if limit is None else one_line(text, limit)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def argument_lines(value: Any, width: int, indent: str = "  ") -> Iterator[str]:
    """Yield the lines that show arguments, unshortened: an approval is for exactly these."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        label = f"{indent}{_as_json(key)}:" if isinstance(key, str) else f"{indent}[{key}]"
        line = f"{label} {_as_json(item)}"
        if isinstance(item, str) and ("\n" in item or len(line) > width):
            yield label
            yield from _block(item, width, f"{indent}  ")
        elif isinstance(item, dict | list) and ("\\n" in line or len(line) > width):
            yield label
            yield from argument_lines(item, width, f"{indent}  ")
        else:
            yield line


def _block(text: str, width: int, indent: str) -> Iterator[str]:
    """Put each line behind a bar, so that none passes for another argument or for our words."""
    room = max(width - len(indent) - 2, 20)
    for line in map(_visible, text.split("\n")):
        for start in range(0, len(line) or 1, room):
            yield f"{indent}{'┆' if start else '│'} {line[start : start + room]}"


def _as_json(value: Any) -> str:
    return _visible(json.dumps(value, ensure_ascii=False))


def _visible(text: str) -> str:
    """Escape controls, and characters that show as nothing."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)
