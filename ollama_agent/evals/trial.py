"""Run one case, live or from its recording, with stand-ins for its writes, and judge it."""

import base64
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from .._util import jsonio
from .._util.secrets import Secrets
from .._util.text import one_line
from ..agent import Agent, all_tools, with_inner_agents, with_runtime
from ..errors import AgentError, DefinitionError, FixtureError, OllamaError, ReplayMismatch
from ..events import Nested, Request, ToolResult
from ..recording.player import Player
from ..recording.recorder import Recorder
from ..results import Call, Result
from ..runs import RunOptions, options_from, secrets_of
from ..statuses import has_run
from ..tools.arguments import Validated
from ..tools.exceptions import describe
from ..tools.tool import Tool
from ..writes.policy import WritePolicy
from .cases import Case, Check, Defaults, call_fits, calls_match, field_scores, holds
from .report import Trial

NO_RESULT = object()
_WRITE_DONE = "Done."
_AS_JSON = "(as JSON)"
_OTHER_CALLS = "The calls are not the expected ones."


class GivenResults:
    """What a case says that its calls return, for one run."""

    def __init__(self, agent: Agent, case: Case) -> None:
        self._case = case
        self._defaults = defaults_for(agent, case)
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
    unknown_calls = {call.name for call in case.calls or ()} - agent.toolbox.keys()
    unknown_results = given.names - {tool.name for tool in all_tools(agent)}
    if unknown := unknown_calls or unknown_results:
        raise DefinitionError(
            f"The case {case.id} names {min(unknown)!r}, which is not among the agent's tools: "
            f"{', '.join(agent.toolbox) or 'it has none'}."
        )
    return _with_stand_ins(agent.replace(format=case.format or agent.format), case, given)


def _with_stand_ins(agent: Agent, case: Case, given: GivenResults) -> Agent:
    tools = [
        _StandIn(tool, case, given) if tool.writes or name in given.names else tool
        for name, tool in agent.toolbox.items()
    ]
    tested = agent.replace(tools=tools, approve=lambda _: True)
    changed = with_inner_agents(tested, lambda inner: _with_stand_ins(inner, case, given))
    # A real write that is unknown must not block its stand-in, nor be settled by it.
    return with_runtime(changed, unknown_writes=[], policy=WritePolicy(only_stand_ins=True))


class _StandIn(Tool[..., Any]):
    def __init__(self, tool: Tool[..., Any], case: Case, given: GivenResults) -> None:
        # A copy, since reading the tool's signature again for each run would be slow.
        vars(self).update(vars(tool))
        self.state = self.reconcile = self.agent = None
        self.is_stand_in = True
        self._given = given
        if tool.writes or tool.name in case.results:  # It never runs, so it needs no context.
            self.function = lambda *args, **kwargs: _WRITE_DONE
            self.injected = {}

    def validate(self, arguments: Any, secrets: Secrets | None = None) -> Validated:
        # A result is chosen by the arguments that are scored, not by their Python values.
        as_json, as_python, as_data = super().validate(arguments, secrets)
        return Validated(as_json, as_python | {_AS_JSON: to_jsonable_python(as_json)}, as_data)

    def bind(
        self, arguments: Mapping[str, Any], context: Any = None, key: str = ""
    ) -> Callable[[], Any]:
        rest = dict(arguments)
        result = self._given.take(Call(self.name, rest.pop(_AS_JSON)))
        return super().bind(rest, context, key) if result is NO_RESULT else lambda: result


def run_options(case: Case, context: Any) -> RunOptions:
    """Return the keywords with which a case is run."""
    images = list(map(base64.b64decode, case.images))
    options = options_from(case._settings)
    options |= {"history": case.history, "images": images, "context": context}
    options["tool_choice"] = case.tool_choice
    return options


class Setup(NamedTuple):
    """What all the cases of an evaluation share."""

    context: Any = None
    output: Any = None
    checks: Sequence[Check] = ()


def run_trial(agent: Agent, case: Case, setup: Setup, fixture: Path | None) -> Trial:
    """Run a case. It goes live only if `fixture` lacks what it sends and is given today."""
    if fixture is None:
        return _judged(agent, case, setup, *_run(agent, case, setup, {})[:2])
    with suppress(FixtureError, ReplayMismatch):
        if (player := Player(fixture)).fixture.outcome == "ok":
            result, error, calls = _run(agent, case, setup, {"replay": player})
            player.check_all_used()
            given = _given(agent, case, calls)
            is_current = player.fixture.manifest.given in (None, list(given)) and all(
                calls[at].output == value for at, value in given.items()
            )
            if is_current and not isinstance(error, OllamaError):
                trial = _judged(agent, case, setup, result, error)
                return trial.model_copy(update={"replayed": True})
    with Recorder(fixture) as recorder:
        result, error, calls = _run(agent, case, setup, {"record": recorder})
        recorder.note_given(list(_given(agent, case, calls)))
        # A run that failed is a finished trial too, unless that was the server's doing.
        recorder.close("failed" if isinstance(error, OllamaError) else "ok")
    return _judged(agent, case, setup, result, error)


