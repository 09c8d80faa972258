"""Play a fixture in place of the server and the tools: all of it, or in a fork its first steps."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from .. import statuses
from .._util.effects import Effects, ready
from .._util.text import one_line
from ..calling.protocol import ParsedReply
from ..diffing.change import Change
from ..diffing.compare import described
from ..diffing.jsondiff import Place, Profile
from ..errors import (
    AgentError,
    DefinitionError,
    FixtureError,
    LimitReached,
    OllamaError,
    ReplayMismatch,
)
from ..loop.backend import Backend, FirstRequest, Job, Outside
from ..loop.config import result_limit
from ..loop.rounds import BeforeWrite
from ..quirks.model import ModelInfo
from ..recording.fixture import Caller, Fixture, Part, Step
from ..recording.folder import check_is_latest, unfinished_writes_beside
from ..recording.manifest import CallRecord
from ..recording.player import RESULT_ADVICE, THREAD_ADVICE, Player, incomplete
from ..recording.store import Location
from ..results import Call, Json, RunTools
from ..tools.arguments import stable
from ..tools.calls import CallState, as_text, is_shortened
from ..wire.http import HttpRequest, Sender
from ..wire.messages import messages_of
from ..wire.reply import Reply
from ..writes import keys
from ..writes.approval import as_json
from ..writes.ledger import status_to_share
from ..writes.progress import Approval
from ..writes.shared import SharedWrites
from ..writes.write import Write
from .live import LiveBackend
from .nesting import Replay, RunScope


def replaying_request(
    server: Sender, run: RunScope, replay: Replay, uses_it_up: bool, job: Job[Sender]
) -> tuple[Sender, Job[Sender]]:
    """Return the sender that plays a fixture to a client, and the job to do with it."""
    run.replay = replay
    sender = ReplaySender(replay.player, run)
    if replay.goes_live:
        return SenderUntilMismatch(replay.player, sender, server), job
    return sender, _using_up(sender, job) if uses_it_up else job


def replaying_run(
    live: LiveBackend, replay: Replay, uses_it_up: bool, job: Job[Backend]
) -> tuple[Backend, Job[Backend]]:
    """Return the backend that plays a fixture to an agent, and the job to do with it."""
    live.scope.replay = replay
    if replay.forked:
        return ForkBackend(replay.player, replay.forked, live, replay.run_tools), job
    backend = ReplayBackend(replay.player, live, replay.run_tools)
    if replay.goes_live:
        return BackendUntilMismatch(replay.player, backend, live), job
    return backend, _using_up(backend, job) if uses_it_up else job


def _using_up(replay: "ReplaySender", job: Job[Outside]) -> Job[Outside]:
    """Return a job that also raises if it leaves a recorded step out."""

    def checked(outside: Outside) -> Effects[None]:
        try:
            yield from job(outside)
        except AgentError as error:
            if not isinstance(error, ReplayMismatch | FixtureError):
                replay.check_all_used()  # If the recording went further, it did not fail like this.
            raise
        replay.check_all_used()

    return checked


class ReplaySender:
    """Answers each request with the recorded step that matches it. It never reaches the server."""

    _profile: Profile = "client"

    def __init__(self, player: Player, run: RunScope) -> None:
        call = run.outer
        self._caller: Caller | None = None
        if call and not call.has_ended and call.run.replay and call.run.replay.player is player:
            self._caller = Caller(call.run.replayed_step, call.index)
        self._advice = ""
        if run.held_by and run.held_by.run.replay:
            name = one_line(run.held_by.call.name)
            self._advice = f"It came from outside any call, while {name} ran. {THREAD_ADVICE}"
        player.add_secrets(run.secrets)
        self._player = player
        self._fixture = player.fixture
        self._step: Step | None = None
        self._part: Part | None = None

    def send(self, request: HttpRequest, reply: Reply) -> Effects[list[Json]]:
        step = self._player.take(
            request.body, self._profile, request.path, caller=self._caller, advice=self._advice
        )
        return self._play(step, request, reply)

    def check_all_used(self) -> None:
        """Raise if a step was left out. Where there are pauses, each part answers for itself."""
        parts = self._fixture.parts
        has_pauses = any(part.record.paused or part.record.resumes for part in parts)
        self._player.check_all_used(parts.index(self._part) if has_pauses and self._part else None)

    def _play(self, step: Step, request: HttpRequest, reply: Reply) -> Effects[list[Json]]:
        self._step = step
        self._part = step.part
        status, body, _, failure = self._player.play(step)
        reply.status = status
        reply.streamed = step.streamed
        reply.is_replayed = True
        yield request.relay(reply.feed(body))
        if failure is None:
            return reply.end()
        if failure.is_interruption:
            raise incomplete(self._fixture.path, step.number - 1)
        if failure.type == LimitReached.__name__:
            raise LimitReached(failure.message)
        raise OllamaError(failure.message, transient=failure.transient)


class ReplayBackend(ReplaySender):
    """Gives a run its recorded replies and outcomes. Only with `run_tools` does a tool run."""

    _profile: Profile = "agent"

    def __init__(self, player: Player, live: LiveBackend, run_tools: RunTools | None) -> None:
        super().__init__(player, live.scope)
        self._live = live
        self._run_tools = player.run_tools if run_tools is None else run_tools

    def start(self, first_request: FirstRequest) -> Effects[ModelInfo]:
        given = self._live.given
        if given.resume is None:
            return ready(self._player.model_info(first_request, self._caller))
        self._part = self._player.take_resume(given.question, as_json(given.resume.decisions))
        if self._part is None:
            raise self._mismatch("the run resumes, and no recorded run did")
        return ready(self._part.record.model_info)

    def note(self, reply: Reply, parsed: ParsedReply) -> None:
        if self._step and self._step.entry.reading:
            then = described(self._step.reading)
            now = described(parsed)
            changes = self._player.changes(("reading",), then, now)
            self._check_same("the reply is read in another way", changes)

    def refused(self, call: CallState) -> None:
        record = self._recorded(call)
        ends_run = self._live.given.state.limit(self._live.config)
        if record and not statuses.was_held_back(record.status) and not ends_run:
            why = one_line(as_text(call.output))
            raise self._mismatch(f"{one_line(call.name)} was let pass, and is refused now ({why})")

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        name = one_line(call.name)
        if record := self._recorded(call):
            self._check_call(record, call, earlier)
        if self._runs_for_real(call) or self._replays_agent(call, record):
            self._player.has_run_write |= call.writes
            self._live.scope.replayed_step = self._caller_of(call).step
            yield from self._live.run(call, earlier, before_write)
            if record and not (self._was_interrupted and statuses.is_in_doubt(record.status)):
                self._compare(record, call)
        elif record is None:
            raise self._no_result(name)
        elif record.status == "pending":
            call.write.approval = Approval(record.approved)
        else:
            call.write.key = record.key
            self._end_as_recorded(call, record)

    def window(self) -> Effects[int | None]:
        return ready(self._step.entry.window if self._step else None)

    def sleep(self, seconds: float) -> Effects[None]:
        return ready(None)

    def remember(self, info: ModelInfo) -> None:
        """Keep nothing: what a recording says of its server does not hold for today's."""

    def _runs_for_real(self, call: CallState) -> bool:
        if self._live.config.toolbox[call.name].agent:
            return False
        return bool(self._run_tools) and not (call.writes and self._run_tools == "reads")

    def _replays_agent(self, call: CallState, record: CallRecord | None) -> bool:
        """Whether the call goes to an agent, whose loop is replayed as the outer one is."""
        has_steps = (
            call.write.approval or not record or self._fixture.sent_by(self._caller_of(call))
        )
        return bool(self._live.config.toolbox[call.name].agent and has_steps)

    def _caller_of(self, call: CallState) -> Caller:
        paused_at = self._part.paused_step if self._part else 0
        return Caller(self._number or paused_at, call.index)

    def _end_as_recorded(self, call: CallState, record: CallRecord) -> None:
        """Give a call that does not run now its outcome, and all that was done inside it."""
        ledger = self._live.ledger
        caller = self._caller_of(call)
        call.end(record.outcome)
        self._keep_cut(call, record)
        if call.writes:
            ledger.share(call)
        if steps := self._fixture.steps_under(caller):
            self._live.given.state.add_usage_of_call(step.reply.usage for step in steps)
            inside = ledger.inside(call)
            call.calls = self._inner_calls(caller, inside)
            ledger.note_inner_writes(call, inside)

    def _inner_calls(self, caller: Caller, inside: SharedWrites) -> list[Call]:
        """Return the recorded calls of the agents inside a call, and share their writes."""
        made: list[Call] = []
        parts = (step.part for step in self._fixture.sent_by(caller) if step.part)
        for number, turn in enumerate(dict.fromkeys(part.turn for part in parts)):
            run = inside.for_run(str(number))
            for step in turn.steps:
                made += [self._inner_call(step, record, run) for record in step.results]
        return made

    def _inner_call(self, step: Step, record: CallRecord, run: SharedWrites) -> Call:
        read = dict(enumerate(step.reading.calls)).get(record.index)
        call = record.as_call(read.id if read else "")
        if record.writes:
            arguments = read.proposed if read else record.arguments
            write = run.add(record.name, arguments)
            write.status = status_to_share(record.status, record.key)
            write.output = record.output
            write.id = record.key
        inside = run.for_call(call, f"{step.number}.{record.index}")
        return replace(call, calls=self._inner_calls(Caller(step.number, record.index), inside))

    def _keep_cut(self, call: CallState, record: CallRecord) -> None:
        """Have a long result cut where it was, though a secret or an ignored part may differ."""
        limit = result_limit(self._live.config, call.name)
        is_long = max(len(as_text(call.output)), len(record.content)) > limit
        if limit == record.limit and (record.cut or is_long):
            call.told = record.sent

    def _recorded(self, call: CallState) -> CallRecord | None:
        resumed = self._part.record.calls if self._part else []
        return _record_of(call, self._step.records if self._step else resumed)

    def _check_call(
        self, record: CallRecord, call: CallState, earlier: Sequence[CallState]
    ) -> None:
        """Raise if the loop now decides otherwise, or gives the tool other arguments."""
        name = one_line(call.name)
        if record.writes not in (None, call.writes):
            now = (
                "is a write now, and was a read"
                if call.writes
                else "was a write, and is a read now"
            )
            raise self._mismatch(f"{name} {now}", may_be_upgrade=False)
        call.write.is_repeat = (
            call.writes and Write(self._live.ledger, call, earlier).is_visibly_done_in_run
        )
        # A write may have been denied before anyone asked whether it was a repeat.
        is_known = record.repeat or not statuses.was_held_back(record.status)
        if is_known and call.write.is_repeat != record.repeat:
            was, now = ("no", "one") if call.write.is_repeat else ("a", "none")
            raise self._mismatch(f"{name} was {was} repeated write, and is {now} now")
        schema = self._live.config.toolbox[call.name].inlined
        recorded = stable(record.arguments, schema, call.proposed)
        given_now = stable(call.arguments, schema, call.proposed)
        changes = self._player.changes(("arguments",), recorded, given_now)
        self._check_same(f"{name} gets other arguments", changes)

    def _check_same(self, difference: str, changes: list[Change], *advice: str) -> None:
        if changes:
            lines = [line for change in changes for line in change.lines()]
            raise self._mismatch(f"{difference} (- recorded, + now)", *lines, *advice)

    def _result_sent(self, call: CallState) -> tuple[int, Any] | None:
        """Return where the next recorded request has this call's result, and its content."""
        steps = self._part.steps if self._part else ()
        following = next((step for step in steps if step.number > self._number), None)
        count = len(self._step.results) if self._step else call.index + 1
        return following.result_sent(call.index, count) if following else None

    def _compare(self, record: CallRecord, call: CallState) -> None:
        """Raise if a tool that ran gave another outcome, and the next request cannot show that."""
        name = one_line(call.name)
        now = "" if call.is_pending else as_text(call.output)
        if call.status != record.status:
            difference = f"{name} was `{record.status}`, and is `{call.status}` now"
            raise self._mismatch(f"{difference} ({one_line(now)})" if now else difference)
        if now == record.content:
            self._keep_cut(call, record)
            return
        asked = messages_of(self._step.request()) if self._step else []
        at, sent = self._result_sent(call) or (len(asked) + 1 + call.index, None)
        path = "messages", at, "content"
        changes = self._player.changes(path, record.content, now, Place.of_result(name))
        if sent != record.content:
            self._check_same(f"{name} gives another result", changes, RESULT_ADVICE)
        if not changes:
            self._keep_cut(call, record)

    def _no_result(self, name: str) -> AgentError:
        path = self._fixture.path
        if self._was_interrupted and self._part and (raised := self._part.record.error):
            return self._player.miss(
                ReplayMismatch(
                    f"When {path} was recorded, the program raised {raised.type} before {name} "
                    "had a result, as an approver may. Replay asks no approver: to raise it again, "
                    "give the run or its `ollama` marker run_tools=True."
                )
            )
        if self._fixture.outcome == "incomplete":
            return self._player.miss(incomplete(path, self._number))
        return self._mismatch(f"{name} would run now, and has no recorded result")

    def _mismatch(self, difference: str, *details: str, may_be_upgrade: bool = True) -> AgentError:
        where = f"at step {self._number}" if self._step else "on resuming"
        line = f"Replay of {self._fixture.path} differs {where}: {difference}."
        return self._player.miss(
            self._player.mismatch(line, *details, may_be_upgrade=may_be_upgrade)
        )

    @property
    def _number(self) -> int:
        return self._step.number if self._step else 0

    @property
    def _was_interrupted(self) -> bool:
        return bool(self._part and self._part.record.outcome == "incomplete")


