"""Post a hand-built payload as it is."""

import warnings
from collections.abc import Mapping
from typing import Any, Unpack, cast

from ._util import jsonio
from ._util.effects import Steps
from .backends import select as wiring
from .backends.live import Live, Memory
from .errors import AgentError, DefinitionError
from .loop.backend import Post
from .loop.config import Settings
from .results import Json, Result
from .streams import AsyncStream, Stream, Work
from .wire.host import resolve
from .wire.http import Session
from .wire.options import ignored_settings
from .wire.reply import Reply, is_streamed

Payload = Mapping[str, Any] | bytes


class Client:
    """One call is one request: nothing is added, reordered or retried."""

    def __init__(
        self,
        host: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        timeout: float = Settings.timeout,
    ) -> None:
        self._settings = Settings(host=host, headers=headers, timeout=timeout)

    def chat(self, payload: Payload, **fixtures: Unpack[wiring.FixtureOptions]) -> Json:
        """The reply as one object, even if the payload asked for a stream."""
        return self.stream(payload, **fixtures).finish().merged()

    async def achat(self, payload: Payload, **fixtures: Unpack[wiring.FixtureOptions]) -> Json:
        return (await self.astream(payload, **fixtures).finish()).merged()

    def stream(
        self, payload: Payload, **fixtures: Unpack[wiring.FixtureOptions]
    ) -> Stream[Json, Reply]:
        """The reply's chunks as they arrive. `result.body` then holds the exact bytes."""
        return Stream(self._work(payload, fixtures))

    def astream(
        self, payload: Payload, **fixtures: Unpack[wiring.FixtureOptions]
    ) -> AsyncStream[Json, Reply]:
        return AsyncStream(self._work(payload, fixtures))

    def _work(self, payload: Payload, fixtures: wiring.FixtureOptions) -> Work[Reply]:
        try:
            body = payload if isinstance(payload, bytes) else jsonio.encode(dict(payload))
            request = jsonio.decode(body)
            if not isinstance(request, dict):
                raise ValueError("it holds something else")
        except ValueError as error:
            raise DefinitionError(f"The payload must be a JSON object: {error}.") from None
        for message in ignored_settings(request):
            warnings.warn(message, stacklevel=4)
        session = Session(resolve(self._settings.host, self._settings.headers))
        reply = Reply(streamed=is_streamed(request))
        options = cast(wiring.ForkOptions, fixtures)

        def steps() -> Steps[None]:
            try:
                with wiring.linked(Live(self._settings, session, Memory()), options) as link:
                    yield from link.post(Post(body, reply, lambda chunks: chunks))
                    if fault := reply.fault(str(request.get("model"))):
                        raise fault
            except AgentError as error:
                error.result = Result(reply.text, reply.thinking, usage=reply.usage)
                raise

        return Work(steps(), session, lambda: reply)
