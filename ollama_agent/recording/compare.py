"""Say where two runs first differ, and whose doing that was."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import FixtureError
from ..payloads.load import STDIN, Payload, load_payload
from ..quirks.recovery import served_calls
from ..results import Json
from ..wire.messages import messages_of
from . import lone
from .jsondiff import ABSENT, NOISE, Change, Differ, Rules, as_rules
from .manifest import CallRecord
from .store import Exchange, Fixture, load

Cause = Literal["sent", "tool", "model", "ending", "file"]
VERDICTS: dict[Cause, str] = {
    "sent": "the request changed",
    "tool": "a tool's result changed",
    "model": "the model answered differently",
    "ending": "the run ended differently",
    "file": "the files differ",
}
TOKEN_COUNTS = ("prompt_eval_count", "eval_count")


class Section(NamedTuple):
    """The changes in one part of a step."""

    step: int
    part: Literal["request", "response", "results", "ending", "file"]
    cause: Cause
    changes: list[Change]


def compare_paths(a: Path, b: Path, exact: bool = False, ignore: Rules = ()) -> list[Section]:
    """Compare two fixtures, or two payloads."""
    if are_folders(a, b):
        return compare(load(a), load(b), exact, ignore)
    old, new = (load_payload(path, any_json=True) for path in (a, b))
    return compare_payloads(old, new, exact, ignore)


def are_folders(a: Path, b: Path) -> bool:
    """Whether both are folders. If they are not two of a kind, this raises."""
    if absent := next((path for path in (a, b) if path != STDIN and not path.exists()), None):
        raise FixtureError(f"There is no fixture or file at {absent}. Check the path.")
    if a == b == STDIN:
        raise FixtureError("Standard input can be only one of the two. Give a file for the other.")
    if a.is_dir() != b.is_dir():
        example = (a if a.is_dir() else b) / "001.request.json"
        raise FixtureError(
            f"Cannot compare a folder with a file. Give one file, such as {example}."
        )
    return a.is_dir()


def compare_payloads(
    a: Payload, b: Payload, exact: bool = False, ignore: Rules = ()
) -> list[Section]:
    """Compare two requests, two responses, or any two JSON values."""
    differ = _differ(exact, ignore)
    if exact:
        changes = _exact_changes(a.body, b.body, differ)
    else:
        changes = _without_lone_counts(differ.changes(lone.as_chat(a), lone.as_chat(b)))
        changes = _without_counts(changes) or changes
    return [Section(0, "file", "file", changes)] if changes else []


def compare(a: Fixture, b: Fixture, exact: bool = False, ignore: Rules = ()) -> list[Section]:
    """Each request repeats the conversation, so a change is listed only where it first appears.

    Token counts are listed only while no other change, even an ignored one, explains them.
    """
    rules, sections = as_rules(ignore), []
    seen: set[tuple[object, str, str]] = set()
    is_explained = False
    for section in _sections(a, b, _differ(exact, rules), exact):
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
    """All the calls that the model made in each, unless they are the same."""
    old, new = _calls(a), _calls(b)
    return Change(("calls",), old, new) if any(Differ(ignore).changes(old, new)) else None


def verdict(sections: list[Section]) -> str:
    """One sentence on the first difference."""
    if not sections:
        return "No differences."
    first = sections[0]
    if first.cause == "file":
        return "The files differ."
    return f"First difference at step {first.step}: {VERDICTS[first.cause]}."


def as_json(sections: list[Section]) -> Json:
    """What `diff --json` prints."""
    return {
        "same": not sections,
        "verdict": verdict(sections),
        "changes": [
            {"step": section.step, "part": section.part, "cause": section.cause} | change.as_json()
            for section in sections
            for change in section.changes
        ],
    }


def _differ(exact: bool, ignore: Rules) -> Differ:
    return Differ(ignore, key_order=True) if exact else Differ([*NOISE, *as_rules(ignore)])


def _echo_key(section: Section, change: Change) -> tuple[object, str, str]:
    """What is said moves from a reply or a result into the messages. A setting stays in place."""
    is_setting = section.part == "request" and change.path[:1] != ("messages",)
    return is_setting and change.path, repr(change.old), repr(change.new)


def _without_counts(changes: list[Change]) -> list[Change]:
    return [each for each in changes if not (len(each.path) == 1 and each.path[0] in TOKEN_COUNTS)]


def _without_lone_counts(changes: Iterable[Change]) -> list[Change]:
    """A `/v1` stream has token counts only if the request asks for them."""
    return [c for c in changes if ABSENT not in (c.old, c.new) or _without_counts([c])]


def _differs(a: Fixture, b: Fixture, step: int) -> bool:
    """Whether a step has a change that only the user's rules hide."""
    differ, old, new = _differ(False, ()), a.step(step), b.step(step)
    replies = _response_changes(old, new, differ, exact=False)
    return bool(_without_counts(replies)) or any(differ.changes(old.request(), new.request()))


