"""The server, and one exchange with it, sync or async. The core uses httpx nowhere else."""

import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import httpx

from .._util import jsonio, log
from .._util.effects import Clock, Effect, Effects
from .._util.secrets import Secrets
from .._util.text import one_line
from ..errors import DefinitionError, OllamaError
from ..results import Json
from .host import Host, resolve
from .reply import Reply

CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 600.0
HttpClient = TypeVar("HttpClient", httpx.Client, httpx.AsyncClient)
Transport = httpx.BaseTransport | httpx.AsyncBaseTransport
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


class HttpRequest(NamedTuple):
    """A POST of `body`, or a GET without one."""

    body: bytes
    model: str = ""
    streamed: bool = False
    path: str = "/api/chat"
    relay: Callable[[list[Json]], list[Any]] = lambda chunks: []
    """Turns the reply's chunks, as they arrive, into items for the caller."""
    notes: Sequence[str] = ()
    """Why this request is not the plain one."""
    lookup_seconds: float | None = None
    """The timeout of a look-up, which only those have. A look-up never raises `LimitReached`."""


class Sender(Protocol):
    """Where replies come from: the server, or a fixture."""

    def send(self, request: HttpRequest, reply: Reply) -> Effects[list[Json]]:
        """Feed `reply` with the response, and yield what `request.relay` makes of its chunks.

        The chunks that only its end completes are returned, so that they are recorded first.
        """


def exchange(
    sender: Sender, request: HttpRequest, secrets: Secrets, reply: Reply | None = None
) -> Effects[Reply]:
    """Send a request, read the response to its end, and log both.

    Pass a `reply` to see it fill, and to keep what came before a failure. A response that came
    whole is returned even if it is an error: `reply.fault` has that.
    """
    reply = reply or Reply()
    started = time.monotonic()
    try:
        last_chunks = yield from sender.send(request, reply)
        yield request.relay(last_chunks)
        return reply
    finally:
        if request.lookup_seconds is None:
            _log_exchange(request, reply, time.monotonic() - started, secrets)


class Server:
    """A connection to Ollama, for one request at a time. Whoever drives its effects closes it."""

    def __init__(
        self,
        host: str | None,
        headers: Mapping[str, str] | None = None,
        timeout: float = SILENCE_SECONDS,
        transport: Transport | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.host = resolve(host, headers)
        self.transport = transport
        self.inner: list[Server] = []
        """Those of the agents that this run drives, which close with it."""
        self._timeout = timeout
        self._clock = clock or Clock()
        self._client: httpx.Client | None = None
        self._aclient: httpx.AsyncClient | None = None
        self._response: httpx.Response | None = None

    @property
    def timeout(self) -> float:
        """How long the server may stay silent now, within the run's time limit."""
        return min(self._timeout, self._clock.left or self._timeout)

    def send(self, request: HttpRequest, reply: Reply) -> Effects[list[Json]]:
        timeout = min(self.timeout, request.lookup_seconds or self._timeout)
        size = 0
        is_timed = self._clock.limit is not None and request.lookup_seconds is None
        try:
            if is_timed:
                self._clock.check()
            response, read = yield self._opening(request, timeout)
            self._response = response
            wait = response.headers.get("retry-after", "")
            reply.status = response.status_code
            reply.streamed = request.streamed
            reply.retry_after = float(wait) if wait.isdecimal() else 0.0
            while data := (yield read):
                if (size := size + len(data)) > jsonio.MAX_BYTES:
                    limit = f"{jsonio.MAX_BYTES >> 20} MiB"
                    raise OllamaError(f"The reply passed the limit of {limit}. Set `num_predict`.")
                yield request.relay(reply.feed(data))
                if is_timed:
                    self._clock.check()
            return reply.end()
        except httpx.HTTPError as error:
            if is_timed:
                self._clock.check()
            raise describe(error, self.host, timeout) from error

    def _opening(self, request: HttpRequest, timeout: float) -> Effect:
        """Return the effect that sends a request. It gives the response and an effect to read."""
        limits = httpx.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS))
        outgoing = httpx.Request(
            "POST" if request.body else "GET",
            _url(self.host.url + request.path),
            headers={"content-type": "application/json", **self.host.headers},
            content=request.body,
            extensions={"timeout": limits.as_dict()},
        )

        def run() -> tuple[httpx.Response, Effect]:
            self._client = self._client or connect(httpx.Client, self.host, self.transport)
            response = self._client.send(outgoing, stream=True)
            read: Any = functools.partial(next, response.iter_bytes(), b"")
            return response, Effect(read, read)

        async def arun() -> tuple[httpx.Response, Effect]:
            self._aclient = self._aclient or connect(httpx.AsyncClient, self.host, self.transport)
            response = await self._aclient.send(outgoing, stream=True)
            read: Any = functools.partial(anext, response.aiter_bytes(), b"")
            return response, Effect(read, read)

        return Effect(run, arun)

    # Closing a client closes its transport, and a caller's transport serves other runs too.
    def close(self) -> None:
        for server in self.inner:
            server.close()
        if self._client:
            if self._response:
                self._response.close()
            if not self.transport:
                self._client.close()

    async def aclose(self) -> None:
        for server in self.inner:
            await server.aclose()
        if self._aclient:
            if self._response:
                await self._response.aclose()
            if not self.transport:
                await self._aclient.aclose()


def connect(kind: type[HttpClient], host: Host, transport: Transport | None = None) -> HttpClient:
    """Return a sync or async httpx client for this host."""
    if transport:
        needed = httpx.BaseTransport if kind is httpx.Client else httpx.AsyncBaseTransport
        if not isinstance(transport, needed):
            raise DefinitionError(f"This call needs `transport` to be an httpx.{needed.__name__}.")
        return kind(transport=transport, trust_env=False)  # type: ignore[arg-type]
    try:
        # Proxy variables must not capture loopback traffic. Plain http needs no TLS context,
        # which takes longer to make than a whole run takes to process.
        tls: Any = _tls() if host.url.startswith("https:") else None
        return kind(trust_env=not host.is_loopback, verify=tls, limits=_LIMITS)
    except (ImportError, OSError, ValueError, httpx.InvalidURL) as error:
        raise OllamaError(
            f"Cannot set up a connection to {host.url} ({type(error).__name__}). "
            "Check ALL_PROXY, HTTP_PROXY, HTTPS_PROXY and SSL_CERT_FILE; SOCKS needs httpx[socks]."
        ) from error


def describe(error: httpx.HTTPError, host: Host, timeout: float) -> OllamaError:
    """Turn an error of httpx into one that names the server and the next step."""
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


def _log_exchange(request: HttpRequest, reply: Reply, seconds: float, secrets: Secrets) -> None:
    usage = reply.usage
    log.info(
        "request to %r: status %s, %d tokens in, %d out, %.3f s",
        *(request.model, reply.status or "none", usage.prompt_tokens, usage.output_tokens, seconds),
    )
    if log.isEnabledFor(logging.DEBUG):
        secrets.log.debug("sent %r, received %r", request.body, reply.body)


_url = functools.lru_cache(maxsize=64)(httpx.URL)
_tls = functools.cache(httpx.create_ssl_context)
