"""Say where two runs first differ, and whose doing that was."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from .._util.jsonio import fields
from ..results import Json
from ..wire import messages as wire
from ..wire.messages import messages_of
from .endpoints import merge_body, parse_body
from .fixture import Fixture, Step
from .jsondiff import ABSENT, TOKEN_COUNTS, Change, Differ, Rules, as_rules
from .manifest import CallRecord

Cause = Literal["sent", "tool", "model", "ending", "file"]
VERDICTS: dict[Cause, str] = {
    "sent": "the request changed",
    "tool": "a tool's result changed",
    "model": "the model answered differently",
    "ending": "the run ended differently",
    "file": "the files differ",
}


class Section(NamedTuple):
    """The changes in one part of a step."""

    step: int
    part: Literal["request", "response", "results", "ending", "file"]
    cause: Cause
    changes: list[Change]


def compare(a: Fixture, b: Fixture, exact: bool = False, ignore: Rules = ()) -> list[Section]:
    """Compare two fixtures step by step.

    Each request repeats the conversation, so a change is listed only where it first appears.
    Token counts are listed only while no other change, even an ignored one, explains them.
    """
    rules, sections = as_rules(ignore), []
    seen: set[tuple[object, str, str]] = set()
    is_explained = False
    for section in _sections(a, b, Differ(rules, "exact" if exact else "diff"), exact):
        changes = section.changes
        keys = [_echo_key(section, change) for change in changes]
        if section.part == "request":
            changes = [each for each, key in zip(changes, keys, strict=True) if key not in seen]
        seen.update(keys)
        if changes and not exact:
            others = _without_counts(changes) if section.part == "response" else changes
            is_explained = is_explained or bool(others or (rules and _differs(a, b, section.step)))
            changes = others if is_explained else changes
        if changes:
            sections.append(section._replace(changes=changes))
    return sections


def changed_calls(a: Fixture, b: Fixture, ignore: Rules = ()) -> Change | None:
    """Return all the calls that the model made in each, unless they are the same."""
    old, new = _calls(a), _calls(b)
    return Change(("calls",), old, new) if any(Differ(ignore).changes(old, new)) else None


def verdict(sections: list[Section]) -> str:
    """Write one sentence on the first difference."""
    if not sections:
        return "No differences."
    first = sections[0]
    if first.cause == "file":
        return "The files differ."
    return f"First difference at step {first.step}: {VERDICTS[first.cause]}."


def compare_values(old: Any, new: Any, ignore: Rules = ()) -> list[Change]:
    """Compare two lone requests or responses, or any two JSON values."""
    changes = Differ(ignore, "diff").changes(_with_misplaced(old), _with_misplaced(new))
    kept = _without_lone_counts(changes)
    return _without_counts(kept) or kept


def _with_misplaced(request: Any) -> Any:
    """Mark each result whose id names another call than its position does. Ids are ignored."""
    for message, results in wire.rounds(messages_of(fields(request))):
        paired = wire.by_call(wire.objects(message.get("tool_calls")), results)
        for position, (at, result) in enumerate(paired.items()):
            if at != position:
                result["answers"] = f"tool_calls[{at}]"
    return request


def _echo_key(section: Section, change: Change) -> tuple[object, str, str]:
    """Return what a change is known by when a later request repeats it.

    A reply or a result moves into the messages, so only a setting is known by its path too.
    """
    is_setting = section.part == "request" and change.path[:1] != ("messages",)
    return is_setting and change.path, repr(change.old), repr(change.new)


def _without_counts(changes: list[Change]) -> list[Change]:
    return [each for each in changes if not (len(each.path) == 1 and each.path[0] in TOKEN_COUNTS)]


def _without_lone_counts(changes: Iterable[Change]) -> list[Change]:
    """Drop a token count that only one side has: a `/v1` stream has them only on request."""
    return [c for c in changes if ABSENT not in (c.old, c.new) or _without_counts([c])]


def _differs(a: Fixture, b: Fixture, step: int) -> bool:
    """Whether a step has a change that only the user's rules hide."""
    differ, old, new = Differ(profile="diff"), a.step(step), b.step(step)
    replies = _response_changes(old, new, differ, exact=False)
    return bool(_without_counts(replies)) or any(differ.changes(old.request(), new.request()))


