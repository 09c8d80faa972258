"""Regular expressions that cost nothing until they are used."""

import re
from typing import Any, cast


class _LazyPattern:
    def __init__(self, source: str, flags: int) -> None:
        self._arguments = source, flags

    def __getattr__(self, name: str) -> Any:
        method = vars(self)[name] = getattr(re.compile(*self._arguments), name)
        return method


def pattern(source: str, flags: int = 0) -> re.Pattern[str]:
    """Return a pattern that compiles on first use. A run needs few, and so starts sooner."""
    return cast(re.Pattern[str], _LazyPattern(source, flags))
