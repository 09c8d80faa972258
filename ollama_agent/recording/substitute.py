"""Put today's values into a fixture, in place of the recorded ones or of secrets' names."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from .._util import jsonio
from .._util.secrets import Secrets, unescaped_name
from .._util.swap import Swap
from ..calling.in_json import BEFORE_QUESTION, quoted
from ..errors import DefinitionError
from ..wire import messages as wire
from .fixture import Bodies, Fixture
from .manifest import Manifest

Substitutes = Mapping[str, object]
"""By name, the values that differ between runs. Each stands for its `str`."""

_STREAMED = {b"content", b"thinking", b"token", b"response"}
_STREAMED |= {b"reasoning", b"arguments", b"text", b"delta", b"partial_json"}
"""The keys under which a reply comes in pieces."""


def as_texts(substitute: Substitutes | None) -> dict[str, str]:
    """Check the values of `substitute`, and return each as text."""
    if not isinstance(substitute or {}, Mapping):
        raise DefinitionError('`substitute` must map names to values, as {"TODAY": today} does.')
    for name, value in (substitute or {}).items():
        if value is None or callable(value) or not str(value).strip():
            raise DefinitionError(f"`substitute` has no value for {name}. Give a text or a path.")
    return {str(name): str(value) for name, value in (substitute or {}).items()}


def with_values(fixture: Fixture, substitute: Substitutes | None) -> Fixture:
    """Return the fixture as it would be, had it been recorded with these values."""
    then = fixture.substitutes
    now = as_texts(substitute)
    pairs = {old: new for name, old in then.items() if (new := now.get(name, old)) != old}
    if pairs:  # A value that has stayed may hold one that has not.
        pairs = {old: old for name, old in then.items() if name in now} | pairs
    # A result or a call may be JSON text, in which a value is escaped once more.
    escaped = {
        dump(old)[1:-1]: dump(new)[1:-1]
        for dump in (json.dumps, jsonio.compact)
        for old, new in pairs.items()
    }
    return _swapped(fixture, escaped | pairs)


def with_secrets(fixture: Fixture, value_of: Callable[[str], str | None]) -> Fixture:
    """Return the fixture with a text in place of each marker, where `value_of` its name has one."""
    everywhere: dict[str, str] = {}
    in_json: dict[str, str] = {}  # For the strings of a result that is stored as JSON text.
    by_file = defaultdict[str, dict[str, str]](dict)
    for hidden in fixture.secrets:
        if value := value_of(hidden.name):
            pairs = by_file[hidden.file.rpartition(".")[0]] if hidden.marker else everywhere
            marker = hidden.marker or f"${{{hidden.name}}}"
            pairs[marker] = value
            if hidden.file == "manifest.json" or not hidden.marker:
                in_json[marker] = value_of(unescaped_name(hidden.name)) or value
    if not (everywhere or by_file):
        return fixture

    def swap_for(file: str) -> Swap:
        return Swap(everywhere | by_file[file])

    stored = fixture.manifest.model_copy(deep=True, update={"secrets": []})
    for record in Fixture(fixture.path, stored).records:
        if any(marker in record.content for marker in everywhere):
            record.cut = record.sent  # Release 0.3.0 cut a result after it had hidden its secrets.
    manifest = _swapped_manifest(stored, swap_for("manifest"), "a secret", Swap(in_json))
    manifest.secrets = fixture.secrets
    bodies = [
        Bodies(
            swap_for(f"{step.number:03}.request").body(step.request_body, joined=()),
            swap_for(f"{step.number:03}.response").body(step.response_body, joined=()),
            step.streamed,
        )
        for step in fixture.steps
    ]
    return Fixture(fixture.path, manifest, bodies)


def _swapped(fixture: Fixture, pairs: dict[str, str]) -> Fixture:
    if not pairs:
        return fixture
    swap = Swap(pairs, is_whole=True)
    manifest = _swapped_manifest(fixture.manifest, swap, repr(min(pairs)), swap)
    # With a value of another length, a long result or a repeated question is cut elsewhere.
    swapped = Fixture(fixture.path, manifest)
    cuts = {}
    for old, new in zip(fixture.records, swapped.records, strict=True):
        if old.content != new.content and swap.text(old.sent) != new.sent:
            cuts[old.sent] = new.sent
    for then, now in zip(_quoted_questions(fixture), _quoted_questions(swapped), strict=True):
        if swap.text(then) != now:
            cuts[then] = now
    in_requests = Swap(pairs | cuts, is_whole=True)
    bodies = [
        Bodies(
            in_requests.body(step.request_body, joined=()),
            swap.body(step.response_body, _STREAMED),
            step.streamed,
        )
        for step in fixture.steps
    ]
    return Fixture(fixture.path, manifest, bodies)


def _quoted_questions(fixture: Fixture) -> Iterator[str]:
    """Yield each question of a fixture's runs, as the loop repeats it to the model."""
    for part in fixture.parts:
        for message in (*part.record.history, part.record.question):
            if message.get("role") == "user" and isinstance(message.get("content"), str):
                yield BEFORE_QUESTION + quoted(wire.user(message["content"]), Secrets())


def _swapped_manifest(manifest: Manifest, swap: Swap, what: str, in_json: Swap) -> Manifest:
    try:
        return Manifest.model_validate(_in_value(manifest.as_json(), swap, in_json))
    except ValidationError:
        raise DefinitionError(f"Cannot substitute {what}: it is too common.") from None


def _in_value(value: Any, swap: Swap, in_json: Swap) -> Any:
    if isinstance(value, dict):
        swapped = {swap.text(key): _in_value(item, swap, in_json) for key, item in value.items()}
        if value.get("is_json") and isinstance(result := value.get("content"), str):
            swapped["content"] = in_json.body(result.encode(), joined=()).decode()
        if isinstance(value.get("arguments"), dict):
            arguments = jsonio.encode(value["arguments"])
            swapped["arguments"] = jsonio.decode(swap.body(arguments, joined=()))
        return swapped
    if isinstance(value, list | tuple):
        return [_in_value(item, swap, in_json) for item in value]
    return swap.text(value) if isinstance(value, str) else value
