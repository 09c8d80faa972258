"""Spot a needless call: one that the model hesitated over and filled with invented values.

Neither sign is enough alone. Models hesitate over good calls, and derive values for good calls.
"""

import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..results import Call, Json
from ..tools.tool import Tool
from ..wire.reply import Reply

HESITANT_BELOW = 0.8
_SURE_ABOVE = 0.95
_STEM = 4
_TERM = re.compile(r"\d[\d,]*(?:\.\d+)?|[^\W\d_]+")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}


def hesitated(reply: Reply) -> bool:
    """Whether the first token, which chose a call over an answer, stood out as unsure."""
    logprobs = [entry.get("logprob") for entry in reply.logprobs]
    known = [value for value in logprobs if isinstance(value, int | float)]
    if reply.text.strip() or reply.thinking or not known or len(known) < len(logprobs):
        return False
    return known[0] < math.log(HESITANT_BELOW) and statistics.median(known) > math.log(_SURE_ABOVE)


def invented(
    calls: Iterable[Call], toolbox: Mapping[str, Tool[..., Any]], messages: list[Json]
) -> list[str]:
    """The arguments whose values come from neither the conversation nor the tool's definition."""
    if any(message.get("images") for message in messages):
        return []
    said = set(_terms([message.get("content") for message in messages]))
    names: set[str] = set()
    for call in calls:
        known = said | set(_terms(toolbox[call.name].schema if call.name in toolbox else None))
        names |= {name for name, value in call.arguments.items() if set(_terms(value)) - known}
    return sorted(names)


def _terms(value: Any) -> Iterator[str]:
    """Words by their stems and numbers by their significant digits, so that 40% gives 0.4."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _terms(item)
    elif value is not None and not isinstance(value, bool):
        for term in _TERM.findall(str(value).casefold()):
            term = _DIGITS.get(term, term)
            if term[0].isdigit():
                yield from (re.sub(r"\D", "", part).strip("0") for part in (term, *term.split(",")))
            else:
                yield term[:_STEM]
