"""Convert a model's arguments to their declared types, if the meaning is plain, and check them."""

import ast
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from datetime import datetime
from decimal import Context, Decimal
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from .._util import jsonio, patterns
from .._util.jsonio import fields
from .._util.text import one_line, spell_path
from ..results import Json

_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "string": ("a string", (str,)),
    "integer": ("an integer", (int,)),
    "number": ("a number", (int, float)),
    "boolean": ("true or false", (bool,)),
    "array": ("an array", (list,)),
    "object": ("an object", (dict,)),
    "null": ("null", (type(None),)),
}
_NUMBER = patterns.pattern(r"[-+]?(0|[1-9][0-9]{0,100})(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_NOT_PARSED = patterns.pattern(r"_parsing$|^ip_")
"""pydantic's codes for a string that is no value of its type."""
_TIMES = ("date", "date-time", "time", "duration")
EXACT_INTEGERS = 2**53
"""Ollama passes numbers through a float, which rounds integers from here on."""


_PLACEHOLDERS = ("", "null", "none", "nil", "<nil>", "undefined", "n/a", "[]", "{}")

Path = tuple[str | int, ...]


class Problem(NamedTuple):
    """What is wrong with one argument."""

    path: Path
    text: str
    """Follows the path in a sentence."""
    is_wrong_type: bool = False
    """The value is not one of the type at all, as opposed to one that a constraint refuses."""

    def __str__(self) -> str:
        return f"`{spell_path(self.path)}`{self.text}" if self.path else f"the value{self.text}"


class ArgumentError(Exception):
    """Arguments that must not run. The message tells the model what to correct."""

    def __init__(self, problems: Iterable[Problem | str]) -> None:
        self.problems = list(problems)
        super().__init__("; ".join(one_line(str(problem), 400) for problem in self.problems[:5]))

    def errors(self) -> Sequence[Mapping[str, Any]]:
        """Return pydantic's errors if those caused this, or else the problems in their form."""
        if isinstance(self.__cause__, ValidationError):
            return self.__cause__.errors()
        paths = (each.path if isinstance(each, Problem) else () for each in self.problems)
        return [
            {"type": "value_error", "loc": path, "msg": str(problem)}
            for path, problem in zip(paths, self.problems, strict=True)
        ]


class Validated(NamedTuple):
    """Arguments that have passed, as JSON values and as the tool gets them."""

    as_json: Json
    as_python: dict[str, Any]
    as_data: Callable[[], Any]
    """Returns them as dicts and lists of Python values, less those that are at their defaults."""


Validator = Callable[[Json], Validated]
"""Takes arguments that `convert` has passed."""


def _means_unset(value: Any, schema: Json) -> bool:
    """Whether a value that is not of its type only says "nothing", as small models' often do."""
    word = value.strip().lower() if isinstance(value, str) else jsonio.compact(value)
    options = [schema, *map(fields, schema.get("anyOf", ()))]
    choices = {c.lower() for each in options for c in each.get("enum", ()) if isinstance(c, str)}
    if word not in _PLACEHOLDERS or not choices.isdisjoint(_PLACEHOLDERS):
        return False
    # Where it may mean null, or none of something, the default must not mean anything else.
    if any("null" in _types(each) for each in options):
        return schema.get("default", "") is None
    return word != "none" or not schema.get("default")


def without_placeholders(value: Any, schema: Json, refused: Collection[Path]) -> Any:
    """Drop the optional properties at the `refused` paths, where they only say "nothing"."""
    if not refused:
        return value
    below: dict[str | int, list[Path]] = {}
    for path in filter(None, refused):
        below.setdefault(path[0], []).append(path[1:])
    options = [schema, *map(fields, schema.get("anyOf", ()))]
    if isinstance(value, list):
        items = next((fields(each["items"]) for each in options if "items" in each), {})
        return [without_placeholders(v, items, below.get(at, ())) for at, v in enumerate(value)]
    if not isinstance(value, dict):
        return value
    shape = next((each for each in options if "properties" in each), {})
    kept = {}
    for name, item in value.items():
        inner = fields(shape.get("properties", {}).get(name))
        if not (name in below and _means_unset(item, inner)) or name in shape.get("required", ()):
            kept[name] = without_placeholders(item, inner, below.get(name, ()))
    return kept


def convert(value: Any, schema: Json, path: Path = ()) -> Any:
    """Return `value` in the shape of an inlined schema, or raise `ArgumentError`."""
    if "anyOf" in schema and "properties" not in schema:
        return _first_option(value, schema["anyOf"], path)
    if (types := _types(schema)) and not _has_type(value, types):
        reading = _reread(value, types, schema)
        if reading is None or not _has_type(reading, types):
            wanted = " or ".join(_TYPES[name][0] for name in types)
            raise ArgumentError([Problem(path, f" must be {wanted}, not {_shown(value)}")])
        value = reading
    if "enum" in schema and value not in schema["enum"]:
        allowed = ", ".join(map(jsonio.compact, schema["enum"]))
        raise ArgumentError([Problem(path, f" must be one of {allowed}, not {_shown(value)}")])
    if schema.get("format") in _TIMES and isinstance(value, str) and _NUMBER.fullmatch(value):
        # pydantic would take the digits for seconds since 1970.
        raise ArgumentError(
            [Problem(path, f" must be an ISO 8601 {schema['format']}, not {_shown(value)}")]
        )
    if isinstance(value, dict):
        return _object(value, schema, path)
    if isinstance(value, list):
        leading = schema.get("prefixItems", [])
        rest = fields(schema.get("items"))
        return [
            convert(item, leading[index] if index < len(leading) else rest, (*path, index))
            for index, item in enumerate(value)
        ]
    return value


def _object(value: Json, schema: Json, path: Path) -> Json:
    # What only a branch lists is known too; which branch holds is for the validator to say.
    branches = (option.get("properties", ()) for option in schema.get("anyOf", ()))
    properties = {name: {} for names in branches for name in names} | schema.get("properties", {})
    others = schema.get("additionalProperties", not properties)
    allows_others = others is not False or "patternProperties" in schema
    required = schema.get("required", ())
    problems: list[Problem | str] = []
    converted = {}
    for name, item in value.items():
        if name not in properties and not allows_others:
            known = f"use only {', '.join(properties)}" if properties else "it takes no arguments"
            problems.append(Problem((*path, name), f" is not allowed: {known}"))
            continue
        try:
            converted[name] = convert(item, properties.get(name, fields(others)), (*path, name))
        except ArgumentError as error:
            # A schema may use a value of another type, such as "any", as its default.
            own = properties.get(name, {})
            is_unset = _means_unset(item, own) or ("default" in own and item == own["default"])
            if name in required or not is_unset:
                problems += error.problems
    problems += [Problem((*path, name), " is required") for name in required if name not in value]
    if problems:
        # The server's key order varies, and the message must not.
        raise ArgumentError(sorted(problems, key=str))
    return converted


def _first_option(value: Any, options: list[Json], path: Path) -> Any:
    problems = []
    # An option of the value's own type goes first, so that "7" stays a string for `int | str`.
    for option in sorted(options, key=lambda option: not _has_type(value, _types(option))):
        try:
            return convert(value, option, path)
        except ArgumentError as error:
            problems.append(str(error.problems[0]))
    raise ArgumentError([", or ".join(dict.fromkeys(problems))])


def _reread(value: Any, types: list[str], schema: Json) -> Any:
    """Return the one other thing that `value` can mean as one of `types`, or None."""
    if type(value) is int:
        is_plain = abs(value) < EXACT_INTEGERS and "format" not in schema
        return str(value) if is_plain and "string" in types else None
    if isinstance(value, str):
        text = value.strip()
        if number := _NUMBER.fullmatch(text):
            value = float(text) if number[2] or number[3] else int(text)
        elif text.startswith(("[", "{")):
            return literal(text)
        else:
            return {"true": True, "false": False}.get(text.lower())
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        if value.is_integer() and abs(value) < EXACT_INTEGERS and "number" not in types:
            return int(value)
    return value


def literal(text: str) -> Any:
    """Return the JSON value that `text` spells as JSON or as a Python literal, or None."""
    try:
        return jsonio.decode(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return jsonio.decode(jsonio.compact(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def _types(schema: Json) -> list[str]:
    declared = schema.get("type", [])
    return [declared] if isinstance(declared, str) else list(declared)


def _has_type(value: Any, types: list[str]) -> bool:
    return any(type(value) in _TYPES[name][1] for name in types)


def _shown(value: Any) -> str:
    return one_line(jsonio.compact(value), 60)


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
    values |= {name: value for name, value in defaults.items() if name not in arguments}
    as_data = partial(checked.model_dump, by_alias=True, exclude_unset=True, exclude_defaults=True)
    return Validated(as_json, values, as_data)


def comparable(value: Any, schema: Json) -> Any:
    """Return JSON that equal validated values share, however the model spelled them."""
    if isinstance(value, Mapping):
        schemas = {key: fields(fields(schema.get("properties")).get(key)) for key in value}
        return {
            str(key): comparable(item, schemas[key])
            for key, item in value.items()
            if "default" not in schemas[key] or item != schemas[key]["default"]
        }
    if isinstance(value, list | tuple | Set | Iterator):
        items = [comparable(item, fields(schema.get("items"))) for item in value]
        return sorted(items, key=jsonio.canonical) if isinstance(value, Set) else items
    if type(value) in (int, float, Decimal):
        number = Decimal(repr(value) if isinstance(value, float) else value)
        return {"number": str(Context(prec=1000, traps=[]).normalize(number) or 0)}
    if isinstance(value, datetime) and value.tzinfo:
        return value.timestamp()
    if hasattr(value, "get_secret_value"):  # All of these have the same JSON form.
        value = value.get_secret_value()
    return to_jsonable_python(value, bytes_mode="hex", fallback=str)


def stable(value: Any, schema: Json, given: Any = None) -> Any:
    """Return validated JSON that is the same in every process: with its sets sorted.

    With what the model has `given`, it also lacks the fields that a factory has filled in.
    """
    options = [schema, *map(fields, schema.get("anyOf", ()))]
    if isinstance(value, list):
        shape = next((each for each in options if "items" in each), {})
        pairs = zip_longest(value, given[: len(value)] if isinstance(given, list) else ())
        items = [stable(item, fields(shape.get("items")), each) for item, each in pairs]
        return sorted(items, key=jsonio.canonical) if shape.get("uniqueItems") else items
    if not isinstance(value, dict):
        return value
    listed = {name: fields(p) for each in options for name, p in each.get("properties", {}).items()}
    other = next(filter(None, (fields(each.get("additionalProperties")) for each in options)), {})
    return {
        name: stable(item, listed.get(name, other), fields(given).get(name))
        for name, item in value.items()
        if name not in listed
        or name in (given if isinstance(given, dict) else value)
        or "default" in listed[name]
    }


def argument_error(error: ValidationError) -> ArgumentError:
    """Return pydantic's error in words for the model."""
    return ArgumentError(
        Problem(each["loc"], f": {each['msg']}", bool(_NOT_PARSED.search(each["type"])))
        for each in error.errors()
    )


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
            raise ArgumentError(
                Problem(tuple(each.absolute_path), f": {each.message}", each.validator == "format")
                for each in errors
            )

    return check
