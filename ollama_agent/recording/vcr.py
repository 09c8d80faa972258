"""Turn vcrpy and Ruby VCR cassettes into fixtures. Headers are left behind."""

import base64
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import yaml

from .._util import jsonio
from .._util.text import one_line
from ..errors import FixtureError
from ..wire.messages import is_streamed
from ..wire.reply import Reply
from .manifest import Entry
from .recorder import Recorder

_MAX_DEPTH = 50


class _Loader(yaml.SafeLoader):
    """Also reads Ruby's `!binary`."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


_Loader.add_constructor("!binary", _Loader.yaml_constructors["tag:yaml.org,2002:binary"])


class Imported(NamedTuple):
    exchanges: int
    skipped: int


def import_cassette(cassette: Path, folder: Path) -> Imported:
    try:
        document = yaml.load(jsonio.read(cassette), _Loader)
        interactions = document.get("interactions") or document["http_interactions"]
        chats = [_exchange(each) for each in interactions if _is_chat(each["request"])]
    except (yaml.YAMLError, ValueError, zlib.error) as error:
        raise FixtureError(
            f"Cannot read the cassette {cassette}: {one_line(str(error))}."
        ) from None
    except (AttributeError, KeyError, TypeError):
        raise FixtureError(
            f"{cassette} is not a vcrpy or Ruby VCR cassette. For a bare response, use `show`."
        ) from None
    if not chats:
        raise FixtureError(
            f"{cassette} has no request to /api/chat, so there is nothing to import."
        )
    with Recorder(folder) as recorder:
        for request, reply in chats:
            recorder.add_response(recorder.add_request(request, Entry()), reply)
        recorder.close("ok")
    return Imported(len(chats), len(interactions) - len(chats))


def _is_chat(request: dict[str, Any]) -> bool:
    method, uri = str(request["method"]), str(request["uri"])
    return method.upper() == "POST" and urlsplit(uri).path.endswith("/api/chat")


def _exchange(interaction: dict[str, Any]) -> tuple[bytes, Reply]:
    request, response = _bytes(interaction["request"]["body"]), interaction["response"]
    if not isinstance(payload := jsonio.decode(request), dict):
        raise ValueError("a request is not a JSON object")
    # Older vcrpy releases wrote httpx responses as `content` and `status_code`.
    body = _bytes(response["body"] if "body" in response else response["content"])
    status = response["status"]["code"] if "status" in response else response["status_code"]
    if body.startswith(b"\x1f\x8b"):
        body = zlib.decompressobj(wbits=31).decompress(body, jsonio.MAX_BYTES + 1)
    return request, Reply.parse(body, int(status), is_streamed(payload))


def _bytes(body: Any) -> bytes:
    if isinstance(body, dict):
        body = (
            base64.b64decode(body["base64_string"]) if "base64_string" in body else body["string"]
        )
    return body if isinstance(body, bytes) else (body or "").encode()