class ForkBackend(ReplayBackend):
    """A replay that plays some steps, whatever is asked in them, and then goes live."""

    def __init__(
        self, player: Player, steps: list[Step], live: LiveBackend, run_tools: RunTools | None
    ) -> None:
        super().__init__(player, live, run_tools)
        self._ahead = iter(steps)

    @classmethod
    def at(
        cls, path: Location, step: int | None, live: LiveBackend, run_tools: RunTools | None
    ) -> Self:
        """Fork after a step. With none, go on with the recorded run where it stopped."""
        player = Player(path, secrets=live.scope.secrets)
        fixture = player.fixture
        fork = cls(player, _first_steps(fixture, step), live, run_tools)
        if step is None:
            check_is_latest(fixture.path)
            if fixture.turn_at().prompt != live.given.question["content"]:
                raise DefinitionError(
                    "The prompt is not the recorded one. Say where to fork with `at`."
                )
            for record in unfinished_writes_beside(fixture.path, live.scope.secrets):
                fork._add_unknown(CallState(record.name, record.arguments), record.key)
        return fork

    def start(self, first_request: FirstRequest) -> Effects[ModelInfo]:
        return self._live.start(first_request)

    def note(self, reply: Reply, parsed: ParsedReply) -> None:
        """Do nothing: a fork may read a reply in another way than the recording did."""

    def refused(self, call: CallState) -> None:
        """Do nothing: a fork may refuse what the recording let pass."""

    def send(self, request: HttpRequest, reply: Reply) -> Effects[list[Json]]:
        self._step = step = next(self._ahead, None)
        return self._play(step, request, reply) if step else self._live.send(request, reply)

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        record = _record_of(call, self._step.results if self._step else [])
        if record and keys.was_applied(record.key):
            call.write.key = record.key
        scope = self._live.scope
        inner = self._inner_steps(call)
        scope.replay = None
        scope.replayed_step = self._number
        if record and statuses.is_in_doubt(record.status) and not inner:
            self._add_unknown(call, record.key)
        elif inner or not record or record.status == "pending" or self._runs_for_real(call):
            if inner or (record and record.status != "pending"):
                scope.replay = Replay(self._player, self._run_tools, forked=inner)
            yield from self._live.run(call, earlier, before_write)
            if not (inner and record and record.status == call.status):
                return
        if not inner:
            self._end_as_recorded(call, record)
        # A user may have edited the result in the request that follows.
        _, sent = self._result_sent(call) or (0, None)
        if isinstance(sent, str) and sent != record.sent and not is_shortened(sent, record.content):
            call.end(record.outcome._replace(output=sent))
            call.told = None

    def _inner_steps(self, call: CallState) -> list[Step]:
        """Return the complete replies that a call's agent got, if the call is to one."""
        is_agent = self._step and self._live.config.toolbox[call.name].agent
        sent = self._fixture.sent_by(self._caller_of(call)) if is_agent else []
        parts = [step.part for step in sent if step.part]
        return [step for part in parts[-1:] for step in part.turn.steps if step.is_complete]

    def window(self) -> Effects[int | None]:
        return self._live.window()

    def sleep(self, seconds: float) -> Effects[None]:
        return self._live.sleep(seconds)

    def remember(self, info: ModelInfo) -> None:
        self._live.remember(info)

    def _add_unknown(self, call: CallState, key: str) -> None:
        call.write.key = key
        if call.name in self._live.config.toolbox:
            Write(self._live.ledger, call, ()).remember(key)


