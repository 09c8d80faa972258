"""Split commands into words as bash, cmd.exe or PowerShell would, and run none of them.

What only running them could tell, such as a variable from the environment, stays in the word
between two `UNKNOWN` marks. That matters only if the word is needed.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._util.jsonio import MAX_BYTES

UNKNOWN = "\0"

_MAX_NESTING = 8
_BLANK = re.compile(r"(?:[ \t]|\\[ \t]*\n)*+(?:#.*)?")
_REDIRECT = re.compile(r"\d?(<<<|<<-?|<|>>|>&?)[ \t]*")
_SEPARATOR = re.compile(r"\|\||&&|[|;&\n)]|\Z")
_PLAIN = re.compile(r"[^ \t\n|;&)<>'\"\\$`]+|\\[^\n]")
_SINGLE = re.compile(r"'([^']*)'")
_ANSI = re.compile(r"\$'((?:[^'\\]++|\\.)*+)'", re.S)
_ANSI_ESCAPE = re.compile(rb"\\(x[\da-fA-F]{1,2}|u[\da-fA-F]{1,4}|U[\da-fA-F]{1,8}|[0-7]{1,3}|.)")
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*|[\d@*#?$!-])|\{([^{}\n]*)\})|`[^`]*`", re.A)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
# The scripts that OLLAMA_DEBUG_LOG_REQUESTS writes find their own folder in this way.
_OWN_FOLDER = re.compile(r'\$\(CDPATH= cd -- "\$\(dirname -- "\$0"\)" && pwd\)')

_CMD_PART = re.compile(r'\^\n(\n?)|\^(.)|("[^"\n]*"?)|([\n|&<>])|([^\^"\n|&<>]+)')
_CMD_VARIABLE = re.compile(r"(?<!\^)%[A-Za-z_]\w+%")
_ARGUMENT_PART = re.compile(r'(\\*+)("{1,2})|(\s+)|(\\+|[^\\"\s]+)')
_POWERSHELL_PART = re.compile(
    r"@'\n(?P<here>.*?)\n'@|'(?P<single>(?:[^']|'')*+)'|\"(?P<double>(?:[^\"`]|`.|\"\")*+)\""
    r"|(?P<space>(?:[ \t]|`[ \t]*\n)++)|(?P<end>[\n|;])|(?P<bare>[^\s'\"|;`]++|.)",
    re.S,
)
_POWERSHELL_ESCAPE = re.compile(r'`(.)|"(")|(\$[\w({][\w:]*)', re.S)


@dataclass
class Command:
    """One simple command."""

    words: list[str] = field(default_factory=list)
    stdin: Callable[[], str] | None = None


class Script:
    """A script being read. `read` gets a file's name and returns its text."""

    def __init__(self, text: str, folder: Path, read: Callable[[str], str]) -> None:
        self._at = 0
        self._text = text
        self._folder = folder
        self._read = read
        self._variables: dict[str, str] = {}
        self._written: dict[Path, Command] = {}
        self._nesting = self._expanded = 0

    def commands(self, until: int) -> Iterator[Command]:
        """Yield the commands of lines that begin by `until`. Bad quotes raise `ValueError`."""
        while self._at <= until:
            line, separator = self._line()
            yield from line
            if separator == ")" and self._nesting:
                return

    def file(self, name: str) -> str:
        """Return a file's text, as the script so far has left it."""
        if UNKNOWN in name:
            return name
        writer = self._written.pop(Path(name), None)
        return self._output(writer) if writer else self._read(name)

    def _line(self) -> tuple[list[Command], str]:
        commands = [Command()]
        heredocs = list[tuple[Command, str, bool, bool]]()
        while True:
            self._take(_BLANK)
            command = commands[-1]
            if redirect := self._take(_REDIRECT):
                start = self._at
                operator = redirect[1]
                target = self._word()
                if operator in ("<<", "<<-"):
                    is_literal = self._text[start : self._at] != target
                    heredocs.append((command, target, is_literal, operator == "<<-"))
                else:
                    self._redirect(command, operator, target)
            elif not (separator := self._take(_SEPARATOR)):
                command.words.append(self._word())
            elif separator[0] == "\n" and command.stdin and not command.words:
                self._read_heredocs(heredocs)  # The pipe goes on in the next line.
            else:
                self._assign(command)
                if separator[0] in ("\n", ")", ""):
                    self._read_heredocs(heredocs)
                    return commands, separator[0]
                commands.append(Command(stdin=self._pipe(command) if separator[0] == "|" else None))

    def _pipe(self, source: Command) -> Callable[[], str]:
        return lambda: self._output(source)

    def _redirect(self, command: Command, operator: str, target: str) -> None:
        if operator == "<<<":
            command.stdin = lambda: f"{target}\n"
        elif operator == "<":
            command.stdin = lambda: self.file(target)
        elif operator == ">":
            self._written[Path(target)] = command

    def _assign(self, command: Command) -> None:
        words = command.words[1:] if command.words[:1] == ["export"] else command.words
        assignments = [match for word in words if (match := _ASSIGNMENT.match(word))]
        if len(assignments) == len(words):
            self._variables |= {match[1]: match[2] for match in assignments}

    def _read_heredocs(self, heredocs: list[tuple[Command, str, bool, bool]]) -> None:
        while heredocs:
            command, mark, is_literal, strips_tabs = heredocs.pop(0)
            end = re.compile(rf"^[ \t]*{re.escape(mark)}[ \t]*$", re.M).search(self._text, self._at)
            if not end:
                raise ValueError(f"the here-document has no closing {mark} line")
            body = self._text[self._at : end.start()] if is_literal else self._expand(end.start())
            body = re.sub(r"(?m)^\t+", "", body) if strips_tabs else body
            command.stdin = body.__str__
            self._at = end.end()

    def _word(self) -> str:
        parts = []
        while True:
            start = self._at
            if plain := self._take(_PLAIN):
                parts.append(plain[0].removeprefix("\\"))
            elif single := self._take(_SINGLE):
                parts.append(single[1])
            elif ansi := self._take(_ANSI):
                parts.append(_ANSI_ESCAPE.sub(_unescape, ansi[1].encode()).decode())
            elif self._skip('"'):
                parts.append(self._expand(len(self._text), quote='"'))
                if not self._skip('"'):
                    raise self._unclosed('"', start)
            elif self._text.startswith("'", start):
                raise self._unclosed("'", start)
            elif self._text.startswith(("$", "`"), start):
                parts.append(self._substitution())
            elif not (self._skip("\\\n") or self._skip("\\")):
                return "".join(parts)

    def _expand(self, end: int, quote: str = "") -> str:
        """Read text in double quotes, or in an unquoted here-document."""
        literal = re.compile(rf"\\([$`\\\n{quote}])|[^$`\\{quote}]+|\\")
        parts = []
        while self._at < end and not (quote and self._text[self._at] == quote):
            if found := literal.match(self._text, self._at, end):
                parts.append(found[1].strip("\n") if found[1] else found[0])
                self._at = found.end()
            else:
                parts.append(self._substitution())
        return "".join(parts)

    def _substitution(self) -> str:
        if self._take(_OWN_FOLDER):
            return str(self._folder.resolve())
        if variable := self._take(_VARIABLE):
            value = self._variables.get(variable[1] or variable[2], _unknown(variable[0]))
            self._expanded += len(value)
            if self._expanded > MAX_BYTES:
                raise ValueError(f"its variables expand to more than {MAX_BYTES >> 20} MiB")
            return value
        if not self._skip("$("):
            self._at += 1
            return self._text[self._at - 1]
        if self._nesting == _MAX_NESTING:
            raise ValueError(f"$(...) is nested more than {_MAX_NESTING} levels deep")
        self._nesting += 1
        inner = self.commands(until=len(self._text) - 1)
        commands = [command for command in inner if command.words or command.stdin]
        self._nesting -= 1
        return self._output(commands[0]).rstrip("\n") if len(commands) == 1 else _unknown("$(...)")

    def _output(self, command: Command) -> str:
        """Return what a command prints, if it only passes text on."""
        match command.words:
            case [] | ["cat"] | ["cat", "-"] if command.stdin:
                stdin = command.stdin
                command.stdin = None
                return stdin()
            case ["cat", name]:
                return self.file(name)
            case ["echo", text]:
                return f"{text}\n"
            case ["echo", "-n", text] | ["printf", "%s" | "%s\\n", text]:
                return text
        return _unknown(f"the output of {''.join(command.words[:1]).strip(UNKNOWN)}")

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        is_next = self._text.startswith(text, self._at)
        if is_next:
            self._at += len(text)
        return is_next

    def _unclosed(self, quote: str, at: int) -> ValueError:
        line = self._text.count("\n", 0, at) + 1
        return ValueError(
            f"the {quote} in line {line} is never closed. "
            "Between single quotes, an apostrophe is written '\\''"
        )


