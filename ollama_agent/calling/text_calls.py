"""Read calls out of a reply's text, and tell them from an answer that only quotes one.

Broken syntax is never repaired: that could complete a cut-off path into a valid call.
"""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.patterns import pattern
from ..quirks.reasoning import CODE
from ..results import Json
from ..tools.arguments import literal
from ..tools.calls import CallState
from ..tools.tool import NAME as TOOL_NAME

Tools = Mapping[str, Json]
"""Each tool's name, with the schema of its parameters."""

NAME_KEYS = ("name", "tool_name", "function_name", "recipient_name", "function", "tool", "action")
ARGUMENT_KEYS = ("arguments", "parameters", "params", "args", "tool_input", "action_input", "input")
_CALL_KEYS = ("tool_calls", "function_call", "tool_call")
_NAMELESS = (("arguments", dict), ("tool_calls", list))

_NAMESPACE = r"(?:\w{1,20}:|\uff5cDSML\uff5c)?"
XML_OPENING = rf"<(?:function=|(?:function|{_NAMESPACE}invoke) name=)"
_NAME = r"(?:functions\.|call:)?(?P<name>[\w.:/-]{1,128}?)"
# Mistral, Llama 3.1, DeepSeek, Kimi, gpt-oss and others put the name before a JSON object.
_NAME_THEN_JSON = pattern(
    rf"(?:<function=|to=|function<\uff5ctool\u2581sep\uff5c>)?{_NAME}(?::\d+)?"
    r"(?:>|\[ARGS\]|\[CALL_ID\]\w+|<[|\uff5c][^<>]{1,40}>|commentary|```|\bjson\b|\s){0,12}(?=\{)"
)
_XML_CALL = pattern(rf'{XML_OPENING}"?{_NAME}"?>')
_XML_PARAMETER = pattern(
    rf'\s*<({_NAMESPACE}param(?:eter)?)(?:=| name=")(?P<key>[^">]{{1,200}})"?(?: string="\w+")?>'
    r"\n?(?P<value>.*?)\n?</\1>",
    re.S,
)
_XML_END = pattern(rf"\s*</(?:function|{_NAMESPACE}invoke)>")
_PYTHON_CALL = pattern(rf"{_NAME}(?:\.call)?\(")
_PYTHON_TOKEN = pattern(r"""[()]|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""", re.S)

_CALL_WORD = r"(?:tool|function)s?[_\u2581]?(?:calls?|use)"
MARKER = "|".join(
    (
        # Most are a tag around these words: <tool_call>, <|tool_calls_begin|>, <seed:tool_call>.
        rf"<(?![^<>]{{0,40}}end)[\w:|\uff5c]{{0,13}}?{_CALL_WORD}[\w\u2581]{{0,20}}[|\uff5c]?>",
        r"\[TOOL_(?:CALLS?|REQUEST)\]",
        r"<\|(?:python_tag|python_start|START_ACTION|tools_prefix)\|>",
        r"<\|action_start\|>(?:<\|plugin\|>)?",
        r"functools(?= ?\[\s{0,20}(?:[{\]]|\Z))",
        r"```tool_(?:call|code)",
        r"(?:<\|start\|>assistant)?<\|channel\|>(?:commentary|analysis) (?=to=)",
        r"<\|start\|>assistant (?=to=)",
    )
)
"""What a model writes to say that a call follows."""
FENCES = ("json", "JSON", "xml")
_CLOSE = (
    r"</[\w:\uff5c]{1,40}>|<[|\uff5c]?/?[\w\u2581]{1,40}[|\uff5c]>|<end_\w+>|\[(?:/|END_)[A-Z_]+\]"
)
_WRAPPING = rf"\s+|```(?:{'|'.join(FENCES)})?|<(?:tools?|function|response|json)>|[\[\],;]"
TOKEN = pattern(
    rf"(?P<marker>{MARKER})|(?P<xml>{XML_OPENING}[^<>]{{0,130}}>?)|(?P<close>{_CLOSE})"
    rf"|(?P<wrapping>{_WRAPPING})|(?P<word>[\w.:/-]+|.)",
    re.I | re.S,
)
MARKED = pattern(rf"{MARKER}|{XML_OPENING}", re.I)
_CODE = pattern(CODE)
# A marker opens a call only if data, another tag or a name with its arguments comes next.
_CALL_FOLLOWS = pattern(
    r"\s*(?:[\[{]|<(?!/\w+> \w)|```|\Z|(?:\w+[:=])?(?P<name>\w[\w./-]*)(?P<data>[({\[<]|\Z)?)", re.A
)
_NAME_AND_KEY = pattern(
    r"""[\s\[]*(?:```\w*[\s\[]*)?\{\s*["'](?:tool_)?name["']\s*:\s*["']([^"']*)["']\s*,\s*["'](\w+)"""
)
_WORDS_FOLLOW = pattern(r"[ ,]+[^\W\d]+\b(?![({])")
_RESULT_TAG = r"(?:tool|function)_(?:response|result|output)s?"
_RESULT = pattern(
    rf"\n<\|?{_RESULT_TAG}|<\|?{_RESULT_TAG}[^<>]{{0,40}}>(?:\s*[\[{{\d\n]|[^<]{{1,2000}}</?{_RESULT_TAG})"
    r"|\[TOOL_RESULTS\] ?[\[{\d]|_role\|>tool|^tool(?:_response)?:?\s{0,4}(?:\{|\[\s*[{\"\d])",
    re.I | re.M,
)
"""A tool's turn: its tag on a new line or around something, or its role's name before data."""
_STRAY_WORD = pattern(r"""\s*[^\s{`'":<]{1,20}\s*(?=\{)""")
_REACT_ACTION = pattern(r"^Action: *([\w.:/-]{1,128})", re.M)
# Each failure may have cost a pass over the rest of the text.
_MOST_FAILURES = 20
_MOST_OBJECTS = 1000
_LONGEST_CALL = 20_000
_PART_OF_A_TAG = pattern(r"<[^\s>]{0,47}|<\S{0,40}(?: n?a?m?e?| t?o?)|`+")
_MARKER_WORDS = ("functools [", "TOOL_CALLS", "TOOL_REQUEST", "tool_call", "tool_code", *FENCES)


