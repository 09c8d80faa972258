"""Send an edited request to Ollama, or have it rendered. No agent takes part, so no tool runs."""

from .._util.effects import Effects
from ..quirks.probe import Probe
from ..recording import endpoints, lone
from ..recording.fixture import Bodies, Step
from ..recording.manifest import Entry
from ..results import Json
from ..wire.http import HttpRequest, Server, exchange
from ..wire.messages import ignored_settings
from . import views


def send(server: Server, old: Step, body: bytes, payload: Json) -> Effects[Json]:
    """Send exactly `body` in place of a step's request, and compare the two replies."""
    path = old.entry.path
    streamed = endpoints.is_streamed(path, payload)
    reply = yield from exchange(
        server, HttpRequest(body, str(payload.get("model")), streamed, path)
    )
    # Each is compared as the server answered it, with no run around it.
    entry = old.entry.model_copy(update={"run": None, "reading": None, "calls": [], "notes": []})
    before = lone.of_step(entry, Bodies(old.request_body, old.response_body, old.streamed))
    after = lone.of_step(Entry(path=path, status=reply.status), Bodies(body, reply.body, streamed))
    return views.comparison(before, after) | {
        "response": reply.body.decode(errors="replace"),
        "warnings": ignored_settings(payload) if old.is_chat else [],
    }


def render(server: Server, old: Step, payload: Json) -> Effects[Json]:
    """Return the prompt that the model's template makes of an edited request."""
    probe, request = Probe(server), endpoints.as_chat_request(old.entry.path, payload)
    yield from probe.check_can_render(str(request.get("model")))
    return {"prompt": (yield from probe.render(request)), "is_converted": not old.is_chat}
