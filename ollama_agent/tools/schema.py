"""Rewrite a JSON Schema so that its meaning survives Ollama's fixed structs, and its grammar."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from .._util.jsonio import compact, fields
from ..results import Json

MAX_NODES = 10_000
MAX_DEPTH = 50
_LARGEST_COUNT = 50
_LARGEST_BOUND = 10**9

KEPT = ("type", "description", "enum", "items", "anyOf", "properties", "required")
"""The keywords of a property that Ollama passes to the template."""

_NOISE = ("title", "$defs", "definitions", "$schema", "$id", "$comment", "discriminator")
_JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
}
WORDING = {
    "default": "default {}",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "minProperties": "at least {} keys",
    "maxProperties": "at most {} keys",
    "uniqueItems": "no duplicates",
    "pattern": "matching {}",
    "format": "format {}",
    "prefixItems": "items in order {}",
    "additionalProperties": "values {}",
    "not": "not {}",
    "examples": "for example {}",
}


def map_children(schema: Json, change: Callable[[Any], Any]) -> Json:
    """Copy a schema with `change` applied to the schemas directly inside it."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "patternProperties"):
            copy[key] = {name: change(child) for name, child in value.items()}
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems", "items") and isinstance(value, list):
            copy[key] = [change(child) for child in value]
        elif key in ("items", "additionalProperties", "not") and isinstance(value, dict):
            copy[key] = change(value)
    return copy


def inline(root: Json) -> Json:
    """Resolve references, and leave `anyOf` as the only way to combine schemas.

    A recursive type is cut where it meets itself. The result guides the model and the
    conversion of its values; validation uses the original.
    """
    nodes = 0

    def expand(schema: Any, open_refs: tuple[str, ...], depth: int) -> Json:
        nonlocal nodes
        nodes += 1
        if nodes > MAX_NODES or depth > MAX_DEPTH:
            raise ValueError(f"its schema has over {MAX_NODES:,} parts or {MAX_DEPTH} levels")
        if not isinstance(schema, dict):
            return {}
        own = {key: value for key, value in schema.items() if key not in _NOISE}
        own = map_children(own, lambda child: expand(child, open_refs, depth + 1))
        parts = own.pop("allOf", [])
        if (ref := own.pop("$ref", None)) is not None:
            target = _follow(root, ref)
            if ref not in open_refs:
                parts.append(expand(target, (*open_refs, ref), depth + 1))
            elif "type" in target:
                parts.append({"type": target["type"], "description": "Nested the same way."})
        if "oneOf" in own and "anyOf" not in own:
            own["anyOf"] = own.pop("oneOf")
        if "const" in own:
            own["enum"] = [own.pop("const")]
        for part in parts:
            own = _merge(part, own)
        return own

    return expand(root, ("#",), 0)


def _follow(root: Json, ref: str) -> Json:
    if ref != "#" and not ref.startswith("#/"):
        raise ValueError(f"its schema refers to {ref!r}, and only #/... references are followed")
    target: Any = root
    try:
        for key in ref.split("/")[1:]:
            key = unquote(key).replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"its schema refers to {ref!r}, which does not exist") from None
    return fields(target)


def _merge(base: Json, extra: Json) -> Json:
    merged = base | extra
    if "properties" in base and "properties" in extra:
        merged["properties"] = base["properties"] | extra["properties"]
    if "required" in base and "required" in extra:
        merged["required"] = list(dict.fromkeys(base["required"] + extra["required"]))
    return merged


def for_model(parameters: Json) -> Json:
    """Return inlined parameters to send, with what Ollama will drop also said in words."""
    return _describe_properties(parameters | {"type": "object"})


def _describe_properties(schema: Json) -> Json:
    required = schema.get("required", ())
    properties = schema.get("properties", {}).items()
    return schema | {"properties": {k: _describe(v, k in required) for k, v in properties}}


def _describe(schema: Json, is_required: bool) -> Json:
    plain = _without_null(schema)
    notes = ["may be null"] if is_required and plain != schema else []
    for keyword, wording in WORDING.items():
        value = plain.get(keyword)
        is_idle = value is None or (keyword != "default" and value is False) or value == {}
        if not is_idle and not (keyword == "additionalProperties" and value is True):
            is_bare = keyword in ("pattern", "format")
            notes.append(wording.format(value if is_bare else compact(value)))
    if notes:
        plain["description"] = f"{plain.get('description', '')} ({'; '.join(notes)})".lstrip()
    if "anyOf" in plain:
        plain["anyOf"] = [_describe(option, False) for option in plain["anyOf"]]
    return _describe_properties(plain) if "properties" in plain else plain


