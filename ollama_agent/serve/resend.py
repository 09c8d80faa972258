"""Send an edited request to Ollama, or have it rendered. No agent takes part, so no tool runs."""

from dataclasses import replace

from .._util import jsonio
from .._util.effects import Effects
from ..agent import Agent
from ..errors import OllamaError
from ..quirks.probe import Probe, ProbeError
from ..recording.manifest import FORMAT, Entry, Manifest
from ..recording.store import Exchange, Fixture
from ..results import Json
from ..streams import AsyncStream, Work
from ..wire.host import resolve
from ..wire.http import ChatRequest, Session
from ..wire.messages import is_streamed
from ..wire.options import ignored_settings
from ..wire.reply import Reply
from . import views
from .listen import Refused


async def send(agent: Agent, fixture: Fixture, step: int, text: str) -> Json:
    """Send exactly `text` to the agent's server, and compare the reply with the recorded one."""
    recorded, request, session = fixture.step(step), _parse(text), _session(agent)

    def exchange() -> Effects[Json]:
        response = yield from session.send(ChatRequest(text.encode(), is_streamed(request)))
        reply = Reply(response.status, response.streamed)
        yield from reply.receive(response, lambda chunks: ())
        new = replace(
            recorded,
            request_body=text.encode(),
            response_body=reply.body,
            streamed=reply.streamed,
            entry=Entry(status=reply.status),
        )
        return views.comparison(_alone(fixture, recorded), _alone(fixture, new)) | {
            "response": reply.body.decode(errors="replace"),
            "warnings": list(ignored_settings(request)),
        }

    return await _finish(exchange(), session)


async def render(agent: Agent, text: str) -> Json:
    """The prompt that the server's template makes of the request in `text`."""
    request, session = _parse(text), _session(agent)
    probe = Probe(session, lambda: agent.timeout)

    def rendering() -> Effects[Json]:
        info, _ = yield from probe.basics(str(request.get("model")))
        if not info.version:
            raise ProbeError((yield from probe.ask("/api/version")).get("error", "not an Ollama"))
        if not info.can_render:
            raise ProbeError("that needs a local model, and Ollama 0.11.5 or later.")
        return {"prompt": (yield from probe.render(request))}

    return await _finish(rendering(), session)


def _parse(text: str) -> Json:
    try:
        request = jsonio.decode(text)
    except ValueError as error:
        raise Refused(400, f"The request is not JSON: {error}.") from None
    if not isinstance(request, dict):
        raise Refused(400, "The request must be a JSON object.")
    return request


def _session(agent: Agent) -> Session:
    return Session(resolve(agent.host, agent.headers), agent.timeout, agent.transport)


def _alone(fixture: Fixture, exchange: Exchange) -> Fixture:
    """One exchange as the server answered it, with no run around it."""
    entry = exchange.entry.model_copy(update={"run": None, "calls": [], "notes": []})
    manifest = Manifest(format=FORMAT, outcome="ok", exchanges=[entry])
    return Fixture(fixture.path, manifest, [replace(exchange, number=1, entry=entry)])


async def _finish(effects: Effects[Json], session: Session) -> Json:
    answer: Json = {}

    def keeping() -> Effects[None]:
        answer.update((yield from effects))

    try:
        return await AsyncStream[None, Json](Work(keeping(), session, lambda: answer)).finish()
    except OllamaError as error:
        raise Refused(502, str(error)) from None
    except ProbeError as error:
        raise Refused(502, f"The prompt cannot be rendered: {error}") from None
