"""Run valid calls: reads at once, writes only past approval and their guards."""

import contextvars
import copy
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from .._util import jsonio
from .._util.effects import Steps, together
from .._util.text import one_line
from ..results import Call
from .calls import INTERRUPTED, UNKNOWN, Job
from .invoke import Invocation
from .tool import Tool
from .writes import Doubt, Doubts, identity

Approver = Callable[[Call], Any]

is_aside = contextvars.ContextVar("is_aside", default=False)
"""Set while a tool runs. What it asks of Ollama may not be asked again on replay."""


class Runner:
    def __init__(
        self,
        approve: Approver | None,
        doubts: Doubts,
        timeout: float | None,
        deadline: float | None,
    ) -> None:
        self._approve = approve
        self._doubts = doubts
        self._default_timeout = timeout
        self._deadline = deadline

    def execute(self, jobs: Sequence[Job]) -> Steps[None]:
        """A write waits for the calls before it, and the calls after it wait for the write."""
        runnable = [(job, job.tool) for job in jobs if job.tool and job.is_pending]
        for writes, group in itertools.groupby(runnable, lambda pair: pair[1].writes):
            if writes:
                for job, tool in group:
                    yield from self._write(job, tool)
            else:
                yield from together([self._read(job, tool) for job, tool in group])

    def _write(self, job: Job, tool: Tool[..., Any]) -> Steps[None]:
        if self._approve is None:
            return job.settle(
                "denied", "Not run: this tool needs approval, and nobody can give it."
            )
        key = identity(tool, job.call.arguments)
        if doubt := self._doubts.get(key):
            yield from self._reconcile(job, tool, key, doubt)
        before = yield from self._read_state(job, tool)
        if not job.is_pending:
            return None
        # The approver gets a copy, so what it sees is what runs.
        ask = functools.partial(self._approve, copy.deepcopy(job.call))
        if (yield from Invocation(ask).steps()) is not True:
            return job.settle("denied", "Not run: approval was refused. Do not try it again.")
        after = yield from self._read_state(job, tool)
        if not job.is_pending or self._is_out_of_time(job):
            return None
        if after != before:
            return job.settle("denied", "Not run: the state it depends on changed after approval.")
        if not self._doubts.claim(key, doubt):
            return job.settle("unknown", f"{UNKNOWN} another run has just tried the same write.")

        job.settle("unknown", INTERRUPTED)  # A recording now holds the intent.
        attempt = self._invocation(tool.bind(job.arguments), tool)
        try:
            return (yield from _attempt(job, attempt, writes=True))
        finally:
            if job.call.status == "unknown":
                self._doubts.add(key, attempt)

    def _read(self, job: Job, tool: Tool[..., Any]) -> Steps[None]:
        if not self._is_out_of_time(job):
            yield from _attempt(job, self._invocation(tool.bind(job.arguments), tool), writes=False)

    def _reconcile(self, job: Job, tool: Tool[..., Any], key: str, doubt: Doubt) -> Steps[None]:
        """Leave the job pending only if the earlier attempt is found unapplied."""
        applied = None
        if tool.reconcile and not (doubt.attempt and doubt.attempt.is_running):
            with suppress(Exception):  # A reconcile function that fails has found nothing out.
                ask = functools.partial(tool.reconcile, **job.arguments)
                applied = yield from self._invocation(ask, tool).steps()
        if applied is True:
            self._doubts.confirm(key, doubt)
            job.settle("ok", "The earlier attempt was applied, so it was not repeated.")
        elif applied is not False:
            job.settle(
                "unknown", f"{UNKNOWN} an earlier attempt may have been applied. Not repeated."
            )

    def _read_state(self, job: Job, tool: Tool[..., Any]) -> Steps[bytes | None]:
        if not (tool.state and job.is_pending):
            return None
        try:
            state = yield from self._invocation(
                functools.partial(tool.state, **job.arguments), tool
            ).steps()
            # A snapshot, since a live object would always agree with itself.
            return to_json(state, bytes_mode="hex", fallback=vars)
        except Exception as error:
            job.settle("failed", f"Not run: its state is unreadable: {_describe(error)}")
            return None

    def _invocation(self, function: Callable[[], Any], tool: Tool[..., Any]) -> Invocation:
        time_left = self._deadline and max(0.001, self._deadline - time.monotonic())
        return Invocation(function, tool.timeout or self._default_timeout, time_left)

    def _is_out_of_time(self, job: Job) -> bool:
        if self._deadline and time.monotonic() >= self._deadline:
            job.settle("denied", "Not run: the run is out of time.")
        return not job.is_pending


def _attempt(job: Job, attempt: Invocation, writes: bool) -> Steps[None]:
    was_aside = is_aside.get()
    is_aside.set(True)
    try:
        value = yield from attempt.steps()
    except Exception as error:
        if writes and _is_timeout(error):
            cause = "the write timed out and may have been applied. Do not repeat it."
            return job.settle("unknown", f"{UNKNOWN} {cause}")
        return job.settle("failed", f"Error: {_describe(error)}")
    finally:
        is_aside.set(was_aside)
    try:
        output = value if isinstance(value, str) else jsonio.decode(jsonio.compact(value))
    except Exception:
        # A write has happened all the same, and a failure would invite the model to repeat it.
        told = f"The tool ran, but its result ({type(value).__name__}) has no JSON form."
        return job.settle("ok" if writes else "failed", told)
    return job.settle("ok", output)


def _is_timeout(error: object, depth: int = 0) -> bool:
    """Libraries each have their own timeout error, with no common base, and wrap each other's."""
    if not isinstance(error, BaseException) or depth > 10:
        return False
    inner = [error.__cause__ or error.__context__, *error.args, *getattr(error, "exceptions", ())]
    is_named = any("Timeout" in cls.__name__ for cls in type(error).__mro__)
    return is_named or any(_is_timeout(each, depth + 1) for each in inner)


def _describe(error: Exception) -> str:
    message = str(error) or ("the tool took too long" if isinstance(error, TimeoutError) else "")
    return f"{type(error).__name__}: {one_line(message, 1000)}".removesuffix(": ")
