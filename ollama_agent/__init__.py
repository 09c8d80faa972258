"""Tool-calling agents on a local Ollama: run, record, replay and diff."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .agent import Agent
    from .client import Client
    from .errors import (
        AgentError,
        ContextOverflow,
        DefinitionError,
        FixtureError,
        IncompleteReply,
        LimitReached,
        OllamaError,
        ReplayMismatch,
    )
    from .recording.player import Player
    from .recording.recorder import Recorder
    from .results import Call, Result, Usage
    from .tools.tool import Tool, tool

__all__ = [
    "Agent",
    "AgentError",
    "Call",
    "Client",
    "ContextOverflow",
    "DefinitionError",
    "FixtureError",
    "IncompleteReply",
    "LimitReached",
    "OllamaError",
    "Player",
    "Recorder",
    "ReplayMismatch",
    "Result",
    "Tool",
    "Usage",
    "tool",
]

# Names load on first use, so `--help` and the pytest plugin pay for neither httpx nor pydantic.
_HOMES = {
    "Agent": "agent",
    "Client": "client",
    "Recorder": "recording.recorder",
    "Player": "recording.player",
    **dict.fromkeys(["Call", "Result", "Usage"], "results"),
    **dict.fromkeys(["Tool", "tool"], "tools.tool"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_HOMES.get(name, 'errors')}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
