"""The rules for the shape of a request's tools, and for the schemas in them and in `format`."""

import re
from collections.abc import Iterator
from typing import Any

from .._util.jsonio import compact, fields
from ..results import Json
from ..tools.schema import WORDING
from ..wire.messages import misplaced_schema, objects
from .exchange import Exchange, Finding, folded, quoted

_FLAT_TOOLS = {"/v1/responses": "parameters", "/v1/messages": "input_schema"}
"""The endpoints whose tools have no `function` wrapper, and their key for the schema."""
_STRUCTURE = {
    "$ref": "Write the definition out in its place.",
    "allOf": "Write the schema out in its place.",
    "oneOf": "Use `anyOf`.",
    "const": "Use an `enum` with one value.",
}
"""Without one of these keywords, nothing is left of a parameter."""
_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_CRASHING_LENGTH = 5000


def tool_shapes(exchange: Exchange) -> Iterator[Finding]:
    """Find the tools whose definitions are not where this endpoint looks for them."""
    if "tools" not in exchange.request:
        return
    for at, entry in enumerate(objects(exchange.payload.get("tools"))):
        tool = folded(entry)
        if exchange.path in _FLAT_TOOLS:
            yield from _flat_tool(tool, at, exchange.path)
        elif "function" not in tool and "name" in tool:
            yield Finding(
                "tool-without-wrapper",
                f"The tool {quoted(tool['name'])} has no `function` wrapper, so the model sees "
                "a tool with no name and cannot call it.",
                'Write {"type": "function", "function": {"name": ..., "parameters": ...}}.',
            )
        elif "function" in tool and (misplaced := misplaced_schema(entry)):
            problem, fix = misplaced
            yield Finding("misplaced-schema", f"In tools[{at}], {problem}", fix, problem)


def _flat_tool(tool: Json, at: int, path: str) -> Iterator[Finding]:
    key = _FLAT_TOOLS[path]
    fix = f"Give `name`, `description` and `{key}` directly in each tool."
    if "function" in tool and "name" not in tool:
        problem = f"{path} ignores the `function` wrapper of tools[{at}], so it has no name."
        yield Finding("tool-with-wrapper", problem, fix)
    elif key not in tool and tool.keys() & _FLAT_TOOLS.values():
        problem = f"{path} finds no `{key}` in tools[{at}], so the model sees no parameters."
        yield Finding("misplaced-schema", problem, fix)


def tool_parameters(exchange: Exchange) -> Iterator[Finding]:
    """Find what Ollama refuses in a tool's schema, and what it drops from it."""
    for name, function in exchange.tools.items():
        parameters = fields(function.get("parameters"))
        yield from _top_of_schema(name, function, parameters)
        limits: dict[str, list[str]] = {}
        for path, schema in _properties(parameters, name):
            if exchange.answer is None:  # Some releases accept these.
                yield from _refused_property(path, schema)
            for keyword in fields(schema).keys() & _STRUCTURE.keys():
                problem = f"Ollama drops `{keyword}` from {quoted(path)}, and all that it says."
                yield Finding("dropped-structure", problem, _STRUCTURE[keyword], keyword)
            for keyword in _unstated_limits(fields(schema)):
                limits.setdefault(path, []).append(f"`{keyword}`")
        if limits:
            places = [f"{' and '.join(lost)} from {quoted(path)}" for path, lost in limits.items()]
            yield Finding(
                "dropped-keyword",
                f"Ollama drops {', '.join(places[:4])}, so the model does not know of it.",
                "Say it in the parameter's `description`.",
                name,
            )


def _top_of_schema(name: str, function: Json, parameters: Json) -> Iterator[Finding]:
    tool = quoted(name)
    if isinstance(parameters.get("type"), list):
        problem = f"The parameters of {tool} have a list as their `type`, so Ollama answers 400."
        yield Finding("refused-schema", problem, 'Give "object".', name, is_refused=True)
    if parameters.get("description") and not function.get("description"):
        problem = f"Ollama drops the `description` inside the parameters of {tool}."
        yield Finding("misplaced-description", problem, "Put it beside the tool's `name`.", name)
    if parameters.get("properties"):
        return
    fix = 'Write {"type": "object", "properties": {NAME: SCHEMA, ...}}.'
    known = ("$defs", "definitions", "properties", "additionalProperties", "items")
    has_bare_schemas = any(isinstance(v, dict) for k, v in parameters.items() if k not in known)
    if has_bare_schemas or parameters.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        problem = f"The parameters of {tool} are not under `properties`, so the model sees none."
        yield Finding("no-properties", problem, fix, name)


