"""Choose a run's backend: the server, a recording, or both.

This module is light, so that a client that uses no fixture loads none of that code.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol, cast

from .._util.effects import Effects
from ..errors import DefinitionError
from ..wire.http import ChatRequest, ResponseStream, Session, Transport
from .options import FixtureOptions, ForkOptions, Scope

if TYPE_CHECKING:
    from ..loop.backend import Backend
    from .live import LiveBackend


class Sender(Protocol):
    """The part of a backend that a `Client` needs."""

    def send(self, request: ChatRequest) -> Effects[ResponseStream]: ...


active_scope: Scope | None = None


def is_in_test() -> bool:
    return active_scope is not None


def transport(own: Transport | None) -> Transport | None:
    return (active_scope and active_scope.transport) or own


def check_keywords(method: str, given: Mapping[str, object], allowed: type) -> None:
    if unknown := given.keys() - allowed.__annotations__.keys():
        raise TypeError(f"{method}() got an unexpected keyword argument {min(unknown)!r}")


def with_backend(
    live: "LiveBackend",
    options: ForkOptions,
    work: "Callable[[Backend], Effects[None]]",
    pause_id: str = "",
) -> Effects[None]:
    if not _uses_fixtures(options):
        return work(live)
    from .fixtures import with_fixtures

    return with_fixtures(live, options, active_scope, work, pause_id)


def with_sender(
    session: Session, options: FixtureOptions, work: Callable[[Sender], Effects[None]]
) -> Effects[None]:
    if not _uses_fixtures(options):
        return work(session)
    from .live import LiveBackend

    return with_backend(LiveBackend.for_client(session), cast(ForkOptions, options), work)


def _uses_fixtures(options: Mapping[str, object]) -> bool:
    given = [options.get(name) for name in ("record", "replay", "fork", "at")]
    if "" in given:  # Say from an unset variable. It must not mean "go live".
        raise DefinitionError("A fixture's path is empty. Give a folder, or None.")
    return is_in_test() or any(each is not None for each in given)
