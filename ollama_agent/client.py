"""Post a hand-built payload as it is."""

import time
import warnings
from collections.abc import Mapping
from typing import Any, Unpack

from ._util import jsonio
from ._util.effects import Effects
from .backends import select
from .backends.options import FixtureOptions
from .errors import AgentError, DefinitionError
from .results import Json, Result
from .streams import AsyncStream, Stream, Work
from .wire.host import resolve
from .wire.http import SILENCE_SECONDS, ChatRequest, Session, Transport
from .wire.messages import is_streamed
from .wire.options import ignored_settings
from .wire.reply import Reply, log_exchange

Payload = Mapping[str, Any] | bytes


class Client:
    """Sends `/api/chat` payloads. One call is one request: nothing is added, reordered or retried.

    `host`, `headers`, `timeout` and `transport` are as for `Agent`. Every method takes `record`
    or `replay`. An error, or a reply without `done`, raises an `AgentError`.
    """

    def __init__(
        self,
        host: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = SILENCE_SECONDS,
        transport: Transport | None = None,
    ) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout < 2**31):
            raise DefinitionError(f"`timeout` must be above zero and finite, not {timeout!r}.")
        self._host = host
        self._headers = dict(headers or {})
        self._timeout = timeout
        self._transport = transport

    def chat(self, payload: Payload, **fixtures: Unpack[FixtureOptions]) -> Json:
        """Return the reply as one object, even if the payload asked for a stream."""
        return Stream[Json, Reply](self._work("chat", payload, fixtures)).finish().merged()

    async def achat(self, payload: Payload, **fixtures: Unpack[FixtureOptions]) -> Json:
        """`chat` for async code."""
        chunks = AsyncStream[Json, Reply](self._work("achat", payload, fixtures))
        return (await chunks.finish()).merged()

    def stream(self, payload: Payload, **fixtures: Unpack[FixtureOptions]) -> Stream[Json, Reply]:
        """Yield the reply's chunks as they arrive. `result.body` then holds the exact bytes."""
        return Stream(self._work("stream", payload, fixtures))

    def astream(
        self, payload: Payload, **fixtures: Unpack[FixtureOptions]
    ) -> AsyncStream[Json, Reply]:
        """`stream` for async code."""
        return AsyncStream(self._work("astream", payload, fixtures))

    def _work(self, method: str, payload: Payload, fixtures: FixtureOptions) -> Work[Reply]:
        select.check_keywords(f"Client.{method}", fixtures, FixtureOptions)
        try:
            body = payload if isinstance(payload, bytes) else jsonio.encode(dict(payload))
            request = jsonio.decode(body)
            if not isinstance(request, dict):
                raise ValueError("it holds something else")
        except ValueError as error:
            raise DefinitionError(f"The payload must be a JSON object: {error}.") from None
        for message in ignored_settings(request):
            warnings.warn(message, stacklevel=3)
        host, model = resolve(self._host, self._headers), request.get("model")
        session = Session(host, self._timeout, select.transport(self._transport))
        reply = Reply(streamed=is_streamed(request))

        def exchange(sender: select.Sender) -> Effects[None]:
            nonlocal reply
            started = time.monotonic()
            try:
                response = yield from sender.send(ChatRequest(body, reply.streamed))
                reply = Reply(response.status, response.streamed)
                yield from reply.receive(response, iter)
                if fault := reply.fault(str(model)):
                    raise fault
            except AgentError as error:
                error.result = Result(reply.text, reply.thinking, usage=reply.usage)
                raise
            finally:
                log_exchange(model, body, reply, time.monotonic() - started)

        return Work(select.with_sender(session, fixtures, exchange), session, lambda: reply)
