"""Compare two trees of fixtures, and report a change that many share only once."""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._util import jsonio
from ..errors import FixtureError
from ..results import Json
from . import compare
from .jsondiff import Change, Rules, as_rules
from .store import NUMBERED, load


@dataclass
class Shared:
    """A change as the first fixture has it, and all the fixtures that have it."""

    part: str
    change: Change
    fixtures: list[str] = field(default_factory=list)


@dataclass
class TreeDiff:
    """How two trees differ. Fixtures are named by their paths within them."""

    changed: dict[str, list[compare.Section]] = field(default_factory=dict)
    calls: dict[str, Change] = field(default_factory=dict)
    """For the fixtures in which the model made other calls, all its calls before and after."""
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    unchanged: int = 0

    @property
    def is_same(self) -> bool:
        """Whether every fixture is in both trees, with no difference."""
        return not (self.changed or self.added or self.removed or self.unreadable)

    def shared_calls(self) -> list[Shared]:
        """The changes in the model's calls, the commonest first."""
        return _grouped((name, "calls", change) for name, change in self.calls.items())

    def shared_changes(self) -> list[Shared]:
        """All changes, the commonest first."""
        return _grouped(
            (name, section.part, change)
            for name, sections in self.changed.items()
            for section in sections
            for change in section.changes
        )

    def as_json(self) -> Json:
        """What `diff --json` prints."""

        def described(shared: Shared) -> Json:
            change = {"part": shared.part, **shared.change.as_json()}
            return change | {"count": len(shared.fixtures), "fixtures": shared.fixtures}

        return {
            "same": self.is_same,
            "changed": sorted(self.changed, key=lambda name: name not in self.calls),
            "added": self.added,
            "removed": self.removed,
            "unreadable": self.unreadable,
            "unchanged": self.unchanged,
            "calls": list(map(described, self.shared_calls())),
            "changes": list(map(described, self.shared_changes())),
        }


def is_fixture(folder: Path) -> bool:
    """Whether a folder has numbered files of its own."""
    return folder.is_dir() and any(NUMBERED.fullmatch(file.name) for file in folder.iterdir())


def fixtures_in(root: Path) -> dict[str, Path]:
    """The fixtures at or under `root`, outside hidden folders."""
    found = {}
    for folder, children, files in os.walk(root):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if any(map(NUMBERED.fullmatch, files)):
            path = Path(folder)
            found[root.name if path == root else path.relative_to(root).as_posix()] = path
    return found


def compare_trees(
    a: Path,
    b: Path,
    exact: bool = False,
    ignore: Rules = (),
) -> TreeDiff:
    """Compare the fixtures that have the same path under `a` and `b`."""
    old, new, rules = fixtures_in(a), fixtures_in(b), as_rules(ignore)
    tree = TreeDiff(added=sorted(new.keys() - old), removed=sorted(old.keys() - new))
    for name in sorted(old.keys() & new):
        try:
            before, after = load(old[name]), load(new[name])
        except FixtureError as error:
            tree.unreadable[name] = str(error)
            continue
        if not (sections := compare.compare(before, after, exact, rules)):
            tree.unchanged += 1
            continue
        tree.changed[name] = sections
        if calls := compare.changed_calls(before, after, rules):
            tree.calls[name] = calls
    return tree


def _grouped(changes: Iterator[tuple[str, str, Change]]) -> list[Shared]:
    groups: dict[Hashable, Shared] = {}
    for name, part, change in changes:
        # One tool or message has other indexes in other fixtures.
        place = tuple(key for key in change.path if isinstance(key, str))
        edit = jsonio.canonical(change.trimmed().as_json() | {"path": [part, *place, change.note]})
        group = groups.setdefault(edit, Shared(part, change))
        if group.fixtures[-1:] != [name]:
            group.fixtures.append(name)
    return sorted(groups.values(), key=lambda group: -len(group.fixtures))
