"""Decide whether a new recording leaves the old one in place."""

from collections.abc import Iterator

from ..wire.messages import functions_of, messages_of, objects
from . import endpoints
from .compare import compare
from .jsondiff import CALL_IDS, Differ
from .player import CONTROL_FIELDS
from .store import Exchange, Fixture

_AGENT = Differ([*CALL_IDS, "stream", *CONTROL_FIELDS])
_CLIENT = Differ([*CALL_IDS, "stream"])
_OTHER_ENDPOINT = Differ([*CALL_IDS, *endpoints.CALL_IDS])


def is_equivalent(old: Fixture, new: Fixture) -> bool:
    """Whether `diff` finds nothing, and the program that recorded `new` can replay `old`."""
    # A resume finds its fixture by the id of the pause, which is new in every run.
    if any(run.paused for run in new.manifest.runs[-1:]):
        return False
    return (
        _as_replayed(old) == _as_replayed(new)
        and all(map(_would_match, old.exchanges, new.exchanges))
        and list(_own_call_ids(old)) == list(_own_call_ids(new))
        and not compare(old, new)
    )


def _as_replayed(fixture: Fixture) -> object:
    """What replay takes from the manifest, less the ids of calls and pauses."""
    manifest = fixture.manifest
    return (
        manifest.outcome,
        [(run.outcome, run.tool_choice, run.format, run.remote_tools) for run in manifest.runs],
        [(bool(run.paused), bool(run.resumes), [*run.decisions.values()]) for run in manifest.runs],
        [(entry.path, entry.run, entry.nested) for entry in manifest.exchanges],
        [call.model_dump(exclude={"writes"}) for call in manifest.calls],
        [(lookup.path, lookup.request) for lookup in manifest.lookups],
    )


def _would_match(old: Exchange, new: Exchange) -> bool:
    """Replay ignores less of a request than `diff` does."""
    differ = _OTHER_ENDPOINT if not new.is_chat else _CLIENT if new.entry.run is None else _AGENT
    return not any(differ.changes(old.payload(), new.payload()))


def _own_call_ids(fixture: Fixture) -> Iterator[object]:
    """The ids that the program chose, as in a history that it wrote, and will send again."""
    issued: set[str] = set()
    called: set[str] = set()
    for exchange in fixture.exchanges:
        for message in messages_of(exchange.request()):
            for call in objects(message.get("tool_calls")):
                names = {str(each.get("name")) for each in functions_of({"tools": [call]})}
                # Some clients give the model's calls random ids, which the proxy ignores.
                is_renamed = exchange.entry.run is None and names <= called
                if str(call.get("id")) not in issued and not is_renamed:
                    yield call.get("id")
        for call in exchange.reply().calls:
            issued.add(str(call.get("id")))
            called.add(call["function"]["name"])
