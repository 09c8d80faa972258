"""Say where two runs first differ, and whose doing that was."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from .. import findings
from .._util.text import one_line
from ..calling.modes import mode_name, offered_tools
from ..calling.protocol import ParsedReply
from ..calling.text_calls import as_object
from ..findings import Exchange, Finding
from ..formats import endpoints
from ..formats.endpoints import CHAT, merge_body, parse_body
from ..recording.fixture import Fixture, Step
from ..recording.manifest import CallRecord
from ..recording.rules import Rule, Rules, as_rules
from ..recording.substitute import with_values
from ..results import Json
from ..wire import messages as wire
from ..wire.messages import messages_of
from .change import ABSENT, Change
from .jsondiff import TOKEN_COUNTS, Differ, Place

Cause = Literal["mode", "sent", "tool", "model", "loop", "ending", "file"]
VERDICTS: dict[Cause, str] = {
    "mode": "the tools are called in another mode",
    "sent": "the request changed",
    "tool": "a tool's result changed",
    "model": "the model answered differently",
    "loop": "the agent made something else of the reply",
    "ending": "the run ended differently",
    "file": "the files differ",
}
_PLAIN = Differ(profile="diff")
_RAW = Differ(profile="raw")


class Section(NamedTuple):
    """The changes in one part of a step."""

    step: int
    part: Literal["calling", "request", "response", "calls", "results", "ending", "file"]
    cause: Cause
    changes: list[Change]
    under: str = ""
    """For a step that a tool sent, which call that was."""
    pair: "StepPair" = (None, None)


StepPair = tuple[Step | None, Step | None]
Side = Literal["old", "new"]


class Request(NamedTuple):
    """A request's own fields, and the endpoint that it goes to."""

    path: str
    payload: Json

    def as_read(self) -> Json:
        """Return what Ollama reads of it, in the shape of `/api/chat`."""
        chat = endpoints.as_chat_request(*self)
        ignored = endpoints.ignored_fields(*self) if chat is self.payload else {}
        read = {name: value for name, value in chat.items() if name not in ignored}
        if isinstance(messages := read.get("messages"), list):
            read["messages"] = list(map(_with_content, messages))
        if read.get("tools") == []:
            del read["tools"]
        return _with_misplaced(read)


def compare(a: Fixture, b: Fixture, exact: bool = False, ignore: Rules = ()) -> list[Section]:
    """Compare two fixtures step by step.

    Each request repeats the conversation, so a change is listed only where it first appears.
    Token counts are listed only while no other change, even an ignored one, explains them.
    """
    rules = as_rules(ignore)
    sections = list[Section]()
    is_explained = False
    if not exact:
        is_explained = any(b.substitutes.get(k, v) != v for k, v in a.substitutes.items())
        rules = [*rules, *shared_rules(a, b)]
        a = with_values(a, b.substitutes)
    seen: set[tuple[object, str, str]] = set()
    for section in _sections(a, b, Differ(rules, "exact" if exact else "diff"), exact):
        changes = section.changes
        keys = [_echo_key(section, change) for change in changes]
        if section.part == "request":
            changes = [each for each, key in zip(changes, keys, strict=True) if key not in seen]
        elif section.part == "ending" and sections:  # Those explain which error it was.
            changes = [each for each in changes if each.path != ("error",)]
        seen.update(keys)
        if changes and not exact:
            others = _without_counts(changes) if section.part == "response" else changes
            is_explained = is_explained or bool(others or (rules and _differs(*section.pair)))
            changes = others if is_explained else changes
        if changes:
            sections.append(section._replace(changes=changes))
    return sections


def shared_rules(a: Fixture, b: Fixture) -> list[Rule]:
    """Return the rules that both keep. A new rule must not hide the change that it came with."""
    return [rule for rule in a.rules if rule in b.rules]


def changed_calls(a: Fixture, b: Fixture, ignore: Rules = ()) -> Change | None:
    """Return all the calls that the model made in each, unless they are the same."""
    old, new = _calls(with_values(a, b.substitutes)), _calls(b)
    differ = Differ([*as_rules(ignore), *shared_rules(a, b)])
    return Change(("calls",), old, new) if any(differ.changes(old, new)) else None


