"""The writes of runs that are inside one another, so that none repeats what another has done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .._util import jsonio
from ..results import Call, Json
from ..statuses import Status

Binding = object
"""Says what a tool does. Tools with equal bindings are one tool, whichever agents have them."""


@dataclass
class SharedWrite:
    """A run's write, which counts if it is `ok` or `unknown`. Paused states store these."""

    name: str
    arguments: Json
    """As the model wrote them."""
    status: Status
    output: Any = None
    id: str = ""
    """Its stored key."""
    path: list[str] = field(default_factory=list)
    """The names of the tools that lead to it from the outermost agent, and then its own."""
    trail: list[str] = field(default_factory=list)
    """The outermost run's id, the place of a call in it, the id of a run inside that, and so on."""
    asked: str = ""
    """A digest of the calls around it."""
    is_running: bool = field(default=False, compare=False)
    binding: Binding = field(default=None, compare=False)
    """Its tool's, if the write was made in this process."""

    def to_store(self) -> "SharedWrite":
        """Return a copy that has only what holds in another process too."""
        return replace(self, is_running=False, binding=None)


@dataclass(frozen=True, eq=False)
class SharedWrites:
    """All those writes, as seen from one run or one call. The views share the list `made`."""

    binding_at: Callable[[Sequence[str]], Binding | None]
    """Follows a path through the outermost agent's tools. It cannot enter a plain function."""
    made: list[SharedWrite] = field(default_factory=list)
    in_history: tuple[SharedWrite, ...] = ()
    """Those of earlier turns, in the conversations of this run and of the runs around it."""
    is_resumed: bool = False
    """This run or one around it goes on from a pause, which someone may resume again."""
    path: tuple[str, ...] = ()
    trail: tuple[str, ...] = ()
    asked: str = ""

    def for_run(
        self, id: str, in_history: Sequence[SharedWrite] = (), is_resumed: bool = False
    ) -> "SharedWrites":
        """Return the view of a run that starts here."""
        return replace(
            self,
            trail=(*self.trail, id),
            in_history=(*self.in_history, *in_history),
            is_resumed=self.is_resumed or is_resumed,
        )

    def for_call(self, call: Call, place: str) -> "SharedWrites":
        """Return the view of one of this run's calls."""
        asked = jsonio.digest([self.asked, call.name, call.arguments])
        return replace(self, path=(*self.path, call.name), trail=(*self.trail, place), asked=asked)

    def add(self, name: str, arguments: Json, binding: Binding = None) -> SharedWrite:
        """Add a write of this run, and return it so that its status can be kept up to date."""
        write = SharedWrite(name, arguments, "unknown", binding=binding)
        write.path = [*self.path, name]
        write.trail = [*self.trail]
        write.asked = self.asked
        self.made.append(write)
        return write

    def beneath(self) -> list[SharedWrite]:
        """Return the writes of the runs inside this run or call, at any depth."""
        depth = len(self.trail)
        deeper = (write for write in self.made if len(write.trail) > depth)
        return [write for write in deeper if tuple(write.trail[:depth]) == self.trail]

    def of_other_runs(self) -> list[SharedWrite]:
        """Return the writes that this run must not repeat, apart from its own."""
        return [write for write in self.made if self._binds_this_run(write)]

    def is_same_tool(self, write: SharedWrite, name: str, binding: Binding) -> bool:
        """Return whether a write was made with one of this run's tools. In doubt, it was."""
        if write.name != name:
            return False
        if write.path == [*self.path, name] and write.asked == self.asked:
            return True  # A repeated call to a function may build its agent and tools anew.
        known = write.binding or self.binding_at(write.path)
        return known is None or known == binding

    def _binds_this_run(self, write: SharedWrite) -> bool:
        for depth, (theirs, ours) in enumerate(zip(write.trail, self.trail, strict=False)):
            if theirs != ours:
                # Runs that one call starts are the program's choice, as in a loop over customers.
                are_runs_of_one_call = depth > 0 and depth % 2 == 0
                return not are_runs_of_one_call
        return tuple(write.trail) != self.trail
