"""Line up two lists by what they hold, with the fewest edits."""

import difflib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

MAX_EDITS = 300
"""The search is quadratic in the edits. Past this many, a longer alignment will do."""
_OFTEN = 10

Pair = tuple[int | None, int | None]


class Item(NamedTuple):
    """What an element of a list is lined up by."""

    kind: Hashable
    """Only an item of the same kind can replace this one."""
    content: Hashable


class _Path(NamedTuple):
    """An edit that ends at `a[i]` and `b[j]`, and the `equal` items after it."""

    i: int
    j: int
    equal: int
    before: "_Path | None"

    @property
    def end(self) -> tuple[int, int]:
        return self.i + self.equal, self.j + self.equal


def align(a: Sequence[Item], b: Sequence[Item], gives_up: bool = False) -> Iterator[Pair]:
    """Yield pairs of indexes, in order. None stands opposite an item that only one side has.

    If it `gives_up`, nothing between the common ends is paired when there are too many edits.
    """
    head, tail = common_ends(a, b)
    yield from zip(range(head), range(head), strict=True)
    middle = _middle(a[head : len(a) - tail], b[head : len(b) - tail], gives_up)
    yield from shifted(middle, head, head)
    yield from zip(range(len(a) - tail, len(a)), range(len(b) - tail, len(b)), strict=True)


def common_ends(a: Sequence[Any], b: Sequence[Any]) -> tuple[int, int]:
    """Return how many items at the start, and how many others at the end, are equal."""
    pairs = zip(a, b, strict=False)
    head = next((at for at, (x, y) in enumerate(pairs) if x != y), min(len(a), len(b)))
    most = min(len(a), len(b)) - head
    return head, next((at for at in range(most) if a[~at] != b[~at]), most)


def _middle(a: Sequence[Item], b: Sequence[Item], gives_up: bool) -> Iterator[Pair]:
    if shortest := _shortest(a, b):
        yield from shortest
    elif gives_up:
        yield from [*zip_longest(range(len(a)), ()), *zip_longest((), range(len(b)))]
    else:
        # difflib is slow on items that repeat, so those are told apart by the two after them.
        counts = Counter(b)
        old, new = (
            [tuple(side[at : at + (3 if counts[x] > _OFTEN else 1)]) for at, x in enumerate(side)]
            for side in (a, b)
        )
        runs = Counter(new)
        matcher = difflib.SequenceMatcher(lambda run: runs[run] > _OFTEN, old, new)
        for _, i1, i2, j1, j2 in matcher.get_opcodes():
            in_order = zip_longest(range(i2 - i1), range(j2 - j1))
            yield from shifted(_shortest(a[i1:i2], b[j1:j2]) or in_order, i1, j1)


def _shortest(a: Sequence[Item], b: Sequence[Item]) -> list[Pair]:
    """Find the fewest edits by Ukkonen's search, which keeps each diagonal's furthest path."""
    if max(len(a), len(b)) - (Counter(a) & Counter(b)).total() > MAX_EDITS:
        return []

    def path_from(i: int, j: int, before: _Path | None) -> _Path:
        equal = 0
        most = min(len(a) - i, len(b) - j)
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


def shifted(pairs: Iterable[Pair], i: int, j: int) -> Iterator[Pair]:
    """Turn the pairs of two slices that start at `i` and `j` into indexes into the whole."""
    return ((None if x is None else x + i, None if y is None else y + j) for x, y in pairs)
