"""A function that a model may ask for."""

import copy
import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import (
    Any,
    Generic,
    ParamSpec,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    overload,
)

from .._util import jsonio
from .._util.secrets import Secrets
from ..errors import DefinitionError
from ..results import Json
from ..wire.messages import misplaced_schema
from . import functions, schema, signatures
from .arguments import (
    ArgumentError,
    Problem,
    Validated,
    comparable,
    convert,
    literal,
    without_placeholders,
)
from .exceptions import describe
from .functions import Injected, injected_parameters, values_for
from .signatures import Signature

P = ParamSpec("P")
R = TypeVar("R")

NAME = re.compile(r"[\w.:/-]{1,128}")
_GUARDS = ("state", "reconcile")


class ToolOptions(TypedDict, total=False):
    """The keywords of `tool`, `Tool` and `Tool.from_schema`."""

    name: str
    description: str
    writes: bool
    """Run only when the agent's `approve` says yes."""
    repeatable: bool
    """The same call may be made again in one run: to poll, or to make one write twice."""
    final: bool
    """Its result is the answer, with no further request."""
    timeout: float | None
    max_result: int | None
    """Characters of the result that the model gets, in place of the agent's limit."""
    state: Callable[..., Any] | None
    """Given a write's arguments, reads what it depends on. A change since approval stops it."""
    reconcile: Callable[..., Any] | None
    """Given the arguments of a write whose outcome is unknown, says whether it was applied."""


class InnerAgent(Protocol):
    """What the layers below `Agent` need to know of one that is a tool."""

    @property
    def toolbox(self) -> "Mapping[str, Tool[..., Any]]":
        """Its tools by their names."""

    @property
    def context_user(self) -> str | None:
        """Names a part of it that cannot run without a context."""