# Read one call from text, in the syntaxes that local models are trained on.


class Read(NamedTuple):
    """What was read at one place in a text, and where that ends."""

    calls: list[CallState]
    """Empty for JSON that is not a call."""
    end: int
    value: Any = None


def read_at(text: str, at: int, tools: Tools, is_marked: bool) -> Read | None:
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


def _json_call(text: str, at: int, tools: Tools, is_marked: bool) -> Read | None:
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


def _as_call(value: Any, tools: Tools, is_marked: bool) -> CallState | None:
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
        is_plain = name_key in ("name", "tool_name") and value.keys() <= {name_key, "type"}
        is_function = is_plain and value.get("type", "function") == "function"
        is_bare_call = name in tools and (is_marked or is_function)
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
        has_arguments = is_object and fields[key] is not None
        is_call = is_exact and is_function and has_arguments and bool(TOOL_NAME.fullmatch(name))
    return CallState(name, arguments) if is_call or is_marked else None


def _named_json(text: str, at: int) -> Read | None:
    if (found := _NAME_THEN_JSON.match(text, at)) and (parsed := _json(text, found.end())):
        arguments, end, flaw = parsed
        # A stray word before a whole call is not the name of a tool.
        if not (arguments.keys() >= {"name", "arguments"} and found[0][-1].isspace()):
            return Read([CallState(found["name"], arguments, flaw=flaw)], end)
    return None


def _xml_call(text: str, opening: re.Match[str]) -> Read | None:
    arguments = {}
    at = opening.end()
    flaw = ""
    while parameter := _XML_PARAMETER.match(text, at):
        tag, key, value = parameter.groups()
        if f"<{tag}" in value:  # A closing tag is missing.
            return None
        if key in arguments:
            flaw = _given_twice(key)
        arguments[key] = value
        at = parameter.end()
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


# Read a reply from left to right, as call markers, calls, other JSON and prose.


class Found(NamedTuple):
    """A call that was found in a reply's text."""

    call: CallState
    is_quoted: bool
    """It is part of a sentence, and no marker says that it is meant."""
    is_marked: bool
    source: Any
    """The JSON value that it was read from."""


@dataclass(eq=False)
class Scan:
    """What a text turned out to hold, outside its code."""

    calls: list[Found] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    """JSON objects that are not calls."""
    is_broken: bool = False
    """What follows a marker cannot be read."""
    is_marked: bool = False
    marked_at: int = 0
    has_prose: bool = False
    ends_in_prose: bool = False


def scan(text: str, tools: Tools, is_prose: bool = False) -> Scan:
    """Read `text`. Unless it `is_prose`, a code fence at its start may only wrap calls."""
    scanner = _Scanner(text, tools, is_prose)
    at = 0
    while not scanner.has_given_up and (token := TOKEN.match(text, at)):
        at = scanner.take(token)
    scanner.found.has_prose |= at < len(text)
    return scanner.found


