"""Choose what a run is linked to: the server, a recording, or both."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypedDict

from ..errors import AgentError, DefinitionError, FixtureError, ReplayMismatch
from ..loop.backend import Link
from .live import Live

if TYPE_CHECKING:
    from ..recording.player import Player
    from ..recording.recorder import Recorder
    from ..recording.store import Location


class FixtureOptions(TypedDict, total=False):
    record: "Location | Recorder | None"
    replay: "Location | Player | None"


class ForkOptions(FixtureOptions, total=False):
    fork: "Location | None"
    """Replay this fixture up to step `at`, or as far as it goes, and then go on live."""
    at: int | None
    run_tools: bool
    """Run the tools of replayed steps for real."""


class Ambient(Protocol):
    """Fixtures for every agent and client in the process, as the pytest plugin sets them."""

    @property
    def recorder(self) -> "Recorder | None": ...
    @property
    def player(self) -> "Player | None": ...


ambient: Ambient | None = None


@contextmanager
def linked(live: Live, options: ForkOptions) -> Iterator[Link]:
    if unknown := options.keys() - ForkOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if "" in options.values():  # Say from an unset variable. It must not mean "go live".
        raise DefinitionError("A fixture's path is empty. Give a folder, or None.")
    with ExitStack() as stack:
        link = _wire(live, options, stack) if ambient or any(options.values()) else live
        try:
            yield link
        except BaseException as error:
            link.end(error)
            raise
        link.end(None)


def _wire(live: Live, options: ForkOptions, stack: ExitStack) -> Link:
    from ..recording.player import Forking, Player, Replaying
    from ..recording.recorder import Recorder, Recording
    from ..recording.store import load

    record, replay, fork = options.get("record"), options.get("replay"), options.get("fork")
    run_tools = options.get("run_tools", False)
    if (fork and replay) or (options.get("at") is not None and not fork):
        raise DefinitionError("Use `replay` alone, or `fork` with an optional `at`.")
    places = [Path(p).resolve() for p in (fork, replay, record) if isinstance(p, str | os.PathLike)]
    if len(set(places)) < len(places):
        raise DefinitionError("A fixture cannot be recorded over while it plays. Use a new folder.")

    link: Link = live
    if isinstance(replay, Player):
        link = Replaying(replay, live)
    elif replay:
        link = Replaying(stack.enter_context(_used_up(Player(replay, run_tools=run_tools))), live)
    elif ambient and (player := ambient.player):
        link = Replaying(player, live)
    elif fork:
        link = Forking(load(fork), options.get("at"), live, run_tools)
    if ambient and ambient.recorder and not replay:
        link = Recording(ambient.recorder, link)
    if record:
        link = Recording(
            record if isinstance(record, Recorder) else stack.enter_context(Recorder(record)), link
        )
    return link


@contextmanager
def _used_up(player: "Player") -> Iterator["Player"]:
    try:
        yield player
    except (ReplayMismatch, FixtureError):
        raise
    except AgentError:
        player.check_all_used()  # The recording went further, so it did not fail like this.
        raise
    player.check_all_used()
