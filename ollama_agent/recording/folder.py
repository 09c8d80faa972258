"""A fixture's folder while it is written: locked, crash-safe, and replaced only at the end.

Other attempts at the recording lie beside it. They are kept if they may have made writes.
"""

import getpass
import glob
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from .._util import jsonio
from .._util.secrets import Secrets
from ..errors import FixtureError
from .manifest import CallRecord, Ending
from .store import ATTEMPT, JOURNAL, MANIFEST, NUMBERED, has_steps, peek

_PENDING_MANIFEST = f"{MANIFEST}.pending"
_LITTER = (".DS_Store", "Thumbs.db")


class Folder:
    """Where a recording is written: `target` if that is empty, else `target.partial` beside it."""

    def __init__(self, target: Path, blank_manifest: bytes) -> None:
        self.target = self.path = target
        self.is_unchanged = False
        self._synced: set[str] = set()
        with self._reporting(), ExitStack() as opening:
            self.target = self.path = target.resolve()
            if _claim(self.target, opening):
                self.path = _partial(self.target)
                if _claim(self.path, opening):
                    self._discard(self.path, keep=_is_from_killed_proxy(self.path))
                    self.path.mkdir()
            self._set_manifest(blank_manifest)
            self._journal = opening.enter_context((self.path / JOURNAL).open("xb"))
            self._open = opening.pop_all()

    def write(self, name: str, data: bytes) -> None:
        if len(data) > jsonio.MAX_BYTES:
            raise FixtureError(f"Cannot record {name}: it is over {jsonio.MAX_BYTES >> 20} MiB.")
        with self._reporting():
            (self.path / name).write_bytes(data)

    def log(self, line: bytes) -> None:
        """Append to the journal, so that the cost of a step does not grow with the run."""
        if self._journal.tell() + len(line) > jsonio.MAX_BYTES:
            raise FixtureError(f"Cannot record over {jsonio.MAX_BYTES >> 20} MiB of tool results.")
        with self._reporting():
            self._journal.write(line + b"\n")
            self._journal.flush()

    def finish(
        self, manifest: bytes, outcome: Ending, is_same: Callable[[Path, Path], bool], waits: bool
    ) -> Path:
        """Return where the recording is. Only a good one displaces a good fixture.

        One that `waits` at a pause displaces no finished fixture, since its resume may fail.
        """
        with self._reporting(), self._open:
            self._set_manifest(manifest)
            self._journal.close()
            (self.path / JOURNAL).unlink()
            if self.path == self.target:
                return self.path
            paused = paused_beside(self.target)
            if outcome == "ok" and paused.is_dir() and _contents(paused):
                self._discard(paused)
            if waits and _is_finished(self.target):
                self.path = self.path.rename(paused)
            elif outcome == "ok" and is_same(self.target, self.path):
                shutil.rmtree(self.path)
                self.path = self.target
                self.is_unchanged = True
            elif outcome == "ok" or (outcome == "failed" and not _is_worth_keeping(self.target)):
                self._replace_target()
        return self.path

    def sync(self) -> None:
        with self._reporting():
            for file in self.path.iterdir():
                if file.name in (JOURNAL, MANIFEST) or file.name not in self._synced:
                    with file.open("ab") as opened:
                        os.fsync(opened.fileno())
                    self._synced.add(file.name)

    def _discard(self, path: Path, keep: bool = False) -> None:
        """Delete a recording, unless it is to be kept or holds an unfinished write."""
        if keep or unfinished_writes(path):
            _set_aside(path, self.target)
        else:
            shutil.rmtree(path)

    def _replace_target(self) -> None:
        _contents(self.target)  # Something else may have been put there since.
        self.sync()
        old = self.target.with_name(f"{self.target.name}.replaced-{os.getpid()}")
        self.target.rename(old)
        self.path = self.path.rename(self.target)
        self._discard(old)

    def _set_manifest(self, manifest: bytes) -> None:
        self.write(_PENDING_MANIFEST, manifest)
        (self.path / _PENDING_MANIFEST).replace(self.path / MANIFEST)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FixtureError(
                f"Cannot record to {self.path}: {error.strerror}. "
                "Fix that, or choose another folder."
            ) from error


