"""Read from git what a file or a tree of fixtures was at a revision."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .._util.text import one_line
from ..errors import FixtureError, SetupError
from ..recording.store import JOURNAL, MANIFEST, NUMBERED, is_searched, leads_back

_MOST_LINKS = 4
"""How many links may lie on the way to one file."""


def export(revision: str, path: Path, target: Path) -> set[str]:
    """Write what `path` was at `revision` to `target`: a file, or the fixtures of a folder.

    The fixtures within it that git says have not changed are left out, and their names returned.
    """
    path = path.parent.resolve() / path.name if _was_there(revision, path) else path.resolve()
    folder = next(each for each in (path, *path.parents) if each.is_dir() and not each.is_symlink())
    _git(folder, f"{path} is not in a git repository", "rev-parse", "--git-dir")
    verify = "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
    commit = _git(folder, f"git knows no revision {revision!r}", *verify).strip()
    inside = path.relative_to(folder).as_posix()
    changed = _git(
        folder,
        "git failed",
        "diff",
        "--name-only",
        "--no-renames",
        "--relative",
        "-z",
        commit,
        "--",
        inside,
    )
    changed += _git(folder, "git failed", "ls-files", "--others", "-z", "--", inside)
    touched = {"", *(name.rpartition("/")[0] for name in changed.split("\0"))}
    files = list[tuple[str, Path]]()
    untouched = set[str]()
    entries = list(_files(folder, commit, commit, "", inside))
    touched |= {name.rpartition("/")[0] for name, _, is_linked in entries if is_linked}
    for name, blob, _ in entries:
        parent, _, file = name.rpartition("/")
        if name == inside or parent in touched or inside != ".":
            if name == inside or file in (MANIFEST, JOURNAL) or NUMBERED.fullmatch(file):
                files.append((blob, target / Path(name).relative_to(inside)))
        elif NUMBERED.fullmatch(file):
            untouched.add(parent)
    _write_blobs(folder, files)
    return {name for name in untouched if all(map(is_searched, name.split("/")))}


def _was_there(revision: str, link: Path) -> bool:
    """Whether a link is in the revision, where it may have led elsewhere than it does today."""
    with suppress(FixtureError):
        listing = "ls-tree", "--end-of-options", revision, f"./{link.name}"
        return link.is_symlink() and bool(_git(link.parent, "", *listing))
    return False


def _files(
    folder: Path, commit: str, tree: str, prefix: str, inside: str = "", links: int = 0
) -> Iterator[tuple[str, str, bool]]:
    """Yield each file's path and blob, and whether a link leads to it."""
    where = [f"./{inside}"] if inside else ["--full-tree"]
    for line in _git(folder, "git failed", "ls-tree", "-rz", tree, *where).split("\0")[:-1]:
        entry, _, name = line.partition("\t")
        (mode, _, blob) = entry.split()
        name = prefix + name
        if "/../" in f"/{name}/":
            continue
        if mode.startswith("100"):
            yield name, blob, bool(links)
        elif mode == "120000" and links < _MOST_LINKS and "\n" not in name:
            follow = "cat-file", "--batch-check", "--follow-symlinks"
            match _git(folder, "git failed", *follow, given=f"{commit}:./{name}\n").split():
                case [id, "blob", _]:
                    yield name, id, True
                case [id, "tree", _] if not leads_back(folder / name):
                    yield from _files(folder, commit, id, f"{name}/", links=links + 1)


def _write_blobs(folder: Path, files: list[tuple[str, Path]]) -> None:
    """Write blobs to their files, through one process and with one in memory at a time."""
    with tempfile.TemporaryFile() as wanted:
        wanted.writelines(f"{blob}\n".encode() for blob, _ in files)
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


def _git(folder: Path, failure: str, *arguments: str, given: str = "") -> str:
    command = ["git", "--literal-pathspecs", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, input=os.fsencode(given), capture_output=True)
    except FileNotFoundError:
        raise SetupError("--git needs git, which is not on PATH. Install it.") from None
    if done.returncode:
        raise FixtureError(f"{failure} ({one_line(done.stderr.decode(errors='replace'))}).")
    return os.fsdecode(done.stdout)
