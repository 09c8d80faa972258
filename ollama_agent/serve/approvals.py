"""Writes that wait for a person."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Literal

from ..results import Call, Json
from ..tools.approval import Decision, Deny
from . import reports
from .listen import Refused

APPROVAL_SECONDS = 300

Answer = Literal["approved", "denied", "expired"]
DECISIONS: dict[Answer, Decision] = {
    "approved": True,
    "denied": False,
    "expired": Deny("nobody answered in time."),
}


class Approvals:
    """The writes that wait for a person. Only the asking stream learns an id, which works once."""

    def __init__(self) -> None:
        self._waiting: dict[str, asyncio.Future[Answer]] = {}

    async def ask(self, call: Call, emit: Callable[[Json], Awaitable[None]]) -> Answer:
        """Send an `approval` event, and wait for its answer."""
        id = secrets.token_urlsafe()
        answer = self._waiting[id] = asyncio.Future[Answer]()
        try:
            await emit(reports.approval(id, call))
            async with asyncio.timeout(APPROVAL_SECONDS):
                return await answer
        except TimeoutError:
            return "expired"
        finally:
            del self._waiting[id]

    def answer(self, id: str, is_approved: bool) -> None:
        """Let the run that waits for this id go on."""
        answer = self._waiting.get(id)
        if answer is None or answer.done():
            raise Refused(404, "No write is waiting for this approval.")
        answer.set_result("approved" if is_approved else "denied")
