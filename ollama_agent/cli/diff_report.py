"""Lay out a diff for a terminal, or as Markdown for a pull request."""

import re
from typing import NamedTuple

from .._util.text import call_text, one_line, plural
from ..recording.align import common_ends
from ..recording.compare import Section, verdict
from ..recording.trees import Shared, TreeDiff
from ..results import Json
from .terminal import out

_ENTRIES = 10
_NAMES = 3


class Entry(NamedTuple):
    """A line that says where, with the old and the new value if there are any."""

    label: str
    excerpts: tuple[str, ...] = ()


class Report(NamedTuple):
    """The headline and the titles are our own words. Only the entries hold anyone else's."""

    headline: str
    blocks: dict[str, list[Entry]]


def of_sections(sections: list[Section]) -> Report:
    blocks: dict[str, list[Entry]] = {}
    for section in sections:
        title = "" if section.part == "file" else f"step {section.step} {section.part}"
        entries = [Entry(change.label, change.excerpts()) for change in section.changes]
        blocks.setdefault(title, []).extend(entries)
    return Report(verdict(sections), blocks)


def of_tree(tree: TreeDiff, show_all: bool) -> Report:
    def limited(entries: list[Entry], most: int = _ENTRIES) -> list[Entry]:
        if show_all or len(entries) <= most:
            return entries
        return [*entries[:most], Entry(f"and {len(entries) - most:,} more (--all lists them)")]

    def names(fixtures: list[str]) -> str:
        shown = fixtures if show_all else fixtures[:_NAMES]
        more = f" and {len(fixtures) - len(shown):,} more" if shown != fixtures else ""
        return ", ".join(map(one_line, shown)) + more

    def entry(shared: Shared, what: str, excerpts: tuple[str, ...]) -> Entry:
        count = len(shared.fixtures)
        where = f"{plural(count, 'fixture')} ({names(shared.fixtures)})"
        return Entry(f"{where if count > 1 else names(shared.fixtures)}{what}", excerpts)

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
        "Added": limited([Entry(one_line(name)) for name in tree.added], _NAMES + 2),
        "Removed": limited([Entry(one_line(name)) for name in tree.removed], _NAMES + 2),
        "Unreadable": limited([Entry(one_line(cause, 600)) for cause in tree.unreadable.values()]),
    }
    return Report(_headline(tree), {title: each for title, each in blocks.items() if each})


def _headline(tree: TreeDiff) -> str:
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
    """The calls from the first that differs to the last."""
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
    """Inside a fence longer than any of its own, no text is markup, a link or a mention."""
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
