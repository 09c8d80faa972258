"""Find the values of secrets in text, and write `${NAME}` in their place."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote

from . import log

_SECRET_NAME = (
    r"(?:(?:key|token|secret|passw(?:or)?d|passphrase|credential)s?"
    r"|(?<![a-z])(?:authorization|cookie|bearer|webhook|auth|pass|pat|pwd))[-_\d]*$"
)
_SCHEME = r"(?i)^(?:Bearer|Basic|token) +"
_PATH = r"(?=.*[._-])(?:[~.]{0,2}/|[A-Za-z]:\\)[\w.@ -]+(?:[/\\][\w.@ -]+)+"
"""Where a key is kept, as in `SSH_KEY`. A key in base64 may have slashes, but none of `._-`."""
_PASSWORD_IN_URL = r"(?:://|^(?=\S+@\w*[(/]))[^/:@\s]*:([^/\s]+)@"
"""Also in a MySQL address such as `user:password@tcp(host)/db`, which has no scheme."""
_PART_NAME = r'(?<![\w.-])([\w.-]+)(?: ?= ?|": ?)'
_QUOTED = r"""'((?:[^'\\]|\\.|'')*)'|"((?:[^"\\]|\\.)*)"|\{((?:[^}]|\}\})*)\}"""
_URL = r"""(?ax)
    (?: ://(?:[^\s/]*@)?(?P<host>[\w.:%\[\]-]+)  # A URL up to its host,
      | (?<![^\s"'(])(?=/[^\s?]{0,2000}\?[\w.-]+=) )  # or the start of a path with a query.
    (?: [/?\#] (?: (?![,"<>])[!-~] | ,(?=[\w%+.,-]*&) | (?:\ \w+){1,3}(?=&[\w.-]+=) )*
        (?<!['.;:)\]]) )?  # A query may hold a few raw spaces. Punctuation ends a sentence."""

_SPELLINGS: dict[str, Callable[[str], str]] = {
    "json": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "ascii": lambda text: json.dumps(text)[1:-1],
    "go": lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("&", "\\u0026"),
    "repr": lambda text: repr(text)[1:-1],
    "bytes": lambda text: repr(os.fsencode(text))[2:-1],
    "url": lambda text: quote(os.fsencode(text), safe=""),
    "path": lambda text: quote(os.fsencode(text)),
    "form": lambda text: quote_plus(os.fsencode(text)),
    "shell": lambda text: text.replace("'", "'\"'\"'"),
    "lower": str.lower,
}
"""The other ways in which a value is written. A fixture names them, as in `${API_KEY|url}`."""


class Source(NamedTuple):
    """A variable, header or setting whose value may be a secret, or may hold some."""

    name: str
    value: str
    is_secret: bool = False
    """It is a secret whatever its name says."""


class _Index(NamedTuple):
    """The secrets that were found in one state of the environment."""

    environment: dict[str, str]
    values: dict[str, str]
    """Every secret by its name, also those that are too short to hide."""
    names: dict[str, str]
    """Each text to hide, with its name."""


class Secrets:
    """The secrets in some sources and, by default, in the environment.

    Nothing is searched for until something is hidden, so a run that needs none pays nothing.
    """

    def __init__(self, sources: Iterable[Source] = (), *, in_environment: bool = True) -> None:
        self.sources = tuple(dict.fromkeys(sources))
        self._in_environment = in_environment
        self._last_index: _Index | None = None

    def __or__(self, other: "Secrets") -> "Secrets":
        """Return these secrets together with those in the sources of `other`."""
        if not other.sources or set(other.sources) <= set(self.sources):
            return self
        return Secrets((*self.sources, *other.sources), in_environment=self._in_environment)

    @property
    def log(self) -> "logging.LoggerAdapter[logging.Logger]":
        """The package's logger, with these secrets hidden."""
        return _LogWithoutSecrets(self)

    @property
    def names(self) -> Mapping[str, str]:
        """Each text to hide, with its name. The name of another spelling has a suffix."""
        return self._index().names

    @property
    def values(self) -> Mapping[str, str]:
        """Every secret by its name, also one that is too short to hide, as a dummy may be."""
        return self._index().values

    def source_value(self, name: str) -> str | None:
        """Return the whole value of a source or a variable, whether or not it is a secret."""
        given = {source.name: source.value for source in self.sources}
        return given.get(name) or self._index().environment.get(name)

    def hide(self, text: str) -> str:
        """Return `text` with each secret's name in place of its value."""
        return _hide(text, self.names)

    def hide_in_json(self, value: Any) -> Any:
        """Return a copy of a JSON value without secrets, in its keys too."""
        names = self.names

        def hidden(value: Any) -> Any:
            if isinstance(value, dict):
                return {hidden(key): hidden(item) for key, item in value.items()}
            if isinstance(value, list):
                return [hidden(item) for item in value]
            return _hide(value, names) if isinstance(value, str) else value

        return hidden(value)

    def hide_in_error(self, text: str, error: BaseException | None = None) -> str:
        """Hide secrets, and cut each URL down to its scheme and host: the rest may hold a key."""
        for link in chain_of(error):
            path = vars(link).get("url")  # urllib3 prints the path apart from its host.
            if isinstance(path, str) and path.startswith("/"):
                text = text.replace(f" {path} ", " … ")
        return re.sub(_URL, lambda url: f"://{url[1]}" if url[1] else "…", self.hide(text))

    def span_around(self, text: str, position: int) -> tuple[int, int]:
        """Return the start and end of the secret that a cut at `position` would split.

        If there is none, both are `position`.
        """
        reach = max(map(len, self.names), default=0)
        offset = max(0, position - reach)
        nearby = text[offset : position + reach]
        pattern = _pattern_for(self.names, nearby)
        if pattern is None:
            return position, position
        for found in pattern.finditer(nearby):
            start, end = offset + found.start(), offset + found.end()
            if start < position < end:
                return start, end
        return position, position

    def _index(self) -> _Index:
        # The environment is read each time, since a tool may put a new token there.
        environment = dict(os.environ) if self._in_environment else {}
        if self._last_index is None or self._last_index.environment != environment:
            # `PWD` is the shell's folder, and no password.
            variables = [Source(*each) for each in sorted(environment.items()) if each[0] != "PWD"]
            values = _by_unique_name([*variables, *self.sources])
            # A token that has been replaced may still be in the conversation.
            earlier = self._last_index.names if self._last_index else {}
            self._last_index = _Index(environment, values, earlier | _texts_to_hide(values))
        return self._last_index