def verdict(sections: list[Section]) -> str:
    """Write one sentence on the first difference."""
    if not sections:
        return "No differences."
    first = sections[0]
    if first.cause == "file":
        return "The files differ."
    if first.cause == "mode":
        mode, *others = first.changes
        differing = {change.path[0] for change in others}
        calls = "differ" if "calls" in differing else "are the same"
        answer = "differs" if "answer" in differing else "is the same"
        return (
            f"The calling modes differ: {mode.old} and {mode.new}. "
            f"The calls {calls}, and the answer {answer}."
        )
    return f"First difference at step {first.step}{first.under}: {VERDICTS[first.cause]}."


def compare_values(old: Any, new: Any, ignore: Rules = ()) -> list[Change]:
    """Compare two lone responses, or any two JSON values."""
    changes = _without_lone_counts(Differ(ignore, "diff").changes(old, new))
    return _without_counts(changes) or changes


def request_changes(
    old: Request, new: Request, differ: Differ, same: tuple[int, int] = (0, 0)
) -> list[Change]:
    """Compare what Ollama reads of two requests, and then all else that they hold.

    `same` counts the messages of each that have been compared before.
    """
    before = old.as_read()
    after = new.as_read()
    hides_all = old.path == new.path != CHAT and _converts_alike(before, after, differ)
    if all(same):
        before["messages"] = after["messages"][: same[1]] + before["messages"][same[0] :]
    changes = list(differ.changes(before, after))
    ignored = [
        {
            name: value
            for name, value in endpoints.ignored_fields(*side).items()
            if side.path == CHAT or not endpoints.is_unset(name, value)
        }
        for side in (old, new)
    ]
    for name in ignored[0] | ignored[1]:
        values = [side.get(name, ABSENT) for side in ignored]
        note = f"Ollama ignores it on {(new if name in ignored[1] else old).path}"
        changes += differ.changes(values[0], values[1], (name,), Place(note))
    if hides_all:
        unread = endpoints.ignored_fields(old.path, old.payload | new.payload)
        raw = raw_changes(old.payload, new.payload, differ)
        changes += [change for change in raw if change.path[0] not in unread]
    return changes


def _converts_alike(old: Json, new: Json, differ: Differ) -> bool:
    """Whether two converted bodies agree. The user's paths do not fit the raw ones, so count."""
    return not _without_counts(list(Differ(differ.patterns, "diff").changes(old, new)))


def raw_changes(old: Any, new: Any, differ: Differ) -> Iterator[Change]:
    """Yield the changes between two bodies of one endpoint, which converting them may hide."""
    for change in differ.changes(old, new):
        sides = change.old, change.new
        is_null = all(side is None or side is ABSENT for side in sides)
        is_respelled = change.path[-1:] == ("arguments",) and {str} == set(map(type, sides))
        if is_respelled:
            is_respelled = as_object(change.old) == as_object(change.new)
        if not (is_null or is_respelled or _RAW.covers(change.path)):
            yield change


def _with_content(message: Any) -> Any:
    """Return a copy of a message, with the empty `content` that Ollama takes an absent one for."""
    if not isinstance(message, dict):
        return message
    return message | {"content": ""} if message.get("content") is None else message.copy()


def _with_misplaced(request: Json) -> Json:
    """Mark each result whose id names another call than its position does. Ids are ignored."""
    for message, results in wire.rounds(messages_of(request)):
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


def _differs(old: Step | None, new: Step | None) -> bool:
    """Whether a step has a change that only the user's rules hide."""
    if not (old and new):
        return False
    replies = _response_changes(old, new, _PLAIN, exact=False)
    return bool(_without_counts(replies)) or any(_PLAIN.changes(old.request(), new.request()))


def step_pairs(old: list[Step], new: list[Step]) -> Iterator[tuple[StepPair, bool]]:
    """Yield the steps that stand for each other, each followed by those that its calls sent.

    A pair with such steps comes again after them, with True, since its results come from them.
    """
    for pair in zip_longest(old, new):
        yield pair, False
        sent = list(_sent_by_calls(*pair))
        for _, *inner in sent:
            yield from step_pairs(*inner)
        if sent:
            yield pair, True


def outer_steps(fixture: Fixture) -> list[Step]:
    """Return the steps that no call in the fixture's own steps has sent."""
    return [step for step in fixture.steps if not (step.caller and step.caller.step)]


