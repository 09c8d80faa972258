"""Describe a tool's parameters: from a function's hints and docstring, or from a JSON Schema."""

import functools
import inspect
import re
import typing
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from .._util import patterns
from ..results import Json
from . import functions
from .arguments import Validated, Validator, schema_checker, validate_with_model
from .functions import injected_parameters

_EMPTY = inspect.Parameter.empty

_PARAMETERS = r"(?:keyword |other )?(?:args|arguments|parameters|params)"
_UNSENT = r"returns?|yields?|raises"
_SECTION = patterns.pattern(
    rf"(?:(?P<parameters>{_PARAMETERS})|{_UNSENT})(?::\s*(?P<rest>.*))?", re.I
)
_SPHINX = patterns.pattern(
    r":(?P<field>\w+)(?:\s+(?:[^:]*\s)?(?P<name>[\w*]+))?\s*:\s*(?P<text>.*)"
)
_GOOGLE = patterns.pattern(
    r"(?:- )?`?(?P<name>[\w*]+)`?\s*(?:\(.*?\))?\s*(?::|\s-\s)\s*(?P<text>.*)"
)
_NUMPY = patterns.pattern(r"(?P<names>[\w*]+(?:,\s*[\w*]+)*)\s*(?::.*)?")
_UNDERLINE = patterns.pattern(r"\s*-{3,}")


class Signature(NamedTuple):
    """How a tool is described to the model, and how its arguments are checked."""

    description: str
    parameters: Json
    validate: Validator
    positional: tuple[str, ...] = ()
    checks_formats: bool = True


def of_function(function: Callable[..., Any]) -> Signature:
    """Read a signature from a function's hints and docstring."""
    listed = _parameters(function)
    description, described = parse_docstring(_docstring(function), listed)
    injected = injected_parameters(function)
    offered = [parameter for name, parameter in listed.items() if name not in injected]
    schema, validate = _from_model(offered, described, functions.namespace(function))
    positional = tuple(p.name for p in listed.values() if p.kind is p.POSITIONAL_ONLY)
    return Signature(description, schema, validate, positional)


def _from_model(
    parameters: list[inspect.Parameter], described: dict[str, str], scope: dict[str, Any]
) -> tuple[Json, Validator]:
    """Return the schema and the validator, both from one pydantic model."""
    # Fields are numbered, since a parameter may have a name that pydantic keeps for itself.
    keys = {parameter.name: f"p{index}" for index, parameter in enumerate(parameters)}
    fields: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for parameter in parameters:
        name = parameter.name
        hint = _hint(parameter, scope)
        default = parameter.default
        if isinstance(default, FieldInfo):
            hint = Annotated[hint, default]
            default = _EMPTY
        notes = (note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str))
        text = next(notes, described.get(name))
        if text and not FieldInfo.from_annotation(hint).description:
            hint = Annotated[hint, Field(description=text)]
        fields[name] = Annotated[hint, Field(validation_alias=name, serialization_alias=name)]
        if default is not _EMPTY:
            fields[name] = (fields[name], default)
            defaults[name] = default
    model, schema = _build(fields, keys)
    return schema, functools.partial(validate_with_model, model, keys, defaults)


