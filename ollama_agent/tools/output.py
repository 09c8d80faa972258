"""A run's `output`: the `format` that asks for it, and its value from a reply or a final tool."""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from .._util import jsonio, patterns
from ..errors import DefinitionError
from ..images import Image
from ..results import Json
from . import schema
from .arguments import ArgumentError, argument_error, schema_checker
from .calls import CallState
from .functions import return_type
from .tool import Tool

_FENCED = patterns.pattern(r"\s*```[ \t]*\w*\s(.*)```\s*", re.S)


class OutputSchema(NamedTuple):
    """The form that a final answer must have."""

    source: Json | str
    inlined: Json | None
    """None for any JSON."""
    read: Callable[[str], Any]

    @property
    def format(self) -> Json | str:
        """The part of `source` that is safe to send."""
        return "json" if self.inlined is None else schema.for_grammar(self.inlined)

    @property
    def instruction(self) -> str:
        if self.inlined is None:
            return "Give the answer as JSON."
        return f"Give the answer as JSON that fits this schema: {jsonio.compact(self.inlined)}"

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
            raise argument_error(error) from error

    try:
        adapter = TypeAdapter(output)
        return OutputSchema(full := adapter.json_schema(), schema.inline(full), read)
    except (PydanticUserError, ValueError) as error:
        cause = str(error).partition(". ")[0]
        raise DefinitionError(f"Cannot use {output!r} as `output`: {cause}.") from None


def _of_format(format: Json | str) -> OutputSchema:
    if format == "json":
        return OutputSchema("json", None, _decode)
    try:
        if not isinstance(format, dict):
            raise ValueError('it must be "json" or a JSON Schema')
        check = schema_checker(format)

        def read(text: str) -> Any:
            check(value := _decode(text))
            return value

        return OutputSchema(format, schema.inline(format), read)
    except ValueError as error:
        raise DefinitionError(f"Cannot use this `format`: {error}.") from None


def _decode(text: str) -> Any:
    try:
        return jsonio.decode(text)
    except ValueError as error:
        raise ArgumentError([f"it is not JSON: {error}"]) from None


def of_result(call: CallState, tool: Tool[..., Any], schema: OutputSchema | None) -> Any:
    """Return a final tool's result as a run's `output`. `ArgumentError`: it is no answer."""
    if call.status != "ok" or call.outcome.is_note:
        raise ArgumentError(["it has no result"])
    as_json = jsonio.compact(call.output)
    if schema:
        return schema.parse(as_json)
    if call.outcome.value is not None:
        return call.outcome.value
    # A replay has only the images and the JSON, from which the annotation builds the value.
    if call.images and isinstance(call.output, str):
        return Image(base64.b64decode(call.images[0]))
    with suppress(Exception):
        return TypeAdapter(return_type(tool.function)).validate_json(as_json)
    return call.output
