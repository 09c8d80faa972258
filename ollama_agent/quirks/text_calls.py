"""Find tool calls in text that a model wrote."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from .._util import jsonio
from ..tools.coerce import literal

_WRAPPERS = (
    *("<tool_call>", "</tool_call>", "<tool_calls>", "</tool_calls>", "<|python_tag|>"),
    *("[TOOL_CALLS]", "```tool_call", "```json", "```JSON", "```", "[", "]", ",", ";"),
)
_WRAPPING = re.compile(rf"(?:\s|{'|'.join(map(re.escape, _WRAPPERS))})*+")
_OBJECT = re.compile(r"""\{\s*["'}]""")
_NAMED = re.compile(r"""["'](?:tool_)?name["']\s*:\s*["']([^"']*)""")
_OPENING = re.compile(r"<[^/<>][^<>]{0,40}>|\[[A-Z_]+\]")
_MARKUP = re.compile(r"</[^<>]{0,40}>|```\w*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_MOST_BROKEN = 20


class Written(NamedTuple):
    name: str
    arguments: Any
    flaw: str = ""
    follows_prose: bool = False


class Scan(NamedTuple):
    calls: list[Written]
    others: int
    """Objects that are not calls."""
    broken: int
    """Places where an object starts and is not JSON."""
    rest: str
    """The text outside objects."""


def scan(text: str, names: Collection[str]) -> Scan:
    repeated: list[str] = []

    def notice_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        repeated.extend(
            key for key, value in pairs if value is not last[key] and value != last[key]
        )
        return last

    decoder = json.JSONDecoder(object_pairs_hook=notice_repeats)
    calls, others, broken, rest, at = [], 0, 0, [], 0
    while broken < _MOST_BROKEN and (start := _OBJECT.search(text, at)):
        rest.append(gap := text[at : start.start()])
        repeated.clear()
        try:
            _, at = decoder.raw_decode(text, start.start())
            value = jsonio.decode(text[start.start() : at])  # Stricter: no NaN, limited depth.
        except (ValueError, RecursionError):
            broken, at = broken + 1, start.start() + 1
            rest.append("{")
            continue
        listed = value.get("tool_calls") if len(value) == 1 else None
        for item in listed if isinstance(listed, list) else [value]:
            if call := _as_call(item, names):
                flaw = f"`{repeated[0]}` was given twice: give it once" if repeated else ""
                calls.append(call._replace(flaw=flaw, follows_prose=_is_prose(gap)))
            else:
                others += 1
    return Scan(calls, others, broken, "".join(rest) + text[at:])


def _is_prose(gap: str) -> bool:
    """Whether words, and not a marker that opens a call, come right before an object."""
    return bool(re.search(r"\w", _MARKUP.sub("", _OPENING.split(gap)[-1])))


def _as_call(value: Any, names: Collection[str]) -> Written | None:
    if not isinstance(value, dict):
        return None
    fields = {k: v for k, v in value.items() if k not in ("type", "id", "index", "tool_call_id")}
    if fields.keys() == {"function"}:
        return _as_call(fields["function"], names)
    name = fields.pop("name", None) or fields.pop("tool_name", None)
    if not isinstance(name, str):
        return None
    if not fields:
        return Written(name, {}) if name in names else None
    key = next((key for key in _ARGUMENT_KEYS if key in fields), None)
    # With a description, it is a tool's definition.
    if key is None or (key == "parameters" and "description" in fields):
        return None
    return Written(name, as_object(fields[key]))


def as_object(arguments: Any) -> Any:
    """Arguments come as an object, as JSON inside a string, or not at all."""
    if isinstance(arguments, str) and isinstance(inner := literal(arguments), dict):
        return inner
    return {} if arguments is None else arguments


def only_calls(text: str, names: Collection[str]) -> list[Written]:
    """The calls that make up all of `text`. Prose that quotes a call has none."""
    if not may_be_calls(text):
        return []
    found = scan(text, names)
    return (
        [] if found.others or found.broken or not _WRAPPING.fullmatch(found.rest) else found.calls
    )


def is_botched_call(text: str, names: Collection[str]) -> bool:
    """Whether `text` sets out to be a call and cannot be read as one."""
    if text.lstrip().startswith(("<tool_call", "<|python_tag|>", "[TOOL_CALLS]")):
        return True
    named = _NAMED.search(text)
    if not (named and named[1] in names and may_be_calls(text)):
        return False
    found = scan(text, names)
    return bool(found.broken or (_WRAPPING.fullmatch(found.rest) and '"description"' not in text))


def is_empty_wrapping(text: str) -> bool:
    """A call's markers around nothing, which is how some models decline to call."""
    return bool(text.strip() and _WRAPPING.fullmatch(text))


def may_be_calls(beginning: str) -> bool:
    """Whether a reply that begins this way could still turn out to be nothing but calls."""
    wrapping = _WRAPPING.match(beginning)
    end = wrapping.end() if wrapping else 0
    if beginning.startswith("{", end) or end == len(beginning):
        return True
    # The text may stop inside a wrapper that begins with a shorter one, as ```js does.
    starts = range(max(0, end - len("```")), end + 1)
    return any(wrapper.startswith(beginning[at:]) for at in starts for wrapper in _WRAPPERS)
