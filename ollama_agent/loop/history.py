"""Check the messages that a caller hands in."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from .._util import jsonio
from .._util.text import spell_path
from ..errors import DefinitionError
from ..wire.messages import ROLES, Message
from ..wire.options import skipped_role

History = Iterable[Mapping[str, Any]]


def checked(history: History, name: str = "history") -> list[Message]:
    """A copy of `history`, with any keys that we do not know."""
    try:
        messages = jsonio.decode(jsonio.compact(list(history)))
    except (ValueError, TypeError) as error:
        raise DefinitionError(f"`{name}` must be a list of UTF-8 JSON values: {error}.") from None
    for at, message in enumerate(messages):
        try:
            role = _adapter().validate_python(_as_ollama_reads(message), strict=True)["role"]
        except ValidationError as error:
            problem = error.errors()[0]
            where = spell_path([name, at, *problem["loc"]])
            raise DefinitionError(
                f"{name}[{at}] is not a message ({where}: {problem['msg']}). "
                "Pass a result's `messages`."
            ) from None
        if role.lower() not in ROLES:
            raise DefinitionError(f"{name}[{at}] would be lost. {skipped_role(role)}")
    return cast(list[Message], messages)


def _as_ollama_reads(message: Any) -> Any:
    """A null is an absent field, and a message with calls needs no content."""
    if not isinstance(message, dict):
        return message
    given = {key: value for key, value in message.items() if value is not None}
    return {"content": ""} | given if "tool_calls" in given else given


@functools.cache
def _adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Message)
