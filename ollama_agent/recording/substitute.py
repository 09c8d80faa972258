"""Put today's values into a fixture, in place of the recorded ones or of secrets' names."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from .._util import jsonio, secrets
from .._util.swap import Swap
from ..errors import DefinitionError
from .fixture import Bodies, Fixture
from .manifest import Manifest

Substitutes = Mapping[str, object]
"""By name, the values that differ between runs. Each stands for its `str`."""

_STREAMED = {b"content", b"thinking", b"token", b"response"}
_STREAMED |= {b"reasoning", b"arguments", b"text", b"delta", b"partial_json"}
"""The keys under which a reply comes in pieces."""


def as_texts(substitute: Substitutes | None) -> dict[str, str]:
    if not isinstance(substitute or {}, Mapping):
        raise DefinitionError('`substitute` must map names to values, as {"TODAY": today} does.')
    for name, value in (substitute or {}).items():
        if value is None or callable(value) or not str(value).strip():
            raise DefinitionError(f"`substitute` has no value for {name}. Give a text or a path.")
    return {str(name): str(value) for name, value in (substitute or {}).items()}


def with_values(fixture: Fixture, substitute: Substitutes | None) -> Fixture:
    """Return the fixture as it would be, had it been recorded with these values."""
    then, now = fixture.substitutes, as_texts(substitute)
    pairs = {old: new for name, old in then.items() if (new := now.get(name, old)) != old}
    if pairs:  # A value that has stayed may hold one that has not.
        pairs = {old: old for name, old in then.items() if name in now} | pairs
    # A result or a call may be JSON text, in which a value is escaped once more.
    escaped = {
        dump(old)[1:-1]: dump(new)[1:-1]
        for dump in (json.dumps, jsonio.compact)
        for old, new in pairs.items()
    }
    return _swapped(fixture, escaped | pairs, is_whole=True)


def with_secrets(fixture: Fixture) -> Fixture:
    """Return the fixture with each secret that has a value today."""
    values = {f"${{{each.name}}}": secrets.value_of(each.name) for each in fixture.secrets}
    return _swapped(fixture, {name: v for name, v in values.items() if v}, is_whole=False)


def _swapped(fixture: Fixture, pairs: dict[str, str], is_whole: bool) -> Fixture:
    if not pairs:
        return fixture
    swap = Swap(pairs, is_whole)
    try:
        manifest = Manifest.model_validate(_in_value(fixture.manifest.as_json(), swap))
    except ValidationError:
        raise DefinitionError(f"Cannot substitute {min(pairs)!r}: it is too common.") from None
    # With a value of another length, a long result is cut elsewhere.
    results = {}
    for old, new in zip(fixture.records, Fixture(fixture.path, manifest).records, strict=True):
        if old.content != new.content and swap.text(old.sent) != new.sent:
            results[old.sent] = new.sent
    in_requests = Swap(pairs | results, is_whole)
    bodies = [
        Bodies(
            in_requests.body(step.request_body, joined=()),
            swap.body(step.response_body, _STREAMED),
            step.streamed,
        )
        for step in fixture.steps
    ]
    return Fixture(fixture.path, manifest, bodies)


def _in_value(value: Any, swap: Swap) -> Any:
    if isinstance(value, dict):
        swapped = {swap.text(key): _in_value(item, swap) for key, item in value.items()}
        if value.get("is_json") and isinstance(result := value.get("content"), str):
            swapped["content"] = swap.body(result.encode(), joined=()).decode()
        if isinstance(value.get("arguments"), dict):
            arguments = jsonio.encode(value["arguments"])
            swapped["arguments"] = jsonio.decode(swap.body(arguments, joined=()))
        return swapped
    if isinstance(value, list | tuple):
        return [_in_value(item, swap) for item in value]
    return swap.text(value) if isinstance(value, str) else value
