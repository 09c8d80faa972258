"""Say what is wrong with any client's request or its reply, what that does, and what to write.

Each rule is a function from an `Exchange` to its findings. A rule must be silent on sound traffic,
and must survive any JSON. The rules that need the server's rendered prompt are in `prompt.py`.
"""

import warnings
from collections.abc import Iterable, Sequence

from . import fields, messages, replies, schemas, window
from .exchange import Exchange, Finding

__all__ = [
    "Exchange",
    "Finding",
    "Seen",
    "of_exchange",
    "of_reply",
    "of_request",
    "only_in",
    "warn_of",
]


def of_request(exchange: Exchange) -> list[Finding]:
    """Return what is wrong with a request, whatever its reply was."""
    rules = (*fields.RULES, *schemas.RULES, *messages.RULES)
    return Seen().new(finding for rule in rules for finding in rule(exchange))


def of_reply(exchange: Exchange) -> list[Finding]:
    """Return what the reply and its token counts show."""
    rules = (*window.RULES, *replies.RULES)
    return Seen().new(finding for rule in rules for finding in rule(exchange))


def of_exchange(exchange: Exchange) -> list[Finding]:
    """Return all that can be found without a server."""
    return of_request(exchange) + of_reply(exchange)


def only_in(own: Sequence[Exchange], others: Sequence[Exchange]) -> list[Finding]:
    """Return the findings of one side of a comparison that the other side does not have."""
    seen = Seen()
    for exchange in others:
        seen.new(of_exchange(exchange))
    found = [finding for exchange in own for finding in of_exchange(exchange)]
    for exchange, other in zip(own, others, strict=False):
        found += fields.other_sampling(exchange, other)
    return seen.new(found)


def warn_of(findings: Iterable[Finding], stacklevel: int) -> None:
    """Issue a warning for each finding, unless the server's own error will tell of it."""
    for finding in findings:
        if not finding.is_refused:
            warnings.warn(finding.text, stacklevel=stacklevel + 1)


class Seen:
    """Lets each finding through once. Every request repeats its conversation's mistakes."""

    def __init__(self) -> None:
        self._keys: set[tuple[str, str]] = set()

    def new(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return those that it has not been given before."""
        new = []
        for finding in findings:
            if finding.key not in self._keys:
                self._keys.add(finding.key)
                new.append(finding)
        return new
