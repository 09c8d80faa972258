"""Compare two JSON values, lining up lists by what they hold, with the fewest edits."""

import difflib
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from .._util import jsonio
from .._util.text import printable, spell_path
from ..results import Json
from ..wire.messages import functions_of

MAX_EDITS = 300
"""The search is quadratic in the edits. Past this many, a longer alignment will do."""

Pair = tuple[int | None, int | None]

JsonPath = tuple[str | int, ...]
Rule = str | re.Pattern[str]
"""A path such as `messages[*].content`, or a pattern for the text that may vary in any string."""

Rules = Rule | Iterable[Rule]

CALL_IDS = (
    *("message.tool_calls[*].id", "messages[*].tool_calls[*].id", "messages[*].tool_call_id"),
    *("input[*].id", "input[*].call_id"),
    *("messages[*].content[*].id", "messages[*].content[*].tool_use_id"),
)
CONTROL_FIELDS = ("truncate", "shift", "logprobs")
"""An agent sets these by itself, so an upgrade may change them."""
TOKEN_COUNTS = ("prompt_eval_count", "eval_count")

Profile = Literal["exact", "client", "agent", "proxy", "other endpoint", "diff", "git"]
_NOISE = (*CALL_IDS, "created_at", "*_duration", "logprobs", "top_logprobs", "stream")
_MANIFEST_NOISE = (
    *("exchanges[*].seconds", "exchanges[*].reading.calls[*].id", "*[*].calls[*].key"),
    *("runs[*].paused", "runs[*].resumes", "runs[*].decisions"),
    *("runs[*].messages", "runs[*].history"),  # The requests and responses show these.
)
MAY_DIFFER: dict[Profile, tuple[str, ...]] = {
    "exact": (),
    # Replay, by who sends the request. Some clients make up new call ids on every run.
    "client": ("stream",),
    "agent": ("stream", *CONTROL_FIELDS),
    "proxy": ("stream", *CONTROL_FIELDS, *CALL_IDS),
    "other endpoint": CALL_IDS,
    # What is shown to people, by `diff` and by `textconv`.
    "diff": _NOISE,
    "git": (*_NOISE, *TOKEN_COUNTS, *_MANIFEST_NOISE),
}

_CONTEXT = 24
_WIDTH = 110


class Item(NamedTuple):
    kind: Hashable
    """Only an item of the same kind can replace this one."""
    content: Hashable


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


ABSENT = _Absent()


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
        return f"{spell_path(self.path) or '(whole value)'}{f' ({self.note})' if self.note else ''}"

    @property
    def label(self) -> str:
        """`where`, as one printable line."""
        return _clip(printable(self.where).replace("\n", " "), 2 * _WIDTH)

    def trimmed(self) -> "Change":
        """Keep of two long strings only the part that changed, with a little around it."""
        old, new = self.old, self.new
        if not (isinstance(old, str) and isinstance(new, str)):
            return self
        head, tail = common_ends(old, new) if max(len(old), len(new)) > _WIDTH - 2 else (0, 0)
        head, tail = max(0, head - _CONTEXT), max(0, tail - _CONTEXT)
        old, new = (
            "…" * bool(head) + text[head : len(text) - tail] + "…" * bool(tail)
            for text in (old, new)
        )
        return self._replace(old=old, new=new)

    def excerpts(self) -> tuple[str, str]:
        """Return the old and the new value, trimmed, on one line each."""
        trimmed = self.trimmed()
        return _shown(trimmed.old), _shown(trimmed.new)

    def lines(self) -> list[str]:
        """Return the label, the old value and the new one."""
        old, new = self.excerpts()
        return [self.label, f"  - {old}", f"  + {new}"]

    def as_json(self) -> Json:
        """Return the path and both values, whole. An absent one is left out."""
        sides = {"old": self.old, "new": self.new}
        return {"path": self.where} | {side: v for side, v in sides.items() if v is not ABSENT}


def as_rules(ignore: Rules) -> list[Rule]:
    """Return the rules as a list. A lone string is one rule."""
    return [ignore] if isinstance(ignore, str | re.Pattern) else list(ignore)


