"""Decide whether a new recording leaves the old one in place."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import FixtureError
from ..wire.messages import functions_of, messages_of, objects
from .compare import compare
from .fixture import Fixture
from .jsondiff import CALL_IDS
from .player import Player
from .store import load


def is_equivalent(old_path: Path, new_path: Path) -> bool:
    """Whether `diff` finds nothing, and the program that made the new one can replay the old."""
    try:
        old, new = load(old_path), load(new_path)
    except FixtureError:
        return False
    # A resume finds its fixture by the id of the pause, which is new in every run.
    if new.parts and new.parts[-1].record.paused:
        return False
    return (
        _as_replayed(old) == _as_replayed(new)
        and all(map(Player(old, ignore=CALL_IDS).would_serve, old.steps, new.steps))
        and list(_own_call_ids(old)) == list(_own_call_ids(new))
        and not compare(old, new)
    )


def _as_replayed(fixture: Fixture) -> object:
    """Return what replay takes from the manifest, less the ids of calls and pauses."""
    runs = [part.record for part in fixture.parts]
    return (
        fixture.outcome,
        [(run.outcome, run.tool_choice, run.format, run.options, run.remote_tools) for run in runs],
        [(bool(run.paused), bool(run.resumes), [*run.decisions.values()]) for run in runs],
        [(step.entry.path, step.entry.run, step.entry.nested) for step in fixture.steps],
        [record.model_dump(exclude={"writes"}) for record in fixture.records],
        [(lookup.path, lookup.request) for lookup in fixture.lookups],
    )


def _own_call_ids(fixture: Fixture) -> Iterator[object]:
    """Yield the ids that the program chose, as in a history that it wrote, and will send again."""
    issued: set[str] = set()
    called: set[str] = set()
    for step in fixture.steps:
        for message in messages_of(step.request()):
            for call in objects(message.get("tool_calls")):
                names = {str(each.get("name")) for each in functions_of({"tools": [call]})}
                # Some clients give the model's calls random ids, which the proxy ignores.
                is_renamed = step.part is None and names <= called
                if str(call.get("id")) not in issued and not is_renamed:
                    yield call.get("id")
        for call in step.reply.calls:
            issued.add(str(call.get("id")))
            called.add(call["function"]["name"])
