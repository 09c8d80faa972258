"""How a conversation stores a write's idempotency key, and what was learned of that attempt.

A stored key is `KEY`, then `.MARK` if its caller was named, then `+` if it was found applied.
"""

import re

from .._util import jsonio

NO_KEY = "-"
"""Stored in place of a key, for a write that was only held back by someone else's."""

_STORED = r"([0-9a-f]{32})(\.[0-9a-f]{32})?\+?"


def to_store(key: str, caller: str | None, was_applied: bool = False) -> str:
    """Return the stored form of a key."""
    stored = f"{key}.{jsonio.digest([key, caller])}" if key and caller else key
    return f"{stored}+" if was_applied else stored


def key_in(stored: str) -> str:
    """Return the key itself. A history may be forged, so any other text has no key."""
    found = re.fullmatch(_STORED, stored)
    return found[1] if found else ""


def was_applied(stored: str) -> bool:
    """Return whether the call that stored this found that an earlier attempt had been applied."""
    return stored.endswith("+")


def is_anothers(stored: str, caller: str | None) -> bool:
    """Return whether a stored key is marked as that of another caller."""
    if not caller or "." not in stored:
        return False
    return stored != to_store(key_in(stored), caller, was_applied(stored))
