"""Read vcrpy and Ruby VCR cassettes. Headers are left behind.

YAML is read as plain data, whatever its tags name: nothing is imported, built or called.
"""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import yaml

from .._util import jsonio
from .._util.text import one_line
from ..errors import FixtureError
from ..results import Json
from ..wire.reply import Reply
from . import endpoints
from .logs import is_request

_FORMATS = (
    "`import` reads vcrpy and Ruby VCR cassettes, in YAML or JSON. "
    "For a lone request or response, use `show`."
)

_MAX_DEPTH = 200
_PIECE_COST = 64
"""About the memory that a string takes besides its text."""
_BINARY = ("tag:yaml.org,2002:binary", "!binary", "tag:yaml.org,2002:python/bytes")
# libyaml's parser is many times faster, but not every PyYAML is built with it.
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class Exchange(NamedTuple):
    """A request that runs a model, with its endpoint and its reply."""

    path: str
    request: bytes
    reply: Reply


class Cassette(NamedTuple):
    """A cassette's exchanges, and a count of its other requests by their method and path."""

    exchanges: list[Exchange]
    left_out: Counter[str]


def read_cassette(cassette: Path) -> Cassette:
    """Return the exchanges with a model that a cassette holds, or raise `FixtureError`."""
    exchanges: list[Exchange] = []
    left_out: Counter[str] = Counter()
    size = 0
    for number, interaction in enumerate(_interactions(cassette), start=1):
        try:
            found = _exchange(interaction)
        except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else one_line(str(error))
            raise FixtureError(
                f"Cannot read interaction {number} of {cassette}: {cause}. {_FORMATS}"
            ) from None
        if isinstance(found, str):
            left_out[found] += 1
            continue
        exchanges.append(found)
        # Compression and YAML aliases let a small file stand for a huge one.
        if (size := size + len(found.request) + len(found.reply.body)) > jsonio.MAX_BYTES:
            raise FixtureError(f"{cassette} holds over {jsonio.MAX_BYTES >> 20} MiB. Split it.")
    if not exchanges:
        others = f" It has: {one_line(', '.join(left_out))}." if left_out else ""
        raise FixtureError(
            f"{cassette} has no request that runs a model, such as {endpoints.CHAT}, "
            f"so there is nothing to import.{others}"
        )
    return Cassette(exchanges, left_out)


def _interactions(cassette: Path) -> list[Any]:
    try:
        data = jsonio.read(cassette)
        # JSON is almost YAML, but YAML does not join the two escapes that spell an emoji.
        document = json.loads(data) if data.lstrip().startswith(b"{") else _load_yaml(data)
    except (ValueError, RecursionError) as error:
        is_json = isinstance(error, json.JSONDecodeError)
        cause = f"it is not one JSON value ({error})" if is_json else one_line(str(error), 160)
        raise FixtureError(f"Cannot read {cassette} as a cassette: {cause}. {_FORMATS}") from None
    match document:
        case {"interactions": list(listed)} | {"http_interactions": list(listed)}:
            return listed
    raise FixtureError(f"{cassette} is not a cassette. {_FORMATS}")


def _exchange(interaction: Json) -> Exchange | str:
    """Return the exchange, or else a line that names the request which is left out."""
    request = interaction["request"]
    method = request["method"].lstrip(":").upper()
    url_path = urlsplit(request["uri"]).path
    line = one_line(f"{method} {url_path}", 100)
    if method != "POST":
        return line
    path = endpoints.endpoint_of(url_path)
    try:
        payload = endpoints.decode_request(path or "", sent := _body(request))
    except (ValueError, KeyError):
        return f"{line} (its body cannot be read)" if path else line
    # Under a placeholder or a gateway's own address, the bodies show the endpoint.
    if not (path or (is_request(payload) and "model" in payload)):
        return line
    response = interaction["response"]
    body = _body(response)
    status = response["status_code"] if "status_code" in response else response["status"]["code"]
    if body.startswith(b"\x1f\x8b"):
        body = zlib.decompressobj(wbits=31).decompress(body, jsonio.MAX_BYTES + 1)
    path = path or endpoints.endpoint_in(url_path) or endpoints.guess_path(payload, body)
    streamed = endpoints.is_streamed(path, payload)
    return Exchange(path, sent, endpoints.read_reply(path, body, int(status), streamed))


def _body(message: Json) -> bytes:
    """Return a body. A serializer may have parsed it, and older vcrpy calls it `content`."""
    if "parsed_body" not in message:
        return _bytes(message["content" if "content" in message else "body"])
    size = 0
    pieces = []
    # In pieces, since YAML's aliases let a small file stand for a huge value.
    for piece in json.JSONEncoder(ensure_ascii=False).iterencode(message["parsed_body"]):
        if (size := size + len(piece) + _PIECE_COST) > jsonio.MAX_BYTES:
            raise FixtureError("A `parsed_body` of the cassette is too large. Leave it out.")
        pieces.append(piece)
    return "".join(pieces).encode()


def _bytes(body: Any) -> bytes:
    match body:
        case {"base64_string": str(encoded)}:
            return base64.b64decode(encoded)
        case {"string": inner}:
            body = inner
    if isinstance(body, bytes):
        return body
    if not isinstance(body, str | None):
        raise ValueError("a body is neither text nor bytes")
    return (body or "").encode()


def _load_yaml(data: bytes) -> Any:
    """Read the first document as JSON values and bytes, or raise ValueError."""
    try:
        return _document(yaml.parse(data, _Parser))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            f"line {mark.line + 1} is not YAML" if mark else "it is not text"
        ) from None


def _document(events: Iterator[yaml.Event]) -> Any:
    anchors: dict[str | None, Any] = {}

    def value(event: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            return anchors.get(event.anchor)  # None for one that is inside what it names.
        result: Any
        if isinstance(event, yaml.ScalarEvent):
            result = _scalar(event)
        else:
            result = []
            while not isinstance(inner := next(events), yaml.CollectionEndEvent):
                result.append(value(inner, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                pairs = zip(result[::2], result[1::2], strict=True)
                result = {key: item for key, item in pairs if isinstance(key, str)}
                if isinstance(merged := result.pop("<<", None), dict):
                    result = merged | result
        anchors[event.anchor] = result
        return result

    return next((value(event, 0) for event in events if isinstance(event, yaml.NodeEvent)), None)


def _scalar(event: yaml.ScalarEvent) -> Any:
    if event.tag in _BINARY:
        return base64.b64decode(event.value)
    if event.implicit[0]:  # Without quotes, it may be a number, a boolean or null.
        with suppress(ValueError):
            return None if event.value == "~" else jsonio.decode(event.value)
    return event.value
