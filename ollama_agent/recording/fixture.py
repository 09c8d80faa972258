"""The one reading of a fixture, as turns and steps. Every command and the page see it this way.

For our own runs it reports what the loop recorded. It parses only the replies of other clients,
and those recorded before the loop noted how it read them. Another client's results show only in
its later requests, where they are paired with their calls by id.
"""

import base64
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

from .. import statuses
from .._util import jsonio
from ..calling import recovery
from ..calling.modes import read_recorded, result_in
from ..calling.protocol import Expected, ParsedReply
from ..calling.text_calls import as_object
from ..errors import FixtureError
from ..findings.exchange import CutResult, Exchange
from ..formats import endpoints
from ..results import Json
from ..tools.calls import CallState, append_round, identify
from ..wire import messages as wire
from ..wire.messages import Message, by_call, functions_of, messages_of, objects
from ..wire.reply import Reply
from ..writes.progress import WriteProgress
from .manifest import CallRecord, Ending, Entry, Manifest, RunRecord

_MOST_WAITING = 200
"""How many conversations may wait for their next request at once."""


class Bodies(NamedTuple):
    """What a numbered pair of files holds."""

    request: bytes = b"{}"
    response: bytes = b""
    streamed: bool = False


class Caller(NamedTuple):
    """A call, by its step and its position there. The step is 0 if the fixture lacks it."""

    step: int
    index: int  # type: ignore[assignment]


@dataclass(frozen=True, eq=False)
class Step:
    """One request with its response. `part` is None unless an agent of ours sent it."""

    number: int
    request_body: bytes
    response_body: bytes
    streamed: bool
    entry: Entry
    part: "Part | None" = field(repr=False)
    fixture: "Fixture" = field(repr=False)

    @property
    def is_finished(self) -> bool:
        return self.entry.status is not None

    @property
    def is_complete(self) -> bool:
        return not self.entry.error and self.reply.is_complete

    @property
    def is_chat(self) -> bool:
        """Whether it went to `/api/chat`, the only endpoint that agents and `Client` speak."""
        return self.entry.path == endpoints.CHAT

    @cached_property
    def caller(self) -> Caller | None:
        """The call that sent it, if a tool did."""
        if self.entry.called_by is None:
            return None
        run, step, index = self.entry.called_by
        return Caller(step or self.fixture.parts[run].paused_step, index)

    @property
    def secrets(self) -> list[str]:
        """The names of the secrets whose values its request held."""
        return sorted(self.fixture.secrets_by_file.get(f"{self.number:03}.request", ()))

    def payload(self) -> Json:
        """Return the request as it was sent."""
        return endpoints.decode_request(self.entry.path, self.request_body)

    def request(self) -> Json:
        """Return the request in the shape of `/api/chat`, whichever endpoint it went to."""
        return endpoints.as_chat_request(self.entry.path, self.payload())

    def exchange(self) -> Exchange:
        """Return the step as the rules for findings read it."""
        has_reply = self.is_finished and not self.entry.error
        reply = self.reply if has_reply else None
        is_ours = self.part is not None
        return Exchange(self.entry.path, self.payload(), reply, is_ours, self.cut_results)

    @property
    def cut_results(self) -> list[CutResult]:
        """The results of its calls of which the model got only a part."""
        turn = self.part.turn if self.part else None
        # A final tool's result is the answer, which no model reads.
        if turn is None or (turn.has_answer and self is turn.steps[-1]):
            return []
        cut = (record for record in self.results if record.sent != record.content)
        return [CutResult(record.name, len(record.content), record.limit) for record in cut]

    def playable(self) -> bytes:
        """Return the response as a server would send it: a reindented stream is lines again."""
        is_lines = endpoints.response_suffix(self.entry.path, self.streamed) == "ndjson"
        if is_lines and not self.entry.error:
            try:
                jsonio.decode(self.response_body.partition(b"\n")[0])
            except ValueError:
                with suppress(ValueError):
                    return jsonio.as_lines(jsonio.decode_all(self.response_body))
        return self.response_body

    @cached_property
    def reply(self) -> Reply:
        """The response in the shape of `/api/chat`, whichever endpoint it came from."""
        entry = self.entry
        reply = endpoints.read_reply(entry.path, self.playable(), entry.status or 0, self.streamed)
        if reply.last and entry.seconds and not (self.is_chat or entry.by_client):
            # `/v1` reports no durations.
            reply.last.setdefault("total_duration", round(entry.seconds * 1e9))
        return reply

    @cached_property
    def reading(self) -> ParsedReply:
        """The reply's text, thinking and calls, as the run took them."""
        reply, noted = self.reply, self.entry.reading
        served = ParsedReply(reply.text, reply.thinking, recovery.served_calls(reply))
        if noted:
            calls = [CallState(**call.model_dump()) for call in noted.calls or ()]
            return ParsedReply(
                served.text if noted.text is None else noted.text,
                served.thinking if noted.thinking is None else noted.thinking,
                served.calls if noted.calls is None else calls,
                is_malformed=noted.kind in ("malformed", "declined"),
            )
        if self.part is None:
            return served
        # A run that is interrupted here may not have read the reply, or recorded its calls.
        was_cut_short = self.part.record.outcome == "incomplete" and self is self.part.steps[-1]
        was_passed_over = self.part.record.settings and not was_cut_short
        has_content = reply.text.strip() or reply.calls or self.entry.calls
        if was_passed_over or not (has_content and self.is_complete):
            return served
        parsed = read_recorded(self.request(), reply)
        is_borne_out = not parsed.calls or self.entry.calls or was_cut_short
        return parsed if is_borne_out else recovery.parse(reply, Expected({}))

    @property
    def records(self) -> list[CallRecord]:
        """The outcomes of its calls, before any resume. Another client's are those it sent on."""
        if self.part or self.entry.calls:
            return self.entry.calls
        return self.fixture.paired_results.get(self.number, [])

    @property
    def results(self) -> list[CallRecord]:
        """The outcomes of its calls in their order, with those that came after a pause."""
        records = {record.index: record for record in self.records}
        paused = self.part
        parts = paused.turn.parts if paused else []
        for part in parts:
            if part.before is paused and any(r.status == "pending" for r in records.values()):
                records = records | {r.index: r for r in part.record.calls}
                paused = part
        return [records[index] for index in sorted(records)]

    def result_sent(self, index: int, count: int) -> tuple[int, str | None] | None:
        """Return where this request has one of the last reply's `count` results, and its text."""
        messages = messages_of(self.request())
        replies = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
        last = max(replies, default=len(messages))
        if last < len(messages) and messages[last].get("tool_calls"):
            at = last + 1 + index
        else:  # In JSON, each later call and its result are two more messages.
            later_calls = count - 1 - index
            at = last + 1 - 2 * later_calls
        if not 0 <= at < len(messages):
            return None
        return at, result_in(messages[at])


