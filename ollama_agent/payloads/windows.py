"""Split one command into words as cmd.exe or PowerShell would, and run none of it."""

import re

from .shell import UNKNOWN

_CMD_PART = re.compile(r'\^\n(\n?)|\^(.)|("[^"\n]*"?)|([\n|&<>])|([^\^"\n|&<>]+)')
_CMD_VARIABLE = re.compile(r"(?<!\^)%[A-Za-z_]\w+%")
_ARGUMENT_PART = re.compile(r'(\\*+)("{1,2})|(\s+)|(\\+|[^\\"\s]+)')
_POWERSHELL_PART = re.compile(
    r"@'\n(?P<here>.*?)\n'@|'(?P<single>(?:[^']|'')*+)'|\"(?P<double>(?:[^\"`]|`.|\"\")*+)\""
    r"|(?P<space>(?:[ \t]|`[ \t]*\n)++)|(?P<end>[\n|;])|(?P<bare>[^\s'\"|;`]++|.)",
    re.S,
)
_POWERSHELL_ESCAPE = re.compile(r'`(.)|"(")|(\$[\w({][\w:]*)', re.S)


def cmd_words(text: str) -> list[str]:
    """Split a command as on cmd.exe, which removes its carets before the program splits it."""
    line = []
    for part in _CMD_PART.finditer(_CMD_VARIABLE.sub(rf"{UNKNOWN}\g<0>{UNKNOWN}", text)):
        if part[4]:
            break
        line.append(part[1] or part[2] or part[3] or part[5] or "")
    return _arguments("".join(line))


def _arguments(line: str) -> list[str]:
    """Split a line as the C runtime does, where a backslash is special only before a quote."""
    words: list[list[str]] = [[]]
    is_quoted = False
    for slashes, quotes, space, plain in _ARGUMENT_PART.findall(line):
        if space and not is_quoted:
            words.append([])
            continue
        words[-1].append(space + plain + slashes[: len(slashes) // 2])
        if len(slashes) % 2:
            words[-1].append('"')
            quotes = quotes[1:]
        if quotes == '""' and is_quoted:
            words[-1].append('"')
        elif quotes == '"':
            is_quoted = not is_quoted
    return ["".join(word) for word in words if word]


def powershell_words(text: str) -> list[str]:
    """Split the first command as PowerShell does."""
    words: list[list[str]] = [[]]
    for part in _POWERSHELL_PART.finditer(text):
        kind = part.lastgroup or ""
        if kind == "end":
            break
        if kind == "space":
            words.append([])
        elif kind in ("double", "bare"):
            words[-1].append(_POWERSHELL_ESCAPE.sub(_unescape, part[kind]))
        else:
            words[-1].append(part["here"] or (part["single"] or "").replace("''", "'"))
    return [_as_passed("".join(word)) for word in words if word]


def _unescape(escape: re.Match[str]) -> str:
    if escape[3]:
        return f"{UNKNOWN}{escape[3]}{UNKNOWN}"
    return escape[2] or {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])


def _as_passed(word: str) -> str:
    """Remove the backslashes that PowerShell before 7.3 needed before each quote of a body."""
    return "".join(_arguments(f'"{word}"')) if re.match(r'\s*\{\s*\\"', word) else word
