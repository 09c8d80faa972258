"""Learn what a model's template loses by having the server render made-up conversations.

They use tools of their own, so the result holds for every agent on that model. A work-around is
kept only if the prompt that it gives has what was lost.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from .._util.effects import Effects
from .._util.jsonio import compact
from ..results import Json
from ..wire import messages as wire
from ..wire.messages import Message
from .listing import find_listing
from .template import PromptPart, Template, adapt, is_garbled, tool_entries

# Letters and underscores only: gpt-oss rewrites any other character in a tool's name.
_SYSTEM, _USER, _TEXT, _RESULT = "PROBE_SYSTEM", "PROBE_USER", "PROBE_TEXT", "PROBE_RESULT"
_NAME, _CALL = "probe_tool", "probe_call"
_QUESTION = [wire.system(_SYSTEM), wire.user(_USER)]


class _Tool:
    def __init__(self, name: str) -> None:
        parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
        self.definition: Json = {
            "name": name,
            "description": "Does nothing.",
            "parameters": parameters,
        }
        self.schema: Json = {"type": "function", "function": self.definition}


_TOOLS = (_Tool(_NAME),)


class TemplateProbe:
    """Learns what one model's template loses."""

    def __init__(self, render: Callable[[Json], Effects[str]]) -> None:
        self._render = render
        self._prompts: dict[str, str] = {}

    def learn(self) -> Effects[Template]:
        """Return the template's defects, with the work-arounds that its prompts bear out."""
        found = yield from self._tool_list()
        asking = yield from self._prompt(found, _QUESTION)
        answering = yield from self._prompt(found, _round(_TEXT))
        hides_calls = _CALL not in answering and _CALL in (yield from self._prompt(found, _round()))
        found = replace(
            found,
            hides_calls=hides_calls,
            forgets_tools=found.tools != "missing" and _mentions(answering) < _mentions(asking),
            forgets_system=_SYSTEM in asking and _SYSTEM not in answering,
        )
        checked = []
        for candidate in (yield from self._candidates(found, asking)):
            checked.append((yield from self._verified(candidate, answering)))
            if not checked[-1].lost:
                break
        return min(checked, key=lambda each: len(each.lost))

    def _tool_list(self) -> Effects[Template]:
        plain = yield from self._prompt(Template(), _QUESTION)
        if not is_garbled(plain, _QUESTION):
            return Template() if _mentions(plain) else Template("missing")
        packed = yield from self._prompt(Template("garbled"), _QUESTION)
        return Template("garbled" if f'"name":"{_NAME}"' in packed else "missing")

    def _candidates(self, found: Template, asking: str) -> Effects[list[Template]]:
        """List the ways to put back what is dropped, the best first."""
        if not (found.tools == "missing" or found.forgets_tools or found.forgets_system):
            return [found]
        before, _, after = asking.partition(_SYSTEM)
        unprompted = yield from self._prompt(found, _QUESTION[1:])
        if unprompted.startswith(before) and unprompted.endswith(after):
            default = unprompted[len(before) : len(unprompted) - len(after)]
            found = replace(found, default_system=default)
        in_user_turn = replace(found, forgotten_by="user")
        if found.forgets_system:
            return [in_user_turn]
        in_place = (yield from self._in_place(found)) if found.forgets_tools else []
        return [*in_place, found, in_user_turn]

    def _in_place(self, found: Template) -> Effects[list[Template]]:
        """Put the dropped text back where it stood, if a message that can carry it is beside it."""
        tools = [*_TOOLS, _Tool("probe_other")]
        whole = _between((yield from self._prompt(found, _QUESTION, tools)))
        rest = _between((yield from self._prompt(found, _round(_TEXT))))
        if whole.endswith(rest):
            dropped = whole.removesuffix(rest)
        elif whole.startswith(rest):
            dropped, found = whole.removeprefix(rest), replace(found, forgotten_by="user")
        else:
            return []
        listing = find_listing(dropped, [each["function"] for each in tool_entries(found, tools)])
        return [replace(found, listing=listing)] if listing else []

    def _verified(self, candidate: Template, unadapted: str) -> Effects[Template]:
        """Try a work-around, and return it with whatever is still absent from the prompt."""
        messages, _ = adapt(candidate, _round(_TEXT), _TOOLS)
        prompt = yield from self._prompt(candidate, messages)
        restates_tools = candidate.tools == "missing" or candidate.forgets_tools
        is_shown: dict[PromptPart, bool] = {
            "tools": not restates_tools or _mentions(prompt) > _mentions(unadapted),
            "system text": _SYSTEM in prompt,
            "calls": _CALL in prompt,
            "results": _RESULT in prompt,
        }
        return replace(candidate, lost=tuple(part for part in is_shown if not is_shown[part]))

    def _prompt(
        self, template: Template, messages: list[Message], tools: Sequence[_Tool] = _TOOLS
    ) -> Effects[str]:
        request = {"messages": messages, "tools": tool_entries(template, tools)}
        if (key := compact(request)) not in self._prompts:
            self._prompts[key] = yield from self._render(request)
        return self._prompts[key]


def _round(text: str = "") -> list[Message]:
    reply = wire.assistant(text, calls=[wire.call("probe0001", _CALL, {})])
    return [*_QUESTION, reply, wire.result("probe0001", "", _RESULT)]


def _mentions(prompt: str) -> int:
    return len(re.findall(rf"\b{_NAME}\b", prompt))


def _between(prompt: str) -> str:
    return prompt.partition(_SYSTEM)[2].partition(_USER)[0]
