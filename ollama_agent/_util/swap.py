"""Replace texts by others, in plain text and in the strings of a JSON body."""

import itertools
import json
import re
from collections.abc import Container, Mapping
from contextlib import suppress

_STRING = re.compile(rb'(?:"([a-z_]+)"\s*:\s*)?("(?:[^"\\]++|\\.)*+"?)')
_STRING_OR_NUMBER = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[-\d][\w.+-]*')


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
        if not self._pairs or not body.lstrip().startswith((b"{", b"[", b"data:", b"event:")):
            return self.text(body.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        if self._numbers:
            body = _STRING_OR_NUMBER.sub(self._number, body)
        groups: dict[object, dict[tuple[int, int], str]] = {}
        for string in _STRING.finditer(body):
            group = string[1] if joined is None or string[1] in joined else string.start()
            with suppress(ValueError):
                groups.setdefault(group, {})[string.span(2)] = json.loads(string[2])
        edits = {
            span: json.dumps(new, ensure_ascii=False).encode(errors="backslashreplace")
            for texts in groups.values()
            for span, new in zip(texts, self._across([*texts.values()]), strict=True)
            if new != texts[span]
        }

        def edited(string: re.Match[bytes]) -> bytes:
            return body[string.start() : string.start(2)] + edits.get(string.span(2), string[2])

        return _STRING.sub(edited, body) if edits else body

    def _number(self, token: re.Match[bytes]) -> bytes:
        if (old := self._numbers.get(token[0])) is None:
            return token[0]
        self.found.add(old)
        return new.encode() if re.fullmatch("[1-9][0-9]*", new := self._pairs[old]) else token[0]

    def _across(self, pieces: list[str]) -> list[str]:
        """Put each replacement into the piece where the text that it replaces begins."""
        whole = "".join(pieces)
        if not (present := sorted(filter(whole.__contains__, self._pairs), key=len, reverse=True)):
            return pieces
        letters = list(whole)
        is_json = self._is_whole and _is_json(whole)
        pattern = "|".join(map(_whole if self._is_whole else re.escape, present))
        for match in re.finditer(pattern, whole):
            self.found.add(old := match[0])
            new = self._pairs[old]
            if is_json and not re.search(r'["\\]', old):  # Say a folder, in a typed answer.
                new = json.dumps(new, ensure_ascii=False)[1:-1]
            letters[match.start() : match.end()] = [new, *[""] * (len(old) - 1)]
        ends = [0, *itertools.accumulate(map(len, pieces))]
        return ["".join(letters[start:end]) for start, end in itertools.pairwise(ends)]


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict | list)
    return False


def _whole(text: str) -> str:
    """Match `text` unless more of its number or word adjoins it. An escape such as \\n is none."""
    first, *_, last = re.split(r"[^A-Za-z0-9]", f"{text} {text}")
    before = r"(?<!\d)" if first.isdigit() else r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))"
    after = r"(?!\d)" if last.isdigit() else r"(?![A-Za-z0-9])" * bool(last)
    return before + re.escape(text) + after
