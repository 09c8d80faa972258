"""Where the server is, read as Ollama reads OLLAMA_HOST."""

import base64
import ipaddress
import os
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from .._util.secrets import Secrets, Source
from ..errors import DefinitionError

_PORTS = {"": 11434, "http": 80, "https": 443}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")


class Host(NamedTuple):
    """A server's address, and what is sent to it with every request."""

    url: str
    """Holds no credentials, so it is fit for messages."""
    headers: dict[str, str]
    is_loopback: bool
    secrets: Secrets
    """Those in the environment, the headers and the login."""


def resolve(host: str | None = None, headers: Mapping[str, str] | None = None) -> Host:
    """Read `host`, or else `OLLAMA_HOST`, as Ollama's own client does."""
    text = (host or os.environ.get("OLLAMA_HOST", "")).strip().strip("\"'").strip()
    scheme, _, rest = ("https://ollama.com" if text == "ollama.com" else text).rpartition("://")
    scheme = scheme.lower()
    authority, _, path = rest.partition("/")
    login, _, address = authority.rpartition("@")
    name, port = _split(address)
    if scheme not in _PORTS or "@" in path or not _is_name(name):
        raise DefinitionError(
            "The Ollama host is not an address. Write it like localhost:11434 or "
            "https://example.com/ollama, with any password percent-encoded."
        )
    number = int(port) if port.isdecimal() and int(port) <= 65535 else _PORTS[scheme]
    origin = f"{scheme or 'http'}://{f'[{name}]' if ':' in name else name}:{number}"

    sent = {}
    if login:
        user, _, password = login.partition(":")
        pair = f"{unquote(user)}:{unquote(password)}".encode()
        sent["authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    elif origin == "https://ollama.com:443" and (key := os.environ.get("OLLAMA_API_KEY")):
        sent["authorization"] = f"Bearer {key}"
    sent |= {header.lower(): value.strip() for header, value in (headers or {}).items()}
    for header, value in sent.items():
        # Checked here because httpx would quote the secret in its own error.
        if not (_HEADER_NAME.fullmatch(header) and _HEADER_VALUE.fullmatch(value)):
            raise DefinitionError(f"The header {header!r} may hold only printable ASCII.")
    url = f"{origin}/{path.strip('/')}".rstrip("/")
    sources = [Source(header, value) for header, value in sent.items()]
    if login:
        sources.append(Source("password", unquote(login.partition(":")[2])))
    return Host(url, sent, is_loopback(name), Secrets(sources))


def _split(address: str) -> tuple[str, str]:
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", address):
        name = bracketed[1]
        port = bracketed[2] or ""
    else:
        name, port = address.split(":") if address.count(":") == 1 else (address, "")
    # An address that means "every interface" to a server means "this machine" to a client.
    return {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name.lower()), port


def _is_name(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return bool(re.fullmatch(r"(?![\d.]+$)[\w.-]+", name, re.ASCII))


def is_loopback(name: str) -> bool:
    """Return whether a host's name or address means this machine."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
