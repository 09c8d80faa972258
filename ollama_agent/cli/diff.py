"""Commands that compare: diff, and textconv for git."""

import codecs
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import AgentError, FixtureError
from . import options
from .options import PATH
from .terminal import note, out, out_json

if TYPE_CHECKING:
    from ..recording.compare import Section
    from ..recording.jsondiff import Rule
    from ..recording.trees import TreeDiff


@click.command()
@click.argument("paths", metavar="A B | --git REV PATH", nargs=-1, type=PATH)
@click.option("--git", "revision", metavar="REV", help="Compare PATH with that revision of it.")
@click.option("--exact", is_flag=True, help="Ignore nothing.")
@options.ignoring
@click.option("--all", "show_all", is_flag=True, help="Do not shorten the summary of two trees.")
@click.option("--markdown", is_flag=True, help="Print Markdown for a pull-request comment.")
@options.as_json
def diff(
    paths: tuple[Path, ...],
    revision: str | None,
    exact: bool,
    ignore: tuple[str, ...],
    ignore_pattern: list[re.Pattern[str]],
    show_all: bool,
    markdown: bool,
    as_json: bool,
) -> None:
    """Compare two fixtures, two trees of fixtures, or two payloads.

    A payload is a file, or - for standard input, with JSON, a curl command, a log line or a Python
    dict. By default this ignores call ids, timestamps, durations, log-probabilities, key order and
    stream chunking.
    """
    from ..recording import compare
    from . import diff_report

    if len(paths) != (2 if revision is None else 1):
        raise click.UsageError("Give two paths, or --git REV and one path.")
    if markdown and as_json:
        raise click.UsageError("Choose either --markdown or --json.")
    rules: list[Rule] = [*ignore, *ignore_pattern]
    if revision is None:
        found = _compare(paths[0], paths[1], exact, rules)
    else:
        found = _compare_with_revision(revision, paths[0], exact, rules)

    if as_json:
        out_json(compare.as_json(found) if isinstance(found, list) else found.as_json())
    else:
        report = (
            diff_report.of_sections(found)
            if isinstance(found, list)
            else diff_report.of_tree(found, show_all)
        )
        (diff_report.print_markdown if markdown else diff_report.print_text)(report)
    if isinstance(found, list):
        sys.exit(1 if found else 0)
    sys.exit(2 if found.unreadable else 0 if found.is_same else 1)


def _compare(a: Path, b: Path, exact: bool, rules: "list[Rule]") -> "list[Section] | TreeDiff":
    from ..payloads.load import load_payload
    from ..recording import compare, endpoints, lone, trees

    if not compare.are_folders(a, b):
        old, new = (load_payload(path, any_json=True) for path in (a, b))
        for payload in (old, new):
            if payload.form:
                note(f"Reading {payload.name} as {payload.form}: only its JSON is compared.")
            if not exact and (path := lone.endpoint(payload)) != endpoints.CHAT:
                note(f"Reading {payload.name} as {path}. --exact compares it as it is.")
        return compare.compare_payloads(old, new, exact, rules)
    if trees.is_fixture(a) or trees.is_fixture(b):
        return compare.compare_paths(a, b, exact, rules)
    return _compare_trees(a, b, exact, rules)


def _compare_trees(a: Path, b: Path, exact: bool, rules: "list[Rule]") -> "TreeDiff":
    from ..recording.trees import compare_trees

    tree = compare_trees(a, b, exact, rules)
    if tree.is_same and not tree.unchanged:
        raise FixtureError(f"There is no fixture in {a} or in {b}. Check the path.")
    return tree


def _compare_with_revision(
    revision: str, path: Path, exact: bool, rules: "list[Rule]"
) -> "list[Section] | TreeDiff":
    from ..recording import git

    with tempfile.TemporaryDirectory() as folder:
        old, name = Path(folder, path.resolve().name or "root"), f"{revision}:{path}"
        git.export(revision, path, old)
        with _calling(old, name):
            if old.exists() == path.exists() or old.is_file() or path.is_file():
                found = _compare(old, path, exact, rules)
            else:  # All of it was added or removed.
                found = _compare_trees(old, path.resolve(), exact, rules)
    if not isinstance(found, list):
        found.unreadable = {k: v.replace(str(old), name) for k, v in found.unreadable.items()}
    return found


@contextmanager
def _calling(path: Path, name: str) -> Iterator[None]:
    """Errors name the revision, and not its temporary copy."""
    try:
        yield
    except AgentError as error:
        raise type(error)(str(error).replace(str(path), name)) from None


@click.command()
@click.argument("file", type=click.Path(path_type=Path, exists=True, dir_okay=False))
def textconv(file: Path) -> None:
    """Print one file of a fixture for `git diff`, without what changes in every recording.

    \b
    echo 'tests/fixtures/** -text diff=ollama' >> .gitattributes
    git config diff.ollama.textconv 'ollama-agent textconv'
    """
    from ..payloads.load import Payload
    from ..recording.outline import outline

    out("\n".join(outline(Payload(str(file), file.read_bytes().removeprefix(codecs.BOM_UTF8)))))


COMMANDS = [diff, textconv]
