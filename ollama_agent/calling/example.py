"""The worked example that JSON calling shows, and how to tell that a reply has drawn on it."""

import re
from typing import Any

from ..results import Json
from ..wire import messages as wire
from ..wire.messages import Message
from .protocol import ParsedReply, Situation

# It only reads: a small model that has seen a look-up and then a write imitates the write.
MESSAGES: tuple[Message, ...] = (
    wire.user("Is Zog fed?"),
    wire.assistant("", calls=[wire.call("1", "find", {"name": "Zog"})]),
    wire.result("1", "find", '{"id": "zq"}'),
    wire.assistant("", calls=[wire.call("2", "is_fed", {"id": "zq"})]),
    wire.result("2", "is_fed", "true"),
    wire.assistant("Zog is fed."),
)
_OWN_WORDS = re.compile(r"(?i)(?<![a-z0-9])(?:zog|zq|is_fed)")
"""These are made up, so that a reply can have them from nowhere else."""


def is_drawn_on(reply: ParsedReply, situation: Situation) -> bool:
    """Return whether a reply has a word of the example that the real conversation lacks."""
    used = _own_words([reply.text, *([call.name, call.arguments] for call in reply.calls)])
    if not used:
        return False
    tools = [tool.definition for tool in situation.toolbox.values()]
    texts = [message.get("content") for message in situation.messages]
    schema = situation.schema and situation.schema.inlined
    return not used <= _own_words([texts, tools, schema, situation.info.system])


def _own_words(value: Any) -> set[str]:
    if isinstance(value, dict):
        return _own_words([*value.keys(), *value.values()])
    if isinstance(value, list):
        return {word for item in value for word in _own_words(item)}
    return {word.lower() for word in _OWN_WORDS.findall(str(value))}


def folded(messages: list[Json]) -> list[Json]:
    """Return a recorded request's messages, with one labelled message in place of the example."""
    at = 1  # It follows the system message.
    shown = messages[at : at + len(MESSAGES)]
    if len(shown) < len(MESSAGES) or shown[0] != MESSAGES[0]:
        return messages
    label = {"role": "example", "content": "A made-up turn that shows the model how to call."}
    return [*messages[:at], label, *messages[at + len(MESSAGES) :]]
