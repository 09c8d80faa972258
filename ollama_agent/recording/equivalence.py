"""Whether recording again has changed anything, so that an old fixture may stay as it is."""

from collections.abc import Iterator
from pathlib import Path

from ..diffing.compare import compare
from ..diffing.jsondiff import CALL_IDS
from ..errors import FixtureError
from ..wire.messages import functions_of, messages_of, objects
from .fixture import Fixture
from .player import Player
from .store import load


def is_equivalent(old_path: Path, new_path: Path) -> bool:
    """Whether `diff` finds nothing, and the program that made the new one can replay the old."""
    try:
        old, new = load(old_path), load(new_path)
    except FixtureError:
        return False
    # A resume finds its fixture by the id of the pause, which is new in every run.
    if new.ends_in_pause:
        return False
    player = Player(old, ignore=[*CALL_IDS, *new.rules], substitute=new.substitutes)
    return (
        _as_replayed(player.fixture) == _as_replayed(new)
        and all(map(player.would_serve, player.fixture.steps, new.steps))
        and list(_own_call_ids(old)) == list(_own_call_ids(new))
        and not compare(old, new, ignore=new.rules)
    )


def _as_replayed(fixture: Fixture) -> object:
    """Return what replay takes from the manifest, and `diff` does not compare."""
    runs = [part.record for part in fixture.parts]
    return (
        fixture.outcome,
        [(run.outcome, run.run_settings, run.format, run.remote_tools) for run in runs],
        [(bool(run.paused), bool(run.resumes), [*run.decisions.values()]) for run in runs],
        [(step.entry.path, step.entry.nested, step.entry.by_client) for step in fixture.steps],
        [(step.entry.run, step.entry.called_by) for step in fixture.steps],
        [(record.index, record.status, record.approved) for record in fixture.records],
        (fixture.lookups, fixture.substitutes, fixture.manifest.given),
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
