"""Compare two JSON values, apart from what may differ."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from .._util import jsonio
from .._util.text import spell_path
from ..recording.rules import Rules, as_rules
from ..wire.messages import functions_of
from .align import Item, Pair, align, common_ends, shifted
from .change import ABSENT, Change, JsonPath

CALL_IDS = (
    *("message.tool_calls[*].id", "messages[*].tool_calls[*].id", "messages[*].tool_call_id"),
    *("input[*].id", "input[*].call_id"),
    *("messages[*].content[*].id", "messages[*].content[*].tool_use_id"),
)
CONTROL_FIELDS = ("truncate", "shift", "logprobs")
"""An agent sets these by itself, so an upgrade may change them."""
TOKEN_COUNTS = ("prompt_eval_count", "eval_count")

Profile = Literal["exact", "client", "agent", "proxy", "other endpoint", "diff", "git", "raw"]
_NOISE = (*CALL_IDS, "created_at", "*_duration", "logprobs", "top_logprobs", "stream")
_MANIFEST_NOISE = (
    *("exchanges[*].seconds", "exchanges[*].reading.calls[*].id", "*[*].calls[*].key"),
    *("substitutes[*].value", "runs[*].paused", "runs[*].resumes", "runs[*].decisions"),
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
    # What else differs in every exchange with an endpoint other than `/api/chat`.
    "raw": (
        *("id", "created", "completed_at", "usage", "context", "stream_options", *TOKEN_COUNTS),
        *("choices[*].message.tool_calls[*].id", "choices[*].logprobs"),
        *("content[*].id", "output[*].id", "output[*].call_id"),
    ),
}

_SCHEMAS = ("tools", "format", "response_format", "text")
_REQUIRED = re.compile(r'(?<="required":) ?\[("[^]]*")\]')


class Place(NamedTuple):
    """What a value is part of, where its path alone does not say."""

    note: str = ""
    is_result: bool = False

    @classmethod
    def of_result(cls, tool_name: str) -> "Place":
        """Return the place of a tool's result."""
        return cls(f"result of {tool_name}", is_result=True)


NOWHERE = Place()


class Differ:
    """Finds the changes between JSON values, apart from those that the rules allow."""

    def __init__(
        self,
        ignore: Rules = (),
        profile: Profile | None = None,
        normalise: Callable[[str], str] = str,
    ) -> None:
        """`normalise` rewrites each text before it is compared."""
        self._normalise = normalise
        built_in = MAY_DIFFER[profile] if profile else ()
        rules = [*built_in, *as_rules(ignore)]
        globs = [
            re.escape(rule).replace(r"\*", r"[^.\[\]]*") for rule in rules if isinstance(rule, str)
        ]
        self._paths = re.compile("|".join(globs)) if globs else None
        self.patterns = [rule for rule in rules if not isinstance(rule, str)]
        self._is_exact = profile == "exact"

    def changes(
        self, old: Any, new: Any, path: JsonPath = (), place: Place = NOWHERE
    ) -> Iterator[Change]:
        """Yield each change. `path` is where the two values are in a larger one."""
        if self._is_plainly_same(old, new) or self.is_ignored(path):
            return
        if isinstance(old, dict) and isinstance(new, dict):
            place = _place_of(new, path) or place
            for key in old | new:
                yield from self.changes(
                    old.get(key, ABSENT), new.get(key, ABSENT), (*path, key), place
                )
            if self._is_exact and _is_reordered(old, new):
                yield Change(path, list(old), list(new), "key order")
        elif isinstance(old, list) and isinstance(new, list):
            yield from self._list_changes(old, new, path, place)
        elif not self._reads_alike(old, new, path, place):
            place = _place_of(old if new is ABSENT else new, path) or place
            yield Change(path, old, new, place.note)

    def _reads_alike(self, old: Any, new: Any, path: JsonPath, place: Place) -> bool:
        if not (isinstance(old, str) and isinstance(new, str)):
            return False
        # For some templates, a schema is sent as text, in a description or in a message.
        may_hold_schema = path[:1] in (("tools",), ("messages",)) and not place.is_result
        if may_hold_schema and not self._is_exact:
            old, new = (_REQUIRED.sub(_in_order, text) for text in (old, new))
        return self.mask(old) == self.mask(new)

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

    def covers(self, path: JsonPath) -> bool:
        """Whether a rule names this path, or one that it lies under."""
        return any(self.is_ignored(path[:length]) for length in range(len(path), 0, -1))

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
        text = self._normalise(text)
        for pattern in self.patterns:
            text = pattern.sub("\0", text)
        return text

    def _list_changes(
        self, old: list[Any], new: list[Any], path: JsonPath, place: Place
    ) -> Iterator[Change]:
        pairs: Iterable[Pair]
        if path == ("tools",) and (old_at := _by_name(old)) and (new_at := _by_name(new)):
            pairs = [(old_at.get(name), new_at.get(name)) for name in old_at | new_at]
            if _is_reordered(old_at, new_at):
                yield Change(path, list(old_at), list(new_at), "order")
        elif path[-1:] == ("required",) and self._is_same_set(old, new, path):
            return
        elif path[-1:] == ("tool_calls",):
            pairs = zip_longest(range(len(old)), range(len(new)))
        elif path == ("messages",) and self._match_in_place(old, new, path):
            return
        else:
            same, _ = common_ends(old, new)
            if not self._is_plainly_same(old[:same], new[:same]):
                same = 0
            a, b = (list(map(self._item, side[same:])) for side in (old, new))
            pairs = shifted(align(a, b), same, same)
        for at_old, at_new in pairs:
            before = ABSENT if at_old is None else old[at_old]
            after = ABSENT if at_new is None else new[at_new]
            index = at_new if at_new is not None else at_old or 0
            yield from self.changes(before, after, (*path, index), place)

    def _is_same_set(self, old: list[Any], new: list[Any], path: JsonPath) -> bool:
        """Whether a schema requires the same names. A server may build that list from a set."""
        is_same = sorted(map(jsonio.canonical, old)) == sorted(map(jsonio.canonical, new))
        return is_same and path[0] in _SCHEMAS and not self._is_exact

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


def _in_order(required: re.Match[str]) -> str:
    return ",".join(sorted(name.strip() for name in required[1].split(",")))


def _tool_name(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _by_name(tools: list[Any]) -> dict[str | None, int]:
    """Return the tools' positions by name, or nothing unless each has a name of its own."""
    indexes = {_tool_name(tool): at for at, tool in enumerate(tools)}
    return indexes if len(indexes) == len(tools) and None not in indexes else {}


def _is_reordered(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    """Whether the keys that both have come in another order."""
    return [key for key in old if key in new] != [key for key in new if key in old]


def _place_of(value: Any, path: JsonPath) -> Place | None:
    """Return the place that a message or a tool is, for all that lies inside it."""
    if len(path) != 2 or path[0] not in ("messages", "tools") or not isinstance(value, dict):
        return None
    if path[0] == "messages" and value.get("role") == "tool":
        return Place.of_result(value.get("tool_name") or "a tool")
    name = value.get("role") or _tool_name(value)
    return Place(str(name)) if name else None
