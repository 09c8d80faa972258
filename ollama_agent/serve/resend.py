"""Send an edited request to Ollama, or have it rendered. No agent takes part, so no tool runs."""

from dataclasses import replace

from .._util.effects import Effects
from ..agent import Agent
from ..errors import OllamaError
from ..quirks.probe import Probe, ProbeError
from ..recording import endpoints
from ..recording.manifest import FORMAT, Entry, Manifest
from ..recording.store import Exchange, Fixture
from ..results import Json
from ..streams import AsyncStream, Work
from ..wire.host import resolve
from ..wire.http import Session
from ..wire.options import ignored_settings
from . import views
from .listen import Refused


class Resend:
    """`body` in place of a recorded step's request, for the server that `agent` uses."""

    def __init__(self, agent: Agent, fixture: Fixture, step: int, body: bytes) -> None:
        self._fixture, self._recorded, self._body = fixture, fixture.step(step), body
        self._path = self._recorded.entry.path
        self._session = Session(resolve(agent.host, agent.headers), agent.timeout, agent.transport)
        if endpoints.request_suffix(self._path) != "json":
            raise Refused(400, "This request is a file upload, which cannot be edited as text.")
        try:
            self._payload = endpoints.decode_request(self._path, body)
        except ValueError as error:
            raise Refused(400, f"The request is not a JSON object: {error}.") from None

    async def send(self) -> Json:
        """Send exactly these bytes, and compare the reply with the recorded one."""
        return await self._finish(self._sending())

    async def render(self) -> Json:
        """The prompt that the model's template makes of the request."""
        return await self._finish(self._rendering())

    def _sending(self) -> Effects[Json]:
        session, streamed = self._session, endpoints.is_streamed(self._path, self._payload)
        response = yield from session.open(self._path, self._body, session.timeout, streamed)
        body = bytearray()
        while part := (yield from response.read()):
            body += part
        entry = Entry(path=self._path, status=response.status)
        new = Exchange(1, self._body, bytes(body), streamed, entry)
        return views.comparison(self._alone(self._recorded), self._alone(new)) | {
            "response": body.decode(errors="replace"),
            "warnings": ignored_settings(self._payload) if new.is_chat else [],
        }

    def _rendering(self) -> Effects[Json]:
        probe = Probe(self._session, lambda: self._session.timeout)
        request = endpoints.as_chat_request(self._path, self._payload)
        if error := (yield from probe.ask("/api/version")).get("error"):
            raise OllamaError(error)
        info, _ = yield from probe.basics(str(request.get("model")))
        if not info.can_render:
            raise ProbeError("that needs a local model, and Ollama 0.11.5 or later.")
        prompt = yield from probe.render(request)
        return {"prompt": prompt, "is_converted": not self._recorded.is_chat}

    def _alone(self, exchange: Exchange) -> Fixture:
        """One exchange as the server answered it, with no run around it."""
        entry = exchange.entry.model_copy(update={"run": None, "calls": [], "notes": []})
        manifest = Manifest(format=FORMAT, outcome="ok", exchanges=[entry])
        return Fixture(self._fixture.path, manifest, [replace(exchange, number=1, entry=entry)])

    async def _finish(self, effects: Effects[Json]) -> Json:
        answer: Json = {}

        def keeping() -> Effects[None]:
            answer.update((yield from effects))

        work = Work(keeping(), self._session, lambda: answer)
        try:
            return await AsyncStream[None, Json](work).finish()
        except OllamaError as error:
            raise Refused(502, str(error)) from None
        except ProbeError as error:
            raise Refused(502, f"The prompt cannot be rendered: {error}") from None
