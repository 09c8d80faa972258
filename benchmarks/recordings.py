"""Record each case once, and score it from its fixture ever after."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ollama_agent import FixtureError, Player, Recorder, ReplayMismatch

T = TypeVar("T")

OPTIONS = {"temperature": 0, "num_predict": 400}


def replay_or_record(path: Path, attempt: Callable[..., T]) -> T:
    """A case goes live only if it has no whole recording of the requests that it sends today."""
    with suppress(FixtureError, ReplayMismatch):
        player = Player(path)
        if player.fixture.outcome == "ok":
            return attempt(replay=player)
    with Recorder(path) as recorder:
        outcome = attempt(record=recorder)
        recorder.close("ok")
    return outcome