@dataclass(frozen=True, eq=False)
class Part:
    """One call of `run` or `resume`. `before` is the part whose pause it goes on from."""

    record: RunRecord
    turn: "Turn"
    before: "Part | None"
    steps: list[Step] = field(default_factory=list)

    @property
    def was_stopped(self) -> bool:
        """Whether it was interrupted in a chat or a test that went on to end well."""
        return self.record.outcome == "incomplete" and self.turn.fixture.outcome == "ok"

    @property
    def paused_step(self) -> int:
        """The number of the step whose calls it resumed, or 0."""
        earlier = self.before.steps_since_question if self.before else []
        return earlier[-1].number if earlier else 0

    @property
    def steps_since_question(self) -> list[Step]:
        """Its steps, after those of the parts that it goes on from."""
        earlier = self.before.steps_since_question if self.before else []
        return [*earlier, *self.steps]

    @property
    def messages(self) -> list[Json]:
        """The conversation as this part left it, if the manifest has that."""
        sent = messages_of(self.steps[-1].request()) if self.steps else []
        pieces = (sent[slice(*p)] if isinstance(p, tuple) else [p] for p in self.record.messages)
        return [message for piece in pieces for message in piece]


@dataclass(frozen=True, eq=False)
class Turn:
    """A question and all that it led to, through any pauses.

    The chats that no agent of ours sent are one turn, with one part that records no question.
    """

    fixture: "Fixture" = field(repr=False)
    parts: list[Part] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        """If a pause was resumed more than once, these lead to the last resume."""
        return self.parts[-1].steps_since_question

    @property
    def is_ours(self) -> bool:
        return bool(self.parts[0].record.question)

    @cached_property
    def asked(self) -> RunRecord:
        """The question, its whole history, and the settings that it was asked with."""
        if not self.is_ours:
            *history, question = messages_of(self.steps[0].request()) or [{}]
            return RunRecord(question=question, history=history)
        record = self.parts[0].record
        if not record.history_from:
            return record
        earlier, count = record.history_from
        history = self.fixture.parts[earlier].messages[:count] + record.history
        return record.model_copy(update={"history": history, "history_from": None})

    @property
    def prompt(self) -> str:
        return str(self.asked.question.get("content") or "")

    @property
    def images(self) -> list[bytes]:
        return list(map(base64.b64decode, self.asked.question.get("images") or ()))

    @property
    def format(self) -> Json | str | None:
        """The form that the answer had to take."""
        return cast(Json, jsonio.decode(self.asked.format)) if self.asked.format else None

    @property
    def outcome(self) -> Ending:
        return self.parts[-1].record.outcome

    @property
    def is_paused(self) -> bool:
        return bool(self.parts[-1].record.paused)

    @property
    def has_answer(self) -> bool:
        return self.outcome == "ok" and not self.is_paused

    @property
    def begins_at_pause(self) -> bool:
        """Whether it goes on from a pause that is not in this fixture."""
        return bool(self.parts[0].record.resumes)

    @property
    def resumed_calls(self) -> list[CallRecord]:
        """If it begins at a pause, the outcomes of the calls that waited there."""
        if not self.begins_at_pause:
            return []
        calls: dict[int, CallRecord] = {}
        for part in self.parts:
            calls |= {record.index: record for record in part.record.calls}
            if part.steps:
                break
        return [calls[index] for index in sorted(calls)]

    @property
    def results(self) -> list[CallRecord]:
        return [*self.resumed_calls, *(record for step in self.steps for record in step.results)]


