"""Read calls out of a reply's text, and tell them from an answer that only quotes one.

Broken syntax is never repaired: that could complete a cut-off path into a valid call.
"""

import ast
import json
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from .._util import jsonio
from ..tools.arguments import literal
from ..tools.calls import CallState


class _LazyPattern:
    def __init__(self, source: str, flags: int) -> None:
        self._arguments = source, flags

    def __getattr__(self, name: str) -> Any:
        method = vars(self)[name] = getattr(re.compile(*self._arguments), name)
        return method


def pattern(source: str, flags: int = 0) -> re.Pattern[str]:
    """Return a pattern that compiles on first use. A run needs few, and so starts sooner."""
    return cast(re.Pattern[str], _LazyPattern(source, flags))


ToolNames = Mapping[str, Collection[str]]
"""Each tool's name, with the names of its parameters."""

NAME_KEYS = ("name", "tool_name", "function_name", "recipient_name", "function", "tool", "action")
ARGUMENT_KEYS = ("arguments", "parameters", "params", "args", "tool_input", "action_input", "input")
_CALL_KEYS = ("tool_calls", "function_call", "tool_call")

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
# What follows a marker that is only a word in a sentence: punctuation, or other words.
_SENTENCE_GOES_ON = pattern(
    r"""[,.;:)'"*\uff0c\u3002](?!\s*[\[{])|`(?!``)| \("""
    r"|\s*(?P<word>[^\W\d_]+)(?:[ ,]+\w|[.!?](?!\w)|[\uff0c\u3002])"
)
_WORDS_FOLLOW = pattern(r"[ ,]+[^\W\d]+\b(?![({])")
_NAME_AND_KEY = pattern(
    r"""["'](?:tool_)?name["']\s*:\s*["'](?P<name>[^"']*)(?:["']\s*,\s*["'](?P<key>\w+)["'])?"""
)
# Each failure may have cost a pass over the rest of the text.
_MOST_FAILURES = 20
_MOST_OBJECTS = 1000

_CODE = pattern(r"```(?!tool_).*?(?:```|\Z)|`[^`\n]+`", re.S)
_SENTENCE_THEN_MARKER = pattern(
    rf"(?:\n|[.!?:\u3002])\s{{0,20}}(?={MARKER}|{XML_OPENING}|<tools?>|<\|tool\|>)", re.I
)
# Without a marker, the words before a call must tell whether it is made or only shown.
_SENTENCE_THEN_PLAIN_CALL = pattern(r"[.!\u3002][ \n]{1,20}(?=\[?\{|\[[\w-]{1,128}\()")
_INTRODUCTION = pattern(r"\b(?:example|here is|here's|looks? like|format|would)\b", re.I)
_ANNOUNCEMENT = pattern(
    r"(?:^Action:|\b(?:Let me|I'll|I will) (?!show|explain|give|write|not))"
    r"[^\n{\[`]{0,200}+\n{0,4}(?=```|\[|\{)",
    re.I,
)
# With its marker lost, a call is a name and then arguments: `name[ARGS]{"key"`, `call:name{key:`.
_NAME_THEN_ARGUMENT = pattern(
    r"(?:^|[.!] )[^\w\n]{0,4}(?:(?:Action|FUNCTION|call|function|(?:\w{1,12} )?to)\W{1,3})?"
    r"(?:functions\.)?(?P<name>[\w./-]{1,128})(?::\d+)?"
    r"(?:[\s(]|\[ARGS\]|Action Input:|\WARGS\W:|json|</function>){0,8}"
    r"""(?:\{\s{0,20}["']?|<arg_key>)(?P<key>[\w-]{1,128})""",
    re.M,
)
# A space after the tag makes it a word in a sentence.
_RESULT = pattern(r"\s*(?:<tool_(?:response|result|output)s?>|\[TOOL_RESULTS\])(?! [a-z])")
_PART_OF_A_TAG = pattern(r"<[^\s>]{0,47}|<\S{0,40}(?: n?a?m?e?| t?o?)|`+")
_MARKER_WORDS = ("functools [", "TOOL_CALLS", "TOOL_REQUEST", "tool_call", "tool_code", *FENCES)


