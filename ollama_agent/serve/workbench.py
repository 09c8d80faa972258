"""The routes that show, compare and resend recordings."""

from collections.abc import Callable
from contextlib import aclosing

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .._util import jsonio
from .._util.effects import Effects, acomplete
from ..agent import Agent
from ..errors import OllamaError
from ..recording import endpoints
from ..recording.fixture import Fixture, Step
from ..results import Json
from ..wire.http import Server
from . import bodies, resend, views
from .guard import Policy
from .index import FixtureIndex
from .listen import Refused, while_connected


class Workbench:
    """Shows and compares recordings, and sends edited requests to the server of `agent`."""

    def __init__(self, index: FixtureIndex, agent: Agent, policy: Policy) -> None:
        self._index = index
        self._agent = agent
        self._policy = policy

    def listing(self, request: Request) -> Response:
        """List all that there is to open."""
        return JSONResponse(self._index.listing())

    def fixture(self, request: Request) -> Response:
        """Give one fixture's steps."""
        return JSONResponse(views.run(self._named(request)))

    def exchange(self, request: Request) -> Response:
        """Give one step's bodies, which are too large to send with every step."""
        step = self._named(request).step(request.path_params["step"])
        sides = {"request": step.request_body, "response": step.response_body}
        return JSONResponse({side: body.decode(errors="replace") for side, body in sides.items()})

    def diff(self, request: Request) -> Response:
        """Give two fixtures and their differences."""
        return JSONResponse(views.comparison(self._named(request, "a"), self._named(request, "b")))

    def evaluation(self, request: Request) -> Response:
        """Give one evaluation's scores and trials."""
        return JSONResponse(self._index.evaluation(request.query_params.get("name", "")))

    async def send(self, request: Request) -> Response:
        """Send an edited request, and compare its reply with the recorded one."""
        step, body, payload = await self._edited(request)
        return await self._ask_ollama(request, lambda to: resend.send(to, step, body, payload))

    async def prompt(self, request: Request) -> Response:
        """Render an edited request."""
        step, _, payload = await self._edited(request)
        return await self._ask_ollama(request, lambda to: resend.render(to, step, payload))

    async def _edited(self, request: Request) -> tuple[Step, bytes, Json]:
        """Return the recorded step, and the request in its place as bytes and as fields."""
        if not self._policy.is_from_this_machine(request):
            raise Refused(403, "Edited requests can be sent only on a loopback address.")
        edited = await bodies.EditedRequest.of(request, jsonio.MAX_BYTES)
        step = (await run_in_threadpool(self._index.load, edited.name)).step(edited.step)
        if endpoints.request_suffix(step.entry.path) != "json":
            raise Refused(400, "This request is a file upload, which cannot be edited as text.")
        try:
            body = edited.request.encode()
            return step, body, endpoints.decode_request(step.entry.path, body)
        except ValueError as error:
            raise Refused(400, f"The request is not a JSON object: {error}.") from None

    async def _ask_ollama(
        self, request: Request, work: Callable[[Server], Effects[Json]]
    ) -> Response:
        """Answer with what `work` returns. It stops if the caller goes away."""
        agent = self._agent
        server = Server(agent.host, agent.headers, agent.timeout, agent.transport)
        try:
            async with aclosing(server):
                return JSONResponse(await while_connected(request.receive, acomplete(work(server))))
        except OllamaError as error:
            raise Refused(502, str(error)) from None

    def _named(self, request: Request, parameter: str = "name") -> Fixture:
        return self._index.load(request.query_params.get(parameter, ""))
