"""A function that a model may ask for."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, cast, overload

from ..errors import DefinitionError
from ..results import Json
from . import schema, signatures
from .coerce import Invalid, convert, literal
from .signatures import Signature, Validated

P = ParamSpec("P")
R = TypeVar("R")

_NAME = re.compile(r"[\w.:/-]{1,128}")


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    writes: bool
    """Run only when the agent's `approve` says yes."""
    timeout: float | None
    state: Callable[..., Any]
    """Given a write's arguments, reads what it depends on. A change since approval stops it."""
    reconcile: Callable[..., Any]
    """Given the arguments of a write whose outcome is unknown, says whether it was applied."""


class Tool(Generic[P, R]):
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
        self.timeout = options.get("timeout")
        self.state = options.get("state")
        self.reconcile = options.get("reconcile")
        self.server = ""
        """The server that supplied the schema, if one did. A recording must then keep it."""
        try:
            if signature or not isinstance(function, Tool):
                self._signature: Signature = (
                    signature() if signature else signatures.of_function(function)
                )
            else:
                self._signature = function._signature
            self.description = options.get("description") or self._signature.description
            self._check_definition(options)
            self.parameters = self._signature.parameters
            inlined = schema.inline(self.parameters)
        except (ValueError, TypeError) as error:
            raise DefinitionError(f"Cannot use the tool {self.name!r}: {error}.") from None
        # Unlike JSON Schema, a tool takes only the arguments that it lists.
        self.inlined: Json = {"properties": {}, "additionalProperties": False} | inlined
        described = {"name": self.name, "description": self.description}
        self.schema: Json = {
            "type": "function",
            "function": described | {"parameters": schema.for_model(inlined)},
        }

    @staticmethod
    def from_schema(
        definition: Mapping[str, Any], handler: Callable[..., R], **options: Unpack[ToolOptions]
    ) -> "Tool[..., R]":
        """A tool with a hand-written schema. `handler` gets the arguments by keyword."""
        described = copy.deepcopy(definition.get("function", definition))
        parameters = described.get("parameters") or {"type": "object", "properties": {}}
        options.setdefault("description", described.get("description", ""))
        options.setdefault("name", described.get("name") or "(a schema with no name)")
        return Tool(handler, lambda: signatures.of_schema(parameters), **options)

    def _check_definition(self, options: ToolOptions) -> None:
        if unknown := options.keys() - ToolOptions.__annotations__.keys():
            raise ValueError(f"there is no option {min(unknown)!r}")
        if not _NAME.fullmatch(self.name):
            raise ValueError("give it a name of letters, digits, _ and -")
        if not isinstance(self.description, str) or not self.description.strip():
            raise ValueError("it has no description; write a docstring that says what it does")
        if self._signature.parameters.get("type", "object") != "object":
            raise ValueError('its parameters must have the type "object"')
        inner = inspect.unwrap(self.function)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise ValueError("it is a generator, which does nothing when called; return a list")
        if (self.state or self.reconcile) and not self.writes:
            raise ValueError("`state` and `reconcile` need writes=True")
        if self.timeout is not None and self.timeout <= 0:
            raise ValueError("its timeout must be above zero")

    def validate(self, arguments: Any) -> Validated:
        """Convert and check a model's arguments, or raise `Invalid`."""
        arguments = convert(self._unwrap(arguments), self.inlined | {"type": "object"})
        try:
            return self._signature.validate(arguments)
        except Invalid:
            raise
        except Exception as error:  # A user's validator may raise anything on unforeseen input.
            raise Invalid([f"{type(error).__name__}: {error}"]) from error

    def _unwrap(self, arguments: Any) -> Any:
        """Small models sometimes put the whole call where only its arguments belong."""
        if isinstance(arguments, dict) and arguments.get("name") == self.name:
            for key in ("arguments", "parameters"):
                if arguments.keys() == {"name", key} and key not in self.inlined["properties"]:
                    inner = arguments[key]
                    return literal(inner) if isinstance(inner, str) else inner
        return arguments

    def bind(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        keywords = dict(arguments)
        positional = [keywords.pop(name) for name in self._signature.positional]
        return functools.partial(self.function, *positional, **keywords)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> "Tool[..., R]": ...
    def __get__(self, instance: object, owner: type) -> "Tool[..., R]":
        """Bind a decorated method, with any `state` and `reconcile` from the same class."""
        if instance is None:
            return self
        bound = copy.copy(self)
        members = [member for cls in owner.__mro__ for member in vars(cls).values()]
        for role in ("function", "state", "reconcile"):
            function = getattr(self, role)
            if function and (role == "function" or any(function is member for member in members)):
                setattr(bound, role, functools.partial(function, instance))
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name}{' (writes)' if self.writes else ''}>"


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function, which stays callable. Use it bare or with options."""
    return Tool(function, **options) if function else functools.partial(Tool, **options)


def _inherited(function: Any) -> ToolOptions:
    """A partial or a decorator around a tool is still that tool: a write stays a write."""
    if isinstance(function, Tool):
        options: Any = {name: getattr(function, name) for name in ToolOptions.__annotations__}
    elif isinstance(function, functools.partial):
        options = _inherited(function.func)
        for guard in filter(options.get, ("state", "reconcile")):
            options[guard] = functools.partial(options[guard], *function.args, **function.keywords)
    else:
        options = _inherited(function.__wrapped__) if hasattr(function, "__wrapped__") else {}
    return cast(ToolOptions, options)


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)
