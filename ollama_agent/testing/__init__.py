"""Test agents with no model: from a script, or from a fixture."""

from .httpx_mock import load_fixture
from .script import ScriptedModel, ScriptedReply, ScriptError, call, error, reply, scripted

__all__ = [
    "ScriptError",
    "ScriptedModel",
    "ScriptedReply",
    "call",
    "error",
    "load_fixture",
    "reply",
    "scripted",
]
