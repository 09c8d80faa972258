"""Constrain a reply with `format`, sending only what Ollama's grammar survives."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._util import jsonio
from ..errors import DefinitionError
from ..results import Json
from ..tools import schema, signatures
from ..tools.coerce import Invalid, located
from ..tools.tool import Tool

_LARGEST_COUNT = 50
_LARGEST_BOUND = 10**9


class Shape(NamedTuple):
    """The form that a final answer must have."""

    source: Json | str
    format: Json | str
    """The part of `source` that is safe to send."""
    instruction: str
    parse: Callable[[str], Any]
    """Returns the answer's value or raises `Invalid`."""


def shape_of_type(output: Any) -> Shape:
    from pydantic import PydanticUserError, TypeAdapter, ValidationError

    def parse(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            raise Invalid(located(e["loc"], f": {e['msg']}") for e in error.errors()) from None

    try:
        adapter = TypeAdapter(output)
        return _shape(adapter.json_schema(), parse)
    except (PydanticUserError, ValueError) as error:
        cause = str(error).partition(". ")[0]
        raise DefinitionError(f"Cannot use {output!r} as `output`: {cause}.") from None


def shape_of_format(format: Json | str) -> Shape:
    if format == "json":
        return Shape("json", "json", "Give the answer as JSON.", _decode)
    try:
        if not isinstance(format, dict):
            raise ValueError('it must be "json" or a JSON Schema')
        check = signatures.schema_checker(format)

        def parse(text: str) -> Any:
            check(value := _decode(text))
            return value

        return _shape(format, parse)
    except ValueError as error:
        raise DefinitionError(f"Cannot use this `format`: {error}.") from None


def _shape(full: Json, parse: Callable[[str], Any]) -> Shape:
    inlined = schema.inline(full)
    instruction = f"Give the answer as JSON that fits this schema: {jsonio.compact(inlined)}"
    return Shape(full, grammar_safe(inlined) or "json", instruction, parse)


def _decode(text: str) -> Any:
    try:
        return jsonio.decode(text)
    except ValueError as error:
        raise Invalid([f"it is not JSON: {error}"]) from None


def call_format(tools: Iterable[Tool[..., Any]]) -> Json:
    """A format that admits only a call to one of `tools`."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"enum": [tool.name]},
                "arguments": grammar_safe(tool.inlined | {"type": "object"}),
            },
            "required": ["name", "arguments"],
        }
        for tool in tools
    ]
    return calls[0] if len(calls) == 1 else {"anyOf": calls}


def grammar_safe(inlined: Json) -> Json:
    """An allow-list, since a pattern or a long bound can crash the runner or the server."""
    safe: Json = {
        key: inlined[key] for key in ("type", "enum", "properties", "anyOf") if key in inlined
    }
    if isinstance(inlined.get("items"), dict) and "prefixItems" not in inlined:
        safe["items"] = inlined["items"]
        safe |= _small(inlined, ("minItems", "maxItems"), _LARGEST_COUNT)
    if inlined.get("type") == "integer":
        safe |= _small(inlined, ("minimum", "maximum"), _LARGEST_BOUND)
    if inlined.get("format") == "date":
        safe["format"] = "date"
    if "properties" in safe:
        safe.pop("anyOf", None)
        safe["required"] = [
            name for name in inlined.get("required", ()) if name in safe["properties"]
        ]
    return schema.map_children(safe, grammar_safe)


def _small(inlined: Json, keywords: Iterable[str], limit: int) -> Json:
    bounds = {keyword: inlined.get(keyword) for keyword in keywords}
    return {k: bound for k, bound in bounds.items() if type(bound) is int and abs(bound) <= limit}