class Tool(Generic[P, R]):
    """A function with the schema that describes it to the model and checks each call.

    It stays callable, and `schema` is its entry in a request's `tools`. See `tool` for the options.
    """

    agent: InnerAgent | None = None
    """The agent that it runs, if `Agent.as_tool` made it."""
    is_stand_in = False

    def __init__(
        self,
        function: Callable[P, R],
        signature: Callable[[], Signature] | None = None,
        /,
        **options: Unpack[ToolOptions],
    ) -> None:
        options = _inherited(function) | options
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = options.get("name") or _name_of(function)
        self.writes = options.get("writes", False)
        self.repeatable = options.get("repeatable", False)
        self.final = options.get("final", False)
        self.timeout = options.get("timeout")
        self.max_result = options.get("max_result")
        self.state = options.get("state")
        self.reconcile = options.get("reconcile")
        self.server = ""
        """The server that supplied the schema, if one did. A recording must then keep it."""
        self.is_idempotent = False
        """Its server says that making a call twice does no harm."""
        self.secrets = Secrets()
        """Those of its server, which a run that has this tool hides too."""
        *_, innermost = functions.layers(function)
        self.package = str(getattr(innermost, "__module__", "")).partition(".")[0]
        """The top-level package whose errors count as the tool's own."""
        if isinstance(function, Tool) and not signature:
            signature = function._make_signature
            self.server = function.server
            self.is_idempotent = function.is_idempotent
            self.secrets = function.secrets
        self._make_signature: Callable[[], Signature] | None = signature
        try:
            unbound = function.__func__ if isinstance(function, classmethod) else function
            self._signature = signature() if signature else signatures.of_function(unbound)
            self.injected = injected_parameters(unbound)
            self.description = options.get("description") or self._signature.description
            self.parameters = self._signature.parameters
            self._check_definition(options)
            inlined = schema.inline(self.parameters)
        except (ValueError, TypeError) as error:
            raise DefinitionError(f"Cannot use the tool {self.name!r}: {error}.") from None
        # Unlike JSON Schema, a tool takes only the arguments that it lists.
        self.inlined: Json = {"properties": {}, "additionalProperties": False} | inlined
        listed = inlined.get("properties", {}).items()
        self.defaults: Json = {name: each["default"] for name, each in listed if "default" in each}
        shown = schema.for_model(inlined)
        self.definition: Json = {
            "name": self.name,
            "description": self.description,
            "parameters": shown,
        }
        self.schema: Json = {
            "type": "function",
            "function": self.definition | {"parameters": schema.with_types(shown)},
        }

    @staticmethod
    def from_schema(
        definition: Mapping[str, Any], handler: Callable[..., R], **options: Unpack[ToolOptions]
    ) -> "Tool[..., R]":
        """Make a tool with a hand-written schema. `handler` gets the arguments by keyword."""
        if problem := misplaced_schema(definition):
            raise DefinitionError(f"Cannot use this tool definition. {' '.join(problem)}")
        described = copy.deepcopy(definition.get("function", definition))
        parameters = described.get("parameters") or {"type": "object", "properties": {}}
        options.setdefault("description", described.get("description", ""))
        options.setdefault("name", described.get("name") or "(a schema with no name)")
        return Tool(handler, functools.partial(signatures.of_schema, parameters), **options)

    @property
    def may_write(self) -> bool:
        """Whether it is a write, or runs an agent."""
        return self.writes or self.agent is not None

    def _check_definition(self, options: ToolOptions) -> None:
        if unknown := options.keys() - ToolOptions.__annotations__.keys():
            raise ValueError(f"there is no option {min(unknown)!r}")
        if not NAME.fullmatch(self.name):
            raise ValueError("give it a name of letters, digits, _ and -")
        if not isinstance(self.description, str) or not self.description.strip():
            raise ValueError("it has no description; write a docstring that says what it does")
        if self.parameters.get("type", "object") != "object":
            raise ValueError('its parameters must have the type "object"')
        if both := self.injected.keys() & self.parameters.get("properties", {}).keys():
            raise ValueError(f"its schema offers {min(both)!r}, which the program fills in")
        inner = inspect.unwrap(self.function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise ValueError("it is a generator, which does nothing when called; return a list")
        if (self.state or self.reconcile) and not self.writes:
            raise ValueError("`state` and `reconcile` need writes=True")
        for name in ("timeout", "max_result"):
            if (limit := getattr(self, name)) is not None and limit <= 0:
                raise ValueError(f"its {name} must be above zero")

    def validate(self, arguments: Any, secrets: Secrets | None = None) -> Validated:
        """Convert and check a model's arguments, or raise `ArgumentError` without `secrets`."""
        secrets = secrets or self.secrets
        shape = self.inlined | {"type": "object"}
        if not self._signature.checks_formats:
            shape = schema.without_formats(shape)
        arguments = convert(self._unwrap(arguments), shape)
        try:
            return self._check(arguments, secrets)
        except ArgumentError as error:
            # A placeholder can be a string, and still be no date or decimal.
            refused = [p.path for p in error.problems if isinstance(p, Problem) and p.is_wrong_type]
            kept = without_placeholders(arguments, shape, refused)
            if kept == arguments:
                raise
        return self._check(kept, secrets)

    def _check(self, arguments: Json, secrets: Secrets) -> Validated:
        try:
            return self._signature.validate(arguments)
        except ArgumentError:
            raise
        except Exception as error:  # A user's validator may raise anything on unforeseen input.
            raise ArgumentError([describe(error, secrets)]) from error

    def _unwrap(self, arguments: Any) -> Any:
        """Take the arguments out of a whole call, which small models may put in their place."""
        if isinstance(arguments, dict) and arguments.get("name") == self.name:
            for key in ("arguments", "parameters"):
                if arguments.keys() == {"name", key} and key not in self.inlined["properties"]:
                    inner = arguments[key]
                    return literal(inner) if isinstance(inner, str) else inner
        return arguments

    def identity(self, arguments: Any) -> str:
        """Return a digest of a model's arguments, which calls with equal validated values share."""
        with suppress(ArgumentError, TypeError):  # pydantic cannot dump a set of models.
            arguments = self.validate(arguments).as_data()
        return jsonio.digest([self.name, comparable(arguments, self.inlined)])

    def bind(
        self, arguments: Mapping[str, Any], context: Any = None, key: str = ""
    ) -> Callable[[], Any]:
        """Return the function, ready to call. `key` is the idempotency key."""
        keywords = {name: value for name, value in arguments.items() if name not in self.injected}
        if self.injected:
            keywords |= values_for(self.injected, context, key)
        positional = [keywords.pop(name) for name in self._signature.positional if name in keywords]
        return functools.partial(self.function, *positional, **keywords)

    def injected_into(self, guard: Callable[..., Any]) -> dict[str, Injected]:
        """Return a guard's injected parameters: by their hints, or by the tool's own names."""
        listed = functions.parameters(guard)
        shared = {name: each for name, each in self.injected.items() if name in listed}
        return shared | injected_parameters(guard)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> "Tool[..., R]": ...
    def __get__(self, instance: object, owner: type) -> "Tool[..., R]":
        """Bind a decorated method, with any `state` and `reconcile` from the same class."""
        if instance is None and not isinstance(self.function, classmethod):
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self))
        members = [member for cls in owner.__mro__ for member in vars(cls).values()]
        for role in ("function", *_GUARDS):
            function = getattr(self, role)
            if function and (role == "function" or any(function is member for member in members)):
                is_descriptor = hasattr(function, "__get__") and not isinstance(
                    function, functools.partial
                )
                method = (
                    function.__get__(instance, owner)
                    if is_descriptor
                    else functools.partial(function, instance)
                )
                setattr(bound, role, method)
        vars(bound)["__wrapped__"] = bound.function
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function has given its name to its tool, so pickle finds only the tool.
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        rebuild = functools.partial(Tool, **_inherited(self))
        return rebuild, (self.function, self._make_signature), {"server": self.server}

    def __repr__(self) -> str:
        return f"<Tool {self.name}{' (writes)' if self.writes else ''}>"


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function, which stays callable. Use it bare or with options.

    Args:
        name, description: In place of the function's name and docstring.
        writes: The tool changes something, so it runs only when approved.
        repeatable: The same call may be made again in a run, to poll or to write twice.
        final: A successful result is the answer, and `result.output` is its value.
        timeout: Seconds after which the run stops waiting for it.
        max_result: Characters of its result that the model gets.
        state: Reads what a write depends on. A change since approval stops the write.
        reconcile: Says whether a write whose outcome is unknown was applied.
    """
    return Tool(function, **options) if function else functools.partial(Tool, **options)


def _inherited(function: Any) -> ToolOptions:
    """Return the options of a tool inside `function`, so that a wrapped write stays a write."""
    outer: list[Any] = []
    for layer in functions.layers(function):
        if isinstance(layer, Tool):
            break
        outer.insert(0, layer)
    else:
        return {}
    options: Any = {name: getattr(layer, name) for name in ToolOptions.__annotations__}
    for partial in (each for each in outer if isinstance(each, functools.partial)):
        for guard in filter(options.get, _GUARDS):
            options[guard] = functools.partial(options[guard], *partial.args, **partial.keywords)
    if options["name"] == "__call__":
        del options["name"]
    return cast(ToolOptions, options)


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)
