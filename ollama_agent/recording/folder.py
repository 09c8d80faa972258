"""A fixture's folder while it is written: locked, crash-safe, replaced only at the end."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .._util import jsonio
from ..errors import FixtureError
from .store import JOURNAL, MANIFEST, NUMBERED, read_manifest

_PENDING_MANIFEST = f"{MANIFEST}.pending"
_LITTER = (".DS_Store", "Thumbs.db")


class Folder:
    """Writes go to `target` if it is empty, and otherwise to `target.partial` beside it."""

    def __init__(self, target: Path, blank_manifest: bytes) -> None:
        self.target = self.path = target
        self._synced: set[str] = set()
        with self._reporting(), ExitStack() as opening:
            self.target = self.path = target.resolve()
            if _claim(self.target, opening):
                self.path = _partial(self.target)
                for file in _claim(self.path, opening):
                    file.unlink()
            self._set_manifest(blank_manifest)
            self._journal = opening.enter_context((self.path / JOURNAL).open("xb"))
            self._open = opening.pop_all()

    def write(self, name: str, data: bytes) -> None:
        if len(data) > jsonio.MAX_BYTES:
            raise FixtureError(f"Cannot record {name}: it is over {jsonio.MAX_BYTES >> 20} MiB.")
        with self._reporting():
            (self.path / name).write_bytes(data)

    def log(self, line: bytes, sync: bool = False) -> None:
        """Append to the journal, so that the cost of a step does not grow with the run."""
        if self._journal.tell() + len(line) > jsonio.MAX_BYTES:
            raise FixtureError(f"Cannot record over {jsonio.MAX_BYTES >> 20} MiB of tool results.")
        with self._reporting():
            self._journal.write(line + b"\n")
            self._journal.flush()
            if sync:
                self._sync()

    def finish(self, manifest: bytes, is_good: bool, has_ended: bool) -> Path:
        """Return where the recording is. Only a good one displaces a good fixture."""
        with self._reporting(), self._open:
            self._set_manifest(manifest)
            self._journal.close()
            (self.path / JOURNAL).unlink()
            if self.path != self.target and (is_good or (has_ended and not _is_good(self.target))):
                self._replace_target()
        return self.path

    def _replace_target(self) -> None:
        _contents(self.target)  # Something else may have been put there since.
        self._sync()
        old = self.target.with_name(f"{self.target.name}.replaced-{os.getpid()}")
        self.target.rename(old)
        self.path = self.path.rename(self.target)
        shutil.rmtree(old)

    def _set_manifest(self, manifest: bytes) -> None:
        self.write(_PENDING_MANIFEST, manifest)
        (self.path / _PENDING_MANIFEST).replace(self.path / MANIFEST)

    def _sync(self) -> None:
        for file in self.path.iterdir():
            if file.name in (JOURNAL, MANIFEST) or file.name not in self._synced:
                with file.open("ab") as opened:
                    os.fsync(opened.fileno())
                self._synced.add(file.name)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FixtureError(
                f"Cannot record to {self.path}: {error.strerror}. "
                "Fix that, or choose another folder."
            ) from error


def check_is_latest(path: Path) -> None:
    """Going on from a fixture must not pass over a later attempt, which may have made writes."""
    if ((later := _partial(path.resolve())) / "001.request.json").exists():
        raise FixtureError(f"{later} holds a later, unfinished recording. Use that, or delete it.")


def _partial(target: Path) -> Path:
    return target.with_name(f"{target.name}.partial")


def _claim(path: Path, opening: ExitStack) -> list[Path]:
    """Lock a folder until `opening` closes or the process dies, and return its files."""
    path.mkdir(parents=True, exist_ok=True)
    if sys.platform != "win32":
        import fcntl

        descriptor = os.open(path, os.O_RDONLY)
        opening.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FixtureError(
                f"Another run is recording to {path}. Choose another folder."
            ) from None
    return _contents(path)


def _contents(path: Path) -> list[Path]:
    files = [file for file in sorted(path.iterdir()) if file.name not in _LITTER]
    for file in files:
        is_ours = NUMBERED.fullmatch(file.name) or file.name in (
            MANIFEST,
            JOURNAL,
            _PENDING_MANIFEST,
        )
        if not (is_ours and file.is_file()):
            raise FixtureError(
                f"Will not record to {path}: {file.name} is not part of a fixture. "
                "Choose a new or empty folder."
            )
    # Many programs have a manifest.json. Without numbered files, it must prove to be ours.
    if (
        files
        and not any(NUMBERED.fullmatch(file.name) for file in files)
        and (path / MANIFEST).exists()
    ):
        try:
            read_manifest(path)
        except FixtureError:
            raise FixtureError(
                f"Will not record to {path}: its {MANIFEST} is not a fixture's. "
                "Choose a new or empty folder."
            ) from None
    return files


def _is_good(path: Path) -> bool:
    try:
        return read_manifest(path).outcome == "ok"
    except FixtureError:
        return True  # Pasted by hand or made by a newer release: not ours to judge.
