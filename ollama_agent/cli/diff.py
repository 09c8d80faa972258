"""Commands that compare: diff, and textconv for git."""

import codecs
import sys
from pathlib import Path

import click

from ..payloads import Payload
from ..recording import diff as diffs
from ..recording.jsondiff import Rule
from ..recording.lone import outline
from . import options
from .diff_report import print_markdown, print_text, report_of
from .options import PATH, option
from .terminal import note, out, out_json


@options.command()
@click.argument("paths", metavar="A B | --git REV PATH", nargs=-1, type=PATH)
@option("--git REV", "Compare PATH with that revision of it.", "revision")
@option("--exact", "Ignore nothing.")
@options.ignoring
@option("--all", "Do not shorten the summary of two trees.", "show_all")
@option("--markdown", "Print Markdown for a pull-request comment.")
@options.as_json
def diff(
    paths: tuple[Path, ...],
    revision: str | None,
    exact: bool,
    ignore: list[Rule],
    show_all: bool,
    markdown: bool,
    as_json: bool,
) -> None:
    """Compare two fixtures, two trees of fixtures, or two payloads.

    A payload is a file, or - for standard input, with JSON, a curl command, a log line or a Python
    dict. By default this ignores call ids, timestamps, durations, log-probabilities, key order and
    stream chunking.
    """
    if len(paths) != (2 if revision is None else 1):
        raise click.UsageError("Give two paths, or --git REV and one path.")
    if markdown and as_json:
        raise click.UsageError("Choose either --markdown or --json.")
    if revision is None:
        found = diffs.diff(paths[0], paths[1], exact, ignore)
    else:
        found = diffs.diff_revision(revision, paths[0], exact, ignore)
    for remark in found.notes:
        note(remark)
    if as_json:
        out_json(found.as_json())
    else:
        (print_markdown if markdown else print_text)(report_of(found, show_all))
    sys.exit(2 if found.unreadable else 0 if found.is_same else 1)


@options.command()
@click.argument("file", type=click.Path(path_type=Path, exists=True, dir_okay=False))
def textconv(file: Path) -> None:
    """Print one file of a fixture for `git diff`, without what changes in every recording.

    \b
    echo 'tests/fixtures/** -text diff=ollama' >> .gitattributes
    git config diff.ollama.textconv 'ollama-agent textconv'
    """
    out("\n".join(outline(Payload(str(file), file.read_bytes().removeprefix(codecs.BOM_UTF8)))))