def _sections(a: Fixture, b: Fixture, differ: Differ, exact: bool) -> Iterator[Section]:
    resumed = _result_changes(a.resumed_calls, b.resumed_calls, True, differ)
    yield Section(1, "results", "tool", resumed)
    earlier: tuple[list[Json], list[Json]] = [], []
    for step, (old, new) in enumerate(zip_longest(a.steps, b.steps), start=1):
        if old is None or new is None:
            counts = Change(("steps",), len(a.steps), len(b.steps))
            yield Section(step, "request", "sent", [counts])
            return
        before, after = (
            each.payload() if exact else _with_misplaced(each.request()) for each in (old, new)
        )
        asked = messages_of(before), messages_of(after)
        if all(then and now[: len(then)] == then for now, then in zip(asked, earlier, strict=True)):
            # Both only add to what was compared a step ago, so that part need not differ again.
            before["messages"] = earlier[1] + asked[0][len(earlier[0]) :]
        earlier = asked
        changes = list(differ.changes(before, after))
        if exact and not changes:
            changes = exact_changes(old.request_body, new.request_body, differ)
        from_tools = step > 1 and all(_is_tool_result(change, after) for change in changes)
        yield Section(step, "request", "tool" if from_tools else "sent", changes)
        yield Section(step, "response", "model", _response_changes(old, new, differ, exact))
        by_agents = bool(old.part and new.part)
        results = _result_changes(old.results, new.results, by_agents, differ)
        yield Section(step, "results", "tool", results)
    if a.parts and b.parts:
        endings = list(differ.changes(_ending(a), _ending(b)))
        yield Section(max(1, len(b.steps)), "ending", "ending", endings)


def _is_tool_result(change: Change, request: Json) -> bool:
    match change.path:
        case ("messages", int(at), "content"):
            return bool(request["messages"][at].get("role") == "tool")
    return False


def _ending(fixture: Fixture) -> Json:
    runs = [part.record for part in fixture.parts]
    return {"outcome": runs[-1].outcome, "pauses": sum(bool(run.paused) for run in runs)}


def _response_changes(old: Step, new: Step, differ: Differ, exact: bool) -> list[Change]:
    def ending(step: Step) -> Json:
        entry = step.entry
        return {"status": entry.status, "failure": entry.error and entry.error.type}

    changes = list(differ.changes(ending(old), ending(new)))
    if exact:
        return changes + exact_changes(old.response_body, new.response_body, differ)
    if old.response_body == new.response_body:
        return changes
    if old.is_chat and new.is_chat:
        whole = merge_body(old.response_body), merge_body(new.response_body)
        return changes + list(differ.changes(*whole))
    replies = old.reply.merged(), new.reply.merged()
    return changes + _without_lone_counts(differ.changes(*replies))


def _result_changes(
    old: list[CallRecord], new: list[CallRecord], by_agents: bool, differ: Differ
) -> list[Change]:
    """Compare the outcomes of calls. Of another client's, only the results it sent are known."""
    changes: list[Change] = []
    olds, news = ({record.index: record for record in side} for side in (old, new))
    for index, record in sorted((olds | news).items()):
        before, after = olds.get(index), news.get(index)
        path, note = ("results", index), f"result of {record.name}"
        if before and after:
            if by_agents:
                changes += differ.changes(before.status, after.status, (*path, "status"), note)
            if before.writes is not None and after.writes is not None:
                changes += differ.changes(before.writes, after.writes, (*path, "writes"), note)
            changes += differ.changes(before.content, after.content, path, note)
        elif by_agents:
            result = {"status": record.status, "content": record.content}
            was, now = (result, ABSENT) if before else (ABSENT, result)
            changes += differ.changes(was, now, path, note)
    return changes


def exact_changes(old: bytes, new: bytes, differ: Differ) -> list[Change]:
    if old == new:
        return []
    before, after = parse_body(old), parse_body(new)
    changes = list(differ.changes(before, after))
    if not changes and before == after:
        return [Change((), old.decode(errors="replace"), new.decode(errors="replace"), "bytes")]
    return changes


def _calls(fixture: Fixture) -> list[Json]:
    made = (call for step in fixture.steps for call in step.reading.calls)
    return [{"name": call.name, "arguments": call.arguments} for call in made]
