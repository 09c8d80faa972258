"""The routes that list, show, compare and resend recordings. They run no agent, and so no tool."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from .. import examples, findings
from .._util import jsonio
from .._util.asgi import JsonResponse, Refused, while_connected
from .._util.effects import Effects, acomplete
from ..agent import Agent
from ..diffing import standalone
from ..errors import AgentError, FixtureError, OllamaError
from ..evals.report import EVALUATION, load_evaluation
from ..findings.prompt import of_prompt
from ..formats import endpoints
from ..quirks.probe import Probe
from ..recording.fixture import Bodies, Fixture, Step
from ..recording.folder import is_recording
from ..recording.manifest import Entry
from ..recording.store import has_steps, load, walk
from ..results import Json
from ..wire.http import HttpRequest, Server, exchange
from . import reports
from .guard import EditedRequest, Policy


class Workbench:
    """Shows the recordings under `folder`, and sends edited requests to the server of `agent`.

    Callers choose a name from the listing, so their text is never a path.
    """

    def __init__(self, folder: Path | None, agent: Agent, policy: Policy) -> None:
        self._folder = folder and folder.resolve()
        self._agent = agent
        self._policy = policy
        self._fixtures = _Folders(lambda path: reports.run_summary(load(path)))
        self._evaluations = _Folders(lambda path: reports.evaluation_summary(load_evaluation(path)))
        self._lock = threading.Lock()

    def listing(self, request: Request) -> Response:
        """Summarise each, the user's own first. Only those that changed are read again."""
        with self._lock:
            self._scan()
            fixtures = self._fixtures.summaries()
            evaluations = self._evaluations.summaries()
        failed = self._failed_cases(evaluations)
        fixtures = [each | failed.get(each["name"], {}) for each in fixtures]
        evaluations = [each | {"failures": None} for each in evaluations]
        return JsonResponse({"fixtures": fixtures, "evaluations": evaluations})

    def fixture(self, request: Request) -> Response:
        """Give one fixture's steps, and why it fails its case if it is an evaluation's."""
        view = reports.run(self._named(request))
        with self._lock:
            failed = self._failed_cases(self._evaluations.summaries())
        return JsonResponse(view | failed.get(request.query_params["name"], {}))

    def _failed_cases(self, evaluations: list[Json]) -> dict[str, Json]:
        """Return, by the names of their fixtures, the cases that have failed."""
        return {
            f"{each['name']}/{path}": {"failed_in": each["name"], "failure": failure}
            for each in evaluations
            for path, failure in each.get("failures", {}).items()
        }

    def exchange(self, request: Request) -> Response:
        """Give one step's bodies, which are too large to send with every step."""
        step = self._named(request).step(request.path_params["step"])
        sides = {"request": step.request_body, "response": step.response_body}
        return JsonResponse({side: body.decode(errors="replace") for side, body in sides.items()})

    def diff(self, request: Request) -> Response:
        """Give two fixtures and their differences."""
        return JsonResponse(
            reports.comparison(self._named(request, "a"), self._named(request, "b"))
        )

    def evaluation(self, request: Request) -> Response:
        """Give one evaluation, in which fixtures have the names that the listing gives them."""
        self._scan()
        folder = self._evaluations.path(request.query_params.get("name", ""))
        names = {path: name for name, path in self._fixtures.paths.items()}
        scores = reports.evaluation(
            load_evaluation(folder), lambda path: names.get(Path(os.path.normpath(folder / path)))
        )
        return JsonResponse(scores)

    async def send(self, request: Request) -> Response:
        """Send an edited request, and compare its reply with the recorded one."""
        step, body, payload = await self._edited(request)
        return await self._ask_ollama(request, lambda to: _send_edited(to, step, body, payload))

    async def prompt(self, request: Request) -> Response:
        """Render an edited request."""
        step, _, payload = await self._edited(request)
        if not (isinstance(model := payload.get("model"), str) and model):
            raise Refused(
                400, 'The request has no "model", whose template makes the prompt. Add one.'
            )
        return await self._ask_ollama(request, lambda to: _render_edited(to, step, payload))

    async def _edited(self, request: Request) -> tuple[Step, bytes, Json]:
        """Return the recorded step, and the request in its place as bytes and as fields."""
        if not self._policy.is_from_this_machine(request):
            raise Refused(403, "Edited requests can be sent only on a loopback address.")
        edited = await EditedRequest.of(request, jsonio.MAX_BYTES)
        step = (await run_in_threadpool(self._load, edited.name)).step(edited.step)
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
                return JsonResponse(await while_connected(request.receive, acomplete(work(server))))
        except AgentError as error:
            raise Refused(502, str(error)) from None

    def _named(self, request: Request, parameter: str = "name") -> Fixture:
        return self._load(request.query_params.get(parameter, ""))

    def _load(self, name: str) -> Fixture:
        if name not in self._fixtures.paths:
            self._scan()
        return load(self._fixtures.path(name))

    def _scan(self) -> None:
        found = list(self._walk())
        own = {name: path for name, path, files in found if has_steps(files)}
        shipped = {f"examples/{name}": examples.FIXTURES / name for name in examples.RECORDINGS}
        self._fixtures.paths = own | shipped
        self._evaluations.paths = {name: path for name, path, files in found if EVALUATION in files}

    def _walk(self) -> Iterator[tuple[str, Path, list[str]]]:
        if not self._folder:
            return
        for root in (self._folder, *_baseline_of(self._folder)):
            for folder, files in walk(root, to_browse=True):
                name = f"./{Path(os.path.relpath(folder, self._folder.parent)).as_posix()}"
                yield name.encode(errors="backslashreplace").decode(), folder, files


