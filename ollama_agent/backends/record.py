"""Record what passes through another backend."""

import time
from contextlib import suppress
from typing import Any

from .._util import jsonio
from .._util.effects import Effects, blocking
from ..errors import FixtureError, LimitReached, OllamaError, Paused
from ..loop.backend import Backend, BackendWrapper, RunStart
from ..loop.state import RunState
from ..quirks.model_info import ModelInfo
from ..recording.manifest import CallRecord, Entry, RemoteTool, RunRecord
from ..recording.recorder import Kind, Recorder, failure_of, outcome_of
from ..results import Call
from ..tools.approval import as_json
from ..tools.calls import INTERRUPTED, IntentHook, Outcome, PendingCall, as_text
from ..tools.executor import is_nested
from ..wire.http import ChatRequest, ResponseStream
from ..wire.reply import Reply


class RecordingBackend(BackendWrapper):
    def __init__(self, recorder: Recorder, inner: Backend) -> None:
        super().__init__(inner)
        self._recorder = recorder
        self._run: tuple[int, RunState] | None = None
        self._number = 0
        self._last_request = b"{}"
        self._open: tuple[ResponseStream | None, list[bytes], float] | None = None

    def start(self, run: RunStart) -> Effects[ModelInfo]:
        info = yield from self._inner.start(run)
        given, state = run.given, run.given.state
        remote = [
            {name: getattr(tool, name) for name in RemoteTool.model_fields}
            for tool in run.config.toolbox.values()
            if tool.server
        ]
        record = RunRecord.model_construct(
            question=given.question,
            history=given.history,
            tool_choice=state.tool_choice,
            format=jsonio.compact(state.output_schema) if state.output_schema else "",
            model_info=info,
            remote_tools=jsonio.compact(remote) if remote else "",
            resumes="" if given.decisions is None else state.pause_id,
            decisions=as_json(given.decisions or {}),
        )
        self._run = self._recorder.add_run(record), state
        return info

    def send(self, request: ChatRequest) -> Effects[ResponseStream]:
        run = self._run[0] if self._run else None
        entry = Entry(run=run, notes=list(request.notes), nested=is_nested.get())
        self._number = self._recorder.add_request(request.body, entry)
        self._last_request, started = request.body, time.monotonic()
        parts: list[bytes] = []
        self._open = None, parts, started
        response: ResponseStream = yield from self._watch(self._inner.send(request))
        self._open = response, parts, started

        def read() -> Effects[bytes]:
            data: bytes = yield from self._watch(response.read())
            parts.append(data)
            if not data:  # The response is written only now, so the disk never delays a stream.
                self._end_exchange(has_ended=True)
            return data

        return response._replace(read=read)

    def execute(self, pending: PendingCall, on_intent: IntentHook) -> Effects[Outcome]:
        def record_intent() -> Effects[None]:
            self._set_call(pending.index, INTERRUPTED.of(pending.call), writes=True)
            yield from blocking(self._recorder.sync)
            yield from on_intent()

        outcome = yield from self._inner.execute(pending, record_intent)
        approved = bool(outcome.approval and outcome.approval.is_granted)
        call, writes = outcome.of(pending.call), pending.tool.writes
        self._set_call(pending.index, call, writes=writes, approved=approved)
        return outcome

    def refused(self, index: int, call: Call) -> None:
        self._set_call(index, call, refused=True)
        self._inner.refused(index, call)

    def window(self) -> Effects[int | None]:
        window = yield from self._inner.window()
        if self._number:
            self._recorder.update("exchanges", self._number - 1, window=window)
        return window

    def finish(self, error: BaseException | None) -> None:
        # A full disk must not hide the error that ended the run.
        with suppress(*([FixtureError] if error else [])):
            self._end_exchange()
            if self._run:
                (index, state), paused = self._run, error.id if isinstance(error, Paused) else ""
                failure = failure_of(error) if isinstance(error, Exception) and not paused else None
                ending = {"outcome": outcome_of(error), "error": failure, "paused": paused}
                self._recorder.end_run(index, list(state.messages), self._last_request, **ending)

    def _watch(self, effects: Effects[Any]) -> Effects[Any]:
        try:
            return (yield from effects)
        except (OllamaError, LimitReached) as error:
            self._end_exchange(error=error)
            raise

    def _end_exchange(self, has_ended: bool = False, error: Exception | None = None) -> None:
        if self._open is None:
            return
        (response, parts, started), self._open = self._open, None
        reply = Reply(response.status, response.streamed) if response else Reply()
        reply.feed(b"".join(parts))
        reply.end()
        reply.has_ended = has_ended  # Or else it is whole only if it says that it is done.
        inherited, failure = (
            bool(response and response.is_replayed),
            failure_of(error) if error else None,
        )
        self._recorder.add_response(self._number, reply, started, failure, inherited)

    def _set_call(self, index: int, call: Call, **flags: bool) -> None:
        is_pending = call.status == "pending"
        record = CallRecord(
            index=index,
            name=call.name,
            arguments=call.arguments,
            status=call.status,
            content="" if is_pending else as_text(call.output),
            is_json=not (is_pending or isinstance(call.output, str)),
            recovered=call.recovered,
            **flags,
        )
        # Before its first request, a run has only the calls that it resumed with.
        owner: tuple[Kind, int] = ("exchanges", self._number - 1)
        if self._run and not self._number:
            owner = "runs", self._run[0]
        self._recorder.set_call(*owner, record)
