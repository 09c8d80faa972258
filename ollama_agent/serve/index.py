"""The fixtures that the page may browse."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import examples
from ..errors import FixtureError
from ..recording.store import Fixture, load
from ..results import Json
from . import views
from .listen import Refused

_FIRST_REQUEST = "001.request.json"
_NEVER_FIXTURES = ("node_modules", "site-packages", "__pycache__")


class _Summary(NamedTuple):
    version: object
    fields: Json


class FixtureIndex:
    """Callers choose among the names found here, so none of their text becomes a path."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.resolve()
        self._paths: dict[str, Path] = {}
        self._summaries: dict[str, _Summary] = {}
        self._lock = threading.Lock()

    def listing(self) -> Json:
        """A line about each fixture, the user's own first. Only changed ones are read again."""
        with self._lock:
            self._scan()
            self._summaries = {name: self._summary(name, at) for name, at in self._paths.items()}
            fixtures = [summary.fields for summary in self._summaries.values()]
            return {"fixtures": fixtures, "evaluations": []}

    def load(self, name: str) -> Fixture:
        """The fixture that the listing calls `name`."""
        if name not in self._paths:
            self._scan()
        if (path := self._paths.get(name)) is None:
            raise Refused(404, "There is no such fixture. Choose one from the list.")
        return load(path)

    def _scan(self) -> None:
        own = {self._name(path): path for path, files in self._walk() if _FIRST_REQUEST in files}
        shipped = {f"examples/{name}": examples.FIXTURES / name for name in examples.RECORDINGS}
        self._paths = own | shipped

    def _walk(self) -> Iterator[tuple[Path, list[str]]]:
        for parent, folders, files in os.walk(self._folder) if self._folder else ():
            folders[:] = sorted(f for f in folders if f not in (".git", *_NEVER_FIXTURES))
            yield Path(parent), files

    def _name(self, path: Path) -> str:
        assert self._folder
        name = f"./{path.relative_to(self._folder.parent).as_posix()}"
        return name.encode(errors="backslashreplace").decode()

    def _summary(self, name: str, path: Path) -> _Summary:
        version, known = _version(path), self._summaries.get(name)
        if known and known.version == version:
            return known
        try:
            fields = views.summary(load(path))
        except FixtureError:
            fields = {"outcome": "damaged", "question": "", "problems": 1}
        about = {"name": name, "is_own": name.startswith("./"), "version": str(hash(version))}
        return _Summary(version, about | fields)


def _version(folder: Path) -> object:
    """Changes whenever a file in the folder does."""
    with suppress(OSError), os.scandir(folder) as files:
        return frozenset((f.name, f.stat().st_mtime_ns, f.stat().st_size) for f in files)
    return None
