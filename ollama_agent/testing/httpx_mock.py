"""Play a fixture to code that posts with bare httpx."""

import re
from typing import TYPE_CHECKING

import httpx

from .._util import jsonio
from ..recording.jsondiff import CALL_IDS, Rules, as_rules
from ..recording.player import Player
from ..recording.store import Location

if TYPE_CHECKING:
    from pytest_httpx import HTTPXMock


def load_fixture(httpx_mock: "HTTPXMock", fixture: Location, ignore: Rules = ()) -> None:
    """Answer `/api/chat` on any host from `fixture`.

    A request that differs raises `ReplayMismatch`; pytest-httpx fails the test if one is missing.
    """
    player = Player(fixture, ignore=[*CALL_IDS, *as_rules(ignore)])

    def answer(request: httpx.Request) -> httpx.Response:
        exchange = player.take(request.content)
        if broke := exchange.entry.error:
            raise httpx.ReadError(broke.message, request=request)
        body, content_type = exchange.response_for(jsonio.decode(request.content))
        return httpx.Response(
            exchange.entry.status or 200, content=body, headers={"content-type": content_type}
        )

    for exchange in player.fixture.exchanges:
        if exchange.is_finished:
            httpx_mock.add_callback(answer, method="POST", url=re.compile(r".*/api/chat$"))
