"""Play a fixture to code that posts with bare httpx."""

import re
from typing import TYPE_CHECKING

import httpx

from ..recording import endpoints
from ..recording.jsondiff import CALL_IDS, Rules, as_rules
from ..recording.player import Player
from ..recording.store import Location

if TYPE_CHECKING:
    from pytest_httpx import HTTPXMock


def load_fixture(httpx_mock: "HTTPXMock", fixture: Location, ignore: Rules = ()) -> None:
    """Answer the endpoints that `fixture` holds, on any host.

    A request that differs raises `ReplayMismatch`; pytest-httpx fails the test if one is missing.
    """
    player = Player(fixture, ignore=[*CALL_IDS, *endpoints.CALL_IDS, *as_rules(ignore)])

    def answer(request: httpx.Request) -> httpx.Response:
        path, sent = endpoints.endpoint_of(request.url.path) or endpoints.CHAT, request.read()
        exchange = player.take(sent, path=path)
        if failure := exchange.entry.error:
            raise httpx.ReadError(failure.message, request=request)
        body, content_type = exchange.response_for(endpoints.decode_request(path, sent))
        return httpx.Response(
            exchange.entry.status or 200, content=body, headers={"content-type": content_type}
        )

    for exchange in player.fixture.exchanges:
        if exchange.is_finished:
            url = re.compile(rf"[^?]*{exchange.entry.path}(\?.*)?$")
            httpx_mock.add_callback(answer, method="POST", url=url)
