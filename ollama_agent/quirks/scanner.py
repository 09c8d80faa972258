"""Read a reply from left to right, as call markers, calls, other JSON and prose."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tools.calls import CallState
from .call_syntax import ARGUMENT_KEYS, XML_OPENING, ToolNames, read_at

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
TOKEN = re.compile(
    rf"(?P<marker>{MARKER})|(?P<xml>{XML_OPENING}[^<>]{{0,130}}>?)|(?P<close>{_CLOSE})"
    rf"|(?P<wrapping>{_WRAPPING})|(?P<word>[\w.:/-]+|.)",
    re.I | re.S,
)
# What follows a marker that is only a word in a sentence: punctuation, or other words.
_SENTENCE_GOES_ON = re.compile(
    r"""[,.;:)'"*\uff0c\u3002](?!\s*[\[{])|`(?!``)| \("""
    r"|\s*(?P<word>[^\W\d_]+)(?:[ ,]+\w|[.!?](?!\w)|[\uff0c\u3002])"
)
_WORDS_FOLLOW = re.compile(r"[ ,]+[^\W\d]+\b(?![({])")
_NAME_AND_KEY = re.compile(
    r"""["'](?:tool_)?name["']\s*:\s*["'](?P<name>[^"']*)(?:["']\s*,\s*["'](?P<key>\w+)["'])?"""
)
# Each failure may have cost a pass over the rest of the text.
_MOST_FAILURES = 20
_MOST_OBJECTS = 1000


class Found(NamedTuple):
    call: CallState
    is_quoted: bool
    """It is part of a sentence, and no marker says that it is meant."""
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
