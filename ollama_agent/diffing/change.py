"""One difference between two JSON values, and how it is shown to people."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.text import printable, spell_path
from ..images import labelled
from ..results import Json
from .align import Item, Pair, align

JsonPath = tuple[str | int, ...]

_CONTEXT = 24
_WIDTH = 110
_LONGEST_EDIT = 2000
_MOST_ROWS = 60
_WORD = re.compile(r"[A-Za-z0-9]{1,40}|.", re.S)


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


ABSENT = _Absent()


class Hunk(NamedTuple):
    """Neighbouring lines that changed, each as printable JSON."""

    line: int
    """Where it begins in the new text, or 0 if it is the whole value."""
    old: list[str]
    new: list[str]


class Change(NamedTuple):
    """One difference. A side that lacks the value has `ABSENT`."""

    path: JsonPath
    old: Any
    new: Any
    note: str = ""
    """What the path alone does not say, such as the tool that a message came from."""

    @property
    def where(self) -> str:
        """The path, with the note."""
        path = spell_path(self.path) or "(whole value)"
        return f"{path} ({self.note})" if self.note else path

    @property
    def label(self) -> str:
        """`where`, as one printable line."""
        return _clip(printable(self.where).replace("\n", " "), 2 * _WIDTH)

    def hunks(self, width: int = _WIDTH, edit_width: int = _LONGEST_EDIT) -> list[Hunk]:
        """Return every edit of a long text, each within `edit_width`, or else both values."""
        old, new = (labelled(side, "images" in self.path[-2:]) for side in (self.old, self.new))
        if isinstance(old, str) and isinstance(new, str) and _is_long(old, new):
            return list(_hunks(old.split("\n"), new.split("\n"), max(width, edit_width)))
        return [Hunk(0, [_shown(old, width)], [_shown(new, width)])]

    def rows(self, is_whole: bool = True) -> list[str]:
        """Return the hunks as a diff's lines, which begin with @, - or +."""
        rows = []
        for line, old, new in self.hunks(edit_width=_LONGEST_EDIT if is_whole else _WIDTH):
            if line:
                rows.append(f"@ line {line}")
            rows += [*(f"- {text}" for text in old), *(f"+ {text}" for text in new)]
        if is_whole or len(rows) <= _MOST_ROWS:
            return rows
        return [*rows[:_MOST_ROWS], f"@ and {len(rows) - _MOST_ROWS:,} more lines"]

    def lines(self) -> list[str]:
        """Return the label, and the rows under it."""
        return [self.label, *(f"  {row}" for row in self.rows(is_whole=False))]

    def as_json(self) -> Json:
        """Return the path and both values, whole. An absent one is left out."""
        sides = {"old": self.old, "new": self.new}
        return {"path": self.where} | {side: v for side, v in sides.items() if v is not ABSENT}


def _runs(a: list[str], b: list[str], gives_up: bool) -> Iterator[tuple[bool, list[Pair]]]:
    """Line up two lists of texts, and yield each stretch with whether it is unchanged."""

    def is_same(pair: Pair) -> bool:
        return pair[0] is not None and pair[1] is not None and a[pair[0]] == b[pair[1]]

    pairs = align([Item(None, text) for text in a], [Item(None, text) for text in b], gives_up)
    return ((same, list(run)) for same, run in groupby(pairs, is_same))


def _hunks(a: list[str], b: list[str], width: int) -> Iterator[Hunk]:
    runs = list(_runs(a, b, gives_up=False))
    line = 1
    for is_same, pairs in runs:
        if not is_same:
            yield _hunk(a, b, pairs, line if len(runs) > 1 else 0, width)
        line += sum(j is not None for _, j in pairs)


def _hunk(a: list[str], b: list[str], pairs: list[Pair], line: int, width: int) -> Hunk:
    hunk = Hunk(line, [], [])
    for i, j in pairs:
        if i is not None and j is not None and _is_long(a[i], b[j]):
            old, new = _edits_in_line(a[i], b[j], width)
            hunk.old.append(old)
            hunk.new.append(new)
            continue
        if i is not None:
            hunk.old.append(_shown(a[i], width))
        if j is not None:
            hunk.new.append(_shown(b[j], width))
    return hunk


def _edits_in_line(old: str, new: str, width: int) -> tuple[str, str]:
    """Keep of two long lines each word that changed, with a little around it."""
    words = _WORD.findall(old), _WORD.findall(new)
    runs = list(_runs(*words, gives_up=True))

    def excerpt(side: int) -> Iterator[str]:
        for at, (is_same, pairs) in enumerate(runs):
            text = "".join(words[side][i] for pair in pairs if (i := pair[side]) is not None)
            head = _CONTEXT if at > 0 else 0
            tail = _CONTEXT if at < len(runs) - 1 else 0
            if not is_same:
                yield _clip(text, width - 2 * _CONTEXT)
            elif len(text) > head + tail:
                yield f"{text[:head]}…{text[len(text) - tail :]}"
            else:
                yield text

    before, after = (printable(jsonio.compact("".join(excerpt(side)))) for side in (0, 1))
    return before, after


def _is_long(old: str, new: str) -> bool:
    return max(len(old), len(new)) > _WIDTH - 2


def _shown(value: Any, width: int) -> str:
    return repr(value) if value is ABSENT else printable(_clip(jsonio.compact(value), width))


def _clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - _CONTEXT - 1]}…{text[-_CONTEXT:]}"
