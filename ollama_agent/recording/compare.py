"""Say where two runs part, and whose doing that was."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .._util import jsonio
from ..errors import FixtureError
from ..results import Json
from ..wire.messages import messages_of
from ..wire.reply import Reply
from . import endpoints
from .jsondiff import ABSENT, CALL_IDS, NOISE, Change, Differ, Rule
from .store import Exchange, Fixture, load

Cause = Literal["sent", "tool", "model", "file"]
VERDICTS: dict[Cause, str] = {
    "sent": "we sent something else",
    "tool": "a tool returned something else",
    "model": "the model answered differently",
    "file": "the files differ",
}


class Section(NamedTuple):
    step: int
    part: Literal["request", "response", "results", "file"]
    cause: Cause
    changes: list[Change]


def compare_paths(
    a: Path, b: Path, exact: bool = False, ignore: Iterable[Rule] = ()
) -> list[Section]:
    if absent := next((path for path in (a, b) if not path.exists()), None):
        raise FixtureError(f"There is no fixture or file at {absent}. Check the path.")
    if a.is_dir() and b.is_dir():
        return compare(load(a), load(b), exact, ignore)
    if a.is_dir() or b.is_dir():
        raise FixtureError(
            f"Cannot compare a folder with a file. Give two of a kind, not {a} and {b}."
        )
    changes = _body_changes(_read(a), _read(b), _differ(exact, ignore), exact)
    return [Section(0, "file", "file", changes)] if changes else []


def compare(
    a: Fixture, b: Fixture, exact: bool = False, ignore: Iterable[Rule] = ()
) -> list[Section]:
    """Each request repeats the conversation, so a change is told only where it first appears."""
    sections = []
    told: set[tuple[str, str]] = set()
    for section in _sections(a, b, _differ(exact, ignore), exact):
        prints = [(repr(change.old), repr(change.new)) for change in section.changes]
        is_echo = [section.part == "request" and each in told for each in prints]
        told.update(prints)
        if fresh := [c for c, echo in zip(section.changes, is_echo, strict=True) if not echo]:
            sections.append(section._replace(changes=fresh))
    return sections


def verdict(sections: list[Section]) -> str:
    if not sections:
        return "No differences."
    first = sections[0]
    if first.cause == "file":
        return "The files differ."
    return f"The runs first part at step {first.step}: {VERDICTS[first.cause]}."


def as_json(sections: list[Section]) -> Json:
    def values(change: Change) -> Json:
        sides = {"old": change.old, "new": change.new}
        return {side: value for side, value in sides.items() if value is not ABSENT}

    return {
        "same": not sections,
        "verdict": verdict(sections),
        "changes": [
            {"step": s.step, "part": s.part, "cause": s.cause, "path": c.where, **values(c)}
            for s in sections
            for c in s.changes
        ],
    }


def _differ(exact: bool, ignore: Iterable[Rule]) -> Differ:
    return Differ(ignore, key_order=True) if exact else Differ([*NOISE, *ignore])


def _sections(a: Fixture, b: Fixture, differ: Differ, exact: bool) -> Iterator[Section]:
    earlier: tuple[list[Json], list[Json]] = [], []
    for step, (old, new) in enumerate(zip_longest(a.exchanges, b.exchanges), start=1):
        if old is None or new is None:
            counts = Change(("steps",), len(a.exchanges), len(b.exchanges))
            yield Section(step, "request", "sent", [counts])
            return
        before, after = (e.payload() if exact else e.request() for e in (old, new))
        asked = messages_of(before), messages_of(after)
        if all(then and now[: len(then)] == then for now, then in zip(asked, earlier, strict=True)):
            # Both only add to what was compared a step ago, so that part need not differ again.
            before["messages"] = earlier[1] + asked[0][len(earlier[0]) :]
        earlier = asked
        changes = list(differ.changes(before, after))
        if exact and not changes:
            changes = _body_changes(old.request_body, new.request_body, differ, exact)
        from_tools = step > 1 and all(_is_tool_result(change) for change in changes)
        yield Section(step, "request", "tool" if from_tools else "sent", changes)
        yield Section(step, "response", "model", _response_changes(old, new, differ, exact))
        yield Section(step, "results", "tool", list(_result_changes(a, b, old, new, differ)))


def _is_tool_result(change: Change) -> bool:
    return change.note.startswith("result of") and change.path[-1] == "content"


def _response_changes(old: Exchange, new: Exchange, differ: Differ, exact: bool) -> list[Change]:
    def ending(exchange: Exchange) -> Json:
        return {
            "status": exchange.entry.status,
            "broke": exchange.entry.error and exchange.entry.error.type,
        }

    changes = list(differ.changes(ending(old), ending(new)))
    if not (exact or (old.is_chat and new.is_chat)):
        return changes + list(differ.changes(old.reply().merged(), new.reply().merged()))
    return changes + _body_changes(old.response_body, new.response_body, differ, exact)


def _result_changes(
    a: Fixture, b: Fixture, old: Exchange, new: Exchange, differ: Differ
) -> Iterator[Change]:
    for before, after in zip(a.results(old), b.results(new), strict=False):
        note = f"result of {after.name}"
        yield from differ.changes(before.content, after.content, ("results", after.index), note)


def _body_changes(old: bytes, new: bytes, differ: Differ, exact: bool) -> list[Change]:
    if old == new:
        return []
    before, after = _value(old, exact), _value(new, exact)
    changes = list(differ.changes(before, after))
    if exact and not changes and before == after:
        return [Change((), old.decode(errors="replace"), new.decode(errors="replace"), "bytes")]
    return changes


def _value(body: bytes, exact: bool) -> Any:
    try:
        values = jsonio.decode_all(body)
    except ValueError:
        return body.decode(errors="replace")
    is_reply = all(isinstance(value, dict) and value.keys() & {"done", "error"} for value in values)
    if len(values) > 1 and is_reply and not exact:
        return Reply.parse(body).merged()
    return values[0] if len(values) == 1 else values


def _read(file: Path) -> bytes:
    try:
        data = jsonio.read(file)
        if not jsonio.decode_all(data):
            raise ValueError("it is empty")
    except ValueError as error:
        raise FixtureError(
            f"{jsonio.unreadable(file, error)} Give two fixtures or two JSON files."
        ) from None
    return data


def is_equivalent(a: Fixture, b: Fixture) -> bool:
    """Whether `a` can stand for `b`: `diff` finds nothing, and they replay alike."""

    as_sent = Differ([*CALL_IDS, *endpoints.CALL_IDS])

    def replayed(fixture: Fixture) -> object:
        manifest = fixture.manifest
        return (
            manifest.outcome,
            [(run.outcome, run.decisions, run.remote_tools, run.format) for run in manifest.runs],
            [(entry.path, entry.run, entry.nested) for entry in manifest.exchanges],
            # `diff` reads these as conversations, but replay matches them as they were sent.
            [as_sent.without_ignored(e.payload()) for e in fixture.exchanges if not e.is_chat],
            [(call.status, call.content, call.refused) for call in manifest.calls],
            [(lookup.path, lookup.request) for lookup in manifest.lookups],
        )

    calls = zip(a.manifest.calls, b.manifest.calls, strict=False)
    is_same_kind = all(old.writes in (None, new.writes) for old, new in calls)
    # A resume finds its fixture by the id of the pause, which is new in every run.
    ends_in_pause = any(run.paused for run in b.manifest.runs[-1:])
    return replayed(a) == replayed(b) and is_same_kind and not (ends_in_pause or compare(a, b))
