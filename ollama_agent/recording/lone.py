"""A request or a response on its own, read as a fixture's step would be."""

from pathlib import Path
from typing import Any

from .._util import jsonio
from ..errors import FixtureError
from ..payloads.load import Payload
from ..payloads.logs import is_request
from ..wire.reply import Reply
from . import endpoints
from .manifest import FORMAT, Entry, Manifest
from .store import Exchange, Fixture


def parsed(body: bytes) -> Any:
    """One JSON value, the list of a stream's values, or else the text."""
    try:
        values = jsonio.decode_all(body)
    except ValueError:
        return body.decode(errors="replace")
    return values[0] if len(values) == 1 else values


def merged(body: bytes) -> Any:
    """Like `parsed`, but a streamed `/api/chat` reply becomes one object."""
    value = parsed(body)
    is_stream = isinstance(value, list) and body.lstrip().startswith(b"{")
    if is_stream and all(
        isinstance(each, dict) and each.keys() & {"done", "error"} for each in value
    ):
        return Reply.parse(body).merged()
    return value


def endpoint(payload: Payload) -> str:
    """The one that a curl command names, or else the one that the JSON's shape suggests."""
    if named := endpoints.endpoint_of(payload.endpoint):
        return named
    value = parsed(payload.body)
    return (
        endpoints.guess_path(value) if is_request(value) else endpoints.guess_path({}, payload.body)
    )


def as_chat(payload: Payload) -> Any:
    """The JSON, in the shape of `/api/chat` if it belongs to another endpoint."""
    value, path = merged(payload.body), endpoint(payload)
    if is_request(value):
        return endpoints.as_chat_request(path, value)
    if path != endpoints.CHAT and (reply := endpoints.read_reply(path, payload.body)).last:
        return reply.merged()
    return value


def as_fixture(payload: Payload) -> Fixture:
    """A fixture of one step, which has either no response or an empty request."""
    value, path = parsed(payload.body), endpoint(payload)
    if is_request(value):
        exchange = Exchange(1, payload.body, b"", False, Entry(path=path))
    else:
        reply = endpoints.read_reply(path, payload.body)
        if not ("message" in reply.last or (isinstance(value, dict) and "error" in value)):
            raise FixtureError(
                f"{payload.name} is neither a request nor a response: it has no `messages` and no "
                "`message`. Give one of those, or a fixture's folder."
            )
        entry = Entry(path=path, status=200)
        exchange = Exchange(1, b"{}", payload.body, not isinstance(value, dict), entry)
    manifest = Manifest(format=FORMAT, outcome="ok", exchanges=[exchange.entry])
    return Fixture(Path(payload.name), manifest, [exchange])
