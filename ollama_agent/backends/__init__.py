"""Choose where a run or a request gets its replies: from the server, a fixture, or both.

The code for fixtures loads only when one is used, so that other programs start faster.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import TypedDict

from .._util.effects import Effects
from ..errors import DefinitionError, FixtureError, ReplayMismatch
from ..wire.host import resolve
from ..wire.http import Sender, Transport
from .nesting import Replay, RunScope

if TYPE_CHECKING:
    from .._util.secrets import Secrets
    from ..loop.backend import Backend, Job
    from ..recording.player import Player
    from ..recording.recorder import Recorder
    from .live import LiveBackend


class FixtureOptions(TypedDict, total=False):
    """The keywords of every method that sends a request."""

    record: "str | os.PathLike[str] | Recorder | None"
    """Write a fixture."""
    replay: "str | os.PathLike[str] | Player | None"
    """Play a fixture in place of the server."""


class ForkOptions(FixtureOptions, total=False):
    """The keywords with which a run goes on from a fixture."""

    fork: str | os.PathLike[str] | None
    """Replay this fixture up to step `at`, or as far as it goes, and then go on live."""
    at: int | None
    """The last step that a fork replays."""


class Scope:
    """What a test puts in place for every agent and client in the process."""

    def __init__(self, transport: Transport | None = None) -> None:
        self.transport = transport
        self.is_tearing_down = False
        """The test is over, so a replay need not repeat what is sent now."""
        self.is_updating = False
        """It replays and records at once, and goes live where the replay differs."""
        self.real_hosts: dict[str, str] = {}
        """By the URL of the test's own proxy, the server that this stands for."""

    def recorder(self) -> "Recorder | None":
        """Return the recording that the test makes, if it makes one."""
        return None

    def player(self, secrets: "Secrets | None" = None) -> "Player | None":
        """Return the fixture that the test plays, if it plays one."""
        return None


active_scope: Scope | None = None


def transport(own: Transport | None) -> Transport | None:
    """Return the transport that a test has put in place, or else `own`."""
    if active_scope and active_scope.transport:
        return active_scope.transport
    return own


def host(own: str | None) -> str | None:
    """Return `own`, unless it leads to a test's proxy, which would record a request once more."""
    if active_scope and active_scope.real_hosts:
        return active_scope.real_hosts.get(resolve(own).url, own)
    return own


def check_keywords(method: str, given: Mapping[str, object], allowed: type) -> None:
    """Raise `TypeError`, as Python would, for a keyword that the `TypedDict` does not list."""
    if unknown := given.keys() - allowed.__annotations__.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")


def with_sender(
    server: Sender, run: RunScope, options: FixtureOptions, job: "Job[Sender]"
) -> Effects[None]:
    """Do a client's `job` with the server, or with the fixtures that its options or a test name."""
    fixtures = _Fixtures(run, options)
    sender = server
    if fixtures.replay:
        from .replay import replaying_request

        sender, job = replaying_request(server, run, fixtures.replay, fixtures.is_by_path, job)
    for target in fixtures.to_record():
        from .record import recording_request

        job = partial(recording_request, target, run, fixtures.test.is_tearing_down, job)
    yield from fixtures.reporting_errors(job(sender))


def with_backend(
    live: "LiveBackend", options: Mapping[str, Any], job: "Job[Backend]"
) -> Effects[None]:
    """Return an agent's `job`, done live or with the fixtures that its options or a test name."""
    fixtures = _Fixtures(live.scope, options)
    backend: Backend = live
    if fixtures.replay:
        from .replay import replaying_run

        backend, job = replaying_run(live, fixtures.replay, fixtures.is_by_path, job)
    elif fork := options.get("fork"):
        from .replay import ForkBackend

        backend = ForkBackend.at(fork, options.get("at"), live, options.get("run_tools"))
    for target in fixtures.to_record():
        from .record import recording_run

        job = partial(recording_run, target, live, fixtures.test.is_tearing_down, job)
    return fixtures.reporting_errors(job(backend))


class _Fixtures:
    """The fixtures of one run or request: its own, a test's, and those of the run around it."""

    def __init__(self, run: RunScope, options: Mapping[str, Any]) -> None:
        _check(options)
        self._run = run
        self._own_source = options.get("replay")
        self._own_target = options.get("record")
        self._call = run.outer if run.outer and not run.outer.has_ended else None
        self.test = Scope()
        # Inside a call, a test's fixture comes through the outer run, unless that has its own.
        if active_scope and not self._own_source and not self._call:
            self.test = active_scope
        source = self._own_source or self.test.player(run.secrets)
        outer = run.parent.replay if run.parent else None
        self._is_shared = outer is not None and (not source or source is outer.player)
        self.replay = outer if self._is_shared else None
        self.is_by_path = False
        """Nobody else has the player, so this run must use all of the fixture."""
        if source and not self._is_shared:
            from ..recording.player import Player

            player = source if isinstance(source, Player) else Player(source, secrets=run.secrets)
            self.is_by_path = player is not source
            self.replay = Replay(player, options.get("run_tools"), self.test.is_updating)

    def to_record(self) -> "list[str | os.PathLike[str] | Recorder]":
        """Return each place to record to, once."""
        outer = self._run.outer.run.recorders if self._run.outer else {}
        targets = dict.fromkeys([self.test.recorder(), *outer, self._own_target])
        return [target for target in targets if target]

    def reporting_errors(self, effects: Effects[None]) -> Effects[None]:
        """Let a fault in an outer run's fixture end that run, even if its tool catches it."""
        try:
            yield from effects
        except (ReplayMismatch, FixtureError) as error:
            has_own_fixture = self._own_source or self._own_target
            if self._call and (self._is_shared or not has_own_fixture):
                self._call.error = error
            elif self._run.held_by and self._is_shared:
                self._run.held_by.error = error
            raise


def _check(options: Mapping[str, Any]) -> None:
    replay = options.get("replay")
    fork = options.get("fork")
    places = [options.get("record"), replay, fork]
    if (run_tools := options.get("run_tools")) is not None:
        from ..recording.player import check_run_tools

        check_run_tools(run_tools)
    if "" in places:  # Say from an unset variable. It must not mean "go live".
        raise DefinitionError("A fixture's path is empty. Give a folder, or None.")
    if (fork and replay) or (options.get("at") is not None and not fork):
        raise DefinitionError("Use `replay` alone, or `fork` with an optional `at`.")
    paths = [Path(place).resolve() for place in places if isinstance(place, str | os.PathLike)]
    if len(set(paths)) < len(paths):
        raise DefinitionError("A fixture cannot be recorded over while it plays. Use a new folder.")
