"""Tool-calling agents on a local Ollama: run, record, replay and diff."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .agent import Agent
    from .client import Client
    from .errors import (
        AgentError,
        ContextOverflow,
        CutOff,
        DefinitionError,
        FixtureError,
        IncompleteReply,
        InvalidAnswer,
        LimitReached,
        ModelNotFound,
        NotApplied,
        OllamaError,
        OutcomeUnknown,
        Paused,
        ReplayMismatch,
        SetupError,
    )
    from .images import Image
    from .quirks.model import ModelInfo, Template
    from .recording.player import Player
    from .recording.recorder import Recorder
    from .results import Call, Result, Usage
    from .runs import ResumeOptions, RunOptions
    from .streams import AsyncStream, Stream
    from .tools.functions import Context, IdempotencyKey
    from .tools.tool import Tool, tool
    from .wire.messages import Message
    from .wire.reply import Reply
    from .writes.approval import Defer, Deny
    from .writes.memory import UnknownWrite

# Names load on first use, so `--help` and the pytest plugin pay for neither httpx nor pydantic.
_EXPORTS = {
    "agent": "Agent",
    "client": "Client",
    "images": "Image",
    "quirks.model": "ModelInfo Template",
    "recording.player": "Player",
    "recording.recorder": "Recorder",
    "results": "Call Result Usage",
    "runs": "ResumeOptions RunOptions",
    "streams": "AsyncStream Stream",
    "writes.approval": "Defer Deny",
    "tools.functions": "Context IdempotencyKey",
    "tools.tool": "Tool tool",
    "writes.memory": "UnknownWrite",
    "wire.messages": "Message",
    "wire.reply": "Reply",
}
__all__ = [
    "Agent",
    "AgentError",
    "AsyncStream",
    "Call",
    "Client",
    "Context",
    "ContextOverflow",
    "CutOff",
    "Defer",
    "DefinitionError",
    "Deny",
    "FixtureError",
    "IdempotencyKey",
    "Image",
    "IncompleteReply",
    "InvalidAnswer",
    "LimitReached",
    "Message",
    "ModelInfo",
    "ModelNotFound",
    "NotApplied",
    "OllamaError",
    "OutcomeUnknown",
    "Paused",
    "Player",
    "Recorder",
    "ReplayMismatch",
    "Reply",
    "Result",
    "ResumeOptions",
    "RunOptions",
    "SetupError",
    "Stream",
    "Template",
    "Tool",
    "UnknownWrite",
    "Usage",
    "tool",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = (module for module, names in _EXPORTS.items() if name in names.split())
        return getattr(import_module(f".{next(homes, 'errors')}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