def _unknown(what: str) -> str:
    return f"{UNKNOWN}{what}{UNKNOWN}"


def _unescape(escape: re.Match[bytes]) -> bytes:
    """Decode one backslash escape of `$'...'`."""
    code = escape[1]
    if code in b"\\'\"?":
        return code
    if code[:1] in b"uU" and code[1:]:
        return chr(min(int(code[1:], 16), 0x10FFFF)).encode()
    if code.isdigit() and code not in b"89":
        return bytes([int(code, 8) % 256])
    if code[1:]:
        return bytes([int(code[1:], 16)])
    return {b"n": b"\n", b"r": b"\r", b"t": b"\t"}.get(code, escape[0])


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
            words[-1].append(_POWERSHELL_ESCAPE.sub(_unescape_powershell, part[kind]))
        else:
            words[-1].append(part["here"] or (part["single"] or "").replace("''", "'"))
    return [_as_passed("".join(word)) for word in words if word]


def _unescape_powershell(escape: re.Match[str]) -> str:
    if escape[3]:
        return f"{UNKNOWN}{escape[3]}{UNKNOWN}"
    return escape[2] or {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])


def _as_passed(word: str) -> str:
    """Remove the backslashes that PowerShell before 7.3 needed before each quote of a body."""
    return "".join(_arguments(f'"{word}"')) if re.match(r'\s*\{\s*\\"', word) else word