class Differ:
    """Finds the changes between JSON values, apart from those that the rules allow."""

    def __init__(self, ignore: Rules = (), profile: Profile | None = None) -> None:
        rules = [*(MAY_DIFFER[profile] if profile else ()), *as_rules(ignore)]
        globs = [
            re.escape(rule).replace(r"\*", r"[^.\[\]]*") for rule in rules if isinstance(rule, str)
        ]
        self._paths = re.compile("|".join(globs)) if globs else None
        self._patterns = [rule for rule in rules if not isinstance(rule, str)]
        self._key_order = profile == "exact"

    def changes(self, old: Any, new: Any, path: JsonPath = (), note: str = "") -> Iterator[Change]:
        """Yield each change. `path` is where the two values are in a larger one."""
        if self._is_plainly_same(old, new) or self.is_ignored(path):
            return
        if isinstance(old, dict) and isinstance(new, dict):
            note = _label(new, path) or note
            for key in old | new:
                yield from self.changes(
                    old.get(key, ABSENT), new.get(key, ABSENT), (*path, key), note
                )
            if self._key_order and [k for k in old if k in new] != [k for k in new if k in old]:
                yield Change(path, list(old), list(new), "key order")
        elif isinstance(old, list) and isinstance(new, list):
            yield from self._list_changes(old, new, path, note)
        elif not (
            isinstance(old, str) and isinstance(new, str) and self.mask(old) == self.mask(new)
        ):
            yield Change(path, old, new, _label(old if new is ABSENT else new, path) or note)

    def _is_plainly_same(self, old: Any, new: Any) -> bool:
        # Python alone would call true equal to 1, and ignore key order.
        if old != new:
            return False
        if isinstance(old, dict | list):
            return jsonio.compact(old) == jsonio.compact(new)
        return isinstance(old, bool) == isinstance(new, bool)

    def is_ignored(self, path: JsonPath) -> bool:
        """Whether a rule names this path."""
        return bool(self._paths and self._paths.fullmatch(spell_path(path)))

    def without_ignored(self, value: Any, path: JsonPath = ()) -> Any:
        """Return `value` less all that may differ, as a key to look it up by."""
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            kept = ((key, item) for key, item in items if not self.is_ignored((*path, key)))
            return {key: self.without_ignored(item, (*path, key)) for key, item in kept}
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return self.mask(value) if isinstance(value, str) else value

    def mask(self, text: str) -> str:
        """Return `text` with one placeholder for each part that a pattern matches."""
        for pattern in self._patterns:
            text = pattern.sub("\0", text)
        return text

    def _list_changes(
        self, old: list[Any], new: list[Any], path: JsonPath, note: str
    ) -> Iterator[Change]:
        pairs: Iterable[Pair]
        if path == ("tools",) and (old_at := _by_name(old)) and (new_at := _by_name(new)):
            pairs = [(old_at.get(name), new_at.get(name)) for name in old_at | new_at]
            if [name for name in old_at if name in new_at] != [
                name for name in new_at if name in old_at
            ]:
                yield Change(path, list(old_at), list(new_at), "order")
        elif path[-1:] == ("tool_calls",):
            pairs = zip_longest(range(len(old)), range(len(new)))
        elif path == ("messages",) and self._match_in_place(old, new, path):
            return
        else:
            same, _ = common_ends(old, new)
            if not self._is_plainly_same(old[:same], new[:same]):
                same = 0
            pairs = align(*([self._item(item) for item in side[same:]] for side in (old, new)))
            pairs = _shifted(pairs, same, same)
        for at_old, at_new in pairs:
            before = ABSENT if at_old is None else old[at_old]
            after = ABSENT if at_new is None else new[at_new]
            index = at_new if at_new is not None else at_old or 0
            yield from self.changes(before, after, (*path, index), note)

    def _match_in_place(self, old: list[Any], new: list[Any], path: JsonPath) -> bool:
        """Whether the lists agree item by item. Aligning could part two with ignored content."""
        return len(old) == len(new) and not any(
            any(self.changes(old[at], new[at], (*path, at))) for at in reversed(range(len(old)))
        )

    def _item(self, item: Any) -> Item:
        """Return what an item is lined up by. A message's call ids are random, so do not count."""
        role = None
        if isinstance(item, dict) and "role" in item:
            made = functions_of(item, "tool_calls")
            content = item.get("content")
            role = str(item["role"])
            item = [self.mask(content) if isinstance(content, str) else content, made]
        return Item(role, jsonio.canonical(item))


def _tool_name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _by_name(tools: list[Any]) -> dict[str | None, int]:
    """Return the tools' positions by name, or nothing unless each has a name of its own."""
    indexes = {_tool_name(tool): at for at, tool in enumerate(tools)}
    return indexes if len(indexes) == len(tools) and None not in indexes else {}


