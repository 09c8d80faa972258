"""Read a payload as people have it: JSON, a curl command, a log line or a printed Python dict.

The text is only parsed: nothing in it is ever executed.
"""

import codecs
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._util import jsonio
from ..errors import DefinitionError
from ..results import Json
from . import curl, logs

STDIN = Path("-")

_TYPOGRAPHY = re.compile(r"[\u2018\u2019\u201c\u201d\xa0]")
_LOG_FIELDS = {"level", "levelname", "severity", "msg", "time", "timestamp", "@timestamp", "ts"}


class Payload(NamedTuple):
    """The JSON that an input holds."""

    name: str
    body: bytes
    """A JSON file's own bytes, or else the JSON that was found."""
    form: str = ""
    """What the JSON was taken out of, such as "a curl command"."""
    addresses: Sequence[str] = ()
    """The URLs and paths that stand beside the JSON, less their queries."""
    replies: Sequence[Any] = ()
    """The responses that a log has beside the request."""

    def request(self) -> Json:
        """Return the body as one object."""
        values = [None] if _is_event_stream(self.body) else jsonio.decode_all(self.body)
        if len(values) > 1 or not isinstance(values[0], dict):
            raise DefinitionError(f"{self.name} is not a request: give one JSON object.")
        return values[0]


def unwrapped(payload: Payload) -> Payload:
    """Return the request inside a payload that `any_json` left whole, if there is one."""
    with suppress(ValueError):
        return payload if payload.form else _parse(payload.name, payload.body, Path(), False)
    return payload


def load_payload(source: Path | str, any_json: bool = False) -> Payload:
    """Read a file, or standard input for `-`.

    JSON with a request inside yields that request. With `any_json`, only a log record does.
    """
    path = Path(source)
    name = "standard input" if path == STDIN else str(path)
    try:
        data = _read_stdin() if path == STDIN else jsonio.read(path)
        return _parse(name, data, path.parent, any_json)
    except UnicodeError:
        raise DefinitionError(f"Cannot read {name}: it is not UTF-8. Save it as UTF-8.") from None
    except RecursionError:
        raise DefinitionError(f"Cannot read {name}: it is nested too deeply.") from None
    except ValueError as error:
        raise DefinitionError(f"Cannot read {name}: {error}.") from None


def _read_stdin() -> bytes:
    data = sys.stdin.buffer.read(jsonio.MAX_BYTES + 1)
    if len(data) > jsonio.MAX_BYTES:
        raise ValueError(f"it is larger than the limit of {jsonio.MAX_BYTES >> 20} MiB")
    return data.removeprefix(codecs.BOM_UTF8)


def _parse(name: str, data: bytes, folder: Path, any_json: bool) -> Payload:
    if not data.strip():
        raise ValueError("it is empty")
    if _is_event_stream(data):
        return Payload(name, data)
    try:
        values = jsonio.decode_all(data)
    except ValueError as error:
        return _parse_text(name, data.decode().replace("\r\n", "\n"), folder, error)
    first = values[0]
    is_log = isinstance(first, str) or (isinstance(first, dict) and first.keys() & _LOG_FIELDS)
    is_lone_request = len(values) == 1 and logs.is_request(first)
    if is_lone_request or (any_json and not is_log) or not (body := logs.request_in(values)):
        return Payload(name, data)
    return Payload(name, body, "a log record", *logs.beside_request(values))


def _is_event_stream(data: bytes) -> bool:
    """Whether this is a streamed `/v1` response, and not a log line that starts like one."""
    return data.lstrip().startswith((b"data:", b"event:")) and b'"messages"' not in data


def _parse_text(name: str, text: str, folder: Path, as_json: ValueError) -> Payload:
    try:
        return _find(name, text, folder, as_json)
    except ValueError as error:
        if not _TYPOGRAPHY.search(text):
            raise
        hint = "It has curly quotes or non-breaking spaces, which pasting may have put there"
        raise ValueError(f"{error}. {hint}") from None


def _find(name: str, text: str, folder: Path, as_json: ValueError) -> Payload:
    if sent := curl.parse(text, folder):
        return Payload(name, sent.body, "a curl command", sent.addresses)
    if body := logs.payload_in(text):
        return Payload(name, body, "a log line or a Python dict", *logs.beside_request([text]))
    raise ValueError(
        f"it is not JSON ({jsonio.cause(as_json)}), and holds no request. "
        "Give JSON, a curl command, a log line or a Python dict. Of an object such as the "
        "`ollama` package's response, print `model_dump_json()`"
    )
