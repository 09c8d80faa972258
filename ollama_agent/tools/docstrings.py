"""Read a description and its parameters from a Google, NumPy or Sphinx docstring.

Prose after the parameters is kept, and a malformed line costs only itself.
"""

import inspect
import re
from collections.abc import Collection

_PARAMETERS = r"(?:keyword |other )?(?:args|arguments|parameters|params)"
_UNSENT = r"returns?|yields?|raises"
_SECTION = re.compile(rf"(?:(?P<parameters>{_PARAMETERS})|{_UNSENT})(?::\s*(?P<rest>.*))?", re.I)
_SPHINX = re.compile(r":(?P<field>\w+)(?:\s+(?:[^:]*\s)?(?P<name>[\w*]+))?\s*:\s*(?P<text>.*)")
_GOOGLE = re.compile(r"(?:- )?`?(?P<name>[\w*]+)`?\s*(?:\(.*?\))?\s*(?::|\s-\s)\s*(?P<text>.*)")
_NUMPY = re.compile(r"(?P<names>[\w*]+(?:,\s*[\w*]+)*)\s*(?::.*)?")
_UNDERLINE = re.compile(r"\s*-{3,}")


def parse(docstring: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    lines = [line.rstrip() for line in inspect.cleandoc(docstring).splitlines()]
    prose: list[str] = []
    described: dict[str, list[str]] = {}
    at = 0
    while at < len(lines):
        line = lines[at].strip()
        section = _SECTION.fullmatch(line)
        if field := _SPHINX.fullmatch(line):
            end = _block_end(lines, at)
            if field["field"] in ("param", "parameter", "arg", "argument", "key", "keyword"):
                described[field["name"]] = [field["text"], *lines[at + 1 : end]]
        elif section and _is_underlined(lines, at):
            end = _numpy_end(lines, at + 2, names if section["parameters"] else ())
            if section["parameters"]:
                described |= _numpy_entries(lines[at + 2 : end])
        elif section and section["rest"] is not None:
            end = _block_end(lines, at, names if section["parameters"] else ())
            if section["parameters"]:
                described |= _google_entries([section["rest"], *lines[at + 1 : end]], names)
        else:
            end = at + 1
            prose.append(lines[at])
        at = end
    description = re.sub(r"\n{3,}", "\n\n", "\n".join(prose)).strip()
    return description, {name: " ".join(" ".join(text).split()) for name, text in described.items()}


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _is_underlined(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[at + 1]))


def _block_end(lines: list[str], start: int, names: Collection[str] = ()) -> int:
    """Find the end of the lines under `start`. A parameter's entry belongs even if unindented."""
    for at in range(start + 1, len(lines)):
        entry = _GOOGLE.fullmatch(lines[at].strip())
        is_entry = entry and entry["name"] in names
        if lines[at] and _indent(lines[at]) <= _indent(lines[start]) and not is_entry:
            return at
    return len(lines)


def _numpy_end(lines: list[str], start: int, names: Collection[str]) -> int:
    """Find a section's end: the next title, or unindented prose after a blank line."""
    for at in range(start, len(lines)):
        first_word = re.split(r"[\s,:]", lines[at], maxsplit=1)[0]
        if _is_underlined(lines, at) or (
            first_word and not lines[at - 1] and first_word not in names
        ):
            return at
    return len(lines)


def _google_entries(lines: list[str], names: Collection[str]) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    current: list[str] = []
    margin = min((_indent(line) for line in lines[1:] if line), default=0)
    for line in lines:
        entry = _GOOGLE.fullmatch(line.strip())
        if entry and (_indent(line) <= margin or entry["name"] in set(names) - set(entries)):
            current = entries[entry["name"]] = [entry["text"]]
        elif _indent(line) <= margin and line.split()[:1] and line.split()[0] in names:
            name, _, text = line.strip().partition(" ")
            current = entries[name] = [text]
        else:
            current.append(line)
    return entries


def _numpy_entries(lines: list[str]) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    current: list[str] = []
    for line in lines:
        if not line or _indent(line):
            current.append(line)
            continue
        current = []
        if entry := _NUMPY.fullmatch(line):
            entries |= dict.fromkeys(re.split(r",\s*", entry["names"]), current)
    return entries