def _given(agent: Agent, case: Case, calls: list[Call]) -> dict[int, Any]:
    """Return the results that the case gives a run's calls, by their positions."""
    given = GivenResults(agent, case)
    taken = ((at, given.take(call)) for at, call in enumerate(calls) if call.status == "ok")
    return {at: to_jsonable_python(value) for at, value in taken if value is not NO_RESULT}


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
    """Score what a run did against what its case expects."""
    calls_right = None
    if case.calls is not None:
        calls_right = calls_match(case.calls, calls, defaults, case.match == "bfcl")
    lacking = [text for text in case.answer_contains if not holds(answer, text)]
    problems = [_OTHER_CALLS] if calls_right is False else []
    problems += [f"The answer lacks {text!r}." for text in lacking]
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


def _run(
    agent: Agent, case: Case, setup: Setup, fixtures: RunOptions
) -> tuple[Result, AgentError | None, list[Call]]:
    """Return the run, its error, and its calls followed by those of the agents inside it."""
    options = run_options(case, setup.context) | fixtures
    inner = list[Call]()
    with for_case(agent, case).events(case.prompt, output=setup.output, **options) as events:
        try:
            for event in events:
                if case.first_round and isinstance(event, Request) and _ran(events.so_far):
                    break
                if isinstance(event, Nested) and isinstance(own := event.innermost, ToolResult):
                    inner.append(own.call)
        except AgentError as error:
            if ends_evaluation(error):
                raise
            return error.result, error, [*error.result.calls, *inner]
    return events.so_far, None, [*events.so_far.calls, *inner]


def _judged(
    agent: Agent, case: Case, setup: Setup, result: Result, error: AgentError | None
) -> Trial:
    answer, cause = ("", str(error)) if error else (result.text, None)
    trial = judge(case, _ran(result), answer, cause, defaults_for(agent, case))
    if isinstance(error, OllamaError) and not trial.expected and not trial.calls:
        trial.calls_right = None  # A server that fails has not chosen to make no call.
    usage = result.usage
    trial.answer = result.text
    trial.requests = usage.requests
    trial.tokens = usage.total_tokens
    trial.seconds = usage.seconds
    trial.key = jsonio.digest(case.model_dump(mode="json", exclude={"id"}, exclude_defaults=True))
    invalid = [str(call.output) for call in result.calls if call.status == "invalid"]
    if trial.calls_right and _has_uncorrected_call(result):
        trial.calls_right = False
        trial.problems.insert(0, _OTHER_CALLS)
    if trial.calls_right is False:
        trial.problems += invalid[-1:]
    trial.fields = field_scores(case.output, None if error else result.output)
    wrong = (
        []
        if error
        else [
            f"`{name}` is not {one_line(jsonio.compact(case.output[name]), 80)}."
            for name, is_right in trial.fields.items()
            if not is_right
        ]
    )
    checks = [*setup.checks, *filter(None, [case.check])]
    if not error:
        objections = (_objection(check, result, secrets_of(agent)) for check in checks)
        wrong += filter(None, objections)
    if checks or case.output:
        trial.answer_right = trial.answer_right is not False and not (wrong or error)
    trial.problems += wrong
    trial.passed = not (trial.problems or error)
    return trial


def _objection(check: Check, result: Result, secrets: Secrets) -> str:
    """Say why a check does not pass a run, if it does not. One that raises fails only its case."""
    name = getattr(check, "__name__", "check")
    try:
        verdict = check(result)
        if verdict in (True,):  # Not by truth: `(False, "why")` is true. NumPy's True is equal.
            return ""
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Such as `sys.exit` and `pytest.fail`.
        return f"{name} raised {describe(error, secrets)}"
    if inspect.iscoroutine(verdict):
        verdict.close()
        raise DefinitionError(f"The check {name} is async. Make it a plain function.")
    return (isinstance(verdict, str) and verdict) or f"{name} returned {verdict!r}, and not True."


def _has_uncorrected_call(result: Result) -> bool:
    """Whether the model made an invalid call, and no later reply made one that ran."""
    calls = [*result.calls]
    for message in reversed(result.messages):
        count = min(len(message.get("tool_calls") or ()), len(calls))
        statuses = [calls.pop().status for _ in range(count)]
        if "invalid" in statuses:
            return True
        if any(map(has_run, statuses)):
            return False
    return False


def _ran(result: Result) -> list[Call]:
    return [call for call in result.calls if has_run(call.status)]
