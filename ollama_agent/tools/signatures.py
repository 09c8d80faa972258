"""The two sources of a tool's parameters: a function's signature, or a JSON Schema."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo

from ..results import Json
from . import docstrings, wrappers
from .coerce import ArgumentError, Problem
from .injection import injected_parameters

_EMPTY = inspect.Parameter.empty


class Validated(NamedTuple):
    as_json: Json
    as_python: dict[str, Any]


Validator = Callable[[Json], Validated]
"""Takes arguments that `convert` has passed."""


class Signature(NamedTuple):
    description: str
    parameters: Json
    validate: Validator
    positional: tuple[str, ...] = ()
    checks_formats: bool = True


def of_function(function: Callable[..., Any]) -> Signature:
    listed = _parameters(function)
    description, described = docstrings.parse(_docstring(function), listed)
    injected = injected_parameters(function)
    offered = [parameter for name, parameter in listed.items() if name not in injected]
    schema, validate = _from_model(offered, described, wrappers.namespace(function))
    positional = tuple(p.name for p in listed.values() if p.kind is p.POSITIONAL_ONLY)
    return Signature(description, schema, validate, positional)


def validate_with_model(
    model: type[BaseModel], keys: dict[str, str], defaults: dict[str, Any], arguments: Json
) -> Validated:
    """Check arguments with the model of a signature. `keys` has each parameter's field in it."""
    try:
        checked = model.model_validate(arguments, strict=False)
    except ValidationError as error:
        raise argument_error(error) from None
    as_json = checked.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if any(isinstance(value, Iterator) for _, value in checked):
        checked = model.model_validate(arguments, strict=False)  # Dumping has used it up.
    values = {name: getattr(checked, key) for name, key in keys.items()}
    # pydantic copies a mutable default, and Python does not.
    return Validated(as_json, values | {k: v for k, v in defaults.items() if k not in arguments})


def argument_error(error: ValidationError) -> ArgumentError:
    return ArgumentError(Problem(each["loc"], f": {each['msg']}") for each in error.errors())


def _from_model(
    parameters: list[inspect.Parameter], described: dict[str, str], scope: dict[str, Any]
) -> tuple[Json, Validator]:
    """Return the schema and the validator, both from one pydantic model."""
    # Fields are numbered, since a parameter may have a name that pydantic keeps for itself.
    keys = {parameter.name: f"p{index}" for index, parameter in enumerate(parameters)}
    fields: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for parameter in parameters:
        name, hint, default = parameter.name, _hint(parameter, scope), parameter.default
        if isinstance(default, FieldInfo):
            hint, default = Annotated[hint, default], _EMPTY
        notes = (note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str))
        text = next(notes, described.get(name))
        if text and not FieldInfo.from_annotation(hint).description:
            hint = Annotated[hint, Field(description=text)]
        fields[name] = Annotated[hint, Field(validation_alias=name, serialization_alias=name)]
        if default is not _EMPTY:
            fields[name], defaults[name] = (fields[name], default), default
    model, schema = _build(fields, keys)
    return schema, functools.partial(validate_with_model, model, keys, defaults)


def _build(fields: dict[str, Any], keys: dict[str, str]) -> tuple[Any, Json]:
    try:
        model = create_model("Arguments", **{keys[name]: field for name, field in fields.items()})
        return model, model.model_json_schema()
    except PydanticUserError as error:
        for name in fields if len(fields) > 1 else ():
            _build({name: fields[name]}, keys)  # Alone, the one at fault names itself.
        cause = error.message.partition(". ")[0]
        raise ValueError(
            f"parameter {', '.join(map(repr, fields))} has no JSON form ({cause})"
        ) from None


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    # What a partial has fixed is the program's decision, so the model is not offered it.
    bound = {"self", *wrappers.bound_arguments(function)}
    listed = wrappers.parameters(function)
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
    for layer in wrappers.layers(function):
        text = inspect.getdoc(layer) or ""
        if isinstance(layer, functools.partial) or text == inspect.getdoc(functools.partial):
            continue
        if wrappers.is_callable_object(layer) and not hasattr(layer, "__wrapped__"):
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
    check = schema_checker(parameters, dialect, checks_formats)

    def validate(arguments: Json) -> Validated:
        check(arguments)
        return Validated(arguments, arguments)

    return Signature("", parameters, validate, checks_formats=checks_formats)


def dialect_of(schema: Json) -> Any:
    """Return the jsonschema validator class that `schema` asks for."""
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def schema_checker(
    schema: Json, dialect: Any = None, checks_formats: bool = True
) -> Callable[[Any], None]:
    """Return a function that raises `ArgumentError` for a value outside `schema`."""
    import jsonschema
    from referencing import Registry

    dialect = dialect or dialect_of(schema)
    formats = dialect.FORMAT_CHECKER if checks_formats else None
    try:
        dialect.check_schema(schema, format_checker=formats)
    except jsonschema.SchemaError as error:
        raise ValueError(f"its schema is wrong at {error.json_path}: {error.message}") from None
    # An empty registry, so that no reference is ever fetched.
    validator = dialect(schema, registry=Registry(), format_checker=formats)

    def check(value: Any) -> None:
        if errors := list(validator.iter_errors(value)):
            raise ArgumentError(Problem(tuple(e.absolute_path), f": {e.message}") for e in errors)

    return check
