"""Constrain a reply with `format`, sending only what Ollama's grammar survives."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from .._util import jsonio
from ..errors import DefinitionError
from ..results import Json
from ..tools import schema
from ..tools.arguments import ArgumentError, argument_error, schema_checker
from ..tools.tool import Tool

_LARGEST_COUNT = 50
_LARGEST_BOUND = 10**9
_FENCED = re.compile(r"\s*```[ \t]*\w*\s(.*)```\s*", re.S)


class OutputSchema(NamedTuple):
    """The form that a final answer must have."""

    source: Json | str
    format: Json | str
    """The part of `source` that is safe to send."""
    instruction: str
    read: Callable[[str], Any]

    def parse(self, text: str) -> Any:
        """Return the answer's value, or raise `ArgumentError`."""
        # A server that ignores `format` leaves the model free to fence its JSON.
        return self.read(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)


def schema_of(output: Any, format: Any) -> OutputSchema:
    """Return the form that a run's `output`, or else its agent's `format`, asks for."""
    return _of_format(format) if output is None else _of_type(output)


def _of_type(output: Any) -> OutputSchema:
    def read(text: str) -> Any:
        try:
            return adapter.validate_json(text)
        except ValidationError as error:
            raise argument_error(error) from None

    try:
        adapter = TypeAdapter(output)
        return _of_schema(adapter.json_schema(), read)
    except (PydanticUserError, ValueError) as error:
        cause = str(error).partition(". ")[0]
        raise DefinitionError(f"Cannot use {output!r} as `output`: {cause}.") from None


def _of_format(format: Json | str) -> OutputSchema:
    if format == "json":
        return OutputSchema("json", "json", "Give the answer as JSON.", _decode)
    try:
        if not isinstance(format, dict):
            raise ValueError('it must be "json" or a JSON Schema')
        check = schema_checker(format)

        def read(text: str) -> Any:
            check(value := _decode(text))
            return value

        return _of_schema(format, read)
    except ValueError as error:
        raise DefinitionError(f"Cannot use this `format`: {error}.") from None


def _of_schema(full: Json, read: Callable[[str], Any]) -> OutputSchema:
    inlined = schema.inline(full)
    instruction = f"Give the answer as JSON that fits this schema: {jsonio.compact(inlined)}"
    return OutputSchema(full, grammar_safe(inlined) or "json", instruction, read)


def _decode(text: str) -> Any:
    try:
        return jsonio.decode(text)
    except ValueError as error:
        raise ArgumentError([f"it is not JSON: {error}"]) from None


def call_format(tools: Iterable[Tool[..., Any]], is_sorted: bool) -> Json:
    """Return a format that admits only a call to one of `tools`."""
    # The model must write the name first, also where the server sorts the properties.
    key = "parameters" if is_sorted else "arguments"
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"enum": [tool.name]},
                key: grammar_safe(tool.inlined | {"type": "object"}),
            },
            "required": ["name", key],
        }
        for tool in tools
    ]
    return calls[0] if len(calls) == 1 else {"anyOf": calls}


def grammar_safe(inlined: Json) -> Json:
    """Keep the keywords known to be safe: a pattern or a long bound can crash the server."""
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
