"""Keep the values of a configuration's variables out of errors, logs and fixtures."""

import functools
import json
import os
import re
from typing import Any
from urllib.parse import quote, quote_plus

from .content import map_strings

_SECRET_NAME = re.compile(
    r"token(?!s)|key|secret|passw|pwd|auth(?!or(?!iz))|credential|cookie|bearer"
    r"|(?<![a-z])(pat|pass|dsn)(?![a-z])",
    re.I,
)
_URL_SECRET = re.compile(r"://[^/:@]*:([^/@]+)@|(?<=[^/][/=])([\w~+-]{16,})")
"""A password, or a long id in the path or query."""
_MIN_LENGTH = 4
"""Hiding a value such as "1" would garble every message, and protect nothing."""


class Secrets:
    """Replaces values with the names of their variables.

    Errors and logs lose every value. A result loses only secrets, since a model needs to read a
    value such as a region or a project's name.
    """

    def __init__(self) -> None:
        self._all: dict[str, str] = {}
        self._secret: dict[str, str] = {}

    def add(self, name: str, value: str, label: str = "", is_secret: bool = False) -> None:
        value = value.strip()
        is_path = os.sep in value and os.path.exists(value)  # noqa: PTH110  It never raises.
        if is_path or value.lower() in ("true", "false"):
            return
        in_url = list(map("".join, _URL_SECRET.findall(value))) if "://" in value else []
        is_secret = is_secret or bool(_SECRET_NAME.search(f"{name} {label}"))
        parts = [value, value.removeprefix("Bearer "), *value.splitlines(), *in_url]
        for part in parts:
            if len(part) >= _MIN_LENGTH:
                self._all[part] = name
                if is_secret or part in in_url:
                    self._secret[part] = name

    def in_error(self, text: str) -> str:
        return _hide(text, self._all)

    def in_result(self, value: Any) -> Any:
        return map_strings(value, lambda text: _hide(text, self._secret)) if self._secret else value


def _hide(text: str, names: dict[str, str]) -> str:
    if not names:
        return text
    values = sorted(names, key=len, reverse=True)
    anywhere = "|".join(f"({_spellings(value)})" for value in values)
    return re.sub(
        anywhere,
        lambda found: f"${{{names[values[(found.lastindex or 1) - 1]]}}}",
        text,
        flags=re.I,
    )


@functools.lru_cache(maxsize=256)
def _spellings(value: str) -> str:
    """Return a pattern for `value` as it is, and as a URL, JSON or `repr` would write it."""

    def either(character: str) -> str:
        data = character.encode(errors="replace")
        forms = {character, quote(data, safe=""), quote_plus(data), repr(data)[2:-1]}
        return f"(?:{'|'.join(map(re.escape, sorted({*forms, json.dumps(character)[1:-1]})))})"

    # A placeholder such as "test" must not be found inside "latest".
    is_word = re.fullmatch(r"[A-Za-z]{,10}", value)
    return rf"(?<![a-z]){value}(?![a-z])" if is_word else "".join(map(either, value))
