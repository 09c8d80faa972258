"""Tell a reply that is a call, or an attempt at one, from an answer that quotes a call."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .call_syntax import TextCall, ToolNames, read_at

_CALL_WORD = r"(?:tool|function)s?[_\u2581]?calls?"
_MARKER = (
    rf"<(?![^<>]{{0,40}}end)[|\uff5c]?[\w:]{{0,12}}?{_CALL_WORD}[\w\u2581]{{0,20}}[|\uff5c]?>"
    r"|\[TOOL_CALLS?\]|\[TOOL_REQUEST\]|<\|python_(?:tag|start)\|>|<\|START_ACTION\|>"
    r"|<\|action_start\|>(?:<\|plugin\|>)?|<\|tools_prefix\|>|functools(?=\[)|```tool_(?:call|code)"
    r"|(?:<\|start\|>assistant)?<\|channel\|>(?:commentary|analysis) (?=to=)"
)
_TOKEN = re.compile(
    rf"(?P<marker>{_MARKER})|(?P<xml><function=|<(?:\w+:)?invoke name=)"
    r"|(?P<close></[\w:]{1,40}>|<[|\uff5c]?/?[\w\u2581]{1,40}[|\uff5c]>|<end_\w+>|\[(?:/|END_)[A-Z_]+\])"
    r"|(?P<wrapping>\s+|```(?:json)?|<tools?>|[\[\],;])|(?P<word>[\w.:/-]+|.)",
    re.I | re.S,
)
_NAMED = re.compile(r"""["'](?:tool_)?name["']\s*:\s*["']([^"']*)""")
_CODE = re.compile(r"```(?!tool_).*?(?:```|\Z)|`[^`\n]+`", re.S)
_SENTENCE_THEN_CALL = re.compile(
    rf"(?:\n|[.!?:\u3002])\s{{0,20}}(?={_MARKER}|<function=|<(?:\w+:)?invoke name=|<tools>)"
    r"|[.!\u3002][ \n]{1,20}(?=\[?\{)",
    re.I,
)
_LONGEST_MARKER = 48
_MOST_BROKEN = 20


class Found(NamedTuple):
    call: TextCall
    follows_prose: bool
    """Words come right before it, and not a marker or another call."""
    is_marked: bool
    source: Any
    """The JSON value that it was read from."""


@dataclass
class Scan:
    calls: list[Found] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    """JSON objects that are not calls."""
    is_broken: bool = False
    """Something that sets out to be a call cannot be read."""
    is_marked: bool = False
    has_prose: bool = False
    ends_in_prose: bool = False


def scan(text: str, tools: ToolNames) -> Scan:
    """Read `text` from left to right, as markers, calls, other JSON and prose."""
    scanner = _Scanner(text, tools)
    at = 0
    while scanner.failures < _MOST_BROKEN and (token := _TOKEN.match(text, at)):
        at = scanner.take(token)
    scanner.found.has_prose |= at < len(text)
    return scanner.found


class _Scanner:
    def __init__(self, text: str, tools: ToolNames) -> None:
        self.found = Scan()
        self.failures = 0
        self._text = text
        self._tools = tools
        self._in_marker = False
        self._is_call_due = False
        """A marker has opened, and nothing has followed it yet."""

    def take(self, token: re.Match[str]) -> int:
        """Return where the next token starts."""
        if token.lastgroup in ("marker", "xml"):
            self.found.is_marked = self._in_marker = self._is_call_due = True
        elif token.lastgroup == "close" and self.found.calls:
            self._in_marker = self._is_call_due = False
        if token.lastgroup not in ("word", "xml"):
            return token.end()

        found, is_due, self._is_call_due = self.found, self._is_call_due, False
        is_quoted = found.ends_in_prose and not is_due
        is_marked = self._in_marker and not is_quoted
        read = None
        if not is_quoted or token[0] == "{":
            read = read_at(self._text, token.start(), self._tools, is_marked)
        if read is None:
            self._take_prose(token, is_due)
            return token.end()
        found.calls += (Found(call, is_quoted, is_marked, read.value) for call in read.calls)
        if read.calls:
            found.ends_in_prose = False
        else:
            found.objects.append(read.value)
            found.is_broken |= is_due
        return read.end

    def _take_prose(self, token: re.Match[str], is_due: bool) -> None:
        found = self.found
        is_syntax = token[0] == "{" or token.lastgroup == "xml"
        self.failures += is_syntax
        if is_due:
            # Or else the marker was a word in a sentence.
            is_word = token[0].isalpha() and token[0] not in self._tools
            found.is_broken |= not (is_word and self._text[token.start() - 1] == " ")
        elif is_syntax and not found.ends_in_prose:
            named = _NAMED.search(self._text, token.start(), token.start() + 200)
            found.is_broken |= bool(named and named[1] in self._tools)
        found.has_prose = found.ends_in_prose = True


def only_calls(text: str, tools: ToolNames) -> list[TextCall]:
    """The calls that make up all of `text`. Prose that quotes a call has none."""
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
    start = _SENTENCE_THEN_CALL.search(prose)
    if not start:
        return False
    rest = text[start.end() :]
    found = scan(rest, tools)
    if found.is_broken:  # Its end cannot be found, so go by how the reply ends.
        return _names_a_tool(rest, tools) and not rest.rstrip().endswith((".", "?", "!"))
    return any(each.call.name in tools for each in found.calls) and not found.ends_in_prose


def _opens_with_attempt(text: str, tools: ToolNames) -> bool:
    found = scan(text, tools)
    if found.is_broken:
        return found.is_marked or _names_a_tool(text, tools)
    if found.calls:
        return found.calls[0].is_marked or not found.has_prose
    if any(text.lstrip().startswith(f"[{name}(") for name in tools):
        return True
    return not found.has_prose and any(_is_flat_call(each, tools) for each in found.objects)


def _is_flat_call(value: dict[str, Any], tools: ToolNames) -> bool:
    """A tool's name with its arguments beside it, or under a key that no syntax has."""
    name = value.get("name")
    if not (isinstance(name, str) and name in tools) or "description" in value:
        return False
    rest = {key: item for key, item in value.items() if key != "name"}
    nested = [item for item in rest.values() if isinstance(item, dict)]
    return any(keys and set(keys) <= set(tools[name]) for keys in (rest, *nested))


def _names_a_tool(text: str, tools: ToolNames) -> bool:
    return not tools.keys().isdisjoint(re.findall(r"[\w-]+", text)) or any(
        name in text for name in tools if not re.fullmatch(r"[\w-]+", name)
    )


def is_empty_call(text: str) -> bool:
    """A call's markers with nothing between them, which is how some models decline to call."""
    found = scan(text, {})
    return bool(text.strip()) and not (found.calls or found.objects or found.has_prose)


def may_be_calls(beginning: str, tools: ToolNames) -> bool:
    """Whether a reply that begins this way could still turn out to be nothing but calls."""
    at = 0
    while (token := _TOKEN.match(beginning, at)) and token.lastgroup != "word":
        if token.lastgroup in ("marker", "xml") or token[0] == "<|channel|>":
            return True
        at = token.end()
    rest = beginning[at : at + 200]
    if not rest or rest[0] == "{" or any(rest.startswith(f"{name}(") for name in tools):
        return True
    # The text may stop inside a marker or a name.
    if len(rest) < _LONGEST_MARKER and re.fullmatch(r"<[^\s>]*|<\S*(?: n?a?m?e?| t?o?)|`+", rest):
        return True
    words = (
        *tools,
        "functools",
        "TOOL_CALLS",
        "TOOL_REQUEST",
        "json",
        "JSON",
        "tool_call",
        "tool_code",
    )
    return any(word.startswith(rest) for word in words)
