"""The commands that compare, diff and textconv, and the layout of a diff as text or Markdown."""

import codecs
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click

from .._util.text import call_text, fenced, one_line, plural
from ..diffing import diff as diffs
from ..diffing.align import common_ends
from ..diffing.compare import Section, Side, verdict
from ..diffing.diff import Diff, Shared
from ..diffing.standalone import outline
from ..formats.payloads import Payload
from ..recording.rules import Rule
from ..results import Json
from . import options
from .options import PATH, option
from .terminal import note, out, out_json

_ENTRIES = 10
_NAMES = 3
_FINDINGS: dict[Side, str] = {
    "old": "Findings that only the first (-) has",
    "new": "Findings that only the second (+) has",
}
_COLORS = {"-": "red", "+": "green"}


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
    elif markdown:
        print_markdown(report_of(found, show_all))
    else:
        print_text(report_of(found, show_all))
    if found.unreadable:
        sys.exit(2)
    sys.exit(0 if found.is_same else 1)


@options.command()
@click.argument("file", type=click.Path(path_type=Path, exists=True, dir_okay=False))
def textconv(file: Path) -> None:
    """Print one file of a fixture for `git diff`, without what changes in every recording.

    \b
    echo 'tests/fixtures/** -text diff=ollama' >> .gitattributes
    git config diff.ollama.textconv 'ollama-agent textconv'
    """
    out("\n".join(outline(Payload(str(file), file.read_bytes().removeprefix(codecs.BOM_UTF8)))))


class Row(NamedTuple):
    """A line that says where, and the lines of a diff under it."""

    label: str
    lines: Sequence[str] = ()


class Report(NamedTuple):
    """A diff, laid out. Only its entries hold recorded text, which has to be escaped."""

    headline: str
    blocks: dict[str, list[Row]]


def report_of(found: Diff, show_all: bool = False) -> Report:
    """Arrange a diff's changes for printing, as text or as Markdown."""
    if found.is_tree:
        return _of_tree(found, show_all)
    blocks: dict[str, list[Row]] = {}
    for section in found.sections:
        entries = [Row(change.label, change.rows()) for change in section.changes]
        blocks.setdefault(_title(section), []).extend(entries)
    for side, finding in found.findings:
        blocks.setdefault(_FINDINGS[side], []).append(Row(finding.text))
    return Report(verdict(found.sections), blocks)


def _title(section: Section) -> str:
    if section.part in ("file", "calling"):
        return ""
    # Each side numbers its own steps, so a number alone could name two.
    side = ", only in the first (-)" if section.pair[0] and not section.pair[1] else ""
    return f"step {section.step} {section.part}{section.under}{side}"


def _of_tree(tree: Diff, show_all: bool) -> Report:
    def limited(entries: list[Row], most: int = _ENTRIES) -> list[Row]:
        if show_all or len(entries) <= most:
            return entries
        return [*entries[:most], Row(f"and {len(entries) - most:,} more (--all lists them)")]

    def names(fixtures: list[str]) -> str:
        shown = fixtures if show_all else fixtures[:_NAMES]
        more = f" and {len(fixtures) - len(shown):,} more" if shown != fixtures else ""
        return ", ".join(map(one_line, shown)) + more

    def entry(shared: Shared, what: str, lines: list[str]) -> Row:
        count = len(shared.fixtures)
        where = f"{plural(count, 'fixture')} ({names(shared.fixtures)})"
        return Row(f"{where if count > 1 else names(shared.fixtures)}{what}", lines)

    def findings(side: Side) -> list[Row]:
        found = tree.findings.items()
        return [Row(f"{names(where)}: {each.text}") for (own, each), where in found if own == side]

    calls = [
        entry(each, "", _calls_text(each.change.old, each.change.new))
        for each in tree.shared_calls()
    ]
    changes = [
        entry(each, f": {each.part} {each.change.label}", each.change.rows(show_all))
        for each in tree.shared_changes()
    ]
    blocks = {
        f"The model's calls changed in {plural(len(tree.calls), 'fixture')}": limited(calls),
        "Changes, the commonest first": limited(changes),
        **{title: limited(findings(side)) for side, title in _FINDINGS.items()},
        "Added": limited([Row(one_line(name)) for name in tree.added], _NAMES + 2),
        "Removed": limited([Row(one_line(name)) for name in tree.removed], _NAMES + 2),
        "Unreadable": limited([Row(one_line(cause, 600)) for cause in tree.unreadable.values()]),
    }
    return Report(_headline(tree), {title: each for title, each in blocks.items() if each})


def _headline(tree: Diff) -> str:
    if tree.is_same:
        return f"No differences in {plural(tree.unchanged, 'fixture')}."
    counts = {
        "added": len(tree.added),
        "removed": len(tree.removed),
        "unreadable": len(tree.unreadable),
        "unchanged": tree.unchanged,
    }
    others = "".join(f", {count:,} {state}" for state, count in counts.items() if count)
    return f"{plural(len(tree.changed), 'fixture')} changed{others}."


def _calls_text(old: list[Json], new: list[Json]) -> list[str]:
    """Write the calls from the first that differs to the last."""
    head, tail = common_ends(old, new)

    def text(calls: list[Json]) -> str:
        changed = [
            call_text(each["name"], each["arguments"]) for each in calls[head : len(calls) - tail]
        ]
        listed = changed or ["no call"]
        if head:
            listed.insert(0, "…")
        if tail:
            listed.append("…")
        return one_line(", ".join(listed))

    return [f"- {text(old)}", f"+ {text(new)}"]


def print_text(report: Report) -> None:
    """Print a report for a terminal."""
    out(report.headline)
    for title, entries in report.blocks.items():
        if title:
            out(f"\n{title}", "blue")
        for entry in entries:
            out(f"  {entry.label}")
            for line in entry.lines:
                out(f"    {line}", _COLORS.get(line[0]))


def print_markdown(report: Report) -> None:
    """Print a report with its entries in code fences, where no text is a link or a mention."""
    out(f"**{report.headline}**")
    for title, entries in report.blocks.items():
        if title:
            out(f"\n#### {title[0].upper()}{title[1:]}")
        out(fenced([line for each in entries for line in (f"# {each.label}", *each.lines)], "diff"))
