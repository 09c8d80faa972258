"""The writes that may or may not have been applied."""

import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .._util import jsonio
from ..results import Json
from .calls import UNKNOWN
from .coerce import Invalid
from .invoke import Invocation
from .tool import Tool

_CHANGING = threading.Lock()


@dataclass(eq=False)
class Doubt:
    attempt: Invocation | None = None


class Doubts:
    """Those of an agent, which all its runs share, and those that only this run knows of."""

    def __init__(self, shared: dict[str, Doubt]) -> None:
        self._shared = shared
        self._own: dict[str, Doubt] = {}

    def learn(self, history: Iterable[Json], toolbox: Mapping[str, Tool[..., Any]]) -> None:
        """Take over a conversation's doubts, for this run only: anyone may have written it."""
        waiting: list[Json] = []
        for message in history:
            if message["role"] != "tool":
                waiting = [call["function"] for call in message.get("tool_calls") or ()]
            elif (
                waiting and (tool := toolbox.get((call := waiting.pop(0))["name"])) and tool.writes
            ):
                with suppress(Invalid):
                    key = identity(tool, tool.validate(call.get("arguments", {})).as_json)
                    if message["content"].startswith(UNKNOWN):
                        self._own[key] = Doubt()
                    elif not message["content"].startswith(("Not run", "Error")):
                        self._own.pop(key, None)

    def get(self, key: str) -> Doubt | None:
        return self._shared.get(key) or self._own.get(key)

    def add(self, key: str, attempt: Invocation | None = None) -> None:
        with _CHANGING:
            if attempt or key not in self._shared:
                self._shared[key] = Doubt(attempt)

    def claim(self, key: str, reconciled: Doubt | None) -> bool:
        """Clear the way for a write, unless another run has tried it since it was reconciled."""
        with _CHANGING:
            if self.get(key) is not reconciled:
                return False
            self._shared.pop(key, None)
            self._own.pop(key, None)
            return True

    def confirm(self, key: str, reconciled: Doubt) -> None:
        """It was applied. This run still must not repeat it; to a later one it is a new write."""
        if self.claim(key, reconciled):
            self._own[key] = reconciled


def identity(tool: Tool[..., Any], arguments: Json) -> str:
    # Spelling out a default does not make it another write.
    properties = tool.inlined["properties"].items()
    defaults = {name: schema["default"] for name, schema in properties if "default" in schema}
    return jsonio.canonical([tool.name, defaults | arguments])