def is_secret_name(name: str) -> bool:
    """Return whether a name ends in a word such as key, token or password."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(re.search(_SECRET_NAME, snake_case))


def plain_name(name: str) -> str:
    """Return a secret's name without the suffix of its spelling."""
    return name.partition("|")[0]


def unescaped_name(name: str) -> str:
    """Return the name for the same text once the JSON string around it has been decoded."""
    return re.sub(r"\|(json|ascii|go)$", "", name)


def spellings(name: str, value: str) -> dict[str, str]:
    """Return a value as it is and as URLs, JSON, `repr` and shells write it, each by its name."""
    others = {f"{name}|{kind}": spell(value) for kind, spell in _SPELLINGS.items()}
    return {name: value, **others}


def secrets_in(source: Source) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each secret in a source: the whole, and then its parts."""
    name = re.sub(r"[^\w.-]", "_", source.name, flags=re.ASCII)
    value = source.value.strip()
    if source.is_secret or (is_secret_name(name) and not re.fullmatch(_PATH, value)):
        yield name, re.sub(_SCHEME, "", value)
        lines = value.splitlines()
        if len(lines) > 1:
            yield from ((f"{name}.line{at}", line) for at, line in enumerate(lines, start=1))
    for password in re.findall(_PASSWORD_IN_URL, value):
        yield f"{name}.password", password
        yield f"{name}.password.decoded", unquote(password)
    for part in re.finditer(_PART_NAME, value, re.ASCII):
        if is_secret_name(part[1]):
            text = re.sub(_SCHEME, "", _value_of_part(value, part))
            yield f"{name}.{part[1]}", text
            yield f"{name}.{part[1]}.decoded", unquote(text)


def _value_of_part(text: str, part: re.Match[str]) -> str:
    """Return the value that follows `name=` in a query, a connection string or a command line."""
    before = text[: part.start()]
    rest = text[part.end() :]
    if quoted := re.match(_QUOTED, rest):
        return "".join(quoted.groups(""))
    if before.endswith(("?", "&")):
        separator = r"[&#\s]"
    elif before.endswith(","):
        separator = ","
    elif ";" in before or (not before and re.search(r"; ?[\w ]+=", rest)):
        separator = ";"
    else:
        separator = r"\s"
    return re.split(separator, rest, maxsplit=1)[0].strip()


def _by_unique_name(sources: Iterable[Source]) -> dict[str, str]:
    """Return the secrets by name. If two have one name, as two agents' headers may, number them."""
    values: dict[str, str] = {}
    counts = Counter[str]()
    for name, value in dict.fromkeys(each for source in sources for each in secrets_in(source)):
        counts[name] += 1
        values[name if counts[name] == 1 else f"{name}.{counts[name]}"] = value
    return values


def _texts_to_hide(values: Mapping[str, str]) -> dict[str, str]:
    """Return the name for each spelling. A short value is left out: it may be ordinary text."""
    names: dict[str, str] = {}
    for name, value in values.items():
        is_word_or_number = re.fullmatch(r"[A-Za-z_]+|\d+", value)
        if len(value) >= (12 if is_word_or_number else 8):
            for spelling, text in spellings(name, value).items():
                names.setdefault(text, spelling)
    return names


def _hide(text: str, names: Mapping[str, str]) -> str:
    pattern = _pattern_for(names, text)
    if pattern is None:
        return text
    return pattern.sub(lambda found: f"${{{plain_name(names[found[0]])}}}", text)


def _pattern_for(texts: Iterable[str], haystack: str) -> re.Pattern[str] | None:
    """Return a pattern for those of `texts` that are in `haystack`, the longest first."""
    present = sorted((text for text in texts if text in haystack), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, present))) if present else None


def chain_of(error: BaseException | None, end: object = None) -> Iterator[BaseException]:
    """Yield an error and those that led to it, up to but without `end`."""
    for _ in range(100):
        if error is None or error is end:
            return
        yield error
        error = error.__cause__ or error.__context__


class _LogWithoutSecrets(logging.LoggerAdapter[logging.Logger]):
    """Hides secrets in messages and tracebacks. Pass an exception itself as `exc_info`."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__(log)
        self._secrets = secrets

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if not self.isEnabledFor(level):
            return
        error: BaseException | None = options.get("exc_info")
        message = str(msg) % args if args else str(msg)
        if level >= logging.WARNING:
            hidden = self._secrets.hide_in_error(message, error)
        else:
            hidden = self._secrets.hide(message)
        if hidden != message:
            msg = hidden
            args = ()
        file, line, function, _ = log.findCaller(stacklevel=2)
        record = log.makeRecord(log.name, level, file, line, msg, args, None, function)
        if error:
            record.exc_info = type(error), error, error.__traceback__
            trace = logging.Formatter().formatException(record.exc_info)
            hidden_trace = self._secrets.hide_in_error(trace, error)
            if hidden_trace != trace:  # A handler that got the exception could format it again.
                record.exc_info = None
                record.exc_text = hidden_trace
        log.handle(record)
