"""The rules by which a test lets a value differ from its recording."""

import re
from collections.abc import Iterable

Rule = str | re.Pattern[str]
"""A path such as `messages[*].content`, or a pattern for the text that may vary in any string."""

Rules = Rule | Iterable[Rule]


def as_rules(ignore: Rules) -> list[Rule]:
    """Return the rules as a list. A lone string is one rule."""
    return [ignore] if isinstance(ignore, str | re.Pattern) else list(ignore)
