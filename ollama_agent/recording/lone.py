"""A request or a response on its own, read as a fixture's step would be."""

from pathlib import Path
from typing import Any

from ..errors import FixtureError
from ..payloads.load import Payload
from ..payloads.logs import is_request
from . import endpoints
from .endpoints.bodies import merged, parsed
from .fixture import Bodies, Fixture
from .manifest import FORMAT, Entry, Manifest


def endpoint(payload: Payload) -> str:
    """Return the endpoint that a curl command names, or else the one that the JSON suggests."""
    if named := endpoints.endpoint_of(payload.endpoint):
        return named
    value = parsed(payload.body)
    return (
        endpoints.guess_path(value) if is_request(value) else endpoints.guess_path({}, payload.body)
    )


def as_chat(payload: Payload) -> Any:
    """Return the JSON, in the shape of `/api/chat` if it belongs to another endpoint."""
    value, path = merged(payload.body), endpoint(payload)
    if is_request(value):
        return endpoints.as_chat_request(path, value)
    if path != endpoints.CHAT and (reply := endpoints.read_reply(path, payload.body)).last:
        return reply.merged()
    return value


def as_fixture(payload: Payload) -> Fixture:
    """Return a fixture of one step, which has either no response or an empty request."""
    value, path = parsed(payload.body), endpoint(payload)
    if is_request(value):
        return of_step(Entry(path=path), Bodies(payload.body), payload.name)
    reply = endpoints.read_reply(path, payload.body)
    if not ("message" in reply.last or (isinstance(value, dict) and "error" in value)):
        raise FixtureError(
            f"{payload.name} is neither a request nor a response: it has no `messages` and no "
            "`message`. Give one of those, or a fixture's folder."
        )
    response = Bodies(response=payload.body, streamed=not isinstance(value, dict))
    return of_step(Entry(path=path, status=200), response, payload.name)


def of_step(entry: Entry, bodies: Bodies, name: str = "") -> Fixture:
    return Fixture(Path(name), Manifest(format=FORMAT, outcome="ok", exchanges=[entry]), [bodies])
