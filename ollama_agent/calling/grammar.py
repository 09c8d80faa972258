"""Find the values that the server's grammar may have changed while the model wrote them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..wire.messages import Message

_MOST_DIGITS = 16
"""The grammar ends a number's whole part here, and the model goes on as if it had finished."""

CUT_NUMBER = (
    f"a number cannot have more than {_MOST_DIGITS} digits here, and a longer one was cut short"
)


def has_cut_number(value: Any, conversation: Sequence[Message]) -> bool:
    """Return whether a value has a number of the greatest length that nobody gave the model."""
    given = [
        message.get("content") or "" for message in conversation if message["role"] != "assistant"
    ]
    for digits in _longest_numbers(value):
        if not any(re.search(rf"(?<!\d){digits}(?!\d)", text) for text in given):
            return True
    return False


def _longest_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _longest_numbers(item)
    elif (
        isinstance(value, int | float) and 10 ** (_MOST_DIGITS - 1) <= abs(value) < 10**_MOST_DIGITS
    ):
        yield abs(int(value))
