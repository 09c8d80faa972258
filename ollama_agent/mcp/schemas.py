"""Validate calls against schemas that any generator, in any language, may have written."""

import functools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._util import jsonio
from .._util.jsonio import fields
from ..results import Json
from ..tools import signatures
from ..tools.arguments import dialect_of
from ..tools.signatures import Signature

_MATCH_SECONDS = 2
_ONE = (
    *("items", "additionalItems", "additionalProperties", "not", "if", "then", "else", "contains"),
    *("propertyNames", "unevaluatedItems", "unevaluatedProperties", "components"),
)
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions", "schemas")
"""With `components` and `schemas`, which is where OpenAPI keeps its definitions."""
_NUMBERS = re.compile(r"(min|max)(imum|Length|Items|Properties)|exclusiveM..imum|multipleOf")
_ANNOTATIONS: dict[str, type] = {
    **dict.fromkeys(("title", "description", "format", "$comment"), str),
    **dict.fromkeys(("deprecated", "readOnly", "writeOnly"), bool),
    "examples": list,
}
_TYPE_NAMES = {
    **dict.fromkeys(("str", "text", "file"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("dict", "map"), "object"),
    "bool": "boolean",
    "list": "array",
}


def signature(parameters: Json) -> Signature:
    """Make a validator. As in JSON Schema itself, `format` is a hint that it does not check."""
    from jsonschema import validators

    dialect = validators.extend(dialect_of(parameters), {"pattern": _check_pattern})  # type: ignore[no-untyped-call]
    return signatures.of_schema(parameters, dialect, checks_formats=False)


def modernised(parameters: Any) -> Json:
    """Rewrite a schema as JSON Schema 2020-12. Raise ValueError if it cannot be validated."""
    parameters = parameters or {"type": "object", "properties": {}}
    root = _modern(_with_pointers(parameters, dict(_named_places(parameters))))
    if not isinstance(root, dict):
        raise ValueError("Its schema is not an object.")
    return root


def _named_places(value: Any, pointer: str = "#") -> Iterator[tuple[str, str]]:
    """Yield each `$id` and `$anchor` as a reference would spell it, with its JSON pointer."""
    if isinstance(value, dict):
        for key, prefix in (("$id", ""), ("$anchor", "#")):
            if isinstance(name := value.get(key), str) and not name.startswith("#/"):
                yield prefix + name, pointer
    if isinstance(value, dict | list):
        for at, item in value.items() if isinstance(value, dict) else enumerate(value):
            escaped = str(at).replace("~", "~0").replace("/", "~1")
            yield from _named_places(item, f"{pointer}/{escaped}")


def _with_pointers(value: Any, places: dict[str, str]) -> Any:
    if isinstance(value, list):
        return [_with_pointers(item, places) for item in value]
    if not isinstance(value, dict):
        return value
    node = {key: _with_pointers(item, places) for key, item in value.items()}
    if isinstance(ref := node.get("$ref"), str):
        base, _, rest = ref.partition("#")
        ref = places.get(ref) or (places[base] + rest if base in places else ref)
        node["$ref"] = re.sub(r"/items/(?=\d+(/|$))", "/prefixItems/", ref)  # See `_tuples`.
    return node


def _modern(schema: Any) -> Any:
    if schema in (None, []):  # PHP writes an empty object as [].
        return {}
    if isinstance(schema, str):
        schema = {"type": schema}
    if not isinstance(schema, dict):
        return schema
    node = {key: _as_meant(key, value) for key, value in schema.items() if _counts(key, value)}
    for update in (_types, _bounds, _tuples, _required, _dependencies, _patterns):
        update(node)
    for key, value in node.items():
        if key in _ONE:
            node[key] = _modern(value)
        elif key in _LISTS and isinstance(value, list):
            node[key] = list(map(_modern, value))
        elif key in _MAPS and isinstance(value, dict):
            node[key] = {name: _modern(child) for name, child in value.items()}
    return node


def _counts(key: str, value: Any) -> bool:
    """Go writes null for what is not set. An annotation of the wrong type validates nothing."""
    is_unset = value is None and key not in ("default", "const")
    is_misused = not isinstance(value, _ANNOTATIONS.get(key, object))
    return not (is_unset or is_misused or key in ("$schema", "$id"))


def _as_meant(key: str, value: Any) -> Any:
    if isinstance(value, str) and _NUMBERS.fullmatch(key):  # Protobuf's JSON quotes integers.
        with suppress(ValueError):
            return jsonio.decode(value)
    return {} if key in _MAPS and value == [] else value


def _types(node: Json) -> None:
    """Translate other languages' names for types, and OpenAPI's `nullable`."""
    if (declared := node.get("type")) is None:
        return
    listed = declared if isinstance(declared, list) else [declared]
    names = [str(name or "null").lower() for name in listed]
    if node.get("nullable") is True:
        names.append("null")
        if isinstance(node.get("enum"), list) and None not in node["enum"]:
            node["enum"] = [*node["enum"], None]
    names = list(dict.fromkeys(_TYPE_NAMES.get(name, name) for name in names))
    node["type"] = names if isinstance(declared, list) or len(names) > 1 else names[0]
    if {"any", "null"} >= set(names) != {"null"} or not declared:
        del node["type"]


def _bounds(node: Json) -> None:
    """Rewrite the `exclusiveMinimum` of draft 4 and OpenAPI 3.0, which is a flag on `minimum`."""
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)


def _tuples(node: Json) -> None:
    """Rewrite a tuple from before 2020-12, when it was a list in `items`."""
    if isinstance(node.get("items"), list) and node["items"]:
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node.pop("additionalItems")


def _required(node: Json) -> None:
    """List the properties that say for themselves that they are required, as in Swagger."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties = fields(node.get("properties"))
    listed = node.get("required", [])
    flagged = [name for name, child in properties.items() if fields(child).get("required") is True]
    if isinstance(listed, list) and (listed or flagged):
        node["required"] = list(dict.fromkeys([*map(str, listed), *flagged]))


def _dependencies(node: Json) -> None:
    if isinstance(node.get("dependencies"), dict):
        node["dependentSchemas"] = {
            name: {"required": needed} if isinstance(needed, list) else needed
            for name, needed in node.pop("dependencies").items()
        }


def _patterns(node: Json) -> None:
    import regex

    try:
        if isinstance(node.get("pattern"), str):
            _compiled(node["pattern"])
        if isinstance(node.get("patternProperties"), dict):
            re.compile("|".join(node["patternProperties"]))  # As jsonschema will.
    except (regex.error, re.error, OverflowError) as error:
        raise ValueError(f"A pattern in its schema cannot be read: {error}.") from None


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> Any:
    """Compile a JavaScript or Go pattern, after rewriting the few forms that `regex` lacks."""
    import regex

    def rewritten(found: re.Match[str]) -> str:
        if found["code"] or found["control"]:
            code = int(found["code"], 16) if found["code"] else ord(found["control"]) % 32
            return f"\\U{code:08x}"
        return {"[^]": r"[\s\S]", r"\k<": r"\g<"}.get(found[0], found[0])

    foreign = (
        r"\\[ux]\{(?P<code>[0-9a-fA-F]+)\}|\\c(?P<control>[A-Za-z])|\\k<|\[\^\](?![^[]*\])|\\."
    )
    return regex.compile(re.sub(foreign, rewritten, pattern))


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[Exception]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _compiled(pattern).search(value, timeout=_MATCH_SECONDS):
        yield ValidationError(f"{value!r} does not match {pattern!r}")