class Fixture:
    """A recording. Without `bodies`, it has only what the manifest says."""

    def __init__(self, path: Path, manifest: Manifest, bodies: Sequence[Bodies] = ()) -> None:
        """Raise ValueError if the manifest refers to a run that it lacks."""
        self.path = path
        self.format = manifest.format
        self.outcome = manifest.outcome
        self.manifest = manifest
        self.lookups = manifest.lookups
        self.secrets = manifest.secrets
        self.substitutes = {each.name: each.value for each in manifest.substitutes}
        self.rules = [each.rule for each in manifest.ignore]
        self.parts = list(self._join_pauses(manifest.runs))
        self.steps: list[Step] = []
        for at, entry in enumerate(manifest.exchanges):
            if entry.run is not None and not 0 <= entry.run < len(self.parts):
                raise ValueError(f"there is no run {entry.run}")
            if entry.called_by and not 0 <= entry.called_by[0] < len(self.parts):
                raise ValueError(f"there is no run {entry.called_by[0]}")
            part = None if entry.run is None else self.parts[entry.run]
            step = Step(at + 1, *(bodies[at] if bodies else Bodies()), entry, part, self)
            self.steps.append(step)
            if part:
                part.steps.append(step)
        self.chats = [step for step in self.steps if step.is_chat and not step.entry.nested]
        """The steps to `/api/chat` that no tool sent."""
        self.outer_parts = [part for part in self.parts if not part.record.in_tool]
        self._sent_by: dict[Caller | None, list[Step]] = {}
        for step in self.steps:
            if step.caller and not 0 <= step.caller.step < step.number:
                raise ValueError(f"no call before step {step.number} has sent it")
            self._sent_by.setdefault(step.caller, []).append(step)

    @cached_property
    def secrets_by_file(self) -> dict[str, list[str]]:
        """The names of the secrets that each file held, by its name without the extension."""
        names: dict[str, list[str]] = {}
        for hidden in self.secrets:
            names.setdefault(hidden.file.rpartition(".")[0], []).append(hidden.name)
        return names

    def sent_by(self, caller: Caller | None) -> list[Step]:
        """Return the steps that a call sent itself, or with None, those that no call sent."""
        return self._sent_by.get(caller, [])

    def calls_with_steps(self, number: int) -> dict[int, list[Step]]:
        """Return by position what the calls of a step sent. Step 0 is before the fixture."""
        return self._callers.get(number, {})

    @cached_property
    def _callers(self) -> dict[int, dict[int, list[Step]]]:
        found: dict[int, dict[int, list[Step]]] = {}
        for caller in sorted(filter(None, self._sent_by)):
            found.setdefault(caller.step, {})[caller.index] = self._sent_by[caller]
        return found

    def steps_under(self, caller: Caller) -> list[Step]:
        """Return the steps that a call led to, at any depth."""
        steps = [*self.sent_by(caller)]
        for step in steps:
            steps += chain(*self.calls_with_steps(step.number).values())
        return steps

    @cached_property
    def _other_chats(self) -> Turn:
        steps = [step for step in self.chats if step.part is None] or self.steps[:1]
        turn = Turn(self)
        turn.parts.append(Part(RunRecord(question={}, outcome=self.outcome), turn, None, steps))
        return turn

    def _join_pauses(self, records: list[RunRecord]) -> Iterator[Part]:
        pauses: dict[str, Part] = {}
        for at, record in enumerate(records):
            if record.history_from and not 0 <= record.history_from[0] < at:
                raise ValueError(f"no run {record.history_from[0]} comes before run {at}")
            before = pauses.get(record.resumes)
            part = Part(record, before.turn if before else Turn(self), before)
            part.turn.parts.append(part)
            if record.paused:
                pauses[record.paused] = part
            yield part

    @property
    def turns(self) -> list[Turn]:
        """The turns that the program asked, and not a tool, in the order of their first steps."""
        return list(dict.fromkeys(map(self._turn_of, self.chats)))

    def turn_at(self, number: int | None = None) -> Turn:
        """Return the turn that a step belongs to, by default the program's last."""
        if self.outer_parts and not (self.sent_by(None) or number):
            return self.outer_parts[-1].turn
        self.check_has_chat()
        return self._turn_of(
            self.chats[-1] if number is None and self.chats else self.step(number or 1)
        )

    def _turn_of(self, step: Step) -> Turn:
        return step.part.turn if step.part else self._other_chats

    def step(self, number: int) -> Step:
        if not 1 <= number <= len(self.steps):
            raise FixtureError(f"{self.path} has no step {number}. Choose 1 to {len(self.steps)}.")
        return self.steps[number - 1]

    def check_has_chat(self) -> None:
        """Raise if all its steps went to endpoints that an agent does not speak."""
        if self.steps and not any(step.is_chat for step in self.steps):
            paths = ", ".join(dict.fromkeys(step.entry.path for step in self.steps))
            raise FixtureError(
                f"{self.path} holds only requests to {paths}, and this needs {endpoints.CHAT}. "
                "Read it with `show` or `diff`, or serve it with `proxy --replay`."
            )

    @property
    def ends_in_pause(self) -> bool:
        return bool(self.outer_parts and self.outer_parts[-1].record.paused)

    @property
    def server_version(self) -> str | None:
        return self.parts[0].record.model_info.version if self.parts else None

    @property
    def records(self) -> list[CallRecord]:
        """Every outcome of a call that the manifest has. A paused call has several."""
        owners = [*(part.record for part in self.parts), *(step.entry for step in self.steps)]
        return [record for owner in cast(list[Entry], owners) for record in owner.calls]

    @property
    def resumed_calls(self) -> list[CallRecord]:
        """The outcomes of the calls whose reply is not in this fixture."""
        turns = dict.fromkeys(part.turn for part in self.outer_parts)
        return [record for turn in turns for record in turn.resumed_calls]

    @property
    def unfinished_writes(self) -> list[CallRecord]:
        """The writes that may have been applied by a run that never reached its end."""
        return [r for r in self.records if statuses.is_in_doubt(r.status) and self.outcome != "ok"]

    @property
    def worst_outcome(self) -> Ending:
        """The outcome that its runs, and the steps outside them, add up to."""
        outcomes = {part.record.outcome for part in self.outer_parts}
        outcomes |= {step.entry.outcome for step in self.sent_by(None) if step.part is None}
        is_empty = not (self.steps or any(part.record.paused for part in self.parts))
        if is_empty or "incomplete" in outcomes:
            return "incomplete"
        return "failed" if "failed" in outcomes else "ok"

    @cached_property
    def paired_results(self) -> dict[int, list[CallRecord]]:
        """By step, the results that another client sent on for its calls."""
        others = (step for step in self.steps if step.part is None)
        return _pair_results(
            _Exchange(s.number, s.entry.path, messages_of(s.request()), s.reading.calls)
            for s in others
        )

    def conversation(self) -> list[Message]:
        """Return the messages to go on from. A question that led to nothing is not among them."""
        self.check_has_chat()
        if not self.chats:
            return []
        steps = self.chats[-1:]
        part = self.chats[-1].part
        part = part and part.turn.parts[-1]  # A resume may make a write, and then send nothing.
        if part is None:
            messages = messages_of(steps[0].request())
        elif part.record.messages and (part.record.outcome == "ok" or part.turn.results):
            return cast(list[Message], part.messages)
        else:
            asked, steps = part.turn.asked, part.steps_since_question
            opening = [] if asked.history else messages_of(steps[0].request())
            system = [message for message in opening if message.get("role") == "system"]
            messages = [*system, *asked.history, asked.question]
            if part.record.messages:  # It ended with no answer and no call.
                steps = []
        # A run that was killed, another client, and format 1 have left no `messages`.
        rebuilt = cast(list[Message], messages)
        for step in steps:
            _append_reply(rebuilt, step, is_last=step is steps[-1])
        return rebuilt[:-1] if rebuilt and rebuilt[-1].get("role") == "user" else rebuilt


