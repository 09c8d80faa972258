"""Find the request in a log line, where it may be JSON, escaped JSON or a printed Python dict."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.text import one_line

MAX_PYTHON = 16 * 1024 * 1024
"""The longest Python literal. Parsing one takes about a hundred times its size in memory."""

ADDRESS = re.compile(r"((?:/\w{1,40}){1,3})/?(?![\w/-]|\.\w)")
"""The end of a URL or a path."""

_MAX_DEPTH = 4
_IN_DOUBLE, _IN_SINGLE = r'(?:[^"\\\n]++|\\.)*+', r"(?:[^'\\\n]++|\\.)*+"
_STRING = re.compile(f"\"{_IN_DOUBLE}\"|'{_IN_SINGLE}'")
_TOKEN = re.compile(rf"{_STRING.pattern}|[{{}}\"']")
_SPACE = r"(?:\s|\\++[nrt])*+"
_START = re.compile(
    rf"(?P<repr>\bb?'|')(?=\{{{_SPACE}\")|(?P<escaped>\{{{_SPACE}\\++\"{_IN_DOUBLE})|\{{\s*+[\"']"
)
_ONLY_PYTHON = re.compile(r"'|\b(?:True|False|None)\b")
_MESSAGES_KEY = re.compile(r"[\"']messages[\"']\s*:")


class _Found(NamedTuple):
    offset: int
    value: Any = None
    text: str = ""
    """The JSON as it was written, if it was."""
    flaw: str = ""
    """Why something that looks like a request cannot be read."""

    @property
    def body(self) -> bytes:
        return self.text.encode() or jsonio.encode(self.value)


def is_request(value: Any) -> bool:
    """Whether a value is a request to a model, on any of Ollama's endpoints."""
    return isinstance(value, dict) and (
        "messages" in value or ("model" in value and bool(value.keys() & {"prompt", "input"}))
    )


def request_in(records: list[Any]) -> bytes | None:
    """Return the one request inside JSON values, as an object or in a string."""
    found = (each for at, value in enumerate(records) for each in _requests(_Found(at, value), 0))
    return _only(found, lambda at: f"record {at + 1}")


def payload_in(text: str) -> bytes | None:
    """Return the one request in a text, or else its one object. Two raise `ValueError`."""
    objects = list(_objects(text, 0))
    requests = (each for found in objects for each in _requests(found, 0))
    body = _only(requests, lambda at: f"line {text.count(chr(10), 0, at) + 1}")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not body and len(objects) == len(lines) > 1 and all(map(_is_one_object, lines)):
        return jsonio.as_lines(each.value for each in objects)  # The printed chunks of a stream.
    if body or len(objects) != 1:
        return body
    # A part of a broken document must not pass for the whole.
    start = text.index("{")
    around = text[:start].strip(), text[_object_end(text, start) :].strip()
    is_whole = objects[0].offset == start and around[0] != "[" and not around[1]
    return objects[0].body if is_whole else None


def _is_one_object(text: str) -> bool:
    return text.startswith("{") and _object_end(text, 0) == len(text)


def beside_request(records: list[Any]) -> tuple[list[str], list[Any]]:
    """Return the addresses and the responses that log records have outside their request."""
    addresses: list[str] = []
    replies: list[Any] = []

    def search(value: Any, depth: int) -> None:
        if _is_reply(value):
            replies.append(value)
        elif isinstance(value, str):
            # Before the request and after the last brace, no address can be a prompt's own.
            starts = (each.offset for each in _objects(value, 0) if any(_requests(each, 0)))
            addresses.extend(ADDRESS.findall(value[: next(starts, value.find("{"))]))
            addresses.extend(ADDRESS.findall(value.rpartition("}")[2]))
            for found in _within(value, 0, depth):
                search(found.value, depth + 1)
        elif isinstance(value, dict | list) and not is_request(value):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                count = len(replies)
                search(item, depth)
                if key in ("response", "error") and item and len(replies) == count:
                    replies.append(item)

    search(records, -1)
    return addresses, replies


def _only(requests: Iterable[_Found], place: Callable[[int], str]) -> bytes | None:
    first = None
    for found in requests:
        if found.flaw:
            raise ValueError(f"the request in {place(found.offset)} {found.flaw}")
        first = first or found
        if found.value != first.value:
            places = " and ".join(dict.fromkeys([place(first.offset), place(found.offset)]))
            raise ValueError(f"it holds more than one request, in {places}. Keep only one")
    return first.body if first else None