# Read one call from text, in the syntaxes that local models are trained on.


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


# Read a reply from left to right, as call markers, calls, other JSON and prose.


class Found(NamedTuple):
    call: CallState
    is_quoted: bool
    """It is part of a sentence, and no marker says that it is meant."""
    is_marked: bool
    source: Any
    """The JSON value that it was read from."""


@dataclass(eq=False)
class Scan:
    """What a text turned out to hold."""

    calls: list[Found] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    """JSON objects that are not calls."""
    is_broken: bool = False
    """Something that sets out to be a call cannot be read."""
    is_marked: bool = False
    has_prose: bool = False
    ends_in_prose: bool = False


def scan(text: str, tools: ToolNames) -> Scan:
    scanner = _Scanner(text, tools)
    at = 0
    while not scanner.has_given_up and (token := TOKEN.match(text, at)):
        at = scanner.take(token)
    scanner.found.has_prose |= at < len(text)
    return scanner.found


class _Scanner:
    def __init__(self, text: str, tools: ToolNames) -> None:
        self.found = Scan()
        self._failures = 0
        self._text = text
        self._tools = tools
        self._in_marker = False
        self._is_call_due = False
        """A marker has opened, and nothing has followed it yet."""
        self._in_list = False

    @property
    def has_given_up(self) -> bool:
        return self._failures >= _MOST_FAILURES or len(self.found.objects) >= _MOST_OBJECTS

    def take(self, token: re.Match[str]) -> int:
        """Return where the next token starts."""
        if token.lastgroup in ("marker", "xml"):
            if self._is_mentioned(token):
                self.found.has_prose = self.found.ends_in_prose = True
                return token.end()
            self.found.is_marked = self._in_marker = self._is_call_due = True
        elif token.lastgroup == "close" and self.found.calls:
            self._in_marker = self._is_call_due = False
        elif token[0] in ("[", "]"):
            self._in_list = token[0] == "["
            self._in_marker &= self._in_list or self._is_call_due
        return self._take_content(token) if token.lastgroup in ("word", "xml") else token.end()

    def _is_mentioned(self, marker: re.Match[str]) -> bool:
        rest = _SENTENCE_GOES_ON.match(self._text, marker.end())
        return bool(rest and rest["word"] not in self._tools)

    def _take_content(self, token: re.Match[str]) -> int:
        found, is_due, self._is_call_due = self.found, self._is_call_due, False
        follows_prose = found.ends_in_prose and not is_due
        is_marked = self._in_marker and not follows_prose
        # Among prose only JSON is read: `name(x=1)` there is a line of code.
        may_be_code = follows_prose or (found.calls and not (is_marked or self._in_list))
        read = None
        if token[0] == "{" or not may_be_code:
            read = read_at(self._text, token.start(), self._tools, is_marked)
        if read is None:
            self._take_prose(token, is_due)
            return token.end()
        leads_prose = not is_marked and bool(_WORDS_FOLLOW.match(self._text, read.end))
        is_quoted = follows_prose or leads_prose
        found.calls += (Found(call, is_quoted, is_marked, read.value) for call in read.calls)
        if read.calls:
            found.ends_in_prose = False
        else:
            found.objects.append(read.value)
            found.is_broken |= is_due
        return read.end

    def _take_prose(self, token: re.Match[str], is_due: bool) -> None:
        found, is_json = self.found, token[0] == "{"
        self._failures += is_json or is_due or not found.ends_in_prose
        found.is_broken |= is_due or (is_json and not found.ends_in_prose and self._is_call(token))
        found.has_prose = found.ends_in_prose = True

    def _is_call(self, brace: re.Match[str]) -> bool:
        """Whether JSON that cannot be read begins as a call to one of the tools does."""
        named = _NAME_AND_KEY.search(self._text, brace.start(), brace.start() + 200)
        if not named or named["name"] not in self._tools:
            return False
        return named["key"] in (None, "id", "type", *ARGUMENT_KEYS, *self._tools[named["name"]])


# Tell a reply that is a call, or an attempt at one, from an answer that quotes a call.


