"""Test agents with no model: from a script, or from a fixture."""

import re
from typing import TYPE_CHECKING

import httpx

from ..formats import endpoints
from ..recording.player import Player
from ..recording.rules import Rules
from ..recording.store import Location
from ..recording.substitute import Substitutes
from .script import (
    ScriptedModel,
    ScriptedReply,
    ScriptError,
    call,
    embeddings,
    error,
    reply,
    scripted,
)

if TYPE_CHECKING:
    from pytest_httpx import HTTPXMock

__all__ = [
    "ScriptError",
    "ScriptedModel",
    "ScriptedReply",
    "call",
    "embeddings",
    "error",
    "load_fixture",
    "reply",
    "scripted",
]


def load_fixture(
    httpx_mock: "HTTPXMock",
    fixture: Location,
    ignore: Rules = (),
    substitute: Substitutes | None = None,
) -> None:
    """Answer the endpoints that `fixture` holds, on any host.

    A request that differs raises `ReplayMismatch`; pytest-httpx fails the test if one is missing.
    """
    player = Player(fixture, ignore=ignore, substitute=substitute)

    def answer(request: httpx.Request) -> httpx.Response:
        path = endpoints.endpoint_of(request.url.path) or endpoints.CHAT
        sent = request.read()
        status, body, content_type, failure = player.play(player.take(sent, "proxy", path), sent)
        if failure:
            raise httpx.ReadError(failure.message, request=request)
        return httpx.Response(status or 200, content=body, headers={"content-type": content_type})

    for step in player.fixture.steps:
        if step.is_finished:
            url = re.compile(rf"[^?]*{step.entry.path}(\?.*)?$")
            httpx_mock.add_callback(answer, method="POST", url=url)
