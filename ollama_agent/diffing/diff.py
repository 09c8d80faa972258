"""Compare fixtures, trees of fixtures or payloads, at two paths or with a git revision."""

import tempfile
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._util import jsonio
from ..errors import AgentError, FixtureError
from ..findings import Exchange, Finding
from ..formats import endpoints
from ..formats.endpoints import CHAT
from ..formats.payloads import STDIN, Payload, load_payload, unwrapped
from ..recording.rules import Rule
from ..recording.store import fixtures_in, has_steps, load
from ..results import Json
from . import compare, git, standalone
from .change import Change
from .compare import Section, Side
from .jsondiff import Differ


@dataclass
class Shared:
    """A change as the first fixture has it, and all the fixtures that have it."""

    part: str
    change: Change
    fixtures: list[str] = field(default_factory=list)


@dataclass
class Diff:
    """How two things differ. The fixtures of a tree are named by their paths within it."""

    is_tree: bool = False
    changed: dict[str, list[Section]] = field(default_factory=dict)
    calls: dict[str, Change] = field(default_factory=dict)
    """For the fixtures in which the model made other calls, all its calls before and after."""
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    unchanged: int = 0
    notes: list[str] = field(default_factory=list)
    """How the inputs were read."""
    findings: dict[tuple[Side, Finding], list[str]] = field(default_factory=dict)
    """Those that only one side has, each with the fixtures in which that is so."""

    def add_findings(self, name: str, old: Sequence[Exchange], new: Sequence[Exchange]) -> None:
        """Add the findings that only one version of a fixture has."""
        for found in compare.one_sided(old, new):
            self.findings.setdefault(found, []).append(name)

    @property
    def is_same(self) -> bool:
        return not (self.changed or self.added or self.removed or self.unreadable)

    @property
    def sections(self) -> list[Section]:
        return [section for sections in self.changed.values() for section in sections]

    def shared_calls(self) -> list[Shared]:
        """Group the changes in the model's calls, the commonest first."""
        return _grouped((name, "calls", change) for name, change in self.calls.items())

    def shared_changes(self) -> list[Shared]:
        """Group all changes, the commonest first."""
        return _grouped(
            (name, section.part, change)
            for name, sections in self.changed.items()
            for section in sections
            for change in section.changes
        )

    def as_json(self) -> Json:
        """Return what `diff --json` prints."""

        def described(shared: Shared) -> Json:
            change = {"part": shared.part, **shared.change.as_json()}
            return change | {"count": len(shared.fixtures), "fixtures": shared.fixtures}

        findings = [
            {"side": side, **finding.as_json(), "fixtures": list(filter(None, names))}
            for (side, finding), names in self.findings.items()
        ]
        if not self.is_tree:
            changes = [
                {"step": each.step, "part": each.part, "cause": each.cause} | change.as_json()
                for each in self.sections
                for change in each.changes
            ]
            verdict = compare.verdict(self.sections)
            return {
                "same": self.is_same,
                "verdict": verdict,
                "changes": changes,
                "findings": findings,
            }
        return {
            "same": self.is_same,
            "changed": sorted(self.changed, key=lambda name: name not in self.calls),
            "added": self.added,
            "removed": self.removed,
            "unreadable": self.unreadable,
            "unchanged": self.unchanged,
            "calls": list(map(described, self.shared_calls())),
            "changes": list(map(described, self.shared_changes())),
            "findings": findings,
        }


def diff(a: Path, b: Path, exact: bool = False, ignore: Sequence[Rule] = ()) -> Diff:
    """Compare two things of one kind."""
    if absent := next((path for path in (a, b) if path != STDIN and not path.exists()), None):
        raise FixtureError(f"There is no fixture or file at {absent}. Check the path.")
    if a == b == STDIN:
        raise FixtureError("Standard input can be only one of the two. Give a file for the other.")
    if a.is_dir() != b.is_dir():
        example = (a if a.is_dir() else b) / "001.request.json"
        raise FixtureError(
            f"Cannot compare a folder with a file. Give one file, such as {example}."
        )
    if not a.is_dir():
        return _of_payloads(a, b, exact, ignore)
    if not any(has_steps([file.name for file in path.iterdir()]) for path in (a, b)):
        return _of_trees(a, b, exact, ignore)
    old, new = load(a), load(b)
    sections = compare.compare(old, new, exact, ignore)
    found = Diff(changed={"": sections} if sections else {})
    found.add_findings("", compare.exchanges_of(old), compare.exchanges_of(new))
    return found