class _Scanner:
    def __init__(self, text: str, tools: Tools, is_prose: bool) -> None:
        self.found = Scan()
        self._failures = 0
        self._text = text
        self._tools = tools
        self._is_prose = is_prose
        self._in_marker = False
        self._is_call_due = False
        """A marker has opened, and nothing has followed it yet."""
        self._in_list = False

    @property
    def has_given_up(self) -> bool:
        return self._failures >= _MOST_FAILURES or len(self.found.objects) >= _MOST_OBJECTS

    def take(self, token: re.Match[str]) -> int:
        """Return where the next token starts."""
        found = self.found
        start = token.start()
        if not self._is_call_due and (code := self._code_at(token)):
            found.has_prose = found.ends_in_prose = True
            return code.end()
        if token.lastgroup in ("marker", "xml"):
            if not self._opens_call(token):
                found.has_prose = found.ends_in_prose = True
                return token.end()
            found.marked_at = found.marked_at if found.is_marked else start
            found.is_marked = self._in_marker = self._is_call_due = True
        elif token.lastgroup == "close" and found.calls:
            self._in_marker = self._is_call_due = False
        elif token[0] in ("[", "]"):
            self._in_list = token[0] == "["
            self._in_marker &= self._in_list or self._is_call_due
        return self._take_content(token) if token.lastgroup in ("word", "xml") else token.end()

    def _code_at(self, token: re.Match[str]) -> re.Match[str] | None:
        if indent := re.search(r"\n\r?\n([ \t]+)\Z", token[0]):
            return _CODE.match(self._text, token.start() + indent.start(1))
        may_wrap_calls = not self.found.ends_in_prose and (self._in_marker or not self._is_prose)
        return None if may_wrap_calls else _CODE.match(self._text, token.start())

    def _opens_call(self, marker: re.Match[str]) -> bool:
        if marker.lastgroup == "xml":  # Any XML may have such a tag.
            named = _XML_CALL.match(self._text, marker.start())
            return self._in_marker or not named or named["name"] in self._tools
        rest = _CALL_FOLLOWS.match(self._text, marker.end())
        name = rest and rest["name"] and rest["name"].removeprefix("functions.")
        return bool(rest and (not name or name in self._tools or rest["data"] is not None))

    def _take_content(self, token: re.Match[str]) -> int:
        found = self.found
        is_due = self._is_call_due
        self._is_call_due = False
        follows_prose = found.ends_in_prose and not is_due
        is_marked = self._in_marker and not follows_prose
        # Among prose only JSON is read: `name(x=1)` there is a line of code.
        may_be_code = follows_prose or (found.calls and not (is_marked or self._in_list))
        read = None
        start = token.start()
        if token[0] == "{" or not may_be_code:
            read = read_at(self._text, start, self._tools, is_marked)
        if read is None:
            self._failures += token[0] == "{" or is_due or not found.ends_in_prose
            is_next = bool(found.calls) and not follows_prose
            found.is_broken |= is_due or (
                is_next and _begins_as_call(self._text, self._tools, start)
            )
            found.has_prose = found.ends_in_prose = True
            return token.end()
        leads_prose = not is_marked and bool(_WORDS_FOLLOW.match(self._text, read.end))
        is_quoted = follows_prose or leads_prose
        found.calls += (Found(each, is_quoted, is_marked, read.value) for each in read.calls)
        if read.calls:
            found.ends_in_prose = False
        else:
            found.objects.append(read.value)
            found.is_broken |= is_due
        return read.end


# Tell a reply that is a call, or an attempt at one, from an answer.


def only_calls(text: str, tools: Tools) -> list[CallState]:
    """Return the calls that make up all of `text`. Prose that quotes a call has none."""
    if not may_be_calls(text, tools):
        return []
    found = scan(text, tools)
    # Outside a list or a marker, `name(x=1)` may be a line of code that was asked for.
    is_code = not found.is_marked and "{" not in text.partition("(")[0] and text.lstrip()[:1] != "["
    if found.objects or found.is_broken or found.has_prose or is_code:
        return []
    return [each.call for each in found.calls]


def has_made_up_result(text: str) -> bool:
    """Whether the model has written a tool's turn in its own."""
    return bool(_RESULT.search(_CODE.sub("`", text)))


