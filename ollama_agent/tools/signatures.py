"""The two sources of a tool's parameters: a function's signature, or a JSON Schema."""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

from ..results import Json
from . import docstrings
from .arguments import Invalid, located


class Validated(NamedTuple):
    as_json: Json
    as_python: dict[str, Any]


class Signature(NamedTuple):
    description: str
    parameters: Json
    validate: Callable[[Json], Validated]
    positional: tuple[str, ...] = ()


def of_function(function: Callable[..., Any]) -> Signature:
    """One pydantic model gives both the schema and the validator."""
    from pydantic import Field, PydanticUserError, ValidationError, create_model
    from pydantic.fields import FieldInfo

    inner, parameters = _parameters(function)
    description, described = docstrings.parse(inspect.getdoc(inner) or "", parameters)
    # Fields are numbered, since a parameter may have a name that pydantic keeps for itself.
    names = {f"p{index}": name for index, name in enumerate(parameters)}
    fields: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for key, name in names.items():
        hint, default = _hint(inner, parameters[name]), parameters[name].default
        if isinstance(default, FieldInfo):
            hint, default = Annotated[hint, default], inspect.Parameter.empty
        notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
        text = notes[0] if notes else described.get(name)
        if text and not FieldInfo.from_annotation(hint).description:
            hint = Annotated[hint, Field(description=text)]
        fields[key] = Annotated[hint, Field(validation_alias=name, serialization_alias=name)]
        if default is not inspect.Parameter.empty:
            fields[key], defaults[name] = (fields[key], default), default

    def build(chosen: dict[str, Any]) -> tuple[Any, Json]:
        model = create_model("Arguments", **chosen)
        return model, model.model_json_schema()

    try:
        model, schema = build(fields)
    except PydanticUserError:
        for key, field in fields.items():
            try:
                build({key: field})
            except PydanticUserError as error:
                cause = error.message.partition(". ")[0]
                raise ValueError(f"parameter {names[key]!r} has no JSON form ({cause})") from None
        raise

    def validate(arguments: Json) -> Validated:
        try:
            checked = model.model_validate(arguments, strict=False)
        except ValidationError as error:
            raise Invalid(located(e["loc"], f": {e['msg']}") for e in error.errors()) from None
        as_json = checked.model_dump(mode="json", by_alias=True, exclude_unset=True)
        if any(isinstance(value, Iterator) for _, value in checked):
            checked = model.model_validate(arguments, strict=False)  # Dumping has used it up.
        values = {name: getattr(checked, key) for key, name in names.items()}
        # pydantic copies a mutable default, and Python does not.
        return Validated(
            as_json, values | {k: v for k, v in defaults.items() if k not in arguments}
        )

    positional = tuple(p.name for p in parameters.values() if p.kind is p.POSITIONAL_ONLY)
    return Signature(description, schema, validate, positional)


def _parameters(function: Callable[..., Any]) -> tuple[Any, dict[str, inspect.Parameter]]:
    inner, bound = function, {"self"}
    while isinstance(inner, functools.partial):
        # What a partial has fixed is the program's decision, so the model is not offered it.
        bound |= inner.keywords.keys()
        inner = inner.func
    method = inspect.getattr_static(type(inner), "__call__", None)
    if inspect.isfunction(method) and method.__doc__:
        inner = method
    return inner, {
        name: parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in bound
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _hint(function: Any, parameter: inspect.Parameter) -> Any:
    """Each hint is resolved alone, so the return type need not exist at run time."""
    if parameter.annotation is parameter.empty:
        return Any
    function = inspect.unwrap(function)
    scope = getattr(function, "__globals__", None) or vars(inspect.getmodule(function) or typing)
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


def of_schema(parameters: Json) -> Signature:
    check = schema_checker(parameters)

    def validate(arguments: Json) -> Validated:
        check(arguments)
        return Validated(arguments, arguments)

    return Signature("", parameters, validate)


def schema_checker(schema: Json) -> Callable[[Any], None]:
    """Return a function that raises `Invalid` for a value outside `schema`."""
    import jsonschema
    from referencing import Registry

    dialect = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"its schema is wrong at {error.json_path}: {error.message}") from None
    # An empty registry, so that no reference is ever fetched.
    validator = dialect(schema, registry=Registry(), format_checker=dialect.FORMAT_CHECKER)

    def check(value: Any) -> None:
        if errors := list(validator.iter_errors(value)):
            raise Invalid(located(error.absolute_path, f": {error.message}") for error in errors)

    return check
