"""Run valid calls: reads at once, writes only past approval and their guards."""

import contextvars
import copy
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from .. import jsonio
from ..effects import Steps, together
from ..results import Call
from ..text import one_line
from .doubts import Doubts
from .invoke import Invocation
from .jobs import INTERRUPTED, UNKNOWN, Job
from .tool import Tool

Approver = Callable[[Call], Any]

inside_tool = contextvars.ContextVar("inside_tool", default=False)
"""Set while a tool runs. What it asks of Ollama is not repeated on replay."""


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
                yield from together([self._run(job, tool) for job, tool in group])

    def _write(self, job: Job, tool: Tool[..., Any]) -> Steps[None]:
        if self._approve is None:
            return job.settle(
                "denied", "Not run: this tool needs approval, and nobody can give it."
            )
        is_repeat = self._doubts.has(tool, job.call.arguments)
        if is_repeat and not (yield from self._is_unapplied(job, tool)):
            return None
        before = yield from self._read_state(job, tool)
        if not job.is_pending:
            return None
        # The approver gets a copy, so what it sees is what runs.
        ask = functools.partial(self._approve, copy.deepcopy(job.call))
        if (yield from Invocation(ask).steps()) is not True:
            return job.settle("denied", "Not run: approval was refused. Do not try it again.")
        after = yield from self._read_state(job, tool)
        if not job.is_pending:
            return None
        if after != before:
            return job.settle("denied", "Not run: the state it depends on changed after approval.")
        if not is_repeat and self._doubts.has(tool, job.call.arguments):
            return job.settle("unknown", f"{UNKNOWN} the same write just timed out elsewhere.")
        return (yield from self._run(job, tool))

    def _is_unapplied(self, job: Job, tool: Tool[..., Any]) -> Steps[bool]:
        applied = None
        if tool.reconcile and not self._doubts.is_running(tool, job.call.arguments):
            with suppress(Exception):  # A reconcile function that fails has found nothing out.
                applied = yield from self._consult(tool.reconcile, job, tool)
        if applied is True:
            job.settle("ok", "The earlier attempt was applied, so it was not repeated.")
        elif applied is not False:
            job.settle(
                "unknown", f"{UNKNOWN} an earlier attempt may have been applied. Not repeated."
            )
        return applied is False

    def _read_state(self, job: Job, tool: Tool[..., Any]) -> Steps[Any]:
        try:
            # A copy, or a function that returns a live object would always agree with itself.
            return tool.state and copy.deepcopy((yield from self._consult(tool.state, job, tool)))
        except Exception as error:
            return job.settle("failed", f"Not run: its state is unreadable: {_describe(error)}")

    def _consult(self, guard: Callable[..., Any], job: Job, tool: Tool[..., Any]) -> Steps[Any]:
        return Invocation(functools.partial(guard, **job.arguments), self._timeout(tool)).steps()

    def _run(self, job: Job, tool: Tool[..., Any]) -> Steps[None]:
        time_left = None if self._deadline is None else self._deadline - time.monotonic()
        if time_left is not None and time_left <= 0:
            return job.settle("denied", "Not run: the run is out of time.")
        attempt = Invocation(tool.bind(job.arguments), self._timeout(tool), time_left)
        if tool.writes:
            job.settle("unknown", INTERRUPTED)  # A recording now holds the intent.
            self._doubts.clear(tool, job.call.arguments)
        outside = inside_tool.get()
        inside_tool.set(True)
        try:
            value = yield from attempt.steps()
        except Exception as error:
            if tool.writes and _is_timeout(error):
                self._doubts.add(tool, job.call.arguments, attempt)
                cause = "the write timed out and may have been applied. Do not repeat it."
                return job.settle("unknown", f"{UNKNOWN} {cause}")
            return job.settle("failed", f"Error: {_describe(error)}")
        except BaseException:
            if tool.writes:
                self._doubts.add(tool, job.call.arguments, attempt)
            raise
        finally:
            inside_tool.set(outside)
        try:
            output = value if isinstance(value, str) else jsonio.decode(jsonio.compact(value))
        except Exception:
            # A write has happened all the same, and a failure would invite the model to repeat it.
            told = f"The tool ran, but returned a {type(value).__name__} that has no JSON form."
            return job.settle("ok" if tool.writes else "failed", told)
        return job.settle("ok", output)

    def _timeout(self, tool: Tool[..., Any]) -> float | None:
        return tool.timeout or self._default_timeout


def _is_timeout(error: Exception) -> bool:
    """HTTP and database libraries each have their own timeout error, with no common base."""
    return any("Timeout" in cls.__name__ for cls in type(error).__mro__)


def _describe(error: Exception) -> str:
    message = str(error) or ("the tool took too long" if isinstance(error, TimeoutError) else "")
    return f"{type(error).__name__}: {one_line(message, 1000)}".removesuffix(": ")
