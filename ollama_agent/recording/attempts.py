"""The other attempts at a recording, which lie beside its folder and may have made writes."""

import glob
import itertools
import re
from pathlib import Path

from ..errors import FixtureError
from ..results import Call
from .store import JOURNAL, peek

_SUFFIX = re.compile(r"\.(partial|unfinished-\d+)$")


def partial(target: Path) -> Path:
    """Return where a recording goes while `target` holds an earlier one."""
    return target.with_name(f"{target.name}.partial")


def set_aside(path: Path, target: Path) -> None:
    """Keep an attempt where no later one overwrites it."""
    names = (target.with_name(f"{target.name}.unfinished-{n}") for n in itertools.count(1))
    path.rename(next(name for name in names if not name.exists()))


def is_from_killed_proxy(path: Path) -> bool:
    """Whether a killed proxy left good replies here, which no program can record again."""
    fixture = peek(path)
    if not fixture or fixture.parts or not (path / JOURNAL).exists():
        return False
    return any(step.entry.outcome == "ok" for step in fixture.steps)


def unfinished_writes(path: Path) -> list[Call]:
    fixture = peek(path)
    return [record.as_call() for record in fixture.unfinished_writes] if fixture else []


def unfinished_writes_beside(path: Path) -> list[Call]:
    path = path.resolve()
    name = _SUFFIX.sub("", path.name)
    others = (each for each in path.parent.glob(f"{glob.escape(name)}*") if each != path)
    attempts = (each for each in others if _SUFFIX.sub("", each.name) == name)
    return [call for attempt in attempts for call in unfinished_writes(attempt)]


def check_is_latest(path: Path) -> None:
    """Refuse to go on from a fixture that has a later attempt, which may have made writes."""
    later = peek(later_path := partial(path.resolve()))
    if later and later.steps and (later.records or not unfinished_writes(path)):
        raise FixtureError(
            f"{later_path} holds a later, unfinished recording. Use that, or delete it."
        )
