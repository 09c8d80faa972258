"""A prompt's tool list: learn its form from one set of tools, and write it for any other."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from .._util.jsonio import compact
from ..results import Json

Style = Literal["go_json", "go_struct", "as_sent"]

# Ollama's fields, in the order in which Go prints them.
_PARAMETERS = ("type", "$defs", "items", "required", "properties")
_PROPERTY = ("anyOf", "type", "items", "description", "enum", "properties", "required")
_GO_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"}


@dataclass(frozen=True)
class Listing:
    """The text around and between the tools of a prompt, and how each tool is printed."""

    style: Style
    head: str
    separator: str
    tail: str

    def fill(self, functions: list[Json]) -> str:
        """Write the list with these tools in it."""
        return self.head + self.separator.join(map(_PRINTERS[self.style], functions)) + self.tail


def find_listing(text: str, functions: list[Json]) -> Listing | None:
    """Return the listing that gives exactly `text` for these tools, if there is one."""
    for style, print_tool in _PRINTERS.items():
        first, *others = map(print_tool, functions)
        head, _, rest = text.partition(first)
        separator = rest.partition(others[0])[0] if others else ""
        tail = rest.rpartition(others[-1])[2] if others else rest
        if (listing := Listing(style, head, separator, tail)).fill(functions) == text:
            return listing
    return None


def _go_json(function: Json) -> str:
    parameters = _go_struct(function.get("parameters") or {}, _PARAMETERS)
    parameters["properties"] = dict(sorted(parameters.get("properties", {}).items()))
    printed = {"name": function["name"], "description": function.get("description", "")}
    return compact(printed | {"parameters": parameters}).translate(_GO_ESCAPES)


def _go_struct(schema: Json, fields: tuple[str, ...] = _PROPERTY) -> Json:
    kept = {field: schema[field] for field in fields if schema.get(field) not in (None, "", [])}
    if "anyOf" in kept:
        kept["anyOf"] = list(map(_go_struct, kept["anyOf"]))
    if "properties" in kept:
        kept["properties"] = {name: _go_struct(each) for name, each in kept["properties"].items()}
    return kept | {field: _go_map(kept[field]) for field in ("$defs", "items") if field in kept}


def _go_map(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))


_PRINTERS: dict[Style, Callable[[Json], str]] = {
    "go_json": _go_json,
    "go_struct": lambda function: f"{function['name']} {function.get('description', '')}",
    "as_sent": json.dumps,
}
