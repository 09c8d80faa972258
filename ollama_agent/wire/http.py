"""The HTTP connection of one run, sync or async. The core uses httpx nowhere else."""

import functools
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import httpx

from .._util import jsonio
from .._util.effects import Effect, Effects, perform
from .._util.text import one_line
from ..errors import DefinitionError, OllamaError
from .host import Host

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 600.0
HttpClient = TypeVar("HttpClient", httpx.Client, httpx.AsyncClient)
Transport = httpx.BaseTransport | httpx.AsyncBaseTransport
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


class ChatRequest(NamedTuple):
    body: bytes
    streamed: bool
    notes: Sequence[str] = ()
    """Why this request is not the plain one."""


class ResponseStream(NamedTuple):
    """A response whose body is still to be read."""

    status: int
    streamed: bool
    read: Callable[[], Effects[bytes]]
    """Returns the next bytes, or none at the end."""
    retry_after: float = 0.0
    is_replayed: bool = False


class Session:
    """One request at a time. Whoever drives the effects closes the session."""

    def __init__(
        self, host: Host, timeout: float = SILENCE_SECONDS, transport: Transport | None = None
    ) -> None:
        self.host = host
        self.timeout = timeout
        self.transport = transport
        self._client: httpx.Client | None = None
        self._aclient: httpx.AsyncClient | None = None
        self._response: httpx.Response | None = None

    def send(self, request: ChatRequest) -> Effects[ResponseStream]:
        return self.open("/api/chat", request.body, self.timeout, request.streamed)

    def open(
        self, path: str, body: bytes | None, timeout: float, streamed: bool = False
    ) -> Effects[ResponseStream]:
        """Post `body`, or get `path` without one."""
        limits = httpx.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS))
        request = httpx.Request(
            "GET" if body is None else "POST",
            _url(self.host.url + path),
            headers={"content-type": "application/json", **self.host.headers},
            content=body,
            extensions={"timeout": limits.as_dict()},
        )
        chunks: Iterator[bytes] = iter(())
        achunks: AsyncIterator[bytes]
        size = 0

        def run() -> httpx.Response:
            nonlocal chunks
            self._client = self._client or connect(httpx.Client, self.host, self.transport)
            response = self._client.send(request, stream=True)
            chunks = response.iter_bytes()
            return response

        async def arun() -> httpx.Response:
            nonlocal achunks
            self._aclient = self._aclient or connect(httpx.AsyncClient, self.host, self.transport)
            response = await self._aclient.send(request, stream=True)
            achunks = response.aiter_bytes()
            return response

        next_bytes = Effect(lambda: next(chunks, b""), lambda: anext(achunks, b""))

        def read() -> Effects[bytes]:
            nonlocal size
            try:
                data: bytes = yield next_bytes
            except httpx.HTTPError as error:
                raise describe(error, self.host, timeout) from error
            if (size := size + len(data)) > jsonio.MAX_BYTES:
                limit = f"{jsonio.MAX_BYTES >> 20} MiB"
                raise OllamaError(f"The reply passed the limit of {limit}. Set `num_predict`.")
            return data

        try:
            self._response = response = yield from perform(run, arun)
        except httpx.HTTPError as error:
            raise describe(error, self.host, timeout) from error
        wait = response.headers.get("retry-after", "")
        return ResponseStream(
            response.status_code, streamed, read, float(wait) if wait.isdecimal() else 0.0
        )

    # Closing a client closes its transport, and a caller's transport serves other runs too.
    def close(self) -> None:
        if self._client:
            if self._response:
                self._response.close()
            if not self.transport:
                self._client.close()

    async def aclose(self) -> None:
        if self._aclient:
            if self._response:
                await self._response.aclose()
            if not self.transport:
                await self._aclient.aclose()


def connect(kind: type[HttpClient], host: Host, transport: Transport | None = None) -> HttpClient:
    if transport:
        needed = httpx.BaseTransport if kind is httpx.Client else httpx.AsyncBaseTransport
        if not isinstance(transport, needed):
            raise DefinitionError(f"This call needs `transport` to be an httpx.{needed.__name__}.")
        return kind(transport=transport, trust_env=False)  # type: ignore[arg-type]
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
