"""Bodies that are not one JSON value: streams and forms."""

import hashlib
from contextlib import suppress
from typing import Any

from ..._util import jsonio
from ...results import Json
from ...wire.reply import Reply


def chunks(body: bytes) -> list[Any]:
    """Return the JSON values of a whole reply, a stream of lines, or server-sent events."""
    if not is_event_stream(body):
        with suppress(ValueError):
            return jsonio.decode_all(body)
        texts = [line for line in body.splitlines() if line.strip()]
    else:
        texts = [data for data in _event_data(body) if data not in (b"", b"[DONE]")]
    values = [jsonio.decode(text) for text in texts[:-1]]
    try:
        return values + [jsonio.decode(text) for text in texts[-1:]]
    except ValueError:
        if not values:
            raise
        return values  # The stream broke off inside its last chunk.


def parsed(body: bytes) -> Any:
    """Return one JSON value, the list of a stream's values, or else the text."""
    try:
        values = jsonio.decode_all(body)
    except ValueError:
        return body.decode(errors="replace")
    return values[0] if len(values) == 1 else values


def merged(body: bytes) -> Any:
    """Parse a body as `parsed` does, and merge a streamed `/api/chat` reply into one object."""
    value = parsed(body)
    is_stream = isinstance(value, list) and body.lstrip().startswith(b"{")
    if is_stream and all(
        isinstance(each, dict) and each.keys() & {"done", "error"} for each in value
    ):
        return Reply.parse(body).merged()
    return value


def is_event_stream(body: bytes) -> bool:
    return body.lstrip().startswith((b"data:", b"event:", b"id:", b"retry:", b":"))


def _event_data(body: bytes) -> list[bytes]:
    events: list[list[bytes]] = [[]]
    for line in body.splitlines():  # Bytes split only at CR and LF, as the standard asks.
        if not line:
            events.append([])
        elif line.startswith(b"data:"):
            events[-1].append(line.removeprefix(b"data:").strip())
    return [b"\n".join(lines) for lines in events]


def form_fields(body: bytes) -> Json:
    """Return a multipart form's fields, whatever its boundary. A file is given by its digest."""
    from email.parser import BytesHeaderParser

    boundary = body.partition(b"\r\n")[0]
    if not boundary.startswith(b"--"):
        raise ValueError("it is not a multipart form")
    fields: Json = {}
    for part in (b"\r\n" + body).split(b"\r\n" + boundary)[1:-1]:
        head, _, value = part.lstrip().partition(b"\r\n\r\n")
        headers = BytesHeaderParser().parsebytes(head)
        name = str(headers.get_param("name", header="content-disposition"))
        is_file = headers.get_filename() is not None
        text = f"{len(value):,} bytes ({digest(value)})" if is_file else value.decode()
        fields[name] = f"{fields[name]}, {text}" if name in fields else text
    return fields


def digest(data: bytes) -> str:
    return f"sha256 {hashlib.sha256(data).hexdigest()[:16]}"
