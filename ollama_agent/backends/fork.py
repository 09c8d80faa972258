"""Play a run's first steps, whatever is asked in them, and then go on live."""

from .._util.effects import Effects, ready
from ..errors import DefinitionError
from ..loop.backend import BackendWrapper, RunStart
from ..quirks.model_info import ModelInfo
from ..recording import attempts
from ..recording.store import Exchange, Fixture
from ..tools.calls import IntentHook, Outcome, PendingCall, is_shortened
from ..wire.http import ChatRequest, ResponseStream
from ..wire.messages import messages_of
from .live import LiveBackend
from .options import RunTools
from .replay import playback, recorded_call, recorded_outcome, runs_for_real


class ForkBackend(BackendWrapper):
    def __init__(
        self, fixture: Fixture, at: int | None, live: LiveBackend, run_tools: RunTools
    ) -> None:
        super().__init__(live)
        self._fixture = fixture
        self._live = live
        self._run_tools = run_tools
        self._current: Exchange | None = None
        self._ahead = iter(_prefix(fixture, at))
        self._is_resuming = at is None

    def start(self, run: RunStart) -> Effects[ModelInfo]:
        fixture = self._fixture
        if self._is_resuming:
            attempts.check_is_latest(fixture.path)
            if fixture.run_at(None).question.get("content") != run.given.question["content"]:
                raise DefinitionError(
                    "The prompt is not the recorded one. Say where to fork with `at`."
                )
        info = yield from self._live.start(run)
        if self._is_resuming:
            self._live.add_unknown(attempts.unfinished_writes_beside(fixture.path))
        return info

    def send(self, request: ChatRequest) -> Effects[ResponseStream]:
        self._current = next(self._ahead, None)
        if self._current is None:
            return self._live.send(request)
        return ready(playback(self._fixture.path, self._current))

    def execute(self, pending: PendingCall, on_intent: IntentHook) -> Effects[Outcome]:
        exchange = self._current
        record = exchange and recorded_call(self._fixture.results(exchange), pending)
        if not (exchange and record) or record.status == "pending":
            return self._live.execute(pending, on_intent)
        if record.status == "unknown":
            self._live.add_unknown([pending.call])
        elif runs_for_real(pending, self._run_tools):
            return self._live.execute(pending, on_intent)
        sent = _result_as_sent(self._fixture, exchange, pending.index)
        is_edited = sent is not None and not is_shortened(sent, record.content)
        return ready(Outcome(record.status, sent) if is_edited else recorded_outcome(record))


def _prefix(fixture: Fixture, at: int | None) -> list[Exchange]:
    """The complete replies up to step `at`, within the run that the step belongs to."""
    fixture.check_has_chat()
    own = fixture.top_level
    if at == 0 or not own:
        return []
    last = own[-1] if at is None else fixture.step(at)
    return [
        exchange
        for exchange in fixture.exchanges_since_question(last.entry.run)
        if exchange.number <= last.number and exchange.is_complete
    ]


def _result_as_sent(fixture: Fixture, exchange: Exchange, index: int) -> str | None:
    """A call's result in the request that follows it, where a user may have edited it."""
    following = fixture.next_exchange(exchange.entry.run, exchange.number)
    if following is None or exchange.entry.run is None:
        return None
    messages = messages_of(following.request())
    replies = [at for at, message in enumerate(messages) if message.get("role") == "assistant"]
    results = messages[max(replies, default=len(messages)) + 1 :]
    content = results[index].get("content") if index < len(results) else None
    return content if isinstance(content, str) else None