def only_calls(text: str, tools: ToolNames) -> list[CallState]:
    """Return the calls that make up all of `text`. Prose that quotes a call has none."""
    if not may_be_calls(text, tools):
        return []
    found = scan(text, tools)
    # Outside a list or a marker, `name(x=1)` may be a line of code that was asked for.
    is_code = not found.is_marked and "{" not in text.partition("(")[0] and text.lstrip()[:1] != "["
    if found.objects or found.is_broken or found.has_prose or is_code:
        return []
    return [each.call for each in found.calls]


def is_attempt(text: str, tools: ToolNames) -> bool:
    """Whether `text` tries to call, though `only_calls` finds nothing in it to run."""
    if may_be_calls(text, tools) and _opens_with_attempt(text, tools):
        return True
    prose = _CODE.sub(lambda code: "`" * len(code[0]), text)
    starts = [_SENTENCE_THEN_MARKER.search(prose), _ANNOUNCEMENT.search(prose)]
    plain = _SENTENCE_THEN_PLAIN_CALL.search(prose)
    if plain and not _INTRODUCTION.search(prose, 0, plain.start()):
        starts.append(plain)
    if prose.rstrip().endswith("</tool_call>") and "<tool_call>" not in prose:
        starts.append(re.search(rf"(?=\{{|{XML_OPENING})", prose))
    is_after_prose = any(_is_last_call(text[start.end() :], tools) for start in starts if start)
    return is_after_prose or _has_lost_its_marker(prose, tools)


def is_empty_call(text: str) -> bool:
    """Whether `text` is a call's markers with nothing inside, as some models decline to call."""
    return bool(text.strip()) and all(token.lastgroup != "word" for token in TOKEN.finditer(text))


def is_made_up_result(text: str) -> bool:
    """Whether the model has written a tool's turn in place of its own."""
    return bool(_RESULT.match(text))


def may_be_calls(beginning: str, tools: ToolNames) -> bool:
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


def _opens_with_attempt(text: str, tools: ToolNames) -> bool:
    found = scan(text, tools)
    if found.is_broken:
        return found.is_marked or _names_a_tool(text, tools)
    if found.calls:
        return found.calls[0].is_marked or not found.has_prose
    if any(text.lstrip().startswith(f"[{name}(") for name in tools):
        return not re.match(r"\s*\[[^\]]*\)\](?:\(| \w)", text)  # Or a link, or an aside.
    return not found.has_prose and any(_is_flat_call(each, tools) for each in found.objects)


def _is_last_call(rest: str, tools: ToolNames) -> bool:
    """Whether `rest` is a call to one of the tools, and the reply ends with it."""
    found = scan(rest, tools)
    if found.is_broken:  # Its end cannot be found, so go by how the reply ends.
        return _names_a_tool(rest, tools) and not rest.rstrip().endswith((".", "?", "!"))
    is_over = not found.ends_in_prose or "<tool_response>" in rest  # A result that it made up.
    return is_over and any(each.call.name in tools for each in found.calls)


def _has_lost_its_marker(prose: str, tools: ToolNames) -> bool:
    return prose.rstrip().endswith(("}", ")", ">")) and any(
        found["key"] in tools.get(found["name"], ())
        for found in _NAME_THEN_ARGUMENT.finditer(prose)
    )


def _is_flat_call(value: dict[str, Any], tools: ToolNames) -> bool:
    """Whether an object names a tool, with its arguments beside the name or under an odd key."""
    name_key = next((key for key in NAME_KEYS if isinstance(value.get(key), str)), "")
    if not name_key or value[name_key] not in tools or "description" in value:
        return False
    rest = {key: item for key, item in value.items() if key != name_key}
    nested = [item for item in rest.values() if isinstance(item, dict)]
    return any(keys and set(keys) <= set(tools[value[name_key]]) for keys in (rest, *nested))


def _names_a_tool(text: str, tools: ToolNames) -> bool:
    return not tools.keys().isdisjoint(re.findall(r"[\w-]+", text)) or any(
        name in text for name in tools if not re.fullmatch(r"[\w-]+", name)
    )
