"""What makes two calls the same write: one tool, equal values, and one caller."""

import inspect
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._util import jsonio
from ..tools.calls import Toolbox
from ..tools.functions import Source, bound_arguments, layers
from ..tools.tool import Tool


@dataclass(frozen=True, eq=False)
class ToolBinding:
    """A tool's code, and all that the program has tied it to."""

    code: object
    tied_to: tuple[object, ...]
    """The values of its closures, its defaults, a partial's arguments and a method's object."""
    context: object
    """The run's context, if the tool takes that."""

    @classmethod
    def of(cls, tool: Tool[..., Any], context: object) -> "ToolBinding":
        """Return the binding of a tool in a run that has this context."""
        wrapped = list(layers(tool))
        code = getattr(wrapped[-1], "__code__", wrapped[-1])
        held = [value for layer in wrapped for value in _values_in(layer)]
        # A decorator holds the function that it wraps, which says nothing more about the tool.
        held = [value for value in held if not any(value is layer for layer in wrapped)]
        tied_to = (*held, *bound_arguments(tool).values())
        takes_context = any(each.source is Source.CONTEXT for each in tool.injected.values())
        return cls(code, tied_to, context if takes_context else None)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ToolBinding)
            and self.code is other.code
            and len(self.tied_to) == len(other.tied_to)
            and all(map(_is_same_object, self.tied_to, other.tied_to))
            and _are_equal(self.context, other.context)
        )


def binding_at(toolbox: Toolbox, context: object, path: Sequence[str]) -> ToolBinding | None:
    """Return the binding of the tool that these names lead to, through `as_tool` agents."""
    tool = toolbox.get(path[0]) if path else None
    if tool is None:
        return None
    if len(path) == 1:
        return ToolBinding.of(tool, context)
    return binding_at(tool.agent.toolbox, context, path[1:]) if tool.agent else None


class WriteIdentity(NamedTuple):
    """What tells one write from another in an agent's memory, and its caller from others."""

    values: str
    """A digest of the tool's name and the validated arguments."""
    spelling: str
    """The same for the arguments as written: a validator may add a time or a new id."""
    binding: ToolBinding
    path: tuple[str, ...]
    caller: str | None
    given: object
    """The context, the function and its bound arguments, which stand in for a missing `caller`."""

    @classmethod
    def of(
        cls,
        tool: Tool[..., Any],
        digests: tuple[str, str],
        path: tuple[str, ...],
        caller: str | None,
        context: object,
    ) -> "WriteIdentity":
        """Return the identity of a call whose `digests` are its `values` and its `spelling`."""
        # With a copy of the context's fields, since a program may reuse one object for everyone.
        fields = dict(jsonio.fields(context) or getattr(context, "__dict__", {}))
        *_, function = layers(tool.function)
        given = context, fields, function, bound_arguments(tool.function)
        return cls(*digests, ToolBinding.of(tool, context), path, caller, given)

    def is_like(self, other: "WriteIdentity") -> bool:
        """Return whether both run the same code with the same arguments, for whichever callers."""
        has_same_arguments = self.values == other.values or self.spelling == other.spelling
        return has_same_arguments and self.binding.code is other.binding.code

    def has_same_caller(self, other: "WriteIdentity") -> bool | None:
        """Return whether both are for one caller, or None if nobody has said."""
        if self.caller and other.caller:
            return self.caller == other.caller
        return True if _are_equal(self.given, other.given) else None


def _values_in(function: object) -> Iterator[object]:
    """Yield a function's defaults, and the values of its closure."""
    if not inspect.isfunction(function):
        return
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _is_same_object(one: object, other: object) -> bool:
    """Return whether two values are interchangeable. Two empty lists are equal, but are not."""
    return one is other or (isinstance(one, Hashable) and _are_equal(one, other))


def _are_equal(one: object, other: object) -> bool:
    with suppress(Exception):  # An array's `==` has no truth value.
        return one is other or bool(one == other)
    return False
