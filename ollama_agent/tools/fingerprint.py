"""A digest of what a write's `state` function returned, the same in every process."""

import dataclasses
from collections.abc import Iterable, Mapping, Set
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from .._util import jsonio


def fingerprint(value: Any) -> str:
    return jsonio.digest(_plain(value))


def _plain(value: Any) -> Any:
    """Convert to JSON values, with sets and keys sorted: their order differs between processes."""
    if isinstance(value, BaseModel):
        value = dict(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | Set):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(jsonio.canonical(_plain(item)) for item in items)
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Enum):
        return [_plain(item) for item in value]
    return to_jsonable_python(value, bytes_mode="hex", fallback=_attributes)


def _attributes(value: object) -> Any:
    return _plain(value.__getstate__() or vars(value))  # Only the first has `__slots__`.
