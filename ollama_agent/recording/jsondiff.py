"""Compare two JSON values, lining up lists by what they hold."""

import difflib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.text import printable, spell_path

Path = tuple[str | int, ...]
Rule = str | re.Pattern[str]
"""A path such as `messages[*].content`, or a pattern for the text that may vary in any string."""

Rules = Rule | Iterable[Rule]

CALL_IDS = ("message.tool_calls[*].id", "messages[*].tool_calls[*].id", "messages[*].tool_call_id")
NOISE = (*CALL_IDS, "created_at", "*_duration", "logprobs", "top_logprobs", "stream")

_CONTEXT = 24
_WIDTH = 110


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


ABSENT = _Absent()


class Change(NamedTuple):
    path: Path
    old: Any
    new: Any
    note: str = ""
    """What the path alone does not say, such as the tool that a message came from."""

    @property
    def where(self) -> str:
        return f"{spell_path(self.path) or '(whole value)'}{f' ({self.note})' if self.note else ''}"

    def excerpts(self) -> tuple[str, str]:
        """Old and new on one line each. Of two strings, only the part that changed."""
        if not (isinstance(self.old, str) and isinstance(self.new, str)):
            return _shown(self.old), _shown(self.new)
        old, new = self.old, self.new
        head, tail = _common_ends(old, new) if max(len(old), len(new)) > _WIDTH - 2 else (0, 0)
        head, tail = max(0, head - _CONTEXT), max(0, tail - _CONTEXT)
        before, after = "…" * bool(head), "…" * bool(tail)
        return (
            before + _shown(old[head : len(old) - tail]) + after,
            before + _shown(new[head : len(new) - tail]) + after,
        )

    def lines(self) -> list[str]:
        old, new = self.excerpts()
        return [
            _clip(printable(self.where).replace("\n", " "), 2 * _WIDTH),
            f"  - {old}",
            f"  + {new}",
        ]


def as_rules(ignore: Rules) -> list[Rule]:
    """A string is one rule, and not a rule for each character."""
    return [ignore] if isinstance(ignore, str | re.Pattern) else list(ignore)


class Differ:
    def __init__(self, ignore: Rules = (), key_order: bool = False) -> None:
        rules = as_rules(ignore)
        globs = [
            re.escape(rule).replace(r"\*", r"[^.\[\]]*") for rule in rules if isinstance(rule, str)
        ]
        self._paths = re.compile("|".join(globs)) if globs else None
        self._patterns = [rule for rule in rules if not isinstance(rule, str)]
        self._key_order = key_order

    def changes(self, old: Any, new: Any, path: Path = (), note: str = "") -> Iterator[Change]:
        if self._is_plainly_same(old, new) or self._is_ignored(path):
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

    def _is_ignored(self, path: Path) -> bool:
        return bool(self._paths and self._paths.fullmatch(spell_path(path)))

    def without_ignored(self, value: Any, path: Path = ()) -> Any:
        """`value` less all that may differ, to look it up by."""
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            kept = ((key, item) for key, item in items if not self._is_ignored((*path, key)))
            return {key: self.without_ignored(item, (*path, key)) for key, item in kept}
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return self.mask(value) if isinstance(value, str) else value

    def mask(self, text: str) -> str:
        for pattern in self._patterns:
            text = pattern.sub("\0", text)
        return text

    def _list_changes(
        self, old: list[Any], new: list[Any], path: Path, note: str
    ) -> Iterator[Change]:
        pairs: Iterable[tuple[int | None, int | None]]
        if path == ("tools",) and (old_at := _by_name(old)) and (new_at := _by_name(new)):
            pairs = [(old_at.get(name), new_at.get(name)) for name in old_at | new_at]
            if [name for name in old_at if name in new_at] != [
                name for name in new_at if name in old_at
            ]:
                yield Change(path, list(old_at), list(new_at), "order")
        elif path[-1:] == ("tool_calls",):
            pairs = zip_longest(range(len(old)), range(len(new)))
        else:
            same, _ = _common_ends(old, new)
            if not self._is_plainly_same(old[:same], new[:same]):
                same = 0
            pairs = _align(
                old, new, range(same, len(old)), range(same, len(new)), (self._content, _role)
            )
        for at_old, at_new in pairs:
            before = ABSENT if at_old is None else old[at_old]
            after = ABSENT if at_new is None else new[at_new]
            index = at_new if at_new is not None else at_old or 0
            yield from self.changes(before, after, (*path, index), note)

    def _content(self, item: Any) -> Hashable:
        """What lines two items up. For messages it leaves out call ids, which are random."""
        if isinstance(item, dict) and "role" in item:
            calls = item.get("tool_calls")
            made = (
                [c.get("function") for c in calls if isinstance(c, dict)]
                if isinstance(calls, list)
                else ()
            )
            content = item.get("content")
            item = [
                item["role"],
                self.mask(content) if isinstance(content, str) else content,
                made,
            ]
        return jsonio.canonical(item)


def _align(
    old: list[Any],
    new: list[Any],
    olds: range,
    news: range,
    keys: Sequence[Callable[[Any], Hashable]],
) -> Iterator[tuple[int | None, int | None]]:
    """Pair indexes by the first key, those left between by the next, and the rest in order."""
    if not (keys and olds and news):
        yield from zip_longest(olds, news)
        return
    a, b = [keys[0](old[at]) for at in olds], [keys[0](new[at]) for at in news]
    # difflib is quadratic on runs of equal items, which is what matching ends mostly are.
    head, tail = _common_ends(a, b)
    yield from zip(olds[:head], news[:head], strict=True)
    matcher = difflib.SequenceMatcher(None, a[head : len(a) - tail], b[head : len(b) - tail])
    for tag, i1, i2, j1, j2 in matcher.get_opcodes():
        block = olds[head + i1 : head + i2], news[head + j1 : head + j2]
        yield from _align(old, new, *block, () if tag == "equal" else keys[1:])
    yield from zip(olds[len(a) - tail :], news[len(b) - tail :], strict=True)


def _common_ends(a: Sequence[Any], b: Sequence[Any]) -> tuple[int, int]:
    pairs = zip(a, b, strict=False)
    head = next((at for at, (x, y) in enumerate(pairs) if x != y), min(len(a), len(b)))
    most = min(len(a), len(b)) - head
    return head, next((at for at in range(most) if a[~at] != b[~at]), most)


def _role(item: Any) -> Hashable:
    return str(item.get("role")) if isinstance(item, dict) else None


def _tool_name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _by_name(tools: list[Any]) -> dict[str | None, int]:
    """Empty unless every tool has a name of its own."""
    indexes = {_tool_name(tool): at for at, tool in enumerate(tools)}
    return indexes if len(indexes) == len(tools) and None not in indexes else {}


def _label(value: Any, path: Path) -> str:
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
