"""The routes that show, compare and resend recordings."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .._util import jsonio
from ..agent import Agent
from ..recording.fixture import Fixture
from . import bodies, views
from .guard import Policy
from .index import FixtureIndex
from .listen import Refused
from .resend import Resend
from .responses import SlowResponse


class Workbench:
    """Edited requests go to the server of `agent`."""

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
        return SlowResponse((await self._edited(request)).send)

    async def prompt(self, request: Request) -> Response:
        """Render an edited request."""
        return SlowResponse((await self._edited(request)).render)

    async def _edited(self, request: Request) -> Resend:
        if not self._policy.is_from_this_machine(request):
            raise Refused(403, "Edited requests can be sent only on a loopback address.")
        body = await bodies.EditedRequest.of(request, jsonio.MAX_BYTES)
        fixture = await run_in_threadpool(self._index.load, body.name)
        return Resend(self._agent, fixture.step(body.step), body.request.encode())

    def _named(self, request: Request, parameter: str = "name") -> Fixture:
        return self._index.load(request.query_params.get(parameter, ""))
