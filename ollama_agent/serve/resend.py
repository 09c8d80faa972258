"""Send an edited request to Ollama, or have it rendered. No agent takes part, so no tool runs."""

from contextlib import aclosing

from .._util.effects import Effects, acomplete
from ..agent import Agent
from ..errors import OllamaError
from ..quirks.probe import Probe
from ..recording import endpoints, lone
from ..recording.fixture import Bodies, Step
from ..recording.manifest import Entry
from ..results import Json
from ..wire.http import HttpRequest, Server, exchange
from ..wire.options import ignored_settings
from . import views
from .listen import Refused


class Resend:
    """`body` in place of a recorded step's request, for the server that `agent` uses."""

    def __init__(self, agent: Agent, recorded: Step, body: bytes) -> None:
        self._recorded, self._path, self._body = recorded, recorded.entry.path, body
        self._server = Server(agent.host, agent.headers, agent.timeout, agent.transport)
        if endpoints.request_suffix(self._path) != "json":
            raise Refused(400, "This request is a file upload, which cannot be edited as text.")
        try:
            self._payload = endpoints.decode_request(self._path, body)
        except ValueError as error:
            raise Refused(400, f"The request is not a JSON object: {error}.") from None

    async def send(self) -> Json:
        """Send exactly these bytes, and compare the reply with the recorded one."""
        return await self._complete(self._sending())

    async def render(self) -> Json:
        """Return the prompt that the model's template makes of the request."""
        return await self._complete(self._rendering())

    def _sending(self) -> Effects[Json]:
        old, streamed = self._recorded, endpoints.is_streamed(self._path, self._payload)
        request = HttpRequest(self._body, str(self._payload.get("model")), streamed, self._path)
        reply = yield from exchange(self._server, request)
        # Each is compared as the server answered it, with no run around it.
        entry = old.entry.model_copy(
            update={"run": None, "reading": None, "calls": [], "notes": []}
        )
        before = lone.of_step(entry, Bodies(old.request_body, old.response_body, old.streamed))
        entry = Entry(path=self._path, status=reply.status)
        after = lone.of_step(entry, Bodies(self._body, reply.body, streamed))
        return views.comparison(before, after) | {
            "response": reply.body.decode(errors="replace"),
            "warnings": ignored_settings(self._payload) if old.is_chat else [],
        }

    def _rendering(self) -> Effects[Json]:
        probe, request = Probe(self._server), endpoints.as_chat_request(self._path, self._payload)
        yield from probe.check_can_render(str(request.get("model")))
        prompt = yield from probe.render(request)
        return {"prompt": prompt, "is_converted": not self._recorded.is_chat}

    async def _complete(self, effects: Effects[Json]) -> Json:
        try:
            async with aclosing(self._server):
                return await acomplete(effects)
        except OllamaError as error:
            raise Refused(502, str(error)) from None
