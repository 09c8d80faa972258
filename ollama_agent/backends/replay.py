"""Play a fixture in place of the server and the tools."""

from collections.abc import Iterable
from pathlib import Path

from .._util.effects import Effects, ready
from .._util.text import one_line
from ..errors import AgentError, LimitReached, OllamaError, ReplayMismatch
from ..loop.backend import RunStart
from ..quirks.model_info import ModelInfo
from ..recording.manifest import CallRecord
from ..recording.player import Player, incomplete
from ..recording.store import Exchange
from ..results import Call, Json
from ..tools.approval import as_json
from ..tools.calls import Approval, IntentHook, Outcome, PendingCall, as_text
from ..wire.http import ChatRequest, ResponseStream
from ..wire.messages import messages_of
from .live import LiveBackend
from .options import RunTools


class ReplayBackend:
    """It never reaches the server. Only with `run_tools` does it reach the tools."""

    def __init__(self, player: Player, live: LiveBackend, run_tools: RunTools | None) -> None:
        self.run: int | None = None
        """The recorded run that is being played."""
        self._player = player
        self._live = live
        self._run_tools = player.run_tools if run_tools is None else run_tools
        self._is_agent = False
        self._exchange: Exchange | None = None
        self._records: list[CallRecord] = []

    def start(self, run: RunStart) -> Effects[ModelInfo]:
        self._is_agent, player, given = True, self._player, run.given
        self._live.start_tools(run)
        if given.decisions is None:
            return ready(player.model_info(run.first_request))
        self.run = player.resumed_run(given.question, as_json(given.decisions))
        if self.run is None:
            raise self._mismatch("the run resumes, and no recorded run did")
        recorded = player.fixture.manifest.runs[self.run]
        self._records = recorded.calls
        return ready(recorded.model_info)

    def send(self, request: ChatRequest) -> Effects[ResponseStream]:
        fixture = self._player.fixture
        self._exchange = exchange = self._player.take(
            request.body, is_hand_built=not self._is_agent
        )
        self.run, self._records = exchange.entry.run, fixture.recorded_calls(exchange)
        return ready(playback(fixture.path, exchange))

    def execute(self, pending: PendingCall, on_intent: IntentHook) -> Effects[Outcome]:
        record, name = recorded_call(self._records, pending), one_line(pending.call.name)
        writes = pending.tool.writes
        if record and self._was_write(record) not in (None, writes):
            now = "is a write now, and was a read" if writes else "was a write, and is a read now"
            raise self._mismatch(f"{name} {now}", may_be_upgrade=False)
        if runs_for_real(pending, self._run_tools):
            outcome = yield from self._live.execute(pending, on_intent)
            if record and not (self._is_cut_short() and record.status == "unknown"):
                self._compare(record, outcome.of(pending.call))
            return outcome
        if record is None:
            raise self._no_result(name)
        return recorded_outcome(record)

    def refused(self, index: int, call: Call) -> None:
        """The next request shows whether it was refused in the recording too."""

    def window(self) -> Effects[int | None]:
        return ready(self._exchange.entry.window if self._exchange else None)

    def sleep(self, seconds: float) -> Effects[None]:
        return ready(None)

    def remember(self, info: ModelInfo) -> None:
        """What a recording says of its server tells us nothing of today's."""

    def check_all_used(self) -> None:
        """A pause divides a fixture among several calls, and each answers for its own part."""
        has_pauses = any(run.paused or run.resumes for run in self._player.fixture.manifest.runs)
        self._player.check_all_used(self.run if has_pauses else None)

    def _compare(self, record: CallRecord, call: Call) -> None:
        """The next request shows a changed result, unless it is cut there or the run ends first."""
        name, now = one_line(call.name), "" if call.status == "pending" else as_text(call.output)
        if call.status != record.status:
            difference = f"{name} was `{record.status}`, and is `{call.status}` now"
            raise self._mismatch(f"{difference} ({one_line(now)})" if now else difference)
        if now == record.content:
            return
        following = self._player.fixture.next_exchange(self.run, self._step)
        sent = messages_of(following.request()) if following else []
        at = self._position(record, sent)
        if at < len(sent) and sent[at].get("content") == record.content:
            return
        if changes := self._player.changes(("messages", at, "content"), record.content, now):
            lines = [line for change in changes for line in change.lines()]
            raise self._mismatch(f"{name} gives another result (- recorded, + now)", *lines)

    def _position(self, record: CallRecord, sent: list[Json]) -> int:
        """Where a result is among the messages `sent` after it, or would be."""
        replies = [at for at, message in enumerate(sent) if message.get("role") == "assistant"]
        before = messages_of(self._exchange.request()) if self._exchange else []
        return max(replies, default=len(before)) + 1 + record.index

    def _is_cut_short(self) -> bool:
        runs = self._player.fixture.manifest.runs
        return self.run is not None and runs[self.run].outcome == "incomplete"

    def _was_write(self, record: CallRecord) -> bool | None:
        """Format 1 does not say, but only a write is unknown, or denied before the time is up."""
        is_denied = record.status == "denied" and self._error_type() != LimitReached.__name__
        return (
            True
            if record.writes is None and (is_denied or record.status == "unknown")
            else record.writes
        )

    def _error_type(self) -> str:
        error = None if self.run is None else self._player.fixture.manifest.runs[self.run].error
        return error.type if error else ""

    def _no_result(self, name: str) -> AgentError:
        fixture = self._player.fixture
        if self._is_cut_short() and (raised := self._error_type()):
            return self._player.miss(
                ReplayMismatch(
                    f"When {fixture.path} was recorded, the program raised {raised} before {name} "
                    "had a result, as an approver may. Replay asks no approver: to raise it again, "
                    "give the run or its `ollama` marker run_tools=True."
                )
            )
        if fixture.outcome == "incomplete":
            return self._player.miss(incomplete(fixture.path, self._step))
        return self._mismatch(f"{name} would run now, and has no recorded result")

    def _mismatch(self, difference: str, *details: str, may_be_upgrade: bool = True) -> AgentError:
        where = f"at step {self._step}" if self._step else "on resuming"
        line = f"Replay of {self._player.fixture.path} differs {where}: {difference}."
        return self._player.miss(
            self._player.mismatch(line, *details, may_be_upgrade=may_be_upgrade)
        )

    @property
    def _step(self) -> int:
        return self._exchange.number if self._exchange else 0


def playback(path: Path, exchange: Exchange) -> ResponseStream:
    """A recorded response, which breaks off if it did then."""
    parts, error = [body] if (body := exchange.playable()) else [], exchange.entry.error

    def read() -> Effects[bytes]:
        if parts or not error:
            return ready(parts.pop() if parts else b"")
        if error.is_interruption:
            raise incomplete(path, exchange.number - 1)
        if error.type == LimitReached.__name__:
            raise LimitReached(error.message)
        raise OllamaError(error.message, transient=error.transient)

    return ResponseStream(exchange.entry.status or 0, exchange.streamed, read, is_replayed=True)


def runs_for_real(pending: PendingCall, run_tools: RunTools) -> bool:
    return bool(run_tools) and not (pending.tool.writes and run_tools == "reads")


def recorded_call(records: Iterable[CallRecord], pending: PendingCall) -> CallRecord | None:
    wanted = pending.index, pending.call.name
    return next((r for r in records if (r.index, r.name) == wanted and not r.refused), None)


def recorded_outcome(record: CallRecord) -> Outcome:
    if record.status == "pending":
        return Outcome("pending", approval=Approval(record.approved))
    return Outcome(record.status, record.output)
