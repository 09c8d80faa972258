"""The fixtures and evaluations that the page may browse."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from .. import examples
from ..errors import FixtureError
from ..evals.report import EVALUATION, load_evaluation
from ..recording.fixture import Fixture
from ..recording.store import has_steps, load, walk
from ..results import Json
from . import views
from .listen import Refused


class FixtureIndex:
    """Names what is under a folder. Callers choose a name, so their text is never a path."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.resolve()
        self._fixtures = _Folders(lambda path: views.run_summary(load(path)))
        self._evaluations = _Folders(lambda path: views.evaluation_summary(load_evaluation(path)))
        self._lock = threading.Lock()

    def listing(self) -> Json:
        """Summarise each, the user's own first. Only those that changed are read again."""
        with self._lock:
            self._scan()
            return {
                "fixtures": self._fixtures.summaries(),
                "evaluations": self._evaluations.summaries(),
            }

    def load(self, name: str) -> Fixture:
        """Read the fixture that the listing calls `name`."""
        if name not in self._fixtures.paths:
            self._scan()
        return load(self._fixtures.path(name))

    def evaluation(self, name: str) -> Json:
        """Read an evaluation, in which fixtures have the names that the listing gives them."""
        self._scan()
        folder = self._evaluations.path(name)
        names = {path: name for name, path in self._fixtures.paths.items()}
        return views.evaluation(
            load_evaluation(folder), lambda path: names.get(Path(os.path.normpath(folder / path)))
        )

    def _scan(self) -> None:
        found = list(self._walk())
        own = {name: path for name, path, files in found if has_steps(files)}
        shipped = {f"examples/{name}": examples.FIXTURES / name for name in examples.RECORDINGS}
        self._fixtures.paths = own | shipped
        self._evaluations.paths = {name: path for name, path, files in found if EVALUATION in files}

    def _walk(self) -> Iterator[tuple[str, Path, list[str]]]:
        if not self._folder:
            return
        for root in (self._folder, *_baseline_of(self._folder)):
            for folder, files in walk(root, with_hidden=True):
                name = f"./{Path(os.path.relpath(folder, self._folder.parent)).as_posix()}"
                yield name.encode(errors="backslashreplace").decode(), folder, files


class _Folders:
    """Folders of one kind, by name."""

    def __init__(self, summarise: Callable[[Path], Json]) -> None:
        self.paths: dict[str, Path] = {}
        self._summarise = summarise
        self._summaries: dict[str, Json] = {}

    def path(self, name: str) -> Path:
        if (path := self.paths.get(name)) is None:
            raise Refused(404, "Nothing has this name. Choose one from the list.")
        return path

    def summaries(self) -> list[Json]:
        self._summaries = {name: self._summary(name, path) for name, path in self.paths.items()}
        return list(self._summaries.values())

    def _summary(self, name: str, path: Path) -> Json:
        version, known = _version(path), self._summaries.get(name)
        if known and known["version"] == version:
            return known
        try:
            fields = self._summarise(path)
        except FixtureError:
            fields = {"outcome": "damaged", "about": ""}
        return {"name": name, "is_own": name.startswith("./"), "version": version} | fields


def _baseline_of(folder: Path) -> list[Path]:
    """Return the evaluation that the one in `folder` was compared with, to serve it too."""
    with suppress(FixtureError, OSError, ValueError):
        if baseline := load_evaluation(folder).baseline:
            path = Path(os.path.normpath(folder / baseline))
            return [path] if (path / EVALUATION).is_file() else []
    return []


def _version(folder: Path) -> str:
    """Return a text that changes whenever a file in the folder does."""
    with suppress(OSError), os.scandir(folder) as files:
        return str(hash(frozenset((f.name, f.stat().st_mtime_ns, f.stat().st_size) for f in files)))
    return ""