def is_recording(path: Path) -> bool:
    """Whether a run is writing to this folder now. One that was killed has left only a journal."""
    import filelock

    try:
        with _lock(path.resolve(), 0) if (path / JOURNAL).exists() else nullcontext():
            return False
    except filelock.Timeout:
        return True


def _claim(path: Path, opening: ExitStack) -> list[str]:
    """Lock a folder until `opening` closes or the process dies, and return its files."""
    import filelock

    try:
        opening.enter_context(_lock(path, 0.1))  # Long enough for `is_recording` to let go.
    except filelock.Timeout:
        raise FixtureError(f"Another run is recording to {path}. Choose another folder.") from None
    path.mkdir(parents=True, exist_ok=True)
    return _contents(path)


def _lock(path: Path, timeout: float) -> AbstractContextManager[object]:
    import filelock

    # The lock lives elsewhere, so that it is never committed and never blocks a rename.
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    locks = Path(tempfile.gettempdir()) / f"ollama-agent-locks-{user}"
    locks.mkdir(mode=0o700, exist_ok=True)
    name = jsonio.digest(os.path.normcase(path))
    return filelock.FileLock(locks / name, timeout=timeout, thread_local=False)


def _contents(path: Path) -> list[str]:
    """Return the names in a folder, or raise unless all of them belong to a fixture."""
    names = [file.name for file in sorted(path.iterdir()) if file.name not in _LITTER]
    refusal = f"Will not record to {path}"
    advice = "Choose a new or empty folder."
    for name in names:
        is_ours = NUMBERED.fullmatch(name) or name in (MANIFEST, JOURNAL, _PENDING_MANIFEST)
        if not (is_ours and (path / name).is_file()):
            raise FixtureError(f"{refusal}: {name} is not part of a fixture. {advice}")
    # Many programs have a manifest.json. Without numbered files, it must prove to be ours.
    if MANIFEST in names and not (has_steps(names) or peek(path)):
        raise FixtureError(f"{refusal}: its {MANIFEST} is not a fixture's. {advice}")
    return names


def _is_worth_keeping(path: Path) -> bool:
    fixture = peek(path)
    # Without a manifest it was pasted by hand or made by a newer release: not ours to judge.
    return not fixture or fixture.outcome == "ok" or bool(fixture.unfinished_writes)


def _is_finished(path: Path) -> bool:
    fixture = peek(path)
    return not fixture or (fixture.outcome == "ok" and not fixture.ends_in_pause)


def paused_beside(target: Path) -> Path:
    """Return where a recording waits for its resume while `target` holds a finished one."""
    return target.with_name(f"{target.name}.paused")


def _partial(target: Path) -> Path:
    """Return where a recording goes while `target` holds an earlier one."""
    return target.with_name(f"{target.name}.partial")


def _set_aside(path: Path, target: Path) -> None:
    """Keep an attempt where no later one overwrites it."""
    names = (target.with_name(f"{target.name}.unfinished-{n}") for n in itertools.count(1))
    path.rename(next(name for name in names if not name.exists()))


def _is_from_killed_proxy(path: Path) -> bool:
    """Whether a killed proxy left good replies here, which no program can record again."""
    fixture = peek(path)
    if not fixture or fixture.parts or not (path / JOURNAL).exists():
        return False
    return any(step.entry.outcome == "ok" for step in fixture.steps)


def unfinished_writes(path: Path, secrets: Secrets | None = None) -> list[CallRecord]:
    """Return the writes whose outcome the fixture at `path` lacks, if there is a fixture."""
    fixture = peek(path, secrets)
    return fixture.unfinished_writes if fixture else []


def unfinished_writes_beside(path: Path, secrets: Secrets) -> list[CallRecord]:
    """Return the unfinished writes of the other attempts to record `path`."""
    path = path.resolve()
    name = ATTEMPT.sub("", path.name)
    others = (each for each in path.parent.glob(f"{glob.escape(name)}*") if each != path)
    attempts = (each for each in others if ATTEMPT.sub("", each.name) == name)
    return [call for attempt in attempts for call in unfinished_writes(attempt, secrets)]


def check_is_latest(path: Path) -> None:
    """Refuse to go on from a fixture that has a later attempt, which may have made writes."""
    later = peek(later_path := _partial(path.resolve()))
    if later and later.steps and (later.records or not unfinished_writes(path)):
        raise FixtureError(
            f"{later_path} holds a later, unfinished recording. Use that, or delete it."
        )
