"""An agent as another's tool. Its run is a part of the outer one, and pauses with it."""

import functools
import time
from dataclasses import replace
from typing import Annotated, Any, TypedDict, Unpack

from pydantic import AfterValidator

from . import runs, statuses
from ._util import jsonio
from ._util.effects import Effect, Effects, intercepted
from .backends.live import DelegatingTool, LiveBackend
from .backends.nesting import ActiveCall
from .errors import ContextOverflow, IncompleteReply, LimitReached, Paused
from .events import Event
from .loop.config import Config
from .loop.inputs import prompt_input, resume_input
from .loop.state import RunInput
from .results import Result
from .streams import Stream
from .tools.calls import CallState, Outcome, as_text, unknown
from .tools.functions import Context
from .writes.approval import ApprovalChain
from .writes.ledger import latest_attempts
from .writes.progress import Approval
from .writes.shared import SharedWrite


class DelegateOptions(TypedDict, total=False):
    """The keywords that `Agent.as_tool` shares with `tool`."""

    final: bool
    repeatable: bool
    max_result: int | None


def _not_blank(prompt: str) -> str:
    if not prompt.strip():
        raise ValueError("it is empty")
    return prompt


class AgentTool(DelegatingTool):
    """What `Agent.as_tool` returns."""

    agent: Config

    def __init__(
        self,
        agent: Config,
        name: str,
        description: str,
        output: Any,
        **options: Unpack[DelegateOptions],
    ) -> None:
        def ask(
            prompt: Annotated[str, AfterValidator(_not_blank)], context: Context[Any] = None
        ) -> Any:
            """Run the agent.

            Args:
                prompt: The whole request, with every name and number that it needs.
            """
            given = prompt_input(agent, prompt, output, {"context": context})
            work = runs.prepare(agent, runs.WHOLE, given, {})
            return _answer(Stream[Event, Result](work).finish())

        super().__init__(ask, name=name, description=description, **options)
        self.agent = agent
        self._output = output
        self._options = options

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = functools.partial(AgentTool, **self._options)
        return rebuild, (self.agent, self.name, self.description, self._output)

    def delegate(self, call: CallState, outer: LiveBackend, inside: ActiveCall) -> Effects[None]:
        agent = self._within(outer)
        work = runs.prepare(agent, outer.mode, self._input(agent, call, outer), {}, outer.clock)
        outer.server.inner.append(work.server)

        def pass_on(step: Effect | list[Any]) -> Effects[Any]:
            if isinstance(step, Effect):
                return (yield step)
            if work.observe:
                for event in step:
                    work.observe(event)
            yield inside.take_events()

        def writes() -> list[SharedWrite]:
            return latest_attempts(inside.writes.beneath())

        started = time.monotonic()
        try:
            yield from intercepted(work.effects, pass_on)
        except Paused as paused:
            waiting = [replace(each, id=f"{call.id}/{each.id}") for each in paused.calls]
            call.write.approval = Approval(
                reading=paused.id, inner=jsonio.decode(paused.state), waiting=waiting
            )
            if made := writes():  # For a history in which the pause is never resumed.
                call.outcome = Outcome("pending", f"{self.name} waits for approval.{_listed(made)}")
            return
        except (ContextOverflow, IncompleteReply, LimitReached) as error:
            _end(call, Outcome("failed", f"Error: {error}"), writes())
        except BaseException:
            if made := writes():
                _end(call, unknown(f"{self.name} was interrupted."), made)
            raise
        else:
            can_see = outer.given.state.model_info.has_vision
            _end(call, Outcome.of(_answer(work.so_far()), can_see), writes())
        call.seconds = time.monotonic() - started

    def _within(self, outer: LiveBackend) -> Config:
        """Return the agent, with what it takes from the outer one where it has none itself."""
        agent, config = self.agent, outer.config
        approve = agent.approve
        if config.approve:
            approve = ApprovalChain.of(config.approve).inside(agent.approve)
        return replace(
            agent,
            approve=approve,
            caller=agent.caller or config.caller,
            tool_timeout=agent.tool_timeout or config.tool_timeout,
        )

    def _input(self, agent: Config, call: CallState, outer: LiveBackend) -> RunInput:
        context, state = outer.given.context, outer.given.state
        if call.write.approval and call.write.approval.inner:
            saved = jsonio.compact(call.write.approval.inner)
            return resume_input(saved, call.write.decisions, self._output, {"context": context})
        given = prompt_input(agent, call.values["prompt"], self._output, {"context": context})
        # Not random, so that two resumes of one state give its writes the same keys.
        given.state.id = jsonio.digest([state.id, state.steps, call.index])
        return given


def _answer(result: Result) -> Any:
    return result.text if result.output is None else result.output


def _end(call: CallState, outcome: Outcome, writes: list[SharedWrite]) -> None:
    """End a call to an agent. Unless all went well, the outer model is told of its writes."""
    has_unknown = any(statuses.is_in_doubt(write.status) for write in writes)
    if has_unknown or outcome.status != "ok":
        status = "unknown" if has_unknown else outcome.status
        outcome = Outcome(status, f"{as_text(outcome.output)}{_listed(writes)}")
    call.end(outcome)


def _listed(writes: list[SharedWrite]) -> str:
    if not writes:
        return ""
    listed = ", ".join(f"{write.name} ({write.status})" for write in writes)
    return f" It had made these writes, which must not be repeated: {listed}."
