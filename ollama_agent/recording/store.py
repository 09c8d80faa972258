"""Read a fixture's files. They are only data: nothing that they name is imported or run."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .._util import jsonio
from .._util.secrets import Secrets
from .._util.text import first_problem, one_line
from ..errors import FixtureError
from ..formats import endpoints
from . import format1, substitute
from .fixture import Bodies, Fixture
from .manifest import FORMAT, Entry, Manifest, apply
from .secrets import value_today

Location = str | os.PathLike[str]
_Files = dict[tuple[int, str], Path]

MANIFEST = "manifest.json"
JOURNAL = "journal.ndjson"
NUMBERED = re.compile(r"([0-9]{3,9})\.(request\.(?:json|form)|response\.(?:json|ndjson|sse))")
ATTEMPT = re.compile(r"\.(partial|paused|unfinished-\d+|replaced-\d+)$")
"""Ends the name of a recording that lies beside the fixture which it was meant to replace."""
_NOT_OURS = (".git", "node_modules", "site-packages", "__pycache__")
_RESTORE = "Restore it from version control, or record the fixture again."


def is_searched(name: str) -> bool:
    """Whether a folder of this name may be, or hold, one of a tree's fixtures."""
    return not (name.startswith(".") or name in _NOT_OURS or ATTEMPT.search(name))


def walk(root: Path, to_browse: bool = False) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder at or under `root` where a fixture may be, with its files' names.

    `to_browse` adds hidden folders and leftover attempts, and follows no link out of `root`.
    """
    for folder, children, files in os.walk(root, followlinks=not to_browse):
        path = Path(folder)
        children[:] = sorted(
            name
            for name in children
            if (name not in _NOT_OURS if to_browse else is_searched(name))
            and not leads_back(path / name)
        )
        yield path, files


def leads_back(path: Path) -> bool:
    """Whether this is a link to a folder that the way to it has passed through."""
    return path.is_symlink() and any(
        each.resolve().is_relative_to(path.resolve()) for each in path.absolute().parents
    )


def has_steps(files: list[str]) -> bool:
    """Whether a folder with these files is a fixture."""
    return any(map(NUMBERED.fullmatch, files))


def fixtures_in(root: Path) -> dict[str, Path]:
    """Return the fixtures at or under `root`, by their paths within it."""
    return {
        root.name if folder == root else folder.relative_to(root).as_posix(): folder
        for folder, files in walk(root)
        if has_steps(files)
    }


def peek(path: Path, secrets: Secrets | None = None) -> Fixture | None:
    """Read only the manifest, which may hold a write's intent even if another file is damaged."""
    with suppress(FixtureError, ValueError):
        return _filled(Fixture(path, _read_manifest(path)), secrets)
    return None


def load(location: Location, secrets: Secrets | None = None) -> Fixture:
    """Read and check a whole fixture, or raise `FixtureError`.

    With `secrets`, it has today's values in place of their names, for a program to go on from.
    """
    path = Path(location)
    try:
        names = sorted(child.name for child in path.iterdir())
    except OSError as error:
        raise FixtureError(
            f"There is no fixture at {path} ({error.strerror}). "
            f"Record one with record={str(path)!r} or --record."
        ) from None
    files = {(int(m[1]), m[2]): path / m[0] for m in map(NUMBERED.fullmatch, names) if m}
    numbers = {number for number, _ in files}
    if MANIFEST in names:
        manifest = _read_manifest(path)
        # A recorder that was killed may have begun a file that it never listed.
        if manifest.outcome != "incomplete":
            manifest.exchanges += [
                _unlisted(files, n) for n in sorted(numbers) if n > len(manifest.exchanges)
            ]
    elif numbers:
        manifest = Manifest(
            format=FORMAT, outcome="ok", exchanges=[_unlisted(files, n) for n in sorted(numbers)]
        )
    else:
        raise FixtureError(f"{path} is not a fixture: it has no 001.request.json. Check the path.")
    try:
        bodies = [_bodies(path, files, *entry) for entry in enumerate(manifest.exchanges, start=1)]
        return _filled(Fixture(path, manifest, bodies), secrets)
    except ValueError as error:
        raise FixtureError(f"{path / MANIFEST} is damaged: {error}. {_RESTORE}") from None


