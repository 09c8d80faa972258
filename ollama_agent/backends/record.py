"""Record what passes through another backend."""

import functools
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from .._util import jsonio
from .._util.effects import Effects, blocking
from .._util.secrets import Secrets
from ..calling import WORDING
from ..calling.protocol import ParsedReply
from ..calling.recovery import served_calls
from ..errors import AgentError, FixtureError, LimitReached, OllamaError, Paused
from ..formats.endpoints import CHAT
from ..loop.backend import Backend, FirstRequest, Job
from ..loop.config import RECORDED_SETTINGS, result_limit
from ..loop.rounds import BeforeWrite
from ..loop.state import Resume
from ..quirks.model import ModelInfo
from ..recording.fixture import Fixture
from ..recording.folder import paused_beside
from ..recording.manifest import CallRecord, Entry, ReadCall, Reading, RemoteTool, RunRecord
from ..recording.recorder import Recorder, RecorderClosed, failure_of, outcome_of
from ..recording.store import Location, load, peek
from ..results import Json
from ..tools.arguments import literal
from ..tools.calls import INTERRUPTED, CallState, Outcome, as_text, shortened
from ..wire.http import HttpRequest, Sender
from ..wire.reply import Reply
from ..writes.approval import as_json
from .live import LiveBackend
from .nesting import RunScope


def recording_request(
    target: Location | Recorder, scope: RunScope, is_optional: bool, job: Job[Sender], inner: Sender
) -> Effects[None]:
    """Do a client's `job` with `inner`, and record it. A replay may skip what `is_optional`."""
    if isinstance(target, Recorder):
        yield from job(RecordingSender(target, inner, scope, is_optional))
    else:
        own = Recorder(target)
        yield from _closing(own, recording_request(own, scope, is_optional, job, inner))


def recording_run(
    target: Location | Recorder,
    live: LiveBackend,
    is_optional: bool,
    job: Job[Backend],
    inner: Backend,
) -> Effects[None]:
    """Do an agent's `job` with `inner`, and record it. A replay may skip what `is_optional`."""
    if not isinstance(target, Recorder):
        own = Recorder(target, after=_holding_pause(target, live.given.resume))
        yield from _closing(own, recording_run(own, live, is_optional, job, inner))
        return
    backend = RecordingBackend(target, inner, is_optional, live)
    try:
        yield from job(backend)
    except BaseException as error:
        with suppress(FixtureError):  # A full disk must not hide the error that ended the run.
            backend.finish(error)
        raise
    backend.finish(None)


def _holding_pause(path: Location, resume: Resume | None) -> Fixture | None:
    """Return the recording at or beside `path` that a run resumes from, to add to it."""
    if resume is None:
        return None
    for place in (Path(path), paused_beside(Path(path).resolve())):
        fixture = peek(place)
        if fixture and any(part.record.paused == resume.pause_id for part in fixture.parts):
            return load(place)
    return None


def _closing(recorder: Recorder, effects: Effects[None]) -> Effects[None]:
    try:
        yield from effects
    except BaseException as error:
        close = functools.partial(recorder.__exit__, type(error), error, None)
        if isinstance(error, AgentError):
            yield from blocking(close)
        else:  # After an interruption nothing can wait, and nothing has to be synced.
            close()
        raise
    yield from blocking(recorder.close)


class RecordingSender:
    """Records each exchange. A response is written when it ends, so the disk delays no stream."""

    def __init__(
        self, recorder: Recorder, inner: Sender, scope: RunScope, is_optional: bool
    ) -> None:
        call = scope.outer
        place = call.run.recorders.get(recorder) if call else None
        self._called_by = (*place, call.index) if call and place else None
        self._is_nested = is_optional or bool(place)
        self._is_inner = bool(place)
        self._recorder = recorder
        recorder.add_secrets(scope.secrets)
        self._sender = inner
        self._run: int | None = None
        self._step = 0
        self._last_request = b"{}"

    def send(self, request: HttpRequest, reply: Reply) -> Effects[list[Json]]:
        entry = Entry(
            path=request.path,
            run=self._run,
            notes=list(request.notes),
            nested=self._is_nested,
            called_by=self._called_by,
            by_client=request.path != CHAT,
        )
        with self._recording():
            self._step = self._recorder.add_request(request.body, entry)
        self._last_request = request.body
        started = time.monotonic()
        try:
            last_chunks = yield from self._sender.send(request, reply)
        except BaseException as error:
            failure = failure_of(error) if isinstance(error, OllamaError | LimitReached) else None
            # An error of the recording must not hide an interruption.
            with self._recording() if failure else suppress(FixtureError):
                self._recorder.add_response(self._step, reply, started, failure)
            raise
        with self._recording():
            self._recorder.add_response(self._step, reply, started)
        return last_chunks

    def _recording(self) -> AbstractContextManager[None]:
        """Guard a write to the recording. A run that outlasts the run around it goes on without."""
        return suppress(RecorderClosed) if self._is_inner else nullcontext()