def _label(value: Any, path: JsonPath) -> str:
    if len(path) != 2 or not isinstance(value, dict):
        return ""
    if path[0] == "messages" and value.get("role") == "tool":
        return f"result of {value.get('tool_name') or 'a tool'}"
    return (
        str(value.get("role") or _tool_name(value) or "")
        if path[0] in ("messages", "tools")
        else ""
    )


def _shown(value: Any) -> str:
    return repr(value) if value is ABSENT else printable(_clip(jsonio.compact(value), _WIDTH))


def _clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - _CONTEXT - 1]}…{text[-_CONTEXT:]}"


class _Path(NamedTuple):
    """An edit that ends at `a[i]` and `b[j]`, and the `equal` items after it."""

    i: int
    j: int
    equal: int
    before: "_Path | None"

    @property
    def end(self) -> tuple[int, int]:
        return self.i + self.equal, self.j + self.equal


def align(a: Sequence[Item], b: Sequence[Item]) -> Iterator[Pair]:
    """Yield pairs of indexes, in order. None stands opposite an item that only one side has."""
    head, tail = common_ends(a, b)
    yield from zip(range(head), range(head), strict=True)
    yield from _shifted(_middle(a[head : len(a) - tail], b[head : len(b) - tail]), head, head)
    yield from zip(range(len(a) - tail, len(a)), range(len(b) - tail, len(b)), strict=True)


def common_ends(a: Sequence[Any], b: Sequence[Any]) -> tuple[int, int]:
    """Return how many items at the start, and how many others at the end, are equal."""
    pairs = zip(a, b, strict=False)
    head = next((at for at, (x, y) in enumerate(pairs) if x != y), min(len(a), len(b)))
    most = min(len(a), len(b)) - head
    return head, next((at for at in range(most) if a[~at] != b[~at]), most)


def _middle(a: Sequence[Item], b: Sequence[Item]) -> Iterator[Pair]:
    if shortest := _shortest(a, b):
        yield from shortest
        return
    for _, i1, i2, j1, j2 in difflib.SequenceMatcher(None, a, b).get_opcodes():
        in_order = zip_longest(range(i2 - i1), range(j2 - j1))
        yield from _shifted(_shortest(a[i1:i2], b[j1:j2]) or in_order, i1, j1)


def _shortest(a: Sequence[Item], b: Sequence[Item]) -> list[Pair]:
    """Find the fewest edits by Ukkonen's search, which keeps each diagonal's furthest path."""
    if max(len(a), len(b)) - (Counter(a) & Counter(b)).total() > MAX_EDITS:
        return []

    def path_from(i: int, j: int, before: _Path | None) -> _Path:
        equal, most = 0, min(len(a) - i, len(b) - j)
        while equal < most and a[i + equal] == b[j + equal]:
            equal += 1
        return _Path(i, j, equal, before)

    furthest = {0: path_from(0, 0, None)}
    latest = [furthest[0]]
    for _ in range(MAX_EDITS + 1):
        found = []
        for path in latest:
            if (end := path.end) == (len(a), len(b)):
                return _pairs(path)
            i, j = end
            found += [(i + 1, j, path), (i, j + 1, path)]
        # Replacements come last, so that a tie goes to the path that keeps more items.
        for path in latest:
            i, j = path.end
            if i < len(a) and j < len(b) and a[i].kind == b[j].kind:
                found.append((i + 1, j + 1, path))
        improved = {}
        for i, j, before in found:
            best = furthest.get(j - i)
            if i <= len(a) and j <= len(b) and not (best and best.end[0] >= i):
                improved[j - i] = furthest[j - i] = path_from(i, j, before)
        latest = list(improved.values())
    return []


def _pairs(last: _Path) -> list[Pair]:
    pairs: list[Pair] = []
    path: _Path | None = last
    while path:
        pairs += [(path.i + at, path.j + at) for at in reversed(range(path.equal))]
        if path.before:
            i, j = path.before.end
            pairs.append((i if path.i > i else None, j if path.j > j else None))
        path = path.before
    return pairs[::-1]


def _shifted(pairs: Iterable[Pair], i: int, j: int) -> Iterator[Pair]:
    """Turn the pairs of two slices that start at `i` and `j` into indexes into the whole."""
    return ((None if x is None else x + i, None if y is None else y + j) for x, y in pairs)
