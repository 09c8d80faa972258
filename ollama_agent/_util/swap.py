"""Replace texts by others, in plain text and in the strings of a JSON body."""

import itertools
import json
import re
from collections.abc import Container, Mapping
from contextlib import suppress

_STRING = re.compile(rb'(?:"([a-z_]+)"\s*:\s*)?("(?:[^"\\]++|\\.)*+"?)')
_STRING_OR_NUMBER = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[-\d][\w.+-]*')
_JSON_START = re.compile(rb"\s*(?:[{\[]|data:|event:)")
_STARTS_WORD = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"
_NOT_AFTER_NUMBER = (
    r"(?<!\d[.,:-])"  # Not in a decimal, a time or a date with hyphens.
    r"(?<!(?<![A-Za-z_])\d/)"  # Nor in a date with slashes. A folder such as test_it0/ is no date.
)

_Span = tuple[int, int]


class Swap:
    """Replaces each key of `pairs` by its value, in one pass and the longest first.

    With `is_whole`, a text counts only where it is not part of a longer word or number, and
    an integer also where a body has it as a JSON number.
    """

    def __init__(self, pairs: Mapping[str, str], is_whole: bool = False) -> None:
        self.found: set[str] = set()
        """The keys that it has met."""
        self._pairs = pairs
        self._is_whole = is_whole
        self._numbers = {old.encode(): old for old in pairs if is_whole and old.isdecimal()}

    def text(self, text: str) -> str:
        return self._across([text])[0]

    def body(self, body: bytes, joined: Container[bytes] | None = None) -> bytes:
        """Swap within a body's strings, and keep all its other bytes.

        A stream spells a text in pieces, so the strings under a key in `joined`, by default under
        any key, are searched as one.
        """
        if not self._pairs:
            return body
        if not _JSON_START.match(body):
            return self.text(body.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        if self._numbers:
            body = _STRING_OR_NUMBER.sub(self._number, body)
        groups: dict[object, list[_Span]] = {}
        for string in _STRING.finditer(body):
            is_joined = joined is None or string[1] in joined
            groups.setdefault(string[1] if is_joined else string.start(), []).append(string.span(2))
        edits: dict[_Span, bytes] = {}
        for spans in groups.values():
            edits |= self._edits(body, spans)
        return _edited(body, edits)

    def _edits(self, body: bytes, spans: list[_Span]) -> dict[_Span, bytes]:
        """Return the new JSON for those of a group's strings that change."""
        texts: dict[_Span, str] = {}
        for start, end in spans:
            with suppress(ValueError):
                texts[start, end] = json.loads(body[start:end])
        swapped = zip(texts, self._across(list(texts.values())), strict=True)
        changed = {span: new for span, new in swapped if new != texts[span]}
        del swapped, texts  # They may be large.
        return {span: _as_json(changed.pop(span)) for span in list(changed)}

    def _number(self, token: re.Match[bytes]) -> bytes:
        if (old := self._numbers.get(token[0])) is None:
            return token[0]
        self.found.add(old)
        return new.encode() if re.fullmatch("[1-9][0-9]*", new := self._pairs[old]) else token[0]

    def _across(self, pieces: list[str]) -> list[str]:
        """Put each replacement into the piece where the text that it replaces begins."""
        whole = "".join(pieces)
        present = sorted((old for old in self._pairs if old in whole), key=len, reverse=True)
        if not present:
            return pieces
        is_json = self._is_whole and _is_json(whole)
        patterns = (_whole(old) if self._is_whole else re.escape(old) for old in present)
        matches = re.finditer("|".join(patterns), _with_numbers_apart(whole) if is_json else whole)
        match = next(matches, None)
        position = 0
        swapped = []
        for end in itertools.accumulate(map(len, pieces)):
            parts = []
            while match and match.start() < end:
                parts += [whole[position : match.start()], self._replacement(match[0], is_json)]
                position = match.end()
                match = next(matches, None)
            parts.append(whole[position:end])
            position = max(position, end)
            swapped.append("".join(parts))
        return swapped

    def _replacement(self, old: str, is_json: bool) -> str:
        self.found.add(old)
        new = self._pairs[old]
        if is_json and not re.search(r'["\\]', old):  # Say a folder, in a typed answer.
            return json.dumps(new, ensure_ascii=False)[1:-1]
        return new


def _as_json(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace")


def _edited(body: bytes, edits: Mapping[_Span, bytes]) -> bytes:
    if not edits:
        return body
    view = memoryview(body)
    position = 0
    parts: list[bytes | memoryview] = []
    for start, end in sorted(edits):
        parts += [view[position:start], edits[start, end]]
        position = end
    return b"".join([*parts, view[position:]])


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict | list)
    return False


def _with_numbers_apart(json_text: str) -> str:
    """Put a space in place of each comma between two numbers, which is no decimal comma."""
    string_or_comma = r'("(?:[^"\\]++|\\.)*+")|(?<=\d),(?=\d)'
    return re.sub(string_or_comma, lambda found: found[1] or " ", json_text)


def _whole(text: str) -> str:
    """Match `text` unless more of its number or word adjoins it. An escape such as \\n is none."""
    if text.isdecimal():  # 12 is no part of AB12C, 12.50, 10:12 or 2027-12-01, nor of 12,50.
        return rf"{_STARTS_WORD}{_NOT_AFTER_NUMBER}{text}(?![A-Za-z0-9]|[.,:/-]\d)"
    first, *_, last = re.split(r"[^A-Za-z0-9]", f"{text} {text}")
    before = r"(?<!\d)" if first.isdigit() else _STARTS_WORD
    after = ""
    if last:
        after = r"(?!\d)" if last.isdigit() else r"(?![A-Za-z0-9])"
    return before + re.escape(text) + after
