"""The HTTP connection of one run, sync or async. The core uses httpx nowhere else."""

import functools
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

import httpx

from .._util.effects import Effect, Steps, perform
from .._util.text import one_line
from ..errors import OllamaError
from .host import Host

CONNECT_SECONDS = 10.0
HttpClient = TypeVar("HttpClient", httpx.Client, httpx.AsyncClient)
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


class Session:
    """One request at a time. Whoever drives the steps closes the session."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._client: httpx.Client | None = None
        self._aclient: httpx.AsyncClient | None = None
        self._chunks: Iterator[bytes]
        self._achunks: AsyncIterator[bytes]
        self._response: httpx.Response | None = None
        self._timeout = 0.0
        self._read = Effect(lambda: next(self._chunks, b""), lambda: anext(self._achunks, b""))

    def send(self, path: str, body: bytes | None, timeout: float) -> Steps[tuple[int, float]]:
        """Post `body`, or get `path` without one. Return the status and any Retry-After."""
        self._timeout = timeout
        limits = httpx.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS))
        request = httpx.Request(
            "GET" if body is None else "POST",
            _url(self.host.url + path),
            headers={"content-type": "application/json", **self.host.headers},
            content=body,
            extensions={"timeout": limits.as_dict()},
        )

        def run() -> httpx.Response:
            self._client = self._client or connect(httpx.Client, self.host)
            response = self._client.send(request, stream=True)
            self._chunks = response.iter_bytes()
            return response

        async def arun() -> httpx.Response:
            self._aclient = self._aclient or connect(httpx.AsyncClient, self.host)
            response = await self._aclient.send(request, stream=True)
            self._achunks = response.aiter_bytes()
            return response

        try:
            self._response = yield from perform(run, arun)
        except httpx.HTTPError as error:
            raise describe(error, self.host, timeout) from error
        wait = self._response.headers.get("retry-after", "")
        return self._response.status_code, float(wait) if wait.isdecimal() else 0.0

    def read(self) -> Steps[bytes]:
        """The next bytes of the response, or none at its end."""
        try:
            data: bytes = yield self._read
        except httpx.HTTPError as error:
            raise describe(error, self.host, self._timeout) from error
        return data

    def close(self) -> None:
        if self._client:
            if self._response:
                self._response.close()
            self._client.close()

    async def aclose(self) -> None:
        if self._aclient:
            if self._response:
                await self._response.aclose()
            await self._aclient.aclose()


def connect(kind: type[HttpClient], host: Host) -> HttpClient:
    try:
        # Proxy variables must not capture loopback traffic. Plain http needs no certificates,
        # which take longer to load than a whole run takes to process.
        tls = _tls(host.url.startswith("https:"))
        return kind(trust_env=not host.is_loopback, verify=tls, limits=_LIMITS)
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        raise OllamaError(
            f"Cannot set up a connection to {host.url} ({type(error).__name__}). "
            "Check ALL_PROXY, HTTP_PROXY, HTTPS_PROXY and SSL_CERT_FILE; SOCKS needs httpx[socks]."
        ) from error


def describe(error: httpx.HTTPError, host: Host, timeout: float) -> OllamaError:
    cause = one_line(str(error) or type(error).__name__).rstrip(".")
    if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
        return OllamaError(
            f"Ollama at {host.url} sent nothing for {timeout:g} s. "
            "If the model is slow to load, raise `timeout`."
        )
    if isinstance(error, _DROPPED):
        return OllamaError(
            f"The connection to Ollama at {host.url} broke off ({cause}). See the server's log.",
            transient=True,
        )
    return OllamaError(
        f"Cannot reach Ollama at {host.url} ({cause}). "
        "Start it with `ollama serve`, or set OLLAMA_HOST to where it runs."
    )


_url = functools.lru_cache(maxsize=64)(httpx.URL)


@functools.cache
def _tls(is_needed: bool) -> ssl.SSLContext:
    return httpx.create_ssl_context() if is_needed else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
