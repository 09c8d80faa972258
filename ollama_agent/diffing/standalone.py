"""A request or a response on its own: read as a fixture's step would be, or outlined for git."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._util import jsonio
from ..errors import FixtureError
from ..formats import endpoints
from ..formats.endpoints import CHAT, merge_body, parse_body
from ..formats.logs import is_request
from ..formats.payloads import Payload
from ..images import labelled
from ..recording.fixture import Bodies, Fixture
from ..recording.manifest import FORMAT, Entry, Manifest
from ..recording.store import NUMBERED, peek
from .change import JsonPath
from .compare import Request
from .jsondiff import Differ

_FIRST_KEYS = ("model", "role", "name")
_DIFFER = Differ(profile="git")


def named_endpoint(payload: Payload) -> str | None:
    """Return the endpoint that a command or a log line names, or the manifest beside a file."""
    file = Path(payload.name)
    if (numbered := NUMBERED.fullmatch(file.name)) and (fixture := peek(file.parent)):
        return next((s.entry.path for s in fixture.steps if s.number == int(numbered[1])), None)
    named = set(filter(None, map(endpoints.endpoint_in, payload.addresses)))
    return named.pop() if len(named) == 1 else None


def endpoint(payload: Payload) -> str:
    """Return the endpoint that is named, or else the one that the JSON suggests."""
    if named := named_endpoint(payload):
        return named
    value = parse_body(payload.body)
    return (
        endpoints.guess_path(value) if is_request(value) else endpoints.guess_path({}, payload.body)
    )


def doubt_about_endpoint(payload: Payload) -> str | None:
    """Say what `/api/chat` would make of a request that is only guessed to go elsewhere."""
    value = parse_body(payload.body)
    if named_endpoint(payload) or endpoint(payload) == CHAT or not is_request(value):
        return None
    if not endpoints.has_text_arguments(value):
        return None
    return (
        "Its calls have OpenAI's form, so this is read as a request to /v1. If it goes to "
        "/api/chat, Ollama answers 400: give `arguments` as an object there, and not as a string."
    )


def as_requests(old: Payload, new: Payload) -> list[Request] | None:
    """Return two requests with their endpoints. None unless both are requests.

    One that names no endpoint goes where the other does, if it has the same fields.
    """
    values = [parse_body(each.body) for each in (old, new)]
    if not all(map(is_request, values)):
        return None
    paths = [*map(endpoint, (old, new))]
    named = [*map(named_endpoint, (old, new))]
    as_text = list(map(endpoints.has_text_arguments, values))
    is_alike = values[0].keys() == values[1].keys() and as_text[0] == as_text[1]
    for at, other in ((0, 1), (1, 0)):
        if named[other] and not named[at] and is_alike:
            paths[at] = paths[other]
        # Arguments as text may as well be a mistake, which converting them would hide.
        if as_text[at] and paths[other] == CHAT and not any(named):
            paths[at] = CHAT
    return list(map(Request, paths, values))


def as_chat(payload: Payload) -> Any:
    """Return the JSON, in the shape of `/api/chat` if it belongs to another endpoint."""
    value = merge_body(payload.body)
    path = endpoint(payload)
    if is_request(value):
        ignored = endpoints.ignored_fields(path, value) if path != CHAT else {}
        return endpoints.as_chat_request(path, value) | ({"ignored": ignored} if ignored else {})
    if path != CHAT and (reply := endpoints.read_reply(path, payload.body)).last:
        return reply.merged()
    return value


def as_fixture(payload: Payload) -> Fixture:
    """Return a fixture of one step, which has either no response or an empty request."""
    value = parse_body(payload.body)
    path = endpoint(payload)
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
    """Return a fixture, in memory only, that has this one step."""
    return Fixture(Path(name), Manifest(format=FORMAT, outcome="ok", exchanges=[entry]), [bodies])


def outline(payload: Payload) -> Iterator[str]:
    """Yield indented `key: value` lines, without what `diff` ignores and without token counts."""
    return _lines("", labelled(as_chat(payload)), ())


def _lines(label: str, value: Any, path: JsonPath) -> Iterator[str]:
    indent = "  " * (len(path) - 1)
    if isinstance(value, dict | list) and value:
        if path:
            yield f"{indent}{label}"
        # List items have no numbers, so that one more of them does not change the rest.
        for key, item in _in_order(value) if isinstance(value, dict) else enumerate(value):
            if not _DIFFER.is_ignored((*path, key)):
                inner = "-" if isinstance(key, int) else f"{jsonio.compact(key)[1:-1]}:"
                yield from _lines(inner, item, (*path, key))
    elif isinstance(value, str) and "\n" in value:
        yield f"{indent}{label}"
        yield from (f"{indent}  | {line}" for line in value.split("\n"))
    else:
        yield f"{indent}{label} {jsonio.compact(value)}"


def _in_order(value: dict[str, Any]) -> list[tuple[str, Any]]:
    """Sort an object's keys, since Ollama orders a call's arguments at random."""
    return sorted(value.items(), key=lambda pair: (pair[0] not in _FIRST_KEYS, pair[0]))