class RecordingBackend(RecordingSender):
    """Records a run: its settings, each exchange, how it read each reply, and each outcome."""

    def __init__(
        self, recorder: Recorder, inner: Backend, is_optional: bool, live: LiveBackend
    ) -> None:
        super().__init__(recorder, inner, live.scope, is_optional)
        self.sleep = inner.sleep
        self.remember = inner.remember
        self._inner = inner
        self._config = live.config
        self._given = live.given
        self._scope = live.scope

    def start(self, first_request: FirstRequest) -> Effects[ModelInfo]:
        info = yield from self._inner.start(first_request)
        config = self._config
        given = self._given
        state = self._given.state
        remote = [
            RemoteTool.model_validate(tool, from_attributes=True).as_json()
            for tool in config.toolbox.values()
            if tool.server
        ]
        record = RunRecord.model_construct(
            question=given.question,
            history=given.history,
            in_tool=bool(self._called_by),
            format=jsonio.compact(state.output_schema) if state.output_schema else "",
            settings={
                name: value for name in RECORDED_SETTINGS if (value := getattr(config, name))
            },
            wording=WORDING,
            model_info=info,
            remote_tools=jsonio.compact(remote) if remote else "",
            resumes=given.resume.pause_id if given.resume else "",
            decisions=as_json(given.resume.decisions) if given.resume else {},
            **state.settings,
        )
        with self._recording():
            self._run = self._recorder.add_run(record)
        return info

    def note(self, reply: Reply, parsed: ParsedReply) -> None:
        self._update("exchanges", self._step - 1, reading=_reading(reply, parsed).as_json())
        self._inner.note(reply, parsed)

    def refused(self, call: CallState) -> None:
        self._set_call(call)
        self._inner.refused(call)

    def run(
        self, call: CallState, earlier: Sequence[CallState], before_write: BeforeWrite | None = None
    ) -> Effects[None]:
        def record_intent() -> Effects[None]:
            self._set_call(call, INTERRUPTED)
            self._recorder.has_write = True
            with self._recording():
                yield from blocking(self._recorder.sync)
            if before_write:
                yield from before_write()

        self._scope.recorders[self._recorder] = self._run or 0, self._step
        yield from self._inner.run(call, earlier, record_intent)
        self._set_call(call)

    def window(self) -> Effects[int | None]:
        window = yield from self._inner.window()
        if self._step:
            self._update("exchanges", self._step - 1, window=window)
        return window

    def finish(self, error: BaseException | None) -> None:
        """Record how the run ended, if it got as far as starting."""
        if self._run is not None:
            paused = error.id if isinstance(error, Paused) else ""
            failure = failure_of(error) if isinstance(error, Exception) and not paused else None
            ending = {"outcome": outcome_of(error), "error": failure, "paused": paused}
            messages = list(self._given.state.messages)
            with self._recording():
                self._recorder.end_run(self._run, messages, self._last_request, **ending)

    def _set_call(self, call: CallState, outcome: Outcome | None = None) -> None:
        status, output = outcome[:2] if outcome else (call.status, call.output)
        content = "" if status == "pending" else as_text(output)
        limit = result_limit(self._config, call.name)
        secrets = self._scope.secrets
        is_json = not (status == "pending" or isinstance(output, str))
        record = CallRecord(
            index=call.index,
            name=call.name,
            arguments=call.snapshot().arguments,
            status=status,
            content=content,
            is_json=is_json and _stays_json(content, secrets),
            images=list(call.images),
            is_note=call.outcome.is_note,
            recovered=call.recovered,
            refused=call.is_refused,
            writes=None if call.is_refused else call.writes,
            key=call.write.key,
            repeat=call.write.is_repeat,
            limit=limit,
            cut=_cut_to_store(call, limit, secrets) if len(content) > limit or call.told else "",
            approved=status == "pending" and not call.write.awaits_decision,
        )
        # Before its first request, a run has only the calls that it resumed with.
        kind, index = ("calls", self._step - 1) if self._step else ("run calls", self._run or 0)
        self._update(kind, index, **record.as_json())

    def _update(self, kind: str, index: int, /, **fields: Any) -> None:
        with self._recording():
            self._recorder.update(kind, index, **fields)


def _cut_to_store(call: CallState, limit: int, secrets: Secrets) -> str:
    """Return a result as it was cut, unless a replay can cut it in the same way."""
    whole = as_text(call.output)
    sent = call.result_text(limit, secrets)
    has_secret = any(text in whole for text in secrets.names)
    return sent if has_secret or sent != shortened(whole, limit) else ""


def _stays_json(content: str, secrets: Secrets) -> bool:
    """Whether a result is JSON with its secrets hidden, as it is if they lie inside strings."""
    return (hidden := secrets.hide(content)) == content or literal(hidden) is not None


def _reading(reply: Reply, parsed: ParsedReply) -> Reading:
    """Describe how a reply was read, less what the response itself says."""
    reading = Reading(kind="calls" if parsed.calls else "text")
    if parsed.is_malformed:
        reading.kind = "malformed"
    if parsed.text != reply.text:
        reading.text = parsed.text
    if parsed.thinking != reply.thinking:
        reading.thinking = parsed.thinking
    read, served = (
        [ReadCall(name=c.name, arguments=c.proposed, id=c.id, recovered=c.recovered) for c in calls]
        for calls in (parsed.calls, served_calls(reply))
    )
    reading.calls = None if read == served else read
    return reading
