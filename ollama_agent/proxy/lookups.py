"""Answer a client's questions about the server from those that a fixture has recorded."""

import re
from typing import Any

from .._util import jsonio
from ..recording.manifest import Lookup, Manifest
from ..recording.player import CONTROL_FIELDS
from ..results import Json
from ..wire.messages import functions_of, messages_of, tool_names


def recorded_answer(manifest: Manifest, path: str, payload: Json) -> Any:
    candidates = [lookup for lookup in manifest.lookups if lookup.path == path]
    for lookup in candidates:
        if _without_controls(lookup.request or {}) == _without_controls(payload):
            return lookup.response
    if manifest.format == 1 and payload.get("_debug_render_only"):
        return _for_other_tools(candidates, payload)
    return None


def _without_controls(request: Json) -> Json:
    return {key: value for key, value in request.items() if key not in CONTROL_FIELDS}


def _for_other_tools(renders: list[Lookup], payload: Json) -> Any:
    """In format 1, an agent probed the template with its own tools. Their prompts show the same."""
    alike = [lookup for lookup in renders if _outline(lookup.request or {}) == _outline(payload)]
    if not alike or not (names := tool_names(payload)):
        return None
    lookup = next((each for each in alike if tool_names(each.request) == names), alike[0])
    old, text = tool_names(lookup.request)[0], jsonio.compact(lookup.response)
    return jsonio.decode(re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", lambda _: names[0], text))


def _outline(request: Json) -> object:
    said = [(message.get("role"), message.get("content")) for message in messages_of(request)]
    return request.get("model"), said, {"parameters" in each for each in functions_of(request)}