def _requests(found: _Found, depth: int) -> Iterator[_Found]:
    value = found.value
    if found.flaw or is_request(value):
        yield found
    elif isinstance(value, str):
        for inner in _within(value, found.offset, depth):
            yield from _requests(inner, depth + 1)
    elif isinstance(value, dict | list) and not _is_reply(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _requests(_Found(found.offset, item), depth)


def _is_reply(value: Any) -> bool:
    """Whether a value is a reply. It is not searched, since a model may quote a request."""
    match value:
        case {"done": _} | {"choices": _} | {"message": {"role": "assistant"}}:
            return True
        case {"type": "message", "role": "assistant"} | {"object": "response"}:
            return True
    return False


def _within(text: str, offset: int, depth: int) -> list[_Found]:
    inner = _objects(text, depth + 1) if depth < _MAX_DEPTH else ()
    return [found._replace(offset=offset) for found in inner]


def _objects(text: str, depth: int) -> Iterator[_Found]:
    """Yield the outermost objects that can be read, and the requests that cannot."""
    end = 0
    while start := _START.search(text, end):
        at = start.start()
        if start["escaped"]:
            end = start.end()
            yield from _within(_unquoted(f'"{start[0]}"'), at, depth)
        elif start["repr"]:
            found, end = _quoted(text, start, depth)
            yield from found
        else:
            end = _object_end(text, at)
            yield from _object(text[at:end], at, depth)


def _quoted(text: str, start: re.Match[str], depth: int) -> tuple[list[_Found], int]:
    """Read JSON after a single quote, which is in a Python string or merely between quotes."""
    at = start.end()
    end = _object_end(text, start.end())
    plain = _object(text[at:end], at, depth)
    if not (literal := _STRING.match(text, at - 1)):
        return plain, end
    prefix = start[0].removesuffix("'")
    unescaped = _within(_unquoted(prefix + literal[0]), at, depth)
    readings = [each for each in (plain, unescaped) if len(each) == 1 and each[0].text]
    if prefix or plain not in readings:
        return (unescaped, literal.end()) if unescaped else (plain, end)
    if is_request(plain[0].value) and readings[-1][0].value != plain[0].value:
        flaw = (
            "has backslashes that may belong to the JSON or to the quotes around it. "
            "Remove the quotes if it is plain JSON, or put b before them if Python printed it"
        )
        return [_Found(at, flaw=flaw)], end
    return plain, end


def _object_end(text: str, start: int) -> int:
    """Return where the braces balance, or else where the object breaks off."""
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0 or token[0] in ("'", '"'):
            return token.end()
    return len(text)


def _object(source: str, offset: int, depth: int) -> list[_Found]:
    try:
        return [_Found(offset, jsonio.decode(source), source)]
    except ValueError as error:
        flaw = f"is cut off or is not valid JSON ({jsonio.cause(error)})"
    # Without a sign of Python this is broken JSON, which is never repaired.
    if _ONLY_PYTHON.search(re.sub(f'"{_IN_DOUBLE}"', "", source)):
        try:
            return [_Found(offset, jsonio.decode(json.dumps(_literal(source))))]
        except (ValueError, TypeError) as error:
            flaw = f"is not a dict of plain values ({error}). Print it with json.dumps"
    inner = _within(source[1:], offset, depth)
    if requests := [found for found in inner if found.flaw or is_request(found.value)]:
        return requests
    return [_Found(offset, flaw=flaw)] if _MESSAGES_KEY.search(source) else []


def _unquoted(literal: str) -> str:
    """Return the text of a JSON, Go or Python string, or nothing if it is none."""
    with suppress(ValueError):
        return str(jsonio.decode(literal))
    with suppress(ValueError):
        text = _literal(literal)
        return text.decode() if isinstance(text, bytes) else str(text)
    return ""


def _literal(source: str) -> Any:
    if len(source) > MAX_PYTHON:
        raise ValueError(f"it is larger than the limit of {MAX_PYTHON >> 20} MiB")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source, mode="eval")
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(getattr(error, "msg", "it is nested too deeply")) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Call | ast.Name):
            code = ast.get_source_segment(source, node) or ""
            raise ValueError(f"it holds the code {one_line(code, 60)}")
    return ast.literal_eval(tree)