def _append_reply(messages: list[Message], step: Step, is_last: bool) -> None:
    read = step.reading if step.part else read_recorded(step.request(), step.reply)
    made = dict(enumerate(read.calls))
    calls = []
    for record in step.results:
        call = made.get(record.index) or CallState(record.name, record.arguments)
        call = replace(call, writes=bool(record.writes), write=WriteProgress(key=record.key))
        call.end(record.outcome)
        calls.append(call)
    if calls:
        identify(calls, len(messages))
        results = [record.sent for record in step.results]
        can_see = not step.part or step.part.record.model_info.has_vision
        append_round(messages, read.text, read.thinking, calls, results, can_see, marks_writes=True)
    elif is_last and read.text and step.reply.is_complete:
        messages.append(wire.assistant(read.text, read.thinking))


class _Exchange(NamedTuple):
    """A request's messages, and the calls that its reply made."""

    number: int
    path: str
    messages: list[Json]
    calls: Sequence[CallState]


class _Match(NamedTuple):
    """How well a request goes on from an exchange, and the results that it has for it."""

    evidence: tuple[bool, bool, bool]
    results: dict[int, Json]

    @property
    def has_ids(self) -> bool:
        return self.evidence[0]


def _pair_results(exchanges: Iterable[_Exchange]) -> dict[int, list[CallRecord]]:
    """Return the results by step. Each request answers the one waiting reply that it fits best."""
    found: dict[int, list[CallRecord]] = {}
    waiting = deque[_Exchange](maxlen=_MOST_WAITING)
    for later in exchanges:
        if matches := _matches(waiting, later):
            match, answered = max(matches, key=lambda pair: pair[0].evidence)
            waiting.remove(answered)
            found[answered.number] = [
                _paired_record(at, call, match.results[at])
                for at, call in enumerate(answered.calls)
                if at in match.results
            ]
        if later.calls:
            waiting.append(later)
    return found