def _sent_by_calls(*steps: Step | None) -> Iterator[tuple[int, list[Step], list[Step]]]:
    """Yield each position where a call of either step sent any, with the steps of both."""
    old, new = (step.fixture.calls_with_steps(step.number) if step else {} for step in steps)
    return ((at, old.get(at, []), new.get(at, [])) for at in sorted(old | new))


def _sections(a: Fixture, b: Fixture, differ: Differ, exact: bool) -> Iterator[Section]:
    if not exact:
        yield Section(1, "calling", "mode", _mode_changes(a, b, differ))
    yield Section(1, "calls", "loop", _call_changes(a.resumed_calls, b.resumed_calls, differ))
    resumed = _result_changes(a.resumed_calls, b.resumed_calls, True, differ)
    yield Section(1, "results", "tool", resumed)
    old, new = outer_steps(a), outer_steps(b)
    yield from _step_sections(old, new, differ, exact)
    if len(old) == len(new) and a.outer_parts and b.outer_parts:
        endings = list(differ.changes(_ending(a), _ending(b)))
        if (then := a.outer_parts[-1].record.error) and (now := b.outer_parts[-1].record.error):
            endings += differ.changes(then.type, now.type, ("error",))
        pair = (old[-1], new[-1]) if new else (None, None)
        yield Section(new[-1].number if new else 1, "ending", "ending", endings, pair=pair)


def _mode_changes(a: Fixture, b: Fixture, differ: Differ) -> list[Change]:
    """If two runs call tools in different modes, return that, and how their outcomes differ."""
    if not (a.chats and b.chats):
        return []
    requests = [each.chats[0].request() for each in (a, b)]
    old, new = map(mode_name, requests)
    if old == new or not all(map(offered_tools, requests)):
        return []
    then, now = ({"calls": _calls_made(each), "answer": _answer(each)} for each in (a, b))
    return [Change(("calling",), old, new), *differ.changes(then, now)]


def _calls_made(fixture: Fixture) -> list[Json]:
    made = (record for step in fixture.chats for record in step.results)
    return [{"name": record.name, "arguments": record.arguments} for record in made]


def _answer(fixture: Fixture) -> str:
    last = fixture.chats[-1]
    return "".join(record.content for record in last.results) or last.reading.text


def one_sided(a: Sequence[Exchange], b: Sequence[Exchange]) -> list[tuple[Side, Finding]]:
    """Return the findings that only one of two recordings has, each with its side."""
    old: list[tuple[Side, Finding]] = [("old", finding) for finding in findings.only_in(a, b)]
    return old + [("new", finding) for finding in findings.only_in(b, a)]


def exchanges_of(fixture: Fixture) -> list[Exchange]:
    """Return a fixture's steps as the rules for findings read them."""
    return [step.exchange() for step in fixture.steps]


def _step_sections(
    olds: list[Step], news: list[Step], differ: Differ, exact: bool, under: str = ""
) -> Iterator[Section]:
    """Compare the steps that the program sent, or those that one call sent."""
    earlier: list[list[Json]] = [[], []]
    for old, new in zip_longest(olds, news):
        section = partial(Section, (new or old).number, under=under, pair=(old, new))
        if old is None or new is None:
            yield section("request", "sent", [Change(("steps",), len(olds), len(news))])
            return
        before, after = (Request(each.entry.path, each.payload()) for each in (old, new))
        asked = [messages_of(endpoints.as_chat_request(*each)) for each in (before, after)]
        # If both only add to what was compared a step ago, that part need not differ again.
        adds = all(now[: len(then)] == then for now, then in zip(asked, earlier, strict=True))
        same = (len(earlier[0]), len(earlier[1])) if adds else (0, 0)
        if exact:
            changes = exact_changes(old.request_body, new.request_body, differ)
        else:
            changes = request_changes(before, after, differ, same)
            # A marker looks like the same text that a request may hold by itself.
            changes = changes or list(differ.changes(old.secrets, new.secrets, ("secrets",)))
        earlier = asked
        from_tools = new is not news[0] and all(_is_tool_result(c, asked[1]) for c in changes)
        yield section("request", "tool" if from_tools else "sent", changes)
        yield section("response", "model", _response_changes(old, new, differ, exact))
        if by_agents := bool(old.part and new.part):
            yield section("calls", "loop", _decision_changes(old, new, differ))
        for at, *inner in _sent_by_calls(old, new):
            name = "".join(one_line(call.name, 80) for call in new.reading.calls[at : at + 1])
            where = f", inside {name or 'a call'} of step {new.number}"
            yield from _step_sections(inner[0], inner[1], differ, exact, where)
        results = _result_changes(old.results, new.results, by_agents, differ)
        yield section("results", "tool", results)


