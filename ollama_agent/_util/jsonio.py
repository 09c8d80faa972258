"""JSON to and from bytes. Everything unreadable raises ValueError."""

import codecs
import hashlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

MAX_BYTES = 256 * 1024 * 1024
"""The most that one request, reply or file may hold. The parser allows 200 levels of nesting."""

_SORTING = json.JSONEncoder(sort_keys=True)
_NEXT_VALUE = re.compile(r"\S")


def encode(value: Any) -> bytes:
    """Write indented UTF-8, so that the bytes we send are also fit to review in git."""
    return to_json(value, indent=2, inf_nan_mode="strings") + b"\n"


def compact(value: Any, fallback: Callable[[Any], Any] | None = None) -> str:
    """Return JSON with no spaces. `fallback` converts values that have no JSON form."""
    return to_json(value, inf_nan_mode="strings", fallback=fallback).decode()


def as_lines(values: Iterable[Any]) -> bytes:
    """Return the values as newline-delimited JSON."""
    return "".join(f"{compact(value)}\n" for value in values).encode()


def canonical(value: Any) -> str:
    """Write the same text for values that differ only in key order."""
    return _SORTING.encode(value)


def digest(value: Any) -> str:
    """Return a short name for a JSON value, the same in every process."""
    return hashlib.sha256(canonical(value).encode()).hexdigest()[:32]


def decode(data: bytes | str) -> Any:
    """Parse strict JSON, or raise `ValueError`."""
    return from_json(data, allow_inf_nan=False)


def is_json(text: str) -> bool:
    """Return whether `text` is one JSON value."""
    try:
        decode(text)
    except ValueError:
        return False
    return True


def decode_all(data: bytes) -> list[Any]:
    """Read one value or a stream of them, however they are indented."""
    try:
        return [decode(data)]
    except ValueError as error:
        if "trailing characters" not in str(error):
            raise
    text = data.decode()
    decoder = json.JSONDecoder()
    values = []
    end = 0
    while start := _NEXT_VALUE.search(text, end):
        try:
            _, end = decoder.raw_decode(text, start.start())
        except RecursionError:
            raise ValueError("recursion limit exceeded") from None
        values.append(decode(text[start.start() : end]))
    return values


def fields(value: Any) -> dict[str, Any]:
    """Return the fields of a JSON object. Any other value has none."""
    return value if isinstance(value, dict) else {}


def read(path: Path) -> bytes:
    """Return a file's bytes, without a byte-order mark."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        with path.open("rb") as file:
            return file.read(None if path.is_file() else MAX_BYTES).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ValueError(error.strerror) from None


def cause(error: ValueError) -> str:
    """Say why JSON could not be parsed, in words for the user."""
    return str(error).replace("recursion limit exceeded", "it is nested more than 200 levels deep")


def unreadable(path: Path | str, error: ValueError) -> str:
    """Return the message for a file that is not JSON."""
    return f"Cannot read {path} as UTF-8 JSON: {cause(error)}."
