"""Look into a user's function: through what wraps it, and for the parameters that we fill in.

The model can neither see nor set those: they get the run's context, or an idempotency key.
"""

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, TypeVar

from .._util import patterns

T = TypeVar("T")

_MAX_DEPTH = 6
"""An alias may refer to itself."""
_STRING = patterns.pattern(r"""(['"])(?:\\.|(?!\1).)*\1""")


def layers(function: Any) -> Iterator[Any]:
    """Yield `function` and everything that it wraps, from the outside in."""
    for _ in range(100):
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif is_callable_object(function):
            function = function.__call__
        else:
            return


def is_callable_object(function: Any) -> bool:
    """Return whether this is an instance whose class has a `__call__` written in Python."""
    method = inspect.getattr_static(type(function), "__call__", None)
    return inspect.isfunction(method) or hasattr(method, "__wrapped__")


def bound_arguments(function: Any) -> dict[str, Any]:
    """Return what the program has fixed: a partial's arguments, and a method's object."""
    bound: dict[str, Any] = {}
    positional: list[Any] = []
    for layer in layers(function):
        if isinstance(layer, functools.partial):
            bound = layer.keywords | bound
            positional = [*layer.args, *positional]
        elif inspect.ismethod(layer):
            positional.insert(0, layer.__self__)
    return {str(at): value for at, value in enumerate(positional)} | bound


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """Return a function's parameters, even if a hint names something that only mypy sees."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    return inspect.signature(function).parameters


def namespace(function: Any) -> dict[str, Any]:
    """Return where the names in a function's annotations are defined."""
    *_, inner = layers(function)
    return getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner) or typing)


def return_type(function: Any) -> Any:
    """Return a function's return annotation, evaluated if it is text."""
    *_, inner = layers(function)
    holder = SimpleNamespace(__annotations__={"return": inner.__annotations__["return"]})
    return typing.get_type_hints(holder, namespace(function), include_extras=True)["return"]


class Source(Enum):
    """What the program puts into a parameter that the model does not see."""

    CONTEXT = "context"
    IDEMPOTENCY_KEY = "idempotency key"


Context = Annotated[T, Source.CONTEXT]
"""A parameter annotated `Context[User]` gets the object given as `run(..., context=user)`."""

IdempotencyKey = Annotated[str, Source.IDEMPOTENCY_KEY]
"""A parameter of this type gets an id for this write, the same in every resume of its run."""


class Injected(NamedTuple):
    """A parameter that the program fills in."""

    source: Source
    is_required: bool


def injected_parameters(function: Callable[..., Any] | None) -> dict[str, Injected]:
    """Return the parameters of a function that the program fills in, by their names."""
    if function is None:
        return {}
    try:
        listed = parameters(function)
    except ValueError:  # Some built-ins have no signature.
        return {}
    scope = namespace(function)
    bound = bound_arguments(function)
    return {
        name: Injected(source, parameter.default is parameter.empty)
        for name, parameter in listed.items()
        if name not in bound and (source := _source(parameter.annotation, scope))
    }


def needs_context(function: Callable[..., Any] | None) -> bool:
    """Return whether a function cannot be called without a run's context."""
    return Injected(Source.CONTEXT, True) in injected_parameters(function).values()


def values_for(parameters: Mapping[str, Injected], context: Any, key: str = "") -> dict[str, Any]:
    """Return the keywords that fill in injected parameters. One with no value is left out."""
    given = {Source.CONTEXT: context, Source.IDEMPOTENCY_KEY: key}
    return {name: given[p.source] for name, p in parameters.items() if given[p.source] is not None}


def _source(annotation: Any, scope: dict[str, Any], depth: int = 0) -> Source | None:
    if isinstance(annotation, Source):
        return annotation
    if annotation is None or depth > _MAX_DEPTH or typing.get_origin(annotation) is typing.Literal:
        return None
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        # Names are looked up one by one, since `User` in `Context[User]` may exist only for mypy.
        parts = [_look_up(name, scope) for name in _names_in(annotation)]
    else:
        parts = [getattr(annotation, "__value__", None), *typing.get_args(annotation)]
    types = (part for part in parts if not isinstance(part, str))  # A string here is a note.
    return next(filter(None, (_source(each, scope, depth + 1) for each in types)), None)


def _names_in(annotation: str) -> list[str]:
    """List an annotation's names, and no words of a note such as `Annotated[str, "Context"]`."""
    return re.findall(r"[\w.]+", _STRING.sub("", annotation.strip("'\"")))


def _look_up(dotted: str, scope: dict[str, Any]) -> Any:
    first, *rest = dotted.split(".")
    with suppress(KeyError, AttributeError):
        value = ({"Context": Context, "IdempotencyKey": IdempotencyKey} | scope)[first]
        for name in rest:
            value = getattr(value, name)
        return value
    return None
