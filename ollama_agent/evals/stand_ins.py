"""Keep an agent's writes from running in an evaluation, and give it a case's results."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from ..agent import Agent, with_runtime
from ..errors import DefinitionError
from ..results import Call
from ..tools.arguments import Validated
from ..tools.execute import WritePolicy
from ..tools.ledger import UnknownWrites
from ..tools.tool import Tool
from . import scoring
from .cases import Case

NO_RESULT = object()
_WRITE_DONE = "Done."
_AS_JSON = "(as JSON)"


class GivenResults:
    """What a case says that its calls return, for one run."""

    def __init__(self, agent: Agent, case: Case) -> None:
        self._case, self._defaults = case, defaults_for(agent, case)
        self._listed = [call for call in case.calls or () if "result" in call.model_fields_set]
        self.names = {*case.results, *(call.name for call in self._listed)}

    def take(self, call: Call) -> Any:
        """Return a result. A call listed several times gets each in turn, then the last."""
        is_loose = self._case.match == "bfcl"
        fitting = [e for e in self._listed if scoring.call_fits(e, call, self._defaults, is_loose)]
        if len(fitting) > 1:
            self._listed = [each for each in self._listed if each is not fitting[0]]
        return fitting[0].result if fitting else self._case.results.get(call.name, NO_RESULT)


def defaults_for(agent: Agent, case: Case) -> scoring.Defaults:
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
    policy = WritePolicy(none_when_nested=True)
    return with_runtime(tested, unknown_writes=UnknownWrites(), policy=policy)


class _StandIn(Tool[..., Any]):
    def __init__(self, tool: Tool[..., Any], case: Case, given: GivenResults) -> None:
        super().__init__(tool, state=None, reconcile=None)
        self._given = given
        if tool.writes or tool.name in case.results:  # It never runs, so it needs no context.
            self.function, self.injected = lambda *args, **kwargs: _WRITE_DONE, {}

    def validate(self, arguments: Any) -> Validated:
        # A result is chosen by the arguments that are scored, not by their Python values.
        as_json, as_python = super().validate(arguments)
        return Validated(as_json, as_python | {_AS_JSON: to_jsonable_python(as_json)})

    def bind(
        self, arguments: Mapping[str, Any], context: Any = None, key: str = ""
    ) -> Callable[[], Any]:
        rest = dict(arguments)
        result = self._given.take(Call(self.name, rest.pop(_AS_JSON)))
        return super().bind(rest, context, key) if result is NO_RESULT else lambda: result
