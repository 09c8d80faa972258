"""Look through partials, bound methods and decorators to the function inside."""

import functools
import inspect
import sys
import typing
from collections.abc import Iterator, Mapping
from typing import Any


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
    method = inspect.getattr_static(type(function), "__call__", None)
    return inspect.isfunction(method) or hasattr(method, "__wrapped__")


def bound_arguments(function: Any) -> dict[str, Any]:
    """Return what the program has fixed: a partial's arguments, and a method's object."""
    bound: dict[str, Any] = {}
    positional: list[Any] = []
    for layer in layers(function):
        if isinstance(layer, functools.partial):
            bound, positional = layer.keywords | bound, [*layer.args, *positional]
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