def is_tool_list(text: str, tools: Tools) -> bool:
    """Whether the model has copied the list of tools from its prompt, in place of calling one."""
    return text.lstrip().startswith("<tools>") and any(f'"{name}"' in text for name in tools)


def is_failed_call(text: str, tools: Tools) -> bool:
    """Whether all of `text` is a call that is empty, has no name, or cannot be read."""
    if not (text.strip() and may_be_calls(text, tools)):
        return False
    found = scan(text, tools)
    if found.calls or found.has_prose:
        return not found.calls and _last_call_at(text.strip(), tools) == 0
    if found.objects:
        return all(map(_is_nameless_call, found.objects))
    return found.is_marked or "".join(text.split()) == "[]"


def _is_nameless_call(value: Json) -> bool:
    """Whether an object has nothing but a call's keys, and no name among them."""
    if not value.keys() <= {"name", "arguments", "parameters", "tool_calls"}:
        return False
    given = [(key, type(item)) for key, item in value.items() if item]
    is_blank = not given and value.keys() != {"name"}
    return is_blank or (len(given) == 1 and given[0] in _NAMELESS)


def calls_after_stray_word(text: str, tools: Tools) -> list[CallState]:
    """Return the calls of a reply that has a stray word in place of their opening tag."""
    stray = _STRAY_WORD.match(text)
    if stray and text.rstrip().endswith("</tool_call>"):
        return only_calls(text[stray.end() :], tools)
    return []


def is_acted_out(text: str, tools: Tools) -> bool:
    """Whether the model has written a call in the ReAct style, and made up its result."""
    before_result, _, _ = _CODE.sub("`", text).rpartition("\nObservation:")
    return any(name in tools for name in _REACT_ACTION.findall(before_result))


def _begins_as_call(text: str, tools: Tools, at: int = 0) -> bool:
    name, key = found.groups() if (found := _NAME_AND_KEY.match(text, at)) else ("", "")
    return name in tools and key in (*ARGUMENT_KEYS, *_keys(tools[name]))


def breaks_off(text: str) -> bool:
    """Whether `text` ends where a call or a result would follow, as at a colon."""
    end = _ending(text)
    return end.rstrip("*").endswith((":", "\uff1a")) or end.rpartition("\n")[2].startswith("tool: ")


def ends_in_call(text: str, tools: Tools) -> bool:
    """Whether `text` ends in what may be a call with no marker."""
    end = _ending(text)
    is_closed_only = end.endswith("</tool_call>") and any(name in end for name in tools)
    return is_closed_only or _last_call_at(end, tools) is not None


def _ending(text: str) -> str:
    return text.rstrip()[-_LONGEST_CALL:].removesuffix("```").rstrip()


def _last_call_at(text: str, tools: Tools) -> int | None:
    """Return where the brackets that end `text` open, if a tool's name and argument lead in."""
    start = 0
    depth = 0
    end = 0
    for bracket in re.finditer(r"[][(){}]", text):
        start = start if depth or bracket[0] in ")]}" else bracket.start()
        depth = max(0, depth + (1 if bracket[0] in "([{" else -1))
        end = bracket.end()
    if not (depth or 0 < end == len(text)):
        return None
    for name in filter(text.__contains__, tools):
        keys = "|".join(map(re.escape, _keys(tools[name]))) or "arguments|parameters"
        argument = rf"""\((?!\w+\)\])|\W.{{0,40}}?\b(?:{keys})["']?\s*[:=<]"""
        name = re.escape(name)
        call = re.compile(
            rf'(?s)(?<![\w-]){name}(?:{argument})|"arguments".{{0,2000}}?"{name}"\W*\Z'
        )
        if any(found.end() > start for found in call.finditer(text, start - len(name) - 20)):
            return start
    return None


def _keys(schema: Json) -> list[str]:
    return list(jsonio.fields(schema.get("properties")))


def may_be_calls(beginning: str, tools: Tools) -> bool:
    """Whether a reply that begins this way could still turn out to be nothing but calls."""
    at = 0
    while (token := TOKEN.match(beginning, at)) and token.lastgroup != "word":
        if token.lastgroup in ("marker", "xml") or token[0] in ("<|channel|>", "<|start|>"):
            return True
        at = token.end()
    rest = beginning[at : at + 200]
    if rest.startswith(("{", *(f"{name}(" for name in tools))):
        return True
    # The text may stop inside a marker or a name.
    is_part_of_a_word = any(word.startswith(rest) for word in (*tools, *_MARKER_WORDS))
    return is_part_of_a_word or bool(_PART_OF_A_TAG.fullmatch(rest))
