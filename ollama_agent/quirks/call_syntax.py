"""Read one call from text, in the syntaxes that local models are trained on.

Broken syntax is never repaired: that could complete a cut-off path into a valid call.
"""

import ast
import json
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .._util import jsonio
from ..tools.calls import CallState
from ..tools.coerce import literal

ToolNames = Mapping[str, Collection[str]]
"""Each tool's name, with the names of its parameters."""

NAME_KEYS = ("name", "tool_name", "function_name", "recipient_name", "function", "tool", "action")
ARGUMENT_KEYS = ("arguments", "parameters", "params", "args", "tool_input", "action_input", "input")
_CALL_KEYS = ("tool_calls", "function_call", "tool_call")

_NAMESPACE = r"(?:\w{1,20}:|\uff5cDSML\uff5c)?"
XML_OPENING = rf"<(?:function=|(?:function|{_NAMESPACE}invoke) name=)"
_NAME = r"(?:functions\.|call:)?(?P<name>[\w.:/-]{1,128}?)"
# Mistral, Llama 3.1, DeepSeek, Kimi, gpt-oss and others put the name before a JSON object.
_NAME_THEN_JSON = re.compile(
    rf"(?:<function=|to=|function<\uff5ctool\u2581sep\uff5c>)?{_NAME}(?::\d+)?"
    r"(?:>|\[ARGS\]|\[CALL_ID\]\w+|<[|\uff5c][^<>]{1,40}>|commentary|```|\bjson\b|\s){0,12}(?=\{)"
)
_XML_CALL = re.compile(rf'{XML_OPENING}"?{_NAME}"?>')
_XML_PARAMETER = re.compile(
    rf'\s*<({_NAMESPACE}param(?:eter)?)(?:=| name=")(?P<key>[^">]{{1,200}})"?(?: string="\w+")?>'
    r"\n?(?P<value>.*?)\n?</\1>",
    re.S,
)
_XML_END = re.compile(rf"\s*</(?:function|{_NAMESPACE}invoke)>")
_PYTHON_CALL = re.compile(rf"{_NAME}(?:\.call)?\(")
_PYTHON_TOKEN = re.compile(r"""[()]|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""", re.S)


class Read(NamedTuple):
    calls: list[CallState]
    """Empty for JSON that is not a call."""
    end: int
    value: Any = None


def read_at(text: str, at: int, tools: ToolNames, is_marked: bool) -> Read | None:
    """Read the JSON or the call at `at`, if there is one. `is_marked`: a marker precedes it."""
    if text.startswith("{", at):
        return _json_call(text, at, tools, is_marked)
    if found := _XML_CALL.match(text, at):
        return _xml_call(text, found) or _named_json(text, at)
    if (found := _PYTHON_CALL.match(text, at)) and (is_marked or found["name"] in tools):
        return _python_call(text, found)
    return _named_json(text, at) if is_marked else None


def as_object(arguments: Any) -> Any:
    """Return arguments as an object, also if they came as JSON in a string, or not at all."""
    if isinstance(arguments, str) and isinstance(inner := literal(arguments), dict):
        return inner
    return {} if arguments is None else arguments


def _json(text: str, at: int) -> tuple[Any, int, str] | None:
    """Return the value at `at`, its end, and its flaw if a key is repeated."""
    repeated: list[str] = []

    def notice_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        repeated.extend(k for k, value in pairs if value is not last[k] and value != last[k])
        return last

    try:
        _, end = json.JSONDecoder(object_pairs_hook=notice_repeats).raw_decode(text, at)
        value = jsonio.decode(text[at:end])  # Stricter: no NaN, limited depth.
    except (ValueError, RecursionError):
        return None
    return value, end, _given_twice(repeated[0]) if repeated else ""


def _given_twice(key: str) -> str:
    return f"`{key}` was given twice: give it once"


