"""Read fixtures as a git revision has them, without touching the working tree."""

import os
import subprocess
import tempfile
from pathlib import Path, PurePosixPath

from .._util.text import one_line
from ..errors import FixtureError, SetupError
from .store import JOURNAL, MANIFEST, NUMBERED


def export(revision: str, path: Path, target: Path) -> None:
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
