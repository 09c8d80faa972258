"""The writes that may or may not have been applied."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from .. import jsonio
from ..results import Json
from .arguments import Invalid
from .invoke import Invocation
from .jobs import UNKNOWN
from .tool import Tool

Attempts = dict[str, Invocation | None]
"""An agent's own doubtful writes, which all its runs share."""


class Doubts:
    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._told: set[str] = set()

    def learn(self, history: Iterable[Json], toolbox: Mapping[str, Tool[..., Any]]) -> None:
        """Take over a conversation's doubts, for this run only: anyone may have written it."""
        waiting: list[Json] = []
        for message in history:
            if message["role"] != "tool":
                waiting = [call["function"] for call in message.get("tool_calls") or ()]
            elif waiting:
                call = waiting.pop(0)
                tool = toolbox.get(call["name"])
                if tool and tool.writes and message["content"].startswith(UNKNOWN):
                    with suppress(Invalid):
                        self._told.add(_key(tool, tool.validate(call.get("arguments", {})).as_json))

    def add(self, tool: Tool[..., Any], arguments: Json, attempt: Invocation | None = None) -> None:
        key = _key(tool, arguments)
        self._attempts[key] = attempt or self._attempts.get(key)

    def has(self, tool: Tool[..., Any], arguments: Json) -> bool:
        key = _key(tool, arguments)
        return key in self._attempts or key in self._told

    def is_running(self, tool: Tool[..., Any], arguments: Json) -> bool:
        attempt = self._attempts.get(_key(tool, arguments))
        return attempt is not None and attempt.is_running

    def clear(self, tool: Tool[..., Any], arguments: Json) -> None:
        key = _key(tool, arguments)
        self._attempts.pop(key, None)
        self._told.discard(key)


def _key(tool: Tool[..., Any], arguments: Json) -> str:
    # Spelling out a default does not make it another write.
    properties = tool.inlined.get("properties", {}).items()
    defaults = {name: schema["default"] for name, schema in properties if "default" in schema}
    return jsonio.canonical([tool.name, defaults | arguments])
