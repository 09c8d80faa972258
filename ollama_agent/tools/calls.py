"""A call on its way from the model to a result message."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._util import jsonio
from .._util.text import one_line
from ..results import Call, Json, Status
from .coerce import Invalid
from .tool import Tool

MAX_RESULT = 16_000
_CORRECT = "Call it again with corrected arguments."
UNKNOWN = "Outcome unknown:"
INTERRUPTED = f"{UNKNOWN} the write was interrupted and may have been applied. Do not repeat it."


class Job:
    """Holds a `tool` and its `arguments` only if the call is valid."""

    def __init__(self, call: Call, toolbox: Mapping[str, Tool[..., Any]], flaw: str = "") -> None:
        # The server refuses a conversation in which arguments are not an object.
        self.proposed = call if isinstance(call.arguments, dict) else replace(call, arguments={})
        self.call = self.proposed
        self.content = ""
        self.tool: Tool[..., Any] | None = None
        self.arguments: dict[str, Any] = {}
        self.watchers: list[Callable[[Job], None]] = []
        if call.name not in toolbox:
            known = f"The tools are: {', '.join(toolbox)}" if toolbox else "There are no tools"
            problem = f"there is no tool {one_line(call.name, 80)!r}. {known}"
            self.settle("invalid", f"Error: {problem}. If none fits, answer without one.")
            return
        try:
            if flaw:
                raise Invalid([flaw])
            as_json, self.arguments = toolbox[call.name].validate(call.arguments)
        except Invalid as error:
            self.settle("invalid", f"Error: {call.name} did not run: {error}. {_CORRECT}")
            return
        self.tool = toolbox[call.name]
        self.call = replace(call, arguments=jsonio.decode(jsonio.compact(as_json)))

    @property
    def is_pending(self) -> bool:
        return self.call.status == "pending"

    def settle(self, status: Status, output: Any, content: str | None = None) -> None:
        """Set the outcome. `output` is made of JSON values."""
        if content is None:
            content = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
        # Lone surrogates, as in undecodable file names, have no UTF-8 form.
        self.content = content.encode(errors="backslashreplace").decode()
        self.call = replace(self.call, status=status, output=output)
        for watch in self.watchers:
            watch(self)

    def abandon(self) -> None:
        """The run ends first. Nothing is recorded, so a resumed run still makes this call."""
        self.watchers.clear()
        self.settle("denied", "Not run: the run was interrupted.")


def result_message(call: Call, content: str, limit: int = MAX_RESULT) -> Json:
    if len(content) > limit:
        head, tail = limit - limit // 4, limit // 4
        mark = f"\n[... {len(content) - limit:,} characters cut ...]\n"
        content = content[:head] + mark + content[len(content) - tail :]
    return {"role": "tool", "content": content, "tool_name": call.name, "tool_call_id": call.id}


def call_message(text: str, calls: list[Call]) -> Json:
    listed = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]
    return {"role": "assistant", "content": text, "tool_calls": listed}