class SenderUntilMismatch:
    """Replays until anything differs, and is live from then on."""

    def __init__(self, player: Player, replay: Sender, live: Sender) -> None:
        self._player = player
        self._replay = replay
        self._live = live

    def send(self, request: HttpRequest, reply: Reply) -> Effects[list[Json]]:
        if not self._player.misses:
            with suppress(ReplayMismatch):
                return (yield from self._replay.send(request, reply))
        return (yield from self._live.send(request, reply))


class BackendUntilMismatch(SenderUntilMismatch):
    """Replays a run until anything differs, and then goes live. So no tool runs twice."""

    _replay: ReplayBackend
    _live: LiveBackend

    def start(self, first_request: FirstRequest) -> Effects[ModelInfo]:
        with suppress(ReplayMismatch):
            if not self._player.misses:
                info = yield from self._replay.start(first_request)
                if self._live.given.resume or self._player.expects(first_request(info)):
                    return info
                self._player.miss(self._player.mismatch("The first request differs."))
        return (yield from self._live.start(first_request))

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        try:
            yield from self._current.run(call, earlier, before_write)
        except ReplayMismatch:
            if call.is_pending and not call.write.awaits_decision:
                yield from self._live.run(call, earlier, before_write)

    def note(self, reply: Reply, parsed: ParsedReply) -> None:
        with suppress(ReplayMismatch):
            self._current.note(reply, parsed)

    def refused(self, call: CallState) -> None:
        with suppress(ReplayMismatch):
            self._current.refused(call)

    def window(self) -> Effects[int | None]:
        return self._current.window()

    def sleep(self, seconds: float) -> Effects[None]:
        return self._current.sleep(seconds)

    def remember(self, info: ModelInfo) -> None:
        self._current.remember(info)

    @property
    def _current(self) -> Backend:
        return self._live if self._player.misses else self._replay


def _first_steps(fixture: Fixture, at: int | None) -> list[Step]:
    """Return the complete replies up to step `at`, within the turn that the step belongs to."""
    fixture.check_has_chat()
    if at == 0 or not fixture.chats:
        return []
    last = fixture.chats[-1] if at is None else fixture.step(at)
    turn = fixture.turn_at(at)
    if last.caller:
        raise FixtureError(
            f"A tool sent step {last.number}, and a fork cannot begin inside a call. "
            f"Fork at step {last.caller.step}."
        )
    if turn.begins_at_pause:
        raise FixtureError(
            f"{fixture.path} begins at a pause, so it cannot be forked. Resume its state instead."
        )
    steps = last.part.steps_since_question if last.part else turn.steps
    return [step for step in steps if step.number <= last.number and step.is_complete]


def _record_of(call: CallState, records: list[CallRecord]) -> CallRecord | None:
    wanted = call.index, call.name
    return next((r for r in records if (r.index, r.name) == wanted and not r.refused), None)