def _json_call(text: str, at: int, tools: ToolNames, is_marked: bool) -> Read | None:
    if not (parsed := _json(text, at)):
        return None
    value, end, flaw = parsed
    # The calls may be wrapped, as in a message of the API.
    keys = [key for key in value if key not in ("role", "content", "thought")]
    inner = value[keys[0]] if len(keys) == 1 and keys[0] in _CALL_KEYS else value
    items = inner if isinstance(inner, list) else [inner]
    calls = [call for item in items if (call := _as_call(item, tools, is_marked))]
    are_all_calls = len(calls) == len(items)
    return Read([replace(call, flaw=flaw) for call in calls if are_all_calls], end, value)


def _as_call(value: Any, tools: ToolNames, is_marked: bool) -> CallState | None:
    if not isinstance(value, dict):
        return None
    fields = {k: v for k, v in value.items() if k not in ("type", "id", "index", "tool_call_id")}
    if len(fields) == 1:
        ((key, inner),) = fields.items()
        if isinstance(inner, dict) and key == "function":
            return _as_call(inner, tools, is_marked)
        if isinstance(inner, dict) and key in tools and is_marked:
            return CallState(key, inner)
    name_key = next((key for key in NAME_KEYS if isinstance(fields.get(key), str)), None)
    if name_key is None:
        return None
    name = fields.pop(name_key).removeprefix("functions.")
    if not fields:
        is_bare_call = name in tools and (is_marked or name_key in ("name", "tool_name"))
        return CallState(name, {}) if is_bare_call else None
    key = next((key for key in ARGUMENT_KEYS if key in fields), None)
    if key is None or (key == "parameters" and "description" in fields):  # A tool's definition.
        return None
    arguments = as_object(fields[key])
    is_object = isinstance(arguments, dict)
    if name in tools:
        is_call = is_object or len(fields) == 1
    else:  # Nothing but its exact shape says that this is a call and not an answer.
        is_exact = name_key == "name" and fields.keys() <= {"arguments", "parameters"}
        is_function = value.get("type", "function") == "function"
        is_call = is_exact and is_function and is_object and fields[key] is not None
    return CallState(name, arguments) if is_call or is_marked else None


def _named_json(text: str, at: int) -> Read | None:
    if (found := _NAME_THEN_JSON.match(text, at)) and (parsed := _json(text, found.end())):
        arguments, end, flaw = parsed
        # A stray word before a whole call is not the name of a tool.
        if not (arguments.keys() >= {"name", "arguments"} and found[0][-1].isspace()):
            return Read([CallState(found["name"], arguments, flaw=flaw)], end)
    return None


def _xml_call(text: str, opening: re.Match[str]) -> Read | None:
    arguments, at, flaw = {}, opening.end(), ""
    while parameter := _XML_PARAMETER.match(text, at):
        tag, key, value = parameter.groups()
        if f"<{tag}" in value:  # A closing tag is missing.
            return None
        if key in arguments:
            flaw = _given_twice(key)
        arguments[key], at = value, parameter.end()
    end = _XML_END.match(text, at)
    return Read([CallState(opening["name"], arguments, flaw=flaw)], end.end()) if end else None


def _python_call(text: str, opening: re.Match[str]) -> Read | None:
    depth = 0
    for token in _PYTHON_TOKEN.finditer(text, opening.end() - 1):
        if not (depth := depth + {"(": 1, ")": -1}.get(token[0], 0)):
            break
    try:
        with warnings.catch_warnings(action="ignore"):
            node = ast.parse(f"f{text[opening.end() - 1 : token.end()]}", mode="eval").body
        if not isinstance(node, ast.Call) or node.args:
            return None
        arguments = {each.arg: _python_value(each.value) for each in node.keywords}
        if None in arguments or len(arguments) < len(node.keywords):
            return None
        plain = jsonio.decode(jsonio.compact(arguments))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return Read([CallState(opening["name"], plain)], token.end())


def _python_value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name):
        return jsonio.decode(node.id)  # true, false or null
    return ast.literal_eval(node)