def _sections(a: Fixture, b: Fixture, differ: Differ, exact: bool) -> Iterator[Section]:
    resumed = _result_changes(a.resumed_calls(), b.resumed_calls(), True, differ)
    yield Section(1, "results", "tool", resumed)
    earlier: tuple[list[Json], list[Json]] = [], []
    for step, (old, new) in enumerate(zip_longest(a.exchanges, b.exchanges), start=1):
        if old is None or new is None:
            counts = Change(("steps",), len(a.exchanges), len(b.exchanges))
            yield Section(step, "request", "sent", [counts])
            return
        before, after = (each.payload() if exact else each.request() for each in (old, new))
        asked = messages_of(before), messages_of(after)
        if all(then and now[: len(then)] == then for now, then in zip(asked, earlier, strict=True)):
            # Both only add to what was compared a step ago, so that part need not differ again.
            before["messages"] = earlier[1] + asked[0][len(earlier[0]) :]
        earlier = asked
        changes = list(differ.changes(before, after))
        if exact and not changes:
            changes = _exact_changes(old.request_body, new.request_body, differ)
        from_tools = step > 1 and all(_is_tool_result(change, after) for change in changes)
        yield Section(step, "request", "tool" if from_tools else "sent", changes)
        yield Section(step, "response", "model", _response_changes(old, new, differ, exact))
        by_agents = old.entry.run is not None and new.entry.run is not None
        results = _result_changes(a.results(old), b.results(new), by_agents, differ)
        yield Section(step, "results", "tool", results)
    if a.manifest.runs and b.manifest.runs:
        endings = list(differ.changes(_ending(a), _ending(b)))
        yield Section(max(1, len(b.exchanges)), "ending", "ending", endings)


def _is_tool_result(change: Change, request: Json) -> bool:
    match change.path:
        case ("messages", int(at), "content"):
            return bool(request["messages"][at].get("role") == "tool")
    return False


def _ending(fixture: Fixture) -> Json:
    runs = fixture.manifest.runs
    return {"outcome": runs[-1].outcome, "pauses": sum(bool(run.paused) for run in runs)}


def _response_changes(old: Exchange, new: Exchange, differ: Differ, exact: bool) -> list[Change]:
    def ending(exchange: Exchange) -> Json:
        entry = exchange.entry
        return {"status": entry.status, "failure": entry.error and entry.error.type}

    changes = list(differ.changes(ending(old), ending(new)))
    if exact:
        return changes + _exact_changes(old.response_body, new.response_body, differ)
    if old.response_body == new.response_body:
        return changes
    if old.is_chat and new.is_chat:
        bodies = lone.merged(old.response_body), lone.merged(new.response_body)
        return changes + list(differ.changes(*bodies))
    replies = old.reply().merged(), new.reply().merged()
    return changes + _without_lone_counts(differ.changes(*replies))


def _result_changes(
    old: list[CallRecord], new: list[CallRecord], by_agents: bool, differ: Differ
) -> list[Change]:
    """Of another client's calls, only the results that it sent on are known."""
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


def _exact_changes(old: bytes, new: bytes, differ: Differ) -> list[Change]:
    if old == new:
        return []
    before, after = lone.parsed(old), lone.parsed(new)
    changes = list(differ.changes(before, after))
    if not changes and before == after:
        return [Change((), old.decode(errors="replace"), new.decode(errors="replace"), "bytes")]
    return changes


def _calls(fixture: Fixture) -> list[Json]:
    made: list[Json] = []
    for exchange in fixture.exchanges:
        calls = dict(enumerate(served_calls(exchange.reply())))
        calls |= {each.index: each.as_call() for each in exchange.entry.calls if each.recovered}
        made += [{"name": call.name, "arguments": call.arguments} for call in calls.values()]
    return made
