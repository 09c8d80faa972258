"""Compare two JSON values, lining up lists by what they hold."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from .._util import jsonio
from .._util.text import printable, spell_path
from ..results import Json
from ..wire.messages import functions_of
from .align import Item, Pair, align, common_ends, shifted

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
    *("exchanges[*].seconds", "exchanges[*].reading.calls[*].id"),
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
            pairs = shifted(pairs, same, same)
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
