"""Lay out a diff for a terminal, or as Markdown for a pull request."""

import re
from typing import NamedTuple

from .._util.text import call_text, one_line, plural
from ..recording.align import common_ends
from ..recording.compare import verdict
from ..recording.diff import Diff, Shared
from ..results import Json
from .terminal import out

_ENTRIES = 10
_NAMES = 3


class Row(NamedTuple):
    """A line that says where, with the old and the new value if there are any."""

    label: str
    excerpts: tuple[str, ...] = ()


class Report(NamedTuple):
    """A diff, laid out. Only its entries hold recorded text, which has to be escaped."""

    headline: str
    blocks: dict[str, list[Row]]


def report_of(found: Diff, show_all: bool = False) -> Report:
    if found.is_tree:
        return _of_tree(found, show_all)
    blocks: dict[str, list[Row]] = {}
    for section in found.sections:
        title = "" if section.part == "file" else f"step {section.step} {section.part}"
        entries = [Row(change.label, change.excerpts()) for change in section.changes]
        blocks.setdefault(title, []).extend(entries)
    return Report(verdict(found.sections), blocks)


def _of_tree(tree: Diff, show_all: bool) -> Report:
    def limited(entries: list[Row], most: int = _ENTRIES) -> list[Row]:
        if show_all or len(entries) <= most:
            return entries
        return [*entries[:most], Row(f"and {len(entries) - most:,} more (--all lists them)")]

    def names(fixtures: list[str]) -> str:
        shown = fixtures if show_all else fixtures[:_NAMES]
        more = f" and {len(fixtures) - len(shown):,} more" if shown != fixtures else ""
        return ", ".join(map(one_line, shown)) + more

    def entry(shared: Shared, what: str, excerpts: tuple[str, ...]) -> Row:
        count = len(shared.fixtures)
        where = f"{plural(count, 'fixture')} ({names(shared.fixtures)})"
        return Row(f"{where if count > 1 else names(shared.fixtures)}{what}", excerpts)

    calls = [
        entry(each, "", _calls_text(each.change.old, each.change.new))
        for each in tree.shared_calls()
    ]
    changes = [
        entry(each, f": {each.part} {each.change.label}", each.change.excerpts())
        for each in tree.shared_changes()
    ]
    blocks = {
        f"The model's calls changed in {plural(len(tree.calls), 'fixture')}": limited(calls),
        "Changes, the commonest first": limited(changes),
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


def _calls_text(old: list[Json], new: list[Json]) -> tuple[str, str]:
    """Write the calls from the first that differs to the last."""
    head, tail = common_ends(old, new)

    def text(calls: list[Json]) -> str:
        changed = [
            call_text(each["name"], each["arguments"]) for each in calls[head : len(calls) - tail]
        ]
        listed = ["…"] * bool(head) + (changed or ["no call"]) + ["…"] * bool(tail)
        return one_line(", ".join(listed))

    return text(old), text(new)


def print_text(report: Report) -> None:
    out(report.headline)
    for title, entries in report.blocks.items():
        if title:
            out(f"\n{title}", "blue")
        for entry in entries:
            out(f"  {entry.label}")
            for sign, color, excerpt in zip("-+", ("red", "green"), entry.excerpts, strict=False):
                out(f"    {sign} {excerpt}", color)


def print_markdown(report: Report) -> None:
    """Print a report with its entries in code fences, where no text is a link or a mention."""
    out(f"**{report.headline}**")
    for title, entries in report.blocks.items():
        lines = []
        for entry in entries:
            lines.append(f"# {entry.label}")
            lines += [f"{sign} {text}" for sign, text in zip("-+", entry.excerpts, strict=False)]
        body = "\n".join(lines)
        fence = "`" + max(["``", *re.findall(r"`+", body)], key=len)
        if title:
            out(f"\n#### {title[0].upper()}{title[1:]}")
        out(f"\n{fence}diff\n{body}\n{fence}")
