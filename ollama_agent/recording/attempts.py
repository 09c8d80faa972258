"""The other attempts at a recording, which lie beside its folder and may have made writes."""

import glob
import itertools
import re
from contextlib import suppress
from pathlib import Path

from ..errors import FixtureError
from ..results import Call
from .manifest import Manifest
from .store import JOURNAL, read_manifest

_SUFFIX = re.compile(r"\.(partial|unfinished-\d+)$")


def partial(target: Path) -> Path:
    """Where a recording goes while `target` holds an earlier one."""
    return target.with_name(f"{target.name}.partial")


def set_aside(path: Path, target: Path) -> None:
    """Keep an attempt where no later one overwrites it."""
    names = (target.with_name(f"{target.name}.unfinished-{n}") for n in itertools.count(1))
    path.rename(next(name for name in names if not name.exists()))


def manifest_at(path: Path) -> Manifest | None:
    with suppress(FixtureError):
        return read_manifest(path)
    return None


def is_from_killed_proxy(path: Path) -> bool:
    """No program can make such a recording again, as it can that of a run."""
    manifest = manifest_at(path)
    if not manifest or manifest.runs or not (path / JOURNAL).exists():
        return False
    return any(entry.outcome == "ok" for entry in manifest.exchanges)


def unfinished_writes(path: Path) -> list[Call]:
    manifest = manifest_at(path)
    return [record.as_call() for record in manifest.unfinished_writes] if manifest else []


def unfinished_writes_beside(path: Path) -> list[Call]:
    path = path.resolve()
    name = _SUFFIX.sub("", path.name)
    others = (each for each in path.parent.glob(f"{glob.escape(name)}*") if each != path)
    attempts = (each for each in others if _SUFFIX.sub("", each.name) == name)
    return [call for attempt in attempts for call in unfinished_writes(attempt)]


def check_is_latest(path: Path) -> None:
    """Going on from a fixture must not pass over a later attempt, which may have made writes."""
    later = manifest_at(later_path := partial(path.resolve()))
    if later and later.exchanges and (later.calls or not unfinished_writes(path)):
        raise FixtureError(
            f"{later_path} holds a later, unfinished recording. Use that, or delete it."
        )
