"""A client's questions about the server: which to store, and how to answer them on replay."""

import re
from contextlib import suppress
from typing import Any

from .._util import jsonio
from .._util.asgi import Refused
from ..diffing.jsondiff import CONTROL_FIELDS
from ..recording import format1
from ..recording.fixture import Fixture
from ..recording.manifest import Lookup
from ..results import Json

_STORED = re.compile(r"/api/(show|version|tags)|/v1/models(/.+)?")
_SHOWN = ("template", "system", "parameters", "capabilities", "model_info", "parser", "remote_host")
_DETAILS = {
    "format": "gguf",
    "family": "",
    "families": [],
    "parameter_size": "",
    "quantization_level": "",
}
_TAG = {"modified_at": "1970-01-01T00:00:00Z", "size": 0, "digest": "0" * 64, "details": _DETAILS}
_MODEL = {"object": "model", "created": 0, "owned_by": "library"}


def is_stored(path: str) -> bool:
    """Return whether a recording keeps the answers to look-ups at this path."""
    return bool(_STORED.fullmatch(path))


def is_render(payload: Json) -> bool:
    """Whether a request asks only for its prompt, and so runs no model."""
    return bool(payload.get("_debug_render_only"))


def to_store(path: str, payload: Json | None, body: bytes) -> Lookup | None:
    """Return a look-up, less the server's file paths that it names. None if it is malformed."""
    with suppress(ValueError, AttributeError, LookupError, TypeError):
        answer = jsonio.decode_all(body)[-1]
        if path == "/api/show":
            parsers = re.findall(r"^(?:PARSER|RENDERER) \S+", str(answer.get("modelfile")), re.M)
            kept = {key: answer[key] for key in _SHOWN if key in answer}
            answer = kept | {"details": _details(answer), "modelfile": "\n".join(parsers)}
        elif path == "/api/tags":
            answer = {"models": [each | {"details": _details(each)} for each in answer["models"]]}
        return Lookup(path=path, request=payload, response=answer)
    return None


def _details(model: Json) -> Json:
    return {k: v for k, v in (model.get("details") or {}).items() if k != "parent_model"}


class Answers:
    """Answers as recorded, or else with placeholders for the models that the fixture names."""

    def __init__(self, fixture: Fixture) -> None:
        self._fixture = fixture
        names = (str(step.payload().get("model")) for step in fixture.steps)
        self._models = list(dict.fromkeys(map(_tagged, names)))

    def to(self, path: str, payload: Json) -> Any:
        """Return the answer to a look-up, or None if the fixture cannot say."""
        candidates = [lookup for lookup in self._fixture.lookups if lookup.path == path]
        for lookup in candidates:
            if _without_controls(lookup.request or {}) == _without_controls(payload):
                return lookup.response
        if self._fixture.format == 1 and is_render(payload):
            return format1.render_for(candidates, payload)
        return self._placeholder(path, payload)

    def _placeholder(self, path: str, payload: Json) -> Json | None:
        if path == "/api/version":
            return {"version": self._fixture.server_version or "0.0.0"}
        if path in ("/api/tags", "/api/ps"):
            return {"models": [{"name": name, "model": name, **_TAG} for name in self._models]}
        if path == "/v1/models":
            return {"object": "list", "data": [{"id": name, **_MODEL} for name in self._models]}
        if path == "/api/show":
            self._check_known(str(payload.get("model") or payload.get("name")))
            return {"capabilities": ["completion", "tools"], "details": _DETAILS, "model_info": {}}
        if (name := path.removeprefix("/v1/models/")) != path:
            self._check_known(name)
            return {"id": name, **_MODEL}
        return None

    def _check_known(self, model: str) -> None:
        if _tagged(model) not in self._models:
            raise Refused(404, f"model {_tagged(model)!r} not found in the fixture")


def _tagged(model: str) -> str:
    return model if ":" in model else f"{model}:latest"


def _without_controls(request: Json) -> Json:
    return {key: value for key, value in request.items() if key not in CONTROL_FIELDS}
