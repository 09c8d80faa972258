"""Post a hand-built payload as it is."""

from collections.abc import Mapping
from typing import Any, Unpack

from . import backends, findings
from ._util import jsonio
from ._util.effects import Effects
from ._util.text import plural
from .backends import FixtureOptions
from .backends.nesting import RunScope
from .errors import AgentError, DefinitionError, IncompleteReply
from .results import Json, Result
from .streams import AsyncStream, Stream, Work
from .wire.http import SILENCE_SECONDS, HttpRequest, Sender, Server, Transport, exchange
from .wire.messages import is_streamed
from .wire.reply import Reply

Payload = Mapping[str, Any] | bytes


class Client:
    """Sends payloads as they are. One call is one request: nothing is added, reordered or retried.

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

    def embed(self, payload: Payload, **fixtures: Unpack[FixtureOptions]) -> Json:
        """Post to `/api/embed`, and return the reply. `embeddings` has a vector for each input."""
        return (
            Stream[Json, Reply](self._work("embed", payload, fixtures, is_embed=True)).finish().last
        )

    async def aembed(self, payload: Payload, **fixtures: Unpack[FixtureOptions]) -> Json:
        """`embed` for async code."""
        work = self._work("aembed", payload, fixtures, is_embed=True)
        reply = await AsyncStream[Json, Reply](work).finish()
        return reply.last

    def _work(
        self, method: str, payload: Payload, fixtures: FixtureOptions, is_embed: bool = False
    ) -> Work[Reply]:
        backends.check_keywords(f"Client.{method}", fixtures, FixtureOptions)
        try:
            body = payload if isinstance(payload, bytes) else jsonio.encode(dict(payload))
            fields = jsonio.decode(body)
            if not isinstance(fields, dict):
                raise ValueError("it holds something else")
        except ValueError as error:
            raise DefinitionError(f"The payload must be a JSON object: {error}.") from None
        request = HttpRequest(body, str(fields.get("model")), is_streamed(fields), relay=list)
        if is_embed:
            request = request._replace(streamed=False, path="/api/embed")
        mistakes = findings.of_request(findings.Exchange(request.path, fields))
        findings.warn_of(mistakes, stacklevel=3)
        server = Server(
            backends.host(self._host),
            self._headers,
            self._timeout,
            backends.transport(self._transport),
        )
        reply = Reply(streamed=request.streamed)
        scope = RunScope.of_request(server.host.secrets)

        def post(sender: Sender) -> Effects[None]:
            try:
                yield from exchange(sender, request, scope.secrets, reply)
                fault = _embed_fault(fields, reply) if is_embed else reply.fault(request.model)
                if fault:
                    causes = [each.text for each in mistakes if each.is_refused]
                    fault.args = ("\n".join([str(fault), *causes]), *fault.args[1:])
                    raise fault
                answered = findings.Exchange(request.path, fields, reply)
                findings.warn_of(findings.of_reply(answered), stacklevel=1)
            except AgentError as error:
                error.result = Result(reply.text, reply.thinking, usage=reply.usage)
                raise
            finally:
                if scope.outer:
                    scope.outer.usages.append(reply.usage)

        return Work(backends.with_sender(server, scope, fixtures, post), server, lambda: reply)


def _embed_fault(request: Json, reply: Reply) -> AgentError | None:
    """Return the server's refusal, or an error if there is not one vector for each input."""
    given = request.get("input") or []
    vectors = reply.last.get("embeddings")
    count = len(given) if isinstance(given, list) else 1
    if refusal := reply.refusal(str(request.get("model"))):
        return refusal
    if isinstance(vectors, list) and len(vectors) == count and all(vectors):
        return None
    return IncompleteReply(
        f"The reply lacks a vector for each of {plural(count, 'input')}. "
        "Check that the model is one for embeddings."
    )
