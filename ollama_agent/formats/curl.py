"""Read the body out of a curl command, and write a command for a body."""

import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._util import jsonio
from .._util.text import one_line
from . import shell
from .logs import ADDRESS
from .shell import UNKNOWN, Command, Script

_PROMPT = r"^[ \t]*+(?:[$%>] +|(?:PS )?[A-Z]:\\[^>\n]*> *)?"
_CURL = re.compile(rf"{_PROMPT}(?P<name>(?:[\w/]*/)?curl(?:\.exe)?)\s", re.M)
_PIPE_SOURCE = re.compile(rf"{_PROMPT}(?P<name>cat|echo|printf|jq) ", re.M)
_ASSIGNMENT = re.compile(rf"{_PROMPT}(?P<name>(?:export )?\w++=)", re.M)
_LATER_CURL = re.compile(r"(?:\||;|&&)\s*+curl\s")
# LiteLLM logs a command that no shell could run, with a Python dict between the quotes.
_PYTHON_BODY = re.compile(r"^-d '\{'\w", re.M)
# Signs of Windows count only before the body's first brace, after which any text may come.
_EXE = r"\Acurl\.exe(?!.*\\\n)"
_POWERSHELL = re.compile(rf"\APS |{_EXE}.*'\Z|[ \t]`[ \t]*\n|@'\n", re.S)
_CMD = re.compile(rf'\A[A-Z]:\\|{_EXE}|\^\n|\^"', re.S)

_DATA = {"-d", "--data", "--data-ascii", "--data-binary", "--data-raw", "--json"}
_DROPS_NEWLINES = {"-d", "--data", "--data-ascii"}
_TAKES_VALUE = "AbcCdDeEFHKmoPQrtTuUwxXyYz"
_SHORT_OPTION = re.compile(f"-[^-{_TAKES_VALUE}]*([{_TAKES_VALUE}])(.*)", re.S)
_SEVERAL = "it holds more than one curl command with a body. Keep only one"
_MAX_ARGUMENT = 100_000
"""Linux refuses to start a program with an argument of 128 KiB."""


class Sent(NamedTuple):
    """What a command would send."""

    body: bytes
    addresses: list[str]


def as_command(url: str, body: bytes) -> str:
    """Write a POSIX shell command that posts exactly these bytes."""
    command = f"curl {shlex.quote(url)} -H 'Content-Type: application/json' --data-binary"
    quoted = shlex.quote(body.decode())
    if len(body) > _MAX_ARGUMENT:
        return f"printf %s {quoted} | {command} @-"
    return f"{command} {quoted}"


def parse(text: str, folder: Path) -> Sent | None:
    """Return what a curl command would send, or None for other text. `folder` holds the text."""
    curl = _CURL.search(text)
    source = _PIPE_SOURCE.search(text)
    if not (curl or (source and _LATER_CURL.search(text))) or _PYTHON_BODY.search(text):
        return None

    def read(name: str) -> str:
        return _read_file(name, folder)

    def on_windows(split: Callable[[str], list[str]]) -> Sent:
        assert curl
        if _CURL.search(text, curl.end()):
            raise ValueError(_SEVERAL)
        return _checked(_sent(Command(split(text[curl.start("name") :])), read))

    opening = text[curl.start() :].partition("{")[0].lstrip() if curl else ""
    if _POWERSHELL.search(opening):
        return on_windows(shell.powershell_words)
    if _CMD.search(opening):
        return on_windows(shell.cmd_words)
    start = min(found.start("name") for found in (curl, source, _ASSIGNMENT.search(text)) if found)
    # Blank lines stand in for what comes before, so that line numbers hold.
    sent = _from_script("\n" * text.count("\n", 0, start) + text[start:], folder, read)
    try:
        return sent and _checked(sent)
    except ValueError:
        if not curl:
            raise
        # Windows quoting with no other sign of Windows is taken only where bash makes no JSON.
        for split in (shell.cmd_words, shell.powershell_words):
            with suppress(ValueError):
                return on_windows(split)
        raise


def _from_script(text: str, folder: Path, read: Callable[[str], str]) -> Sent | None:
    script = Script(text, folder, read)
    found = list[Sent]()
    last = max(each.start() for pattern in (_CURL, _LATER_CURL) for each in pattern.finditer(text))
    # What follows the last command may be its output, which is not shell.
    for command in script.commands(until=last):
        if any(word.rpartition("/")[2] in ("curl", "curl.exe") for word in command.words[:2]):
            found.append(_sent(command, script.file))
    with_body = [sent for sent in found if sent.body]
    if len(with_body) > 1:
        raise ValueError(_SEVERAL)
    return next(iter(with_body or found), None)


def _sent(command: Command, read: Callable[[str], str]) -> Sent:
    given = list(_data_options(command.words))
    if len(given) > 1:
        raise ValueError("the curl command has more than one data option. Keep only one")
    option, body = given[0] if given else ("", "")
    if body.startswith("@") and option != "--data-raw":
        if body != "@-":
            body = read(body[1:])
        elif command.stdin:
            body = command.stdin()
        else:
            raise ValueError("the curl command reads its body from a pipe that is not there")
        body = re.sub(r"[\r\n]", "", body) if option in _DROPS_NEWLINES else body
    if UNKNOWN in body:
        raise ValueError(
            f"the curl command's body depends on {one_line(body.split(UNKNOWN)[1], 60)}, and "
            "nothing is run to find out. Put the value in its place"
        )
    words = (word[:2000] for word in command.words if not word.lstrip().startswith("{"))
    return Sent(body.encode(), [path for word in words for path in ADDRESS.findall(word)])


def _data_options(words: list[str]) -> Iterator[tuple[str, str]]:
    rest = iter(words)
    for word in rest:
        option, _, value = word.partition("=")
        if short := _SHORT_OPTION.fullmatch(word):
            option = f"-{short[1]}"
            value = short[2]
        if short or option in _DATA:
            value = value or next(rest, "")
        if option in _DATA:
            yield option, value


def _checked(sent: Sent) -> Sent:
    if not sent.body:
        raise ValueError("the curl command has no body. Give it one with -d, --data-raw or --json")
    try:
        jsonio.decode(sent.body)
    except ValueError as error:
        raise ValueError(
            f"the curl command's body is not JSON ({jsonio.cause(error)}). Check its quotes"
        ) from None
    return sent


def _read_file(name: str, folder: Path) -> str:
    """Read a body's file from the current folder or the command's: curl could be run in either."""
    places = dict.fromkeys(path.resolve() for path in (Path(name), folder / name))
    contents = {jsonio.read(path) for path in places if path.is_file()}
    if not contents:
        raise ValueError(f"the curl command's body is in {one_line(name)}, which is not there")
    if len(contents) > 1:
        raise ValueError(
            f"{one_line(name)} may mean {' or '.join(map(str, places))}. Give that file itself"
        )
    return contents.pop().decode()
