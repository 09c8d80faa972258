"""Run one case, live or from its recording, with stand-ins for its writes, and judge it."""

import base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ..agent import Agent, RunOptions, with_runtime
from ..errors import AgentError, DefinitionError, FixtureError, OllamaError, ReplayMismatch
from ..events import Request
from ..recording.player import Player
from ..recording.recorder import Recorder
from ..results import Call, Result
from ..tools.arguments import Validated
from ..tools.execute import WritePolicy
from ..tools.tool import Tool
from .cases import Case, Defaults, call_fits, calls_match
from .report import Trial

NO_RESULT = object()
_WRITE_DONE = "Done."
_AS_JSON = "(as JSON)"

_RAN = ("ok", "failed", "unknown")


class GivenResults:
    """What a case says that its calls return, for one run."""

    def __init__(self, agent: Agent, case: Case) -> None:
        self._case, self._defaults = case, defaults_for(agent, case)
        self._listed = [call for call in case.calls or () if "result" in call.model_fields_set]
        self.names = {*case.results, *(call.name for call in self._listed)}

    def take(self, call: Call) -> Any:
        """Return a result. A call listed several times gets each in turn, then the last."""
        is_loose = self._case.match == "bfcl"
        fitting = [e for e in self._listed if call_fits(e, call, self._defaults, is_loose)]
        if len(fitting) > 1:
            self._listed = [each for each in self._listed if each is not fitting[0]]
        return fitting[0].result if fitting else self._case.results.get(call.name, NO_RESULT)


def defaults_for(agent: Agent, case: Case) -> Defaults:
    """Return the tools' defaults. A Berkeley case has none: it lists what may be left out."""
    if case.match == "bfcl":
        return {}
    return {name: tool.defaults for name, tool in agent.toolbox.items()}


def for_case(agent: Agent, case: Case) -> Agent:
    """Return the agent for one run, with stand-ins for writes and for the results given."""
    given = GivenResults(agent, case)
    if unknown := {*given.names, *(call.name for call in case.calls or ())} - agent.toolbox.keys():
        raise DefinitionError(
            f"The case {case.id} names {min(unknown)!r}, which is not among the agent's tools: "
            f"{', '.join(agent.toolbox) or 'it has none'}."
        )
    tools = [
        _StandIn(tool, case, given) if tool.writes or name in given.names else tool
        for name, tool in agent.toolbox.items()
    ]
    tested = agent.replace(tools=tools, approve=lambda _: True, format=case.format or agent.format)
    # A real write that is unknown must not block its stand-in, nor be settled by it.
    policy = WritePolicy(forbid_nested_writes=True)
    return with_runtime(tested, unknown_writes=[], policy=policy)


class _StandIn(Tool[..., Any]):
    def __init__(self, tool: Tool[..., Any], case: Case, given: GivenResults) -> None:
        super().__init__(tool, state=None, reconcile=None)
        self._given = given
        if tool.writes or tool.name in case.results:  # It never runs, so it needs no context.
            self.function, self.injected = lambda *args, **kwargs: _WRITE_DONE, {}

    def validate(self, arguments: Any) -> Validated:
        # A result is chosen by the arguments that are scored, not by their Python values.
        as_json, as_python, as_data = super().validate(arguments)
        return Validated(as_json, as_python | {_AS_JSON: to_jsonable_python(as_json)}, as_data)

    def bind(
        self, arguments: Mapping[str, Any], context: Any = None, key: str = ""
    ) -> Callable[[], Any]:
        rest = dict(arguments)
        result = self._given.take(Call(self.name, rest.pop(_AS_JSON)))
        return super().bind(rest, context, key) if result is NO_RESULT else lambda: result


def run_options(case: Case, context: Any) -> RunOptions:
    images = list(map(base64.b64decode, case.images))
    return {
        "history": case.history,
        "images": images,
        "tool_choice": case.tool_choice,
        "context": context,
    }


def run_trial(agent: Agent, case: Case, context: Any, fixture: Path | None) -> Trial:
    """Run a case. It goes live only if `fixture` lacks the requests that it sends today."""
    options = run_options(case, context)
    if fixture is None:
        return _judged(agent, case, *_run(agent, case, options))
    with suppress(FixtureError, ReplayMismatch):
        if (player := Player(fixture)).fixture.outcome == "ok":
            result, error = _run(agent, case, options | {"replay": player})
            player.check_all_used()
            ran = (call for call in result.calls if call.status == "ok")
            given = GivenResults(agent, case)
            if all(given.take(call) in (NO_RESULT, call.output) for call in ran):
                return _judged(agent, case, result, error).model_copy(update={"replayed": True})
    with Recorder(fixture) as recorder:
        result, error = _run(agent, case, options | {"record": recorder})
        # A run that failed is a finished trial too, unless the server was only busy.
        recorder.close("failed" if isinstance(error, OllamaError) and error.transient else "ok")
    return _judged(agent, case, result, error)


def ends_evaluation(error: AgentError) -> bool:
    """Whether every other case would fail alike, as with no server, access or model."""
    is_unreachable = isinstance(error, OllamaError) and error.status in (None, 401, 403, 404)
    is_passing = isinstance(error, OllamaError) and error.transient
    is_ours = isinstance(error, DefinitionError | FixtureError | ReplayMismatch)
    return is_ours or (is_unreachable and not is_passing)


def judge(
    case: Case,
    calls: Sequence[Call],
    answer: str,
    error: str | None,
    defaults: Defaults | None = None,
) -> Trial:
    calls_right = None
    if case.calls is not None:
        calls_right = calls_match(case.calls, calls, defaults, case.match == "bfcl")
    lacking = [text for text in case.answer_contains if text.casefold() not in answer.casefold()]
    problems = [
        *["The calls are not the expected ones."] * (calls_right is False),
        *(f"The answer lacks {text!r}." for text in lacking),
    ]
    expected = [call.model_dump(exclude={"result"}) for call in case.calls or ()]
    return Trial(
        case=case.id,
        prompt=case.prompt,
        passed=not (problems or error),
        expected=None if case.calls is None else expected,
        calls=[{"name": call.name, "arguments": call.arguments} for call in calls],
        calls_right=calls_right,
        answer=answer,
        answer_right=not lacking if case.answer_contains else None,
        problems=problems,
        error=error,
    )


def _run(agent: Agent, case: Case, options: RunOptions) -> tuple[Result, AgentError | None]:
    with for_case(agent, case).events(case.prompt, **options) as events:
        try:
            for event in events:
                if case.first_round and isinstance(event, Request) and _ran(events.so_far):
                    break
        except AgentError as error:
            if ends_evaluation(error):
                raise
            return error.result, error
    return events.so_far, None


def _judged(agent: Agent, case: Case, result: Result, error: AgentError | None) -> Trial:
    answer, cause = ("", str(error)) if error else (result.text, None)
    trial = judge(case, _ran(result), answer, cause, defaults_for(agent, case))
    if isinstance(error, OllamaError) and not trial.expected and not trial.calls:
        trial.calls_right = None  # A server that fails has not chosen to make no call.
    usage = result.usage
    trial.requests, trial.tokens, trial.seconds = usage.requests, usage.total_tokens, usage.seconds
    if trial.calls_right is False:
        invalid = [str(call.output) for call in result.calls if call.status == "invalid"]
        trial.problems += invalid[-1:]
    return trial


def _ran(result: Result) -> list[Call]:
    return [call for call in result.calls if call.status in _RAN]
