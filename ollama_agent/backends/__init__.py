"""Where replies and tool results come from: the live server, a recording, or both."""

from collections.abc import Callable
from typing import Any, Literal

from .._util.effects import Effects

RunTools = bool | Literal["reads"]
Job = Callable[[Any], Effects[None]]
"""A client's request, which takes a `Sender`, or an agent's run, which takes a `Backend`."""