def _send_edited(server: Server, old: Step, body: bytes, payload: Json) -> Effects[Json]:
    """Send exactly `body` in place of a step's request, and compare the two replies."""
    path = old.entry.path
    streamed = endpoints.is_streamed(path, payload)
    reply = yield from exchange(
        server, HttpRequest(body, str(payload.get("model")), streamed, path), server.host.secrets
    )
    # Each is compared as the server answered it, with no run around it.
    entry = Entry(path=path, status=old.entry.status, error=old.entry.error)
    before = standalone.of_step(entry, Bodies(old.request_body, old.response_body, old.streamed))
    after = standalone.of_step(
        Entry(path=path, status=reply.status), Bodies(body, reply.body, streamed)
    )
    return reports.edited(before, after) | {"response": reply.body.decode(errors="replace")}


def _render_edited(server: Server, old: Step, payload: Json) -> Effects[Json]:
    """Return the prompt that the model's template makes of an edited request, and its findings."""
    edited = findings.Exchange(old.entry.path, payload, is_ours=old.part is not None)
    try:
        prompt, in_prompt = yield from of_prompt(Probe(server), edited)
    except OllamaError as error:
        causes = (finding.text for finding in findings.of_request(edited))
        raise OllamaError("\n".join([str(error), *causes])) from None
    found = findings.Seen().new([*findings.of_request(edited), *in_prompt])
    return {
        "prompt": prompt,
        "is_converted": not old.is_chat,
        "findings": [finding.as_json() for finding in found],
    }


class _Folders:
    """Folders of one kind, by name."""

    def __init__(self, summarise: Callable[[Path], Json]) -> None:
        self.paths: dict[str, Path] = {}
        self._summarise = summarise
        self._summaries: dict[str, Json] = {}

    def path(self, name: str) -> Path:
        if (path := self.paths.get(name)) is None:
            raise Refused(404, "Nothing has this name. Choose one from the list.")
        return path

    def summaries(self) -> list[Json]:
        self._summaries = {name: self._summary(name, path) for name, path in self.paths.items()}
        return list(self._summaries.values())

    def _summary(self, name: str, path: Path) -> Json:
        version = _version(path)
        known = self._summaries.get(name)
        if known and known["version"] == version:
            return known
        try:
            fields = self._summarise(path)
        except FixtureError:
            fields = {"outcome": "damaged", "about": ""}
        return {"name": name, "is_own": name.startswith("./"), "version": version} | fields


def _baseline_of(folder: Path) -> list[Path]:
    """Return the evaluation that the one in `folder` was compared with, to serve it too."""
    with suppress(FixtureError, OSError, ValueError):
        if baseline := load_evaluation(folder).baseline:
            path = Path(os.path.normpath(folder / baseline))
            return [path] if (path / EVALUATION).is_file() else []
    return []


def _version(folder: Path) -> str:
    """Return a text that changes whenever a file in the folder does, or its recording is killed."""
    with suppress(OSError), os.scandir(folder) as files:
        stamps = frozenset((f.name, f.stat().st_mtime_ns, f.stat().st_size) for f in files)
        return str(hash((stamps, is_recording(folder))))
    return ""