def _properties(schema: Json, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the schemas that Ollama decodes into structs. What is under `items` passes as it is."""
    for name, child in fields(schema.get("properties")).items():
        for option in (child, *objects(fields(child).get("anyOf"))):
            yield f"{path}.{name}", option
            yield from _properties(fields(option), f"{path}.{name}")


def _refused_property(path: str, schema: Any) -> Iterator[Finding]:
    if schema is not None and not isinstance(schema, dict):
        wrong, fix = "is not an object", 'Write a schema such as {"type": "string"}.'
    elif isinstance(fields(schema).get("required"), bool):
        wrong, fix = "has a boolean as `required`", "List its name in the `required` around it."
    elif not isinstance(fields(schema).get("description"), str | None):
        wrong, fix = "has a `description` that is not text", "Give a string."
    else:
        return
    problem = f"The schema of {quoted(path)} {wrong}, so Ollama answers 400."
    yield Finding("refused-schema", problem, fix, wrong, is_refused=True)


def _unstated_limits(schema: Json) -> Iterator[str]:
    """Yield the keywords that Ollama drops, unless the description says the same."""
    description = str(schema.get("description")).lower()
    for keyword, value in schema.items():
        if keyword not in WORDING or keyword == "examples" or value in (None, "", [], {}):
            continue
        if keyword == "additionalProperties" and isinstance(value, bool):
            continue
        words = WORDING[keyword].partition(" {}")[0]
        spelled = value if isinstance(value, str) else compact(value)
        if words not in description and spelled.lower() not in description:
            yield keyword


def format_schema(exchange: Exchange) -> Iterator[Finding]:
    """Find what the grammar cannot take from `format`, and what it does not enforce."""
    format = exchange.request.get("format")
    if isinstance(format, str) and format not in ("", "json"):
        problem = '`format` is a text other than "json", so Ollama answers with an error.'
        yield Finding("refused-format", problem, "Give the schema as an object.", is_refused=True)
    if not isinstance(format, dict) or exchange.is_ours:
        return
    for path, schema in _subschemas(format, "format"):
        if exchange.answer is None:  # Some releases accept these.
            for wrong, fix in _refused_in_format(schema, format):
                problem = f"{quoted(path)} has {wrong}."
                yield Finding("refused-format", problem, fix, wrong, is_refused=True)
        for keyword in _unenforced(schema):
            problem = f"The grammar ignores `{keyword}` in {quoted(path)}, so a reply may break it."
            yield Finding("unenforced-format", problem, "Check the reply yourself.", keyword)


def _subschemas(schema: Json, path: str) -> Iterator[tuple[str, Json]]:
    yield path, schema
    for key in ("properties", "$defs", "definitions"):
        for name, child in fields(schema.get(key)).items():
            if isinstance(child, dict):
                yield from _subschemas(child, f"{path}.{name}")
    for key in ("anyOf", "oneOf", "allOf"):
        for child in objects(schema.get(key)):
            yield from _subschemas(child, path)
    if isinstance(items := schema.get("items"), dict):
        yield from _subschemas(items, f"{path}[]")


def _refused_in_format(schema: Json, root: Json) -> Iterator[tuple[str, str]]:
    """Yield what in one schema makes the server fail, and the fix."""
    fails = "which Ollama answers with 500"
    if isinstance(pattern := schema.get("pattern"), str):
        if re.search(r"\(\?<?[=!]", pattern):
            yield "a lookahead in its `pattern`, which crashes the server", "Leave it out."
        if "\\d" in pattern:
            yield "\\d in its `pattern`, which crashes the model's runner", "Write [0-9]."
        if not (pattern.startswith("^") and pattern.endswith("$")):
            yield f"a `pattern` with no anchors, {fails}", "Begin it with ^, and end it with $."
    if isinstance(length := schema.get("maxLength"), int) and length >= _CRASHING_LENGTH:
        yield "a `maxLength` so large that it crashes the model's runner", "Leave it out."
    if isinstance(kind := schema.get("type"), str) and kind not in _TYPES:
        fix = f"Give the JSON Schema itself, whose types are {', '.join(_TYPES)}."
        yield f"the unknown type {quoted(kind)}, {fails}", fix
    if schema.keys() == {"not"}:
        yield f"`not`, {fails}", "Say what the value may be."
    if "description" in schema and schema.keys() <= {"description", "title"}:
        yield f"a `description` and no `type`, {fails}", "Give it a type."
    if isinstance(reference := schema.get("$ref"), str) and not _resolves(reference, root):
        yield f"a `$ref` that leads nowhere, {fails}", "Add the definition under `$defs`."


def _resolves(reference: str, root: Json) -> bool:
    place: Any = root
    for key in reference.split("/")[1:]:
        place = fields(place).get(key)
    return reference.startswith("#") and place is not None


def _unenforced(schema: Json) -> Iterator[str]:
    if schema.get("type") == "number":
        yield from (keyword for keyword in _BOUNDS if keyword in schema)
    yield from (keyword for keyword in ("multipleOf", "uniqueItems") if schema.get(keyword))
    if schema.get("format") == "email":
        yield "format"


RULES = (tool_shapes, tool_parameters, format_schema)
