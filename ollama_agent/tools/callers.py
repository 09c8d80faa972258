"""Tell whether two writes were made for the same caller.

A caller is what the program gave the tool: its bound arguments and the run's context. Calling two
callers different lets a write be repeated, so that needs evidence, and the rest is "unsure".
"""

import dataclasses
import datetime
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from . import functions
from .functions import Source, injected_parameters
from .tool import Tool

Likeness = Literal["same", "different", "unsure"]

_MAX_DEPTH = 5
_MAX_PARTS = 100
_ID_FIELDS = ("id", "pk", "user", "user_id")
_PER_REQUEST = re.compile(r"request|trace|span|correlation|session|token|time", re.IGNORECASE)
# One caller's amounts, times and collections change from one request to the next.
_CHANGING = (bool, float, Decimal, datetime.date, datetime.time, list, set, type(None))


class Caller(NamedTuple):
    """A value, with its parts as they were when the write was made."""

    value: Any
    parts: "dict[Any, Caller] | None" = None


def caller_of(tool: Tool[..., Any], context: Any) -> Caller:
    *_, function = functions.layers(tool.function)
    # A tool that is not given the context, even in a guard, does the same for everyone.
    injected = [tool.injected, *map(injected_parameters, (tool.state, tool.reconcile))]
    takes_context = any(p.source is Source.CONTEXT for each in injected for p in each.values())
    bound = functions.bound_arguments(tool.function)
    return _snapshot((function, bound, context if takes_context else None))


def compare(a: Caller, b: Caller) -> Likeness:
    if a.parts is None or b.parts is None:
        return _compare_values(a.value, b.value)
    parts = {key: compare(part, b.parts[key]) for key, part in a.parts.items() if key in b.parts}
    for key, likeness in parts.items():
        if likeness == "different" and not a.parts[key].parts and _PER_REQUEST.search(str(key)):
            parts[key] = "unsure"
    likeness = _combined([*parts.values(), *["unsure"] * (a.parts.keys() != b.parts.keys())])
    ids = [parts[name] for name in _ID_FIELDS if name in parts]
    is_one_record = a.value is b.value or "same" in ids or set(ids) == {"unsure"}
    return "unsure" if likeness == "different" and is_one_record else likeness


def _combined(likenesses: Iterable[Any]) -> Likeness:
    found = set(likenesses)
    return "different" if "different" in found else "unsure" if "unsure" in found else "same"


def _compare_values(a: Any, b: Any) -> Likeness:
    try:
        if a is b or (a == b) is True:
            return "same"
    except Exception:
        return "unsure"
    has_equality = type(a) is type(b) and type(a).__eq__ is not object.__eq__  # type: ignore[comparison-overlap]
    return "different" if has_equality and not isinstance(a, (*_CHANGING, Mapping)) else "unsure"


def _snapshot(value: Any, depth: int = 0) -> Caller:
    parts = _parts(value) if depth < _MAX_DEPTH else None
    if parts is not None and len(parts) <= _MAX_PARTS:
        return Caller(value, {key: _snapshot(part, depth + 1) for key, part in parts.items()})
    # Of any other object, such as a database row, only an id says who it is.
    fields = getattr(value, "__dict__", {}) if depth < _MAX_DEPTH else {}
    ids = {name: _snapshot(fields[name], depth + 1) for name in _ID_FIELDS if name in fields}
    return Caller(value, ids | {"the object": Caller(value)} if ids else None)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            f.name: getattr(value, f.name, None) for f in dataclasses.fields(value) if f.compare
        }
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if isinstance(value, BaseModel | SimpleNamespace):
        return vars(value)
    return value if isinstance(value, dict) else None
