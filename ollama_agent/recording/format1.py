"""All that it takes to read and replay format 1, which release 0.1.0 wrote."""

import copy
import re
from contextlib import suppress
from typing import Any

from ..quirks.model import find_listing
from ..results import Json
from ..tools.schema import with_types
from ..wire.messages import functions_of, messages_of, tool_names
from .manifest import Lookup

_RENAMED = {"facts": "model_info", "broke": "error", "aside": "nested"}
_PROBE_MARK = re.compile("PROBE_(?:SYSTEM|USER|TEXT|RESULT)")


def upgrade(manifest: Json) -> None:
    """Give a manifest today's names, and say of its calls which were surely writes.

    A chat that was continued has such calls in a later format too.
    """
    runs = manifest.get("runs", [])
    exchanges = manifest.get("exchanges", [])
    for record in (*runs, *exchanges):
        for old in _RENAMED.keys() & record.keys():
            record[_RENAMED[old]] = record.pop(old)
    errors = {at: (run.get("error") or {}).get("type") for at, run in enumerate(runs)}
    for entry in exchanges:
        # A read is never unknown, and is denied only when the run's time is up.
        has_time = errors.get(entry.get("run")) != "LimitReached"
        for call in entry.get("calls", []):
            is_write = call["status"] == "unknown" or (call["status"] == "denied" and has_time)
            if is_write and not call.get("refused"):
                call.setdefault("writes", True)


def with_property_types(request: Json) -> Json:
    """Return a request as it is sent today. A property with several types used to have none."""
    request = copy.deepcopy(request)
    for function in functions_of(request):
        with suppress(KeyError, AttributeError, TypeError):  # Any client may have sent it.
            function["parameters"] = with_types(function["parameters"])
    return request


def render_for(renders: list[Lookup], payload: Json) -> Any:
    """Answer a probe of the template from recorded ones, which used the agent's own tools."""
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
    """Return the prompt of `recorded`, with the tools and the text of `payload`."""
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