def _without_null(schema: Json) -> Json:
    """Hide `null` among the types, as small models do better without. It is still accepted."""
    plain = dict(schema)
    if isinstance(plain.get("type"), list):
        types = [name for name in plain["type"] if name != "null"] or ["null"]
        plain["type"] = types[0] if len(types) == 1 else types
    options = [option for option in plain.get("anyOf", ()) if option.get("type") != "null"]
    if len(options) == 1:
        del plain["anyOf"]
        return _merge(options[0], plain)
    return plain | {"anyOf": options} if options else plain


def without_formats(schema: Json) -> Json:
    """Drop the `format`s from an inlined schema, for a tool where they are only hints."""
    return map_children({k: v for k, v in schema.items() if k != "format"}, without_formats)


def as_served(schema: Json) -> Json:
    """Return what is left of a schema once Ollama has decoded it. `items` passes unfiltered."""
    kept = {key: schema[key] for key in KEPT if key in schema and key != "items"}
    return map_children(kept, as_served) | {k: v for k, v in schema.items() if k == "items"}


def with_types(schema: Json) -> Json:
    """Give every property a type, since some templates index it and fail without one."""
    typed = map_children(schema, lambda child: with_types(child) if child else child)
    if isinstance(properties := typed.get("properties"), dict):
        typed["properties"] = {
            name: each if "type" in each else {"type": _implied_type(each), **each}
            for name, each in properties.items()
        }
    return typed


def _implied_type(schema: Json) -> str | list[str]:
    if "type" in schema:
        kinds = [schema["type"]]
    elif schema.get("anyOf"):
        kinds = [_implied_type(option) for option in schema["anyOf"]]
    elif schema.get("enum"):
        kinds = [_JSON_TYPES.get(type(value), "null") for value in schema["enum"]]
    else:
        kinds = ["object"] if "properties" in schema else list(_JSON_TYPES.values())
    names = dict.fromkeys(n for kind in kinds for n in ([kind] if isinstance(kind, str) else kind))
    return next(iter(names)) if len(names) == 1 else list(names)


def grammar_safe(inlined: Json) -> Json:
    """Keep the keywords known to be safe: a pattern or a long bound can crash the server."""
    kept = ("type", "enum", "properties", "anyOf")
    safe: Json = {key: inlined[key] for key in kept if inlined.get(key, []) != []}
    if isinstance(inlined.get("items"), dict) and "prefixItems" not in inlined:
        safe["items"] = inlined["items"]
        safe |= _small(inlined, "minItems", "maxItems", range(_LARGEST_COUNT + 1))
    if inlined.get("type") == "integer":
        safe |= _small(inlined, "minimum", "maximum", range(-_LARGEST_BOUND, _LARGEST_BOUND + 1))
    if inlined.get("format") == "date":
        safe["format"] = "date"
    if "properties" in safe:
        safe.pop("anyOf", None)
        safe["required"] = [
            name for name in inlined.get("required", ()) if name in safe["properties"]
        ]
    return map_children(safe, grammar_safe)


def _small(inlined: Json, least: str, most: str, allowed: range) -> Json:
    """Return a pair of bounds if they are small. Crossed ones crash or hang the server."""
    bounds = {key: inlined[key] for key in (least, most) if type(inlined.get(key)) is int}
    bounds = {key: bound for key, bound in bounds.items() if bound in allowed}
    return {} if len(bounds) == 2 and bounds[least] > bounds[most] else bounds


def for_grammar(inlined: Json) -> Json:
    """Return `grammar_safe`, widened where the grammar would forbid what the schema allows."""

    def widened(schema: Json) -> Json:
        wide = map_children(schema, widened)
        has_others = "patternProperties" in wide or "anyOf" in wide
        if "properties" in wide and (
            has_others or (not wide["properties"] and wide.get("additionalProperties"))
        ):
            return {"type": "object"}
        # The grammar reads a schema with no type as an object.
        is_typed = any(wide.get(key) for key in ("type", "enum", "anyOf", "properties"))
        return wide if is_typed else wide | {"type": [*_JSON_TYPES.values(), "null"]}

    return grammar_safe(widened(inlined))


def object_with(**properties: Json) -> Json:
    """Return the schema of an object that has just these properties."""
    return {"type": "object", "properties": properties, "required": list(properties)}
