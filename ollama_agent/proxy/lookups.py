"""A client's questions about the server: which to store, and how to answer them on replay."""

import re
from contextlib import suppress
from typing import Any

from .._util import jsonio
from ..quirks.listing import find_listing
from ..recording.manifest import Lookup
from ..recording.player import CONTROL_FIELDS
from ..recording.store import Fixture
from ..results import Json
from ..serve.listen import Refused
from ..wire.messages import functions_of, messages_of, tool_names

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
_PROBE_MARK = re.compile("PROBE_(?:SYSTEM|USER|TEXT|RESULT)")


def is_stored(path: str) -> bool:
    return bool(_STORED.fullmatch(path))


def is_render(payload: Json) -> bool:
    """Whether a request asks only for its prompt, and so runs no model."""
    return bool(payload.get("_debug_render_only"))


def to_store(path: str, payload: Json | None, body: bytes) -> Lookup | None:
    """The look-up, less the files on the server's disk that it names. None if it is malformed."""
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
        self._manifest = fixture.manifest
        names = (str(exchange.payload().get("model")) for exchange in fixture.exchanges)
        self._models = list(dict.fromkeys(map(_tagged, names)))

    def to(self, path: str, payload: Json) -> Any:
        """None if the fixture cannot say."""
        candidates = [lookup for lookup in self._manifest.lookups if lookup.path == path]
        for lookup in candidates:
            if _without_controls(lookup.request or {}) == _without_controls(payload):
                return lookup.response
        if self._manifest.format == 1 and is_render(payload):
            return _for_other_tools(candidates, payload)
        return self._placeholder(path, payload)

    def _placeholder(self, path: str, payload: Json) -> Json | None:
        if path == "/api/version":
            info = next((run.model_info for run in self._manifest.runs), None)
            return {"version": (info and info.version) or "0.0.0"}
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


def _for_other_tools(renders: list[Lookup], payload: Json) -> Any:
    """In format 1, an agent probed the template with its own tools. Their prompts show the same."""
    alike = [lookup for lookup in renders if _outline(lookup.request or {}) == _outline(payload)]
    if not (alike and (names := tool_names(payload)) and _PROBE_MARK.search(str(payload))):
        return None
    lookup = next((each for each in alike if tool_names(each.request) == names), alike[0])
    match lookup.response:
        case {"_debug_info": {"rendered_template": str(prompt)}}:
            prompt = _with_parts_of(payload, prompt, lookup.request)
            return lookup.response | {"_debug_info": {"rendered_template": prompt}}
    return lookup.response


def _with_parts_of(payload: Json, prompt: str, recorded: Json) -> str:
    """The prompt of `recorded`, with the tools and the text of `payload`."""
    if listing := find_listing(prompt, functions_of(recorded)):
        prompt = listing.fill(functions_of(payload))
    else:
        old, new = tool_names(recorded)[0], tool_names(payload)[0]
        prompt = re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", lambda _: new, prompt)
    for was, now in zip(messages_of(recorded), messages_of(payload), strict=True):
        prompt = prompt.replace(str(was.get("content")), str(now.get("content")))
    return prompt


def _outline(request: Json) -> object:
    said = [
        (message.get("role"), _PROBE_MARK.findall(str(message.get("content"))))
        for message in messages_of(request)
    ]
    return request.get("model"), said, {"parameters" in each for each in functions_of(request)}
