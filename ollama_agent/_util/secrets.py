"""Know secrets by their values, and write `${NAME}` in their place.

They are those in the environment, and those of every `Secrets` that is in use: an agent's or a
client's headers, and an MCP configuration.
"""

import functools
import json
import os
import re
import weakref
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from .swap import Swap

Names = Mapping[str, str]
"""Each spelling of a secret, with the secret's name."""

_NAME = re.compile(
    r"(key|token|secret|passw(or)?d|passphrase|pwd|credential|cookie|bearer|authorization|webhook"
    r"|(?<![a-z])(auth|pat|pass|dsn))s?(?![a-z])"
)
_PASSWORD_IN_URL = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_ID_IN_URL = re.compile(r"(?<=[^/][/=])(?=[\w~+-]*\d)[\w~+-]{16,}")
_CONTENT_HEADERS = ("accept", "content-type", "user-agent")
_URL = re.compile(
    r"""(?: ://(?:[^\s/]*@)?(?P<host>[\w.:%\[\]-]+)  # A URL up to its host,
          | (?<![^\s"'(])(?=/[^\s?]{0,2000}\?[\w.-]+=) )  # or the start of a path with a query.
        (?: [/?\#] (?: (?![,"<>])[!-~] | ,(?=[\w%+.,-]*&) | (?:\ \w+){1,3}(?=&[\w.-]+=) )*
            (?<!['.;:)\]]) )?  # A query may hold a few raw spaces. Punctuation ends a sentence.""",
    re.ASCII | re.VERBOSE,
)
_TOKEN_DETAILS = (  # These parts of `logprobs` would spell a secret again.
    re.compile(rb'("bytes"\s*:\s*)\[[\d\s,]*\]'),
    re.compile(rb'("top_logprobs"\s*:\s*)\[(?:"(?:[^"\\]|\\.)*"|\[\]|[^]["])*+\]'),
)

_in_use = weakref.WeakValueDictionary[int, "Secrets"]()


class Secrets:
    """Values that are hidden everywhere, for as long as this object lives."""

    def __init__(self, headers: Mapping[str, str] | None = None) -> None:
        self.names: dict[str, str] = {}
        _in_use[id(self)] = self
        for name, value in (headers or {}).items():
            self.add_header(name, value)

    def add(self, name: str, value: str, label: str = "", is_secret: bool = False) -> None:
        """Hide a value if it `is_secret`, or its name or `label` says so, or else URL keys."""
        is_secret = is_secret or _is_named(f"{name} {label}")
        self.names = _names_in(name, value, is_secret, with_ids=True) | self.names

    def add_header(self, name: str, value: str) -> None:
        if name.lower() not in _CONTENT_HEADERS:
            self.add(name, value, is_secret=True)


def known() -> dict[str, str]:
    """Return the `Names` of all secrets."""
    living = (reference() for reference in _in_use.valuerefs())
    names = {text: name for each in living if each for text, name in each.names.items()}
    return names | _in_environment(tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    names: dict[str, str] = {}
    for name, value in sorted(variables, reverse=True):
        names |= _names_in(name, value, is_secret := _is_named(name), with_ids=is_secret)
    return names


def _names_in(name: str, value: str, is_secret: bool, with_ids: bool) -> dict[str, str]:
    """Return the `Names` of a value if it is a secret, and of the keys in it if it is a URL."""
    found = [value] if is_secret else []
    if "://" in value:
        passwords = _PASSWORD_IN_URL.findall(value)
        found += [*passwords, *map(unquote, passwords), *_ID_IN_URL.findall(value) * with_ids]
    return {text: name for secret in found for text in spellings(secret)}


def value_of(name: str) -> str | None:
    """Return today's value of a secret, even one too short to be hidden, as a dummy may be."""
    if _is_named(name) and name in os.environ:
        return os.environ[name].strip()
    return next((text for text, each in known().items() if each == name), None)


def _is_named(name: str) -> bool:
    return bool(_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def spellings(value: str) -> Iterator[str]:
    """Yield a value and its lines as they are, and as URLs, JSON, `repr` and shells write them.

    Short ones are left out, and so are paths: hiding those would only garble ordinary text.
    """
    whole = value.strip()
    for part in (whole, re.sub(r"^(Bearer|Basic|token) +", "", whole), *whole.splitlines()):
        shortest = 12 if re.fullmatch(r"[A-Za-z_]+|\d+", part) else 8
        if len(part) >= shortest and not (os.sep in part and os.path.exists(part)):  # noqa: PTH110
            data, as_json = os.fsencode(part), json.dumps(part, ensure_ascii=False)[1:-1]
            yield from (part, part.lower(), repr(part)[1:-1], repr(data)[2:-1])
            yield from (as_json, json.dumps(part)[1:-1], as_json.replace("&", "\\u0026"))
            yield from (quote(data), quote(data, safe=""), quote_plus(data))
            yield part.replace("'", "'\"'\"'")


def hide(text: str, names: Names | None = None) -> str:
    """Return `text` without the secrets in `names`, by default all."""
    return _to_names(known() if names is None else names).text(text)


def hide_in_error(text: str, error: BaseException | None = None) -> str:
    """Also cut each URL down to its scheme and host, since the rest may hold a key."""
    for path in (vars(each).get("url") for each in chain_of(error)):
        if isinstance(path, str) and path.startswith("/"):  # urllib3 prints it apart from its host.
            text = text.replace(f" {path} ", " … ")
    return _URL.sub(lambda url: f"://{url[1]}" if url[1] else "…", hide(text))


def chain_of(error: BaseException | None, end: object = None) -> Iterator[BaseException]:
    """Yield an error and those that led to it, up to but without `end`."""
    for _ in range(100):
        if error is None or error is end:
            return
        yield error
        error = error.__cause__ or error.__context__


def hide_in_body(body: bytes) -> tuple[bytes, set[str]]:
    """Return a body without secrets, and the names of those that it had. All other bytes stay."""
    swap = _to_names(names := known())
    if swap.body(body) != body:
        for details in _TOKEN_DETAILS:
            body = details.sub(rb"\1[]", body)
        body = swap.body(body)
    return body, {names[text] for text in swap.found}


def _to_names(names: Names) -> Swap:
    return Swap({text: f"${{{name}}}" for text, name in names.items()})
