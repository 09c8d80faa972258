"""Whether calls are the expected ones, and how much a share of right cases says."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..results import Call, Json
from .cases import ExpectedCall

Defaults = Mapping[str, Json]
"""For each tool, the values of the parameters that a call may leave out."""

_Z = 1.96


def calls_match(
    expected: Sequence[ExpectedCall],
    calls: Sequence[Call],
    defaults: Defaults | None = None,
    loose: bool = False,
) -> bool:
    """Whether each call fits an expected one of its own. Their order does not count."""
    if len(expected) != len(calls):
        return False
    fitting = [
        [at for at, call in enumerate(calls) if call_fits(each, call, defaults, loose)]
        for each in expected
    ]
    owners: dict[int, int] = {}

    def assign(wanted: int, tried: set[int]) -> bool:
        """Give an expected call a call, moving the others along if that helps."""
        for at in sorted(fitting[wanted], key=owners.__contains__):
            if at not in tried:
                tried.add(at)
                if at not in owners or assign(owners[at], tried):
                    owners[at] = wanted
                    return True
        return False

    return all(assign(wanted, set()) for wanted in range(len(expected)))


def call_fits(
    expected: ExpectedCall, call: Call, defaults: Defaults | None = None, loose: bool = False
) -> bool:
    if expected.name != call.name or expected.arguments is None:
        return expected.name == call.name
    return _object_fits(
        expected.arguments, call.arguments, (defaults or {}).get(call.name, {}), loose
    )


def _object_fits(expected: Json, given: Any, defaults: Json, loose: bool) -> bool:
    if not isinstance(given, dict):
        return False
    # Spelling out a default is the same as leaving it out.
    wanted, filled = defaults | expected, defaults | given
    return filled.keys() <= wanted.keys() and all(
        (name not in given and _is_choice(value) and value.get("optional"))
        or (name in filled and _fits(value, filled[name], loose))
        for name, value in wanted.items()
    )


def _fits(expected: Any, given: Any, loose: bool) -> bool:
    if _is_choice(expected):
        return any(_fits(each, given, loose) for each in expected["any_of"])
    if isinstance(expected, dict):
        return _object_fits(expected, given, {}, loose)
    if isinstance(expected, list):
        is_alike = isinstance(given, list) and len(given) == len(expected)
        return is_alike and all(_fits(a, b, loose) for a, b in zip(expected, given, strict=True))
    if loose and isinstance(expected, str) and isinstance(given, str):
        return _plain(given) == _plain(expected)
    return bool(given == expected) and isinstance(given, bool) == isinstance(expected, bool)


def _is_choice(value: Any) -> bool:
    is_object = isinstance(value, dict) and value.keys() <= {"any_of", "optional"}
    return is_object and isinstance(value.get("any_of"), list)


def _plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower()


def interval(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for a share of `count` cases."""
    middle = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (middle - spread) / scale), min(1.0, (middle + spread) / scale)


def p_value(fixed: int, broken: int) -> float:
    """Return the two-sided sign test's p: how often chance alone gives so uneven a split."""
    changed: int = fixed + broken
    tail = sum(math.comb(changed, count) for count in range(min(fixed, broken) + 1))
    return min(1.0, 2 * tail / (1 << changed))
