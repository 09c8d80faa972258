"""Which of the servers' tools are offered, and under what names."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..errors import DefinitionError
from ..tools.tool import NAME

_MAX_PART = 60


class Listed(NamedTuple):
    """A tool as its server names it."""

    server: str
    name: str

    def __str__(self) -> str:
        return f"{self.server}/{self.name}"

    def matches(self, pattern: str) -> bool:
        server, _, name = pattern.rpartition("/")
        is_exact = pattern in (self.name, str(self))
        return is_exact or (_fits(self.server, server or "*") and _fits(self.name, name))

    def matches_any(self, patterns: Collection[str]) -> bool:
        return any(map(self.matches, patterns))


class Selection(NamedTuple):
    """The patterns that say which MCP tools are offered, and how each may run."""

    include: tuple[str, ...]
    exclude: tuple[str, ...]
    read_only: tuple[str, ...]
    repeatable: tuple[str, ...]

    def servers(self, configured: list[str]) -> list[str]:
        """Return the servers that may have a chosen tool. The others need not start."""
        named = [_servers_of(pattern, configured) or configured for pattern in self.include]
        whole = (pattern for pattern in self.exclude if pattern.endswith("/*"))
        unwanted = {server for pattern in whole for server in _servers_of(pattern, configured)}
        wanted = set(itertools.chain(*named) if named else configured) - unwanted
        return [server for server in configured if server in wanted]

    def has(self, tool: Listed) -> bool:
        return tool.matches_any(self.include or ["*"]) and not tool.matches_any(self.exclude)

    def had(self, recorded: Listed) -> bool:
        """Whether a recorded tool is chosen. It is known only by the name that the model got."""
        bare = re.sub(rf"^{re.escape(_plain(recorded.server))}\d*_", "", recorded.name)
        include = [*self.include, *(re.sub(r"[^\w*/]+", "*", each) for each in self.include)]
        is_included = any(
            Listed(recorded.server, name).matches_any(include or ["*"])
            for name in (recorded.name, bare)
        )
        return is_included and not recorded.matches_any(self.exclude)

    def options(self, tool: Listed, offered_as: str) -> dict[str, bool]:
        """Return the tool's `writes` and `repeatable`."""
        is_read, is_repeatable = (
            offered_as in patterns or tool.matches_any(patterns)
            for patterns in (self.read_only, self.repeatable)
        )
        return {"writes": not is_read, "repeatable": is_repeatable}

    def check(self, listed: list[Listed], offered: Collection[str], unstarted: set[str]) -> None:
        """Refuse a pattern that matches nothing, since it is most likely mistyped."""
        marking = (each for each in (*self.read_only, *self.repeatable) if each not in offered)
        for pattern in (*self.include, *self.exclude, *marking):
            if not (_servers_of(pattern, unstarted) or any(t.matches(pattern) for t in listed)):
                closest = difflib.get_close_matches(pattern, sorted(map(str, listed)), 5, cutoff=0)
                raise DefinitionError(
                    f"No MCP tool is named {pattern!r}. Give TOOL or SERVER/TOOL, with * for any "
                    f"text. The closest are: {', '.join(closest) or 'none'}."
                )


def patterns(given: Collection[str]) -> tuple[str, ...]:
    """Return one pattern, or several, as a tuple."""
    return (given,) if isinstance(given, str) else tuple(given)


def for_model(tools: list[Listed]) -> dict[Listed, str]:
    """Name the tools for the model. Where two share a name, each gets its server's in front."""
    names = {tool: tool.name if NAME.fullmatch(tool.name) else _plain(tool.name) for tool in tools}
    counts = Counter(names.values())
    as_listed = Counter(tool.name for tool in tools)
    clashing = [
        tool
        for tool, name in names.items()
        if counts[name] > 1 and (name != tool.name or as_listed[name] > 1)
    ]
    # Ollama's parser finds a name anywhere in a call, so a new one must not lie inside another
    # server's. The longest are named first, for the shorter ones to avoid.
    for tool in sorted(clashing, key=lambda tool: -len(str(tool))):
        numbers = itertools.chain([""], itertools.count(2))
        candidates = (f"{_plain(tool.server)}{n}_{names[tool][:_MAX_PART]}" for n in numbers)
        names[tool] = next(
            new
            for new in candidates
            if not any(
                new == name if other.server == tool.server else new in name
                for other, name in names.items()
            )
        )
    return names


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name)[:_MAX_PART]


def _fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _servers_of(pattern: str, servers: Collection[str]) -> list[str]:
    return [server for server in servers if _fits(server, pattern.rpartition("/")[0])]