def _build(fields: dict[str, Any], keys: dict[str, str]) -> tuple[Any, Json]:
    try:
        model = create_model("Arguments", **{keys[name]: field for name, field in fields.items()})
        return model, model.model_json_schema()
    except PydanticUserError as error:
        if len(fields) > 1:
            for name in fields:
                _build({name: fields[name]}, keys)  # Alone, the one at fault names itself.
        cause = error.message.partition(". ")[0]
        raise ValueError(
            f"parameter {', '.join(map(repr, fields))} has no JSON form ({cause})"
        ) from None


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    # What a partial has fixed is the program's decision, so the model is not offered it.
    bound = {"self", *functions.bound_arguments(function)}
    listed = functions.parameters(function)
    if "." in getattr(function, "__qualname__", "").rpartition("<locals>.")[2]:
        bound |= {"cls"} & set(list(listed)[:1])
    return {
        name: parameter
        for name, parameter in listed.items()
        if name not in bound
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _docstring(function: Callable[..., Any]) -> str:
    """Return the outermost docstring. That of `__call__` goes before its class's."""
    of_class = ""
    for layer in functions.layers(function):
        text = inspect.getdoc(layer) or ""
        if isinstance(layer, functools.partial) or text == inspect.getdoc(functools.partial):
            continue
        if functions.is_callable_object(layer) and not hasattr(layer, "__wrapped__"):
            of_class = text
        elif text and (layer.__doc__ or not of_class):
            return text
    return of_class


def _hint(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    """Resolve one parameter's hint alone, so that the return type need not exist at run time."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        hint = typing.get_type_hints(holder, scope, include_extras=True)["hint"]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise ValueError(
            f"the type of parameter {parameter.name!r} cannot be resolved ({error}); "
            "define or import it at the top level of the module"
        ) from None
    if parameter.default is not None:
        return hint
    if typing.get_origin(hint) is Annotated:
        return Annotated[hint.__origin__ | None, *hint.__metadata__]
    return hint | None


def of_schema(parameters: Json, dialect: Any = None, checks_formats: bool = True) -> Signature:
    """Return the signature of a tool with a hand-written JSON Schema."""
    check = schema_checker(parameters, dialect, checks_formats)

    def validate(arguments: Json) -> Validated:
        check(arguments)
        return Validated(arguments, arguments, arguments.copy)

    return Signature("", parameters, validate, checks_formats=checks_formats)


def parse_docstring(docstring: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return a Google, NumPy or Sphinx docstring's description, and those of its parameters.

    Prose after the parameters is kept, and a malformed line costs only itself.
    """
    lines = [line.rstrip() for line in inspect.cleandoc(docstring).splitlines()]
    prose: list[str] = []
    described: dict[str, list[str]] = {}
    at = 0
    while at < len(lines):
        line = lines[at].strip()
        section = _SECTION.fullmatch(line)
        if field := _SPHINX.fullmatch(line):
            end = _block_end(lines, at)
            if field["field"] in ("param", "parameter", "arg", "argument", "key", "keyword"):
                described[field["name"]] = [field["text"], *lines[at + 1 : end]]
        elif section and _is_underlined(lines, at):
            end = _numpy_end(lines, at + 2, names if section["parameters"] else ())
            if section["parameters"]:
                described |= _numpy_entries(lines[at + 2 : end])
        elif section and section["rest"] is not None:
            end = _block_end(lines, at, names if section["parameters"] else ())
            if section["parameters"]:
                described |= _google_entries([section["rest"], *lines[at + 1 : end]], names)
        else:
            end = at + 1
            prose.append(lines[at])
        at = end
    description = re.sub(r"\n{3,}", "\n\n", "\n".join(prose)).strip()
    return description, {name: " ".join(" ".join(text).split()) for name, text in described.items()}


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_underlined(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[at + 1]))


def _block_end(lines: list[str], start: int, names: Collection[str] = ()) -> int:
    """Find the end of the lines under `start`. A parameter's entry belongs even if unindented."""
    for at in range(start + 1, len(lines)):
        entry = _GOOGLE.fullmatch(lines[at].strip())
        is_entry = entry and entry["name"] in names
        if lines[at] and _indent(lines[at]) <= _indent(lines[start]) and not is_entry:
            return at
    return len(lines)


def _numpy_end(lines: list[str], start: int, names: Collection[str]) -> int:
    """Find a section's end: the next title, or unindented prose after a blank line."""
    for at in range(start, len(lines)):
        first_word = re.split(r"[\s,:]", lines[at], maxsplit=1)[0]
        if _is_underlined(lines, at) or (
            first_word and not lines[at - 1] and first_word not in names
        ):
            return at
    return len(lines)


def _google_entries(lines: list[str], names: Collection[str]) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    current: list[str] = []
    margin = min((_indent(line) for line in lines[1:] if line), default=0)
    for line in lines:
        entry = _GOOGLE.fullmatch(line.strip())
        if entry and (_indent(line) <= margin or entry["name"] in set(names) - set(entries)):
            current = entries[entry["name"]] = [entry["text"]]
        elif _indent(line) <= margin and line.split()[:1] and line.split()[0] in names:
            name, _, text = line.strip().partition(" ")
            current = entries[name] = [text]
        else:
            current.append(line)
    return entries


def _numpy_entries(lines: list[str]) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    current: list[str] = []
    for line in lines:
        if not line or _indent(line):
            current.append(line)
            continue
        current = []
        if entry := _NUMPY.fullmatch(line):
            entries |= dict.fromkeys(re.split(r",\s*", entry["names"]), current)
    return entries