def diff_revision(revision: str, path: Path, exact: bool, ignore: Sequence[Rule]) -> Diff:
    """Compare `path` with what it was at a git revision."""
    with tempfile.TemporaryDirectory() as folder:
        old = Path(folder, path.resolve().name or "root")
        name = f"{revision}:{path}"
        untouched = git.export(revision, path, old)
        try:
            is_alike = old.exists() == path.exists() or old.is_file() or path.is_file()
            if is_alike and not untouched:
                found = diff(old, path, exact, ignore)
            else:
                found = _of_trees(old, path.resolve(), exact, ignore, untouched)
        except AgentError as error:  # Messages name the revision, and not its temporary copy.
            raise type(error)(str(error).replace(str(old), name)) from None
    found.unreadable = {k: cause.replace(str(old), name) for k, cause in found.unreadable.items()}
    return found


def _of_payloads(a: Path, b: Path, exact: bool, ignore: Sequence[Rule]) -> Diff:
    old, new = (load_payload(path, any_json=True) for path in (a, b))
    if standalone.as_requests(old, old) or standalone.as_requests(new, new):
        old, new = unwrapped(old), unwrapped(new)
    requests = None if exact else standalone.as_requests(old, new)
    if requests:
        changes = compare.request_changes(requests[0], requests[1], Differ(ignore, "diff"))
    else:
        changes = _lone_changes(old, new, exact, ignore)
    if has_replies := bool(old.replies and new.replies):
        then, now = (Payload("", jsonio.as_lines(each.replies)) for each in (old, new))
        replies = _lone_changes(then, now, exact, ignore)
        changes += [change._replace(path=("response", *change.path)) for change in replies]
    found = Diff(changed={"": [Section(0, "file", "file", changes)]} if changes else {})
    for at, each in enumerate((old, new)):
        path = requests[at].path if requests else standalone.endpoint(each)
        if each.form:
            what = "request and response are" if has_replies else "JSON is"
            found.notes.append(f"Reading {each.name} as {each.form}: only its {what} compared.")
        if not exact and path != CHAT:
            found.notes.append(f"Reading {each.name} as {path}. --exact compares it as it is.")
    if requests:
        found.add_findings("", [Exchange(*requests[0])], [Exchange(*requests[1])])
    return found


def _lone_changes(old: Payload, new: Payload, exact: bool, ignore: Sequence[Rule]) -> list[Change]:
    """Compare two responses, or any two JSON values."""
    if exact:
        return compare.exact_changes(old.body, new.body, Differ(ignore, "exact"))
    changes = compare.compare_values(standalone.as_chat(old), standalone.as_chat(new), ignore)
    before, after = (endpoints.parse_body(each.body) for each in (old, new))
    is_whole = isinstance(before, dict) and isinstance(after, dict)
    if not changes and is_whole and standalone.endpoint(old) == standalone.endpoint(new) != CHAT:
        return list(compare.raw_changes(before, after, Differ(ignore, "diff")))
    return changes


def _of_trees(
    a: Path, b: Path, exact: bool, ignore: Sequence[Rule], untouched: Collection[str] = ()
) -> Diff:
    """Compare the fixtures that have the same path under `a` and `b`, less the `untouched`."""
    old = fixtures_in(a)
    new = {name: path for name, path in fixtures_in(b).items() if name not in untouched}
    if not (old or new or untouched):
        raise FixtureError(f"There is no fixture in {a} or in {b}. Check the path.")
    tree = Diff(is_tree=True, added=sorted(new.keys() - old), removed=sorted(old.keys() - new))
    tree.unchanged = len(untouched)
    for name in sorted(old.keys() & new):
        try:
            before = load(old[name])
            after = load(new[name])
        except FixtureError as error:
            tree.unreadable[name] = str(error)
            continue
        sections = compare.compare(before, after, exact, ignore)
        paths = [[step.entry.path for step in each.steps] for each in (before, after)]
        if sections or paths[0] != paths[1]:  # Otherwise both have the same findings.
            tree.add_findings(name, compare.exchanges_of(before), compare.exchanges_of(after))
        if not sections:
            tree.unchanged += 1
            continue
        tree.changed[name] = sections
        if calls := compare.changed_calls(before, after, ignore):
            tree.calls[name] = calls
    return tree


def _grouped(changes: Iterator[tuple[str, str, Change]]) -> list[Shared]:
    groups: dict[Hashable, Shared] = {}
    for name, part, change in changes:
        # One tool or message has other indexes in other fixtures.
        place = tuple(key for key in change.path if isinstance(key, str))
        edits = [hunk[1:] for hunk in change.hunks(width=jsonio.MAX_BYTES)]
        edit = jsonio.canonical([part, *place, change.note, edits])
        group = groups.setdefault(edit, Shared(part, change))
        if group.fixtures[-1:] != [name]:
            group.fixtures.append(name)
    return sorted(groups.values(), key=lambda group: -len(group.fixtures))
