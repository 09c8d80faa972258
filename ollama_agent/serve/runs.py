"""Answer an HTTP request with a run: as one JSON object, or as a stream of events."""

import asyncio
import secrets
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from .._util import jsonio
from .._util.text import printable
from ..agent import Agent, RunOptions
from ..errors import AgentError, ContextOverflow, DefinitionError, OllamaError
from ..events import Event, Request, Retry
from ..events import Response as Replied
from ..results import Call, Json, Result
from .listen import Refused, log, while_connected

APPROVAL_SECONDS = 300
_UNAVAILABLE = "The model server is not available."


class Approvals:
    """Writes that wait for a person. Only the stream that asked is told each one's id."""

    def __init__(self) -> None:
        self._waiting: dict[str, asyncio.Future[bool]] = {}

    async def ask(self, call: Call, send: Send) -> bool:
        id = secrets.token_urlsafe()
        decision = self._waiting[id] = asyncio.Future[bool]()
        try:
            # Also as text, since JavaScript would round a large integer in `call`.
            exact = printable(jsonio.encode(call.arguments).decode())
            await _emit(
                send, {"type": "approval", "id": id, "call": asdict(call), "arguments": exact}
            )
            return await asyncio.wait_for(decision, APPROVAL_SECONDS)
        except TimeoutError:
            return False
        finally:
            del self._waiting[id]

    def decide(self, id: str, is_approved: bool) -> None:
        decision = self._waiting.get(id)
        if decision is None or decision.done():
            raise Refused(404, "No write is waiting for this approval.")
        decision.set_result(is_approved)


class RunResponse(Response):
    """With `approvals`, the client is asked about writes that nothing else decides."""

    def __init__(
        self,
        agent: Agent,
        prompt: str,
        options: RunOptions,
        streamed: bool,
        allowed: Collection[str] = (),
        approvals: Approvals | None = None,
    ) -> None:
        super().__init__()
        self._agent, self._prompt, self._options = agent, prompt, options
        self._streamed, self._allowed, self._approvals = streamed, allowed, approvals

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def approve(call: Call) -> Any:
            if call.name in self._allowed:
                return True
            if self._agent.approve:
                return self._agent.approve(call)
            return self._approvals is not None and self._approvals.ask(call, send)

        agent = self._agent.replace(approve=approve)
        await while_connected(
            receive,
            self._stream(agent, send)
            if self._streamed
            else self._whole(agent, scope, receive, send),
        )

    async def _whole(self, agent: Agent, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = JSONResponse(_answer(await agent.arun(self._prompt, **self._options)))
        except AgentError as error:
            status, failure = _failure(error, agent)
            response = JSONResponse(failure, status)
        await response(scope, receive, send)

    async def _stream(self, agent: Agent, send: Send) -> None:
        try:
            events = agent.astream(self._prompt, **self._options)
        except DefinitionError as error:
            raise Refused(400, str(error)) from None
        headers = [(b"content-type", b"application/x-ndjson"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with events:
                async for event in events:
                    await _emit(send, _event(event, agent))
            await _emit(send, {"type": "done", **_answer(events.result)})
        except AgentError as error:
            status, failure = _failure(error, agent)
            await _emit(send, {"type": "error", "status": status, **failure})
        await send({"type": "http.response.body"})


async def _emit(send: Send, event: Json) -> None:
    await send(
        {
            "type": "http.response.body",
            "body": f"{jsonio.compact(event)}\n".encode(),
            "more_body": True,
        }
    )


def _event(event: Event, agent: Agent) -> Json:
    fields = asdict(event)
    del fields["run_id"]
    if isinstance(event, Request | Replied):
        is_internal = isinstance(event, Replied) and event.status != 200
        fields["body"] = "" if is_internal else event.body.decode(errors="replace")
    elif isinstance(event, Retry) and event.is_server_error:
        fields["reason"] = f"{_UNAVAILABLE} Trying again."
    kind = type(event).__name__.replace("Tool", "tool_").lower()
    return {"type": kind, **fields}


def _progress(result: Result) -> Json:
    return {
        "tool_called": any(call.status in ("ok", "failed", "unknown") for call in result.calls),
        "calls": [asdict(call) for call in result.calls],
        "history": [message for message in result.messages if message["role"] != "system"],
        "usage": asdict(result.usage),
    }


def _answer(result: Result) -> Json:
    return {"result": result.text, "response": result.text, **_progress(result)}


def _failure(error: AgentError, agent: Agent) -> tuple[int, Json]:
    """The caller learns which calls ran, but nothing of the server behind us."""
    status, message = 502, str(error)
    if isinstance(error, DefinitionError):
        status = 400
    elif isinstance(error, ContextOverflow):
        status, message = 413, "The conversation does not fit in the model's window. Send less."
    elif isinstance(error, OllamaError):
        message = (
            f"The model {agent.model} is not installed." if error.status == 404 else _UNAVAILABLE
        )
    if status != 400:
        log.warning(printable(str(error)))
    return status, {"error": message, **(_progress(error.result) if error.result.calls else {})}