def _matches(waiting: Sequence[_Exchange], later: _Exchange) -> list[tuple[_Match, _Exchange]]:
    """Return the waiting replies that `later` may answer. If ids fit, no others are tried."""
    named = {str(m.get("tool_call_id")) for m in later.messages if m.get("role") == "tool"}
    if not named:
        return []
    likely = (each for each in waiting if any(call.id in named for call in each.calls))
    by_id = [(found, each) for each in likely if (found := _match(each, later)) and found.has_ids]
    return by_id or [(found, each) for each in waiting if (found := _match(each, later))]


def _match(earlier: _Exchange, later: _Exchange) -> _Match | None:
    asked, sent = earlier.messages, later.messages
    question = [message for message in asked if message.get("role") == "user"][-1:]
    is_longer = len(sent) > len(asked)
    # A client that drops old messages is followed from its last reply.
    replies = [at for at, message in enumerate(sent) if message.get("role") == "assistant"]
    added = sent[len(asked) if is_longer else max(replies, default=0) :]
    results = [message for message in added if message.get("role") == "tool"]
    echoed = [call for message in added for call in objects(message.get("tool_calls"))]
    has_moved_on = len(echoed) > len(earlier.calls) or any(
        message.get("role") == "assistant" and not message.get("tool_calls")
        for message in added[added.index(results[0]) if results else 0 :]
    )
    if later.path != earlier.path or not results or has_moved_on:
        return None

    ids = {call.id for call in earlier.calls if call.id}
    has_ids = all(str(result.get("tool_call_id")) in ids for result in results)
    has_question = is_longer and all(message in sent for message in question)
    repeated = [
        (function.get("name"), as_object(function.get("arguments")))
        for function in functions_of({"tools": echoed})
    ]
    has_calls = repeated == [(call.name, call.arguments) for call in earlier.calls]
    if not (has_ids or has_question):
        return None
    # Some clients give the calls ids of their own.
    calls = [{"id": call.id} for call in earlier.calls] if has_ids else echoed
    return _Match((has_ids, has_calls, has_question), by_call(calls, results))


def _paired_record(index: int, call: CallState, result: Json) -> CallRecord:
    content = str(result.get("content") or "")
    return CallRecord.model_construct(
        index=index,
        name=call.name,
        arguments=call.arguments,
        status="ok",
        content=content,
        limit=len(content),  # Another client sent all that we see of it.
    )
