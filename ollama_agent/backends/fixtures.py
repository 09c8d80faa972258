"""Open the fixtures that a run names, and close them when it ends."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from .._util.effects import Effects, blocking
from ..errors import AgentError, DefinitionError, FixtureError, ReplayMismatch
from ..loop.backend import Backend
from ..recording.attempts import manifest_at
from ..recording.player import Player, check_run_tools
from ..recording.recorder import Recorder
from ..recording.store import Fixture, Location, load
from .fork import ForkBackend
from .live import LiveBackend
from .options import ForkOptions, Scope
from .record import RecordingBackend
from .replay import ReplayBackend


def with_fixtures(
    live: LiveBackend,
    options: ForkOptions,
    scope: Scope | None,
    work: Callable[[Backend], Effects[None]],
    pause_id: str,
) -> Effects[None]:
    record, replay = options.get("record"), options.get("replay")
    _check(options)
    backend = _source(live, options, scope)
    if replay and not isinstance(replay, Player) and isinstance(backend, ReplayBackend):
        work = functools.partial(_using_it_up, backend, work)
    for recorder in (scope.recorder if scope and not replay else None, record):
        if isinstance(recorder, Recorder):
            work = functools.partial(_recording, recorder, work)
    if not record or isinstance(record, Recorder):
        return (yield from work(backend))

    own = Recorder(record, after=_paused_in(record, pause_id))
    try:
        yield from _recording(own, work, backend)
    except BaseException as error:
        end = functools.partial(own.__exit__, type(error), error, None)
        if isinstance(error, AgentError):
            yield from blocking(end)
        else:  # After an interruption nothing can wait, and nothing has to be synced.
            end()
        raise
    yield from blocking(own.close)


def _check(options: ForkOptions) -> None:
    record, replay, fork = options.get("record"), options.get("replay"), options.get("fork")
    if (fork and replay) or (options.get("at") is not None and not fork):
        raise DefinitionError("Use `replay` alone, or `fork` with an optional `at`.")
    if (run_tools := options.get("run_tools")) is not None:
        check_run_tools(run_tools)
    places = [Path(p).resolve() for p in (fork, replay, record) if isinstance(p, str | os.PathLike)]
    if len(set(places)) < len(places):
        raise DefinitionError("A fixture cannot be recorded over while it plays. Use a new folder.")


def _source(live: LiveBackend, options: ForkOptions, scope: Scope | None) -> Backend:
    replay, fork, run_tools = options.get("replay"), options.get("fork"), options.get("run_tools")
    if replay:
        player = replay if isinstance(replay, Player) else Player(replay)
        return ReplayBackend(player, live, run_tools)
    if scope and (shared := scope.player):
        return ReplayBackend(shared, live, run_tools)
    return ForkBackend(load(fork), options.get("at"), live, run_tools or False) if fork else live


def _paused_in(path: Location, pause_id: str) -> Fixture | None:
    """The fixture at `path` if it holds this pause, so that the resumed run is added to it."""
    manifest = manifest_at(Path(path)) if pause_id else None
    return load(path) if manifest and any(run.paused == pause_id for run in manifest.runs) else None


def _recording(
    recorder: Recorder, work: Callable[[Backend], Effects[None]], inner: Backend
) -> Effects[None]:
    backend = RecordingBackend(recorder, inner)
    try:
        yield from work(backend)
    except BaseException as error:
        backend.finish(error)
        raise
    backend.finish(None)


def _using_it_up(
    replay: ReplayBackend, work: Callable[[Backend], Effects[None]], backend: Backend
) -> Effects[None]:
    try:
        yield from work(backend)
    except (ReplayMismatch, FixtureError):
        raise
    except AgentError:
        replay.check_all_used()  # The recording went further, so it did not fail like this.
        raise
    replay.check_all_used()