def _is_tool_result(change: Change, messages: list[Json]) -> bool:
    match change.path:
        case ("messages", int(at), "content") if at < len(messages):
            return messages[at].get("role") == "tool"
    return False


def _ending(fixture: Fixture) -> Json:
    runs = [part.record for part in fixture.outer_parts]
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
    is_whole = old.entry.path == new.entry.path and not (old.streamed or new.streamed)
    if is_whole and _converts_alike(*replies, differ):
        bodies = parse_body(old.response_body), parse_body(new.response_body)
        changes += raw_changes(*bodies, differ)
    return changes + _without_lone_counts(differ.changes(*replies))


def _decision_changes(old: Step, new: Step, differ: Differ) -> list[Change]:
    """Compare what two runs made of their replies, unless the replies explain a difference."""
    then = described(old.reading)
    now = described(new.reading)
    changes: list[Change] = []
    if then != now and old.entry.reading and new.entry.reading:
        replies = _response_changes(old, new, _PLAIN, exact=False)
        if not any(change.path[:1] == ("message",) for change in replies):
            changes += differ.changes(then, now, ("reading",))
    if not any(differ.changes(then["calls"], now["calls"])):
        changes += _call_changes(old.results, new.results, differ)
    return changes


def described(reading: ParsedReply) -> Json:
    """Return how a reply was read, less the ids of its calls."""
    calls = [{"name": call.name, "arguments": call.proposed} for call in reading.calls]
    return {"text": reading.text, "calls": calls, "is_malformed": reading.is_malformed}


def _call_changes(old: list[CallRecord], new: list[CallRecord], differ: Differ) -> list[Change]:
    """Compare the arguments that each tool really got, and whether the loop let its call pass."""
    changes: list[Change] = []
    for before, after in zip(old, new, strict=False):
        then, now = (
            r.model_dump(include={"name", "arguments", "refused"}) for r in (before, after)
        )
        changes += differ.changes(then, now, place=Place(f"call to {after.name}"))
    return changes


def _result_changes(
    old: list[CallRecord], new: list[CallRecord], by_agents: bool, differ: Differ
) -> list[Change]:
    """Compare the outcomes of calls. Of another client's, only the results it sent are known."""
    changes: list[Change] = []
    olds, news = ({record.index: record for record in side} for side in (old, new))
    for index, record in sorted((olds | news).items()):
        before = olds.get(index)
        after = news.get(index)
        path = "results", index
        place = Place.of_result(record.name)
        if before and after:
            if by_agents:
                changes += differ.changes(before.status, after.status, (*path, "status"), place)
            if before.writes is not None and after.writes is not None:
                changes += differ.changes(before.writes, after.writes, (*path, "writes"), place)
            if by_agents and before.content == after.content:
                changes += differ.changes(before.is_json, after.is_json, (*path, "is_json"), place)
            changes += differ.changes(before.content, after.content, path, place)
        elif by_agents:
            result = {"status": record.status, "content": record.content}
            was, now = (result, ABSENT) if before else (ABSENT, result)
            changes += differ.changes(was, now, path, place)
    return changes


def exact_changes(old: bytes, new: bytes, differ: Differ) -> list[Change]:
    """Return how two bodies differ, where every byte counts."""
    if old == new:
        return []
    before = parse_body(old)
    after = parse_body(new)
    changes = list(differ.changes(before, after))
    if not changes and before == after:
        return [Change((), old.decode(errors="replace"), new.decode(errors="replace"), "bytes")]
    return changes


def _calls(fixture: Fixture) -> list[Json]:
    made = (call for step in fixture.steps for call in step.reading.calls)
    return [{"name": call.name, "arguments": call.arguments} for call in made]
