"""Compare fixtures, trees of fixtures or payloads, at two paths or with a git revision."""

import os
import subprocess
import tempfile
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from .._util import jsonio
from .._util.text import one_line
from ..errors import AgentError, FixtureError, SetupError
from ..payloads import STDIN, load_payload
from ..results import Json
from . import compare, lone
from .compare import Section
from .endpoints import CHAT
from .jsondiff import Change, Differ, Rule
from .store import JOURNAL, MANIFEST, NUMBERED, fixtures_in, has_steps, load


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

        if not self.is_tree:
            changes = [
                {"step": each.step, "part": each.part, "cause": each.cause} | change.as_json()
                for each in self.sections
                for change in each.changes
            ]
            verdict = compare.verdict(self.sections)
            return {"same": self.is_same, "verdict": verdict, "changes": changes}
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
    sections = compare.compare(load(a), load(b), exact, ignore)
    return Diff(changed={"": sections} if sections else {})


def diff_revision(revision: str, path: Path, exact: bool, ignore: Sequence[Rule]) -> Diff:
    """Compare `path` with what it was at a git revision."""
    with tempfile.TemporaryDirectory() as folder:
        old, name = Path(folder, path.resolve().name or "root"), f"{revision}:{path}"
        _export(revision, path, old)
        try:
            if old.exists() == path.exists() or old.is_file() or path.is_file():
                found = diff(old, path, exact, ignore)
            else:  # All of it was added or removed.
                found = _of_trees(old, path.resolve(), exact, ignore)
        except AgentError as error:  # Messages name the revision, and not its temporary copy.
            raise type(error)(str(error).replace(str(old), name)) from None
    found.unreadable = {k: cause.replace(str(old), name) for k, cause in found.unreadable.items()}
    return found


def _of_payloads(a: Path, b: Path, exact: bool, ignore: Sequence[Rule]) -> Diff:
    old, new = (load_payload(path, any_json=True) for path in (a, b))
    if exact:
        changes = compare.exact_changes(old.body, new.body, Differ(ignore, "exact"))
    else:
        changes = compare.compare_values(lone.as_chat(old), lone.as_chat(new), ignore)
    found = Diff(changed={"": [Section(0, "file", "file", changes)]} if changes else {})
    for each in (old, new):
        if each.form:
            found.notes.append(f"Reading {each.name} as {each.form}: only its JSON is compared.")
        if not exact and (path := lone.endpoint(each)) != CHAT:
            found.notes.append(f"Reading {each.name} as {path}. --exact compares it as it is.")
    return found


def _of_trees(a: Path, b: Path, exact: bool, ignore: Sequence[Rule]) -> Diff:
    """Compare the fixtures that have the same path under `a` and `b`."""
    old, new = fixtures_in(a), fixtures_in(b)
    if not (old or new):
        raise FixtureError(f"There is no fixture in {a} or in {b}. Check the path.")
    tree = Diff(is_tree=True, added=sorted(new.keys() - old), removed=sorted(old.keys() - new))
    for name in sorted(old.keys() & new):
        try:
            before, after = load(old[name]), load(new[name])
        except FixtureError as error:
            tree.unreadable[name] = str(error)
            continue
        if not (sections := compare.compare(before, after, exact, ignore)):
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
        edit = jsonio.canonical(change.trimmed().as_json() | {"path": [part, *place, change.note]})
        group = groups.setdefault(edit, Shared(part, change))
        if group.fixtures[-1:] != [name]:
            group.fixtures.append(name)
    return sorted(groups.values(), key=lambda group: -len(group.fixtures))


def _export(revision: str, path: Path, target: Path) -> None:
    """Write what `path` was at `revision` to `target`: a file, or the fixtures of a folder."""
    path = path.resolve()
    folder = next(each for each in (path, *path.parents) if each.is_dir())
    _git(folder, f"{path} is not in a git repository", "rev-parse", "--git-dir")
    commit = _git(
        folder,
        f"git knows no revision {revision!r}",
        *("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"),
    )
    inside = PurePosixPath(path.relative_to(folder).as_posix())
    listing = _git(folder, "git failed", "ls-tree", "-rz", commit.decode().strip(), f"./{inside}")
    files: list[tuple[bytes, Path]] = []
    for line in listing.split(b"\0")[:-1]:
        entry, _, name = line.partition(b"\t")
        mode, _, blob = entry.split()
        file = PurePosixPath(os.fsdecode(name)).relative_to(inside)
        is_wanted = file.name in ("", MANIFEST, JOURNAL) or NUMBERED.fullmatch(file.name)
        if is_wanted and mode.startswith(b"100") and ".." not in file.parts:
            files.append((blob, target / file))
    _write_blobs(folder, files)


def _write_blobs(folder: Path, files: list[tuple[bytes, Path]]) -> None:
    """Write blobs to their files, through one process and with one in memory at a time."""
    with tempfile.TemporaryFile() as wanted:
        wanted.writelines(blob + b"\n" for blob, _ in files)
        wanted.seek(0)
        command = ["git", "cat-file", "--batch"]
        with subprocess.Popen(command, cwd=folder, stdin=wanted, stdout=subprocess.PIPE) as git:
            assert git.stdout
            for _, file in files:
                size = git.stdout.readline().rpartition(b" ")[2].strip()
                if not size.isdigit():
                    raise FixtureError(f"git cannot read {file.name}. Fetch the revision first.")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(git.stdout.read(int(size)))
                git.stdout.readline()


def _git(folder: Path, failure: str, *arguments: str) -> bytes:
    try:
        done = subprocess.run(
            ["git", "--literal-pathspecs", *arguments], cwd=folder, capture_output=True
        )
    except FileNotFoundError:
        raise SetupError("--git needs git, which is not on PATH. Install it.") from None
    if done.returncode:
        raise FixtureError(f"{failure} ({one_line(done.stderr.decode(errors='replace'))}).")
    return done.stdout