def _filled(fixture: Fixture, secrets: Secrets | None) -> Fixture:
    if secrets is None:
        return fixture
    return substitute.with_secrets(fixture, partial(value_today, secrets=secrets))


def _unlisted(files: _Files, number: int) -> Entry:
    """Make the entry for a pair that no manifest lists."""
    with suppress(LookupError, ValueError, AttributeError, TypeError):  # `_bodies` says why.
        request = jsonio.decode(jsonio.read(files[number, "request.json"]))
        response = jsonio.read(_responses(files, number)[0])
        return Entry(status=200, path=endpoints.guess_path(request, response))
    return Entry(status=200)


def _responses(files: _Files, number: int) -> list[Path]:
    names = (f"response.{suffix}" for suffix in ("json", "ndjson", "sse"))
    return [files[number, name] for name in names if (number, name) in files]


def _bodies(path: Path, files: _Files, number: int, entry: Entry) -> Bodies:
    name = f"request.{endpoints.request_suffix(entry.path)}"
    request_file = files.get((number, name), path / f"{number:03}.{name}")
    request = _read(request_file)
    _parse(request_file, request, partial(endpoints.decode_request, entry.path))
    if entry.status is None:
        return Bodies(request)
    file, *others = _responses(files, number) or [path / f"{number:03}.response.json"]
    if others:
        raise FixtureError(f"{file} and {others[0].name} answer the same request. Remove one.")
    return Bodies(request, _read_response(file, entry), file.suffix != ".json")


def _read_response(file: Path, entry: Entry) -> bytes:
    body = _read(file)
    if entry.fault or entry.error or entry.status != 200:
        return body
    reply = endpoints.read_reply(entry.path, body)
    if reply.fault():
        is_reply = bool(reply.last)
        if entry.path == endpoints.CHAT:
            chunks = _parse(file, body, jsonio.decode_all)
            is_reply = chunks and all(
                isinstance(c, dict) and c.keys() & {"message", "error"} for c in chunks
            )
        # A recorder notes a reply's fault, so one that it timed was complete.
        if entry.seconds is not None or not is_reply:
            raise FixtureError(f"{file} is not a complete Ollama reply. {_RESTORE}")
    return body


def _read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST
    data = _parse(file, _read(file))
    try:
        if data["format"] > FORMAT:
            raise FixtureError(
                f"{file} has format {data['format']}, newer than this release reads ({FORMAT}). "
                "Upgrade ollama-agent."
            )
    except (TypeError, KeyError):
        raise FixtureError(f"{file} names no fixture format. {_RESTORE}") from None
    try:
        if data.get("outcome", "incomplete") == "incomplete" and (path / JOURNAL).exists():
            file = path / JOURNAL
            # The last line may have been cut short; the lines before it are whole.
            for line in _read(file).split(b"\n")[:-1]:
                apply(data, *_parse(file, line))
        format1.upgrade(data)
        return Manifest.model_validate(data)
    except ValidationError as error:
        where, problem = first_problem(error)
        raise FixtureError(f"{file} is damaged at {where}: {problem}. {_RESTORE}") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FixtureError(f"{file} is damaged: {one_line(str(error))}. {_RESTORE}") from None


def _read(file: Path) -> bytes:
    try:
        if file.exists() and not file.is_file():
            raise ValueError("it is not a regular file")
        return jsonio.read(file)
    except ValueError as error:
        raise FixtureError(f"Cannot read {file}: {error}. {_RESTORE}") from None


def _parse(file: Path, data: bytes, decode: Any = jsonio.decode) -> Any:
    try:
        return decode(data)
    except ValueError as error:
        raise FixtureError(f"{jsonio.unreadable(file, error)} {_RESTORE}") from None
