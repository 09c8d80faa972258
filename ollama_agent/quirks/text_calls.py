"""Tell a reply that is a call, or an attempt at one, from an answer that quotes a call."""

import re
from typing import Any

from ..tools.calls import CallState
from .call_syntax import NAME_KEYS, XML_OPENING, ToolNames
from .scanner import FENCES, MARKER, TOKEN, scan

_CODE = re.compile(r"```(?!tool_).*?(?:```|\Z)|`[^`\n]+`", re.S)
_SENTENCE_THEN_MARKER = re.compile(
    rf"(?:\n|[.!?:\u3002])\s{{0,20}}(?={MARKER}|{XML_OPENING}|<tools?>|<\|tool\|>)", re.I
)
# Without a marker, the words before a call must tell whether it is made or only shown.
_SENTENCE_THEN_PLAIN_CALL = re.compile(r"[.!\u3002][ \n]{1,20}(?=\[?\{|\[[\w-]{1,128}\()")
_INTRODUCTION = re.compile(r"\b(?:example|here is|here's|looks? like|format|would)\b", re.I)
_ANNOUNCEMENT = re.compile(
    r"(?:^Action:|\b(?:Let me|I'll|I will) (?!show|explain|give|write|not))"
    r"[^\n{\[`]{0,200}+\n{0,4}(?=```|\[|\{)",
    re.I,
)
# With its marker lost, a call is a name and then arguments: `name[ARGS]{"key"`, `call:name{key:`.
_NAME_THEN_ARGUMENT = re.compile(
    r"(?:^|[.!] )[^\w\n]{0,4}(?:(?:Action|FUNCTION|call|function|(?:\w{1,12} )?to)\W{1,3})?"
    r"(?:functions\.)?(?P<name>[\w./-]{1,128})(?::\d+)?"
    r"(?:[\s(]|\[ARGS\]|Action Input:|\WARGS\W:|json|</function>){0,8}"
    r"""(?:\{\s{0,20}["']?|<arg_key>)(?P<key>[\w-]{1,128})""",
    re.M,
)
# A space after the tag makes it a word in a sentence.
_RESULT = re.compile(r"\s*(?:<tool_(?:response|result|output)s?>|\[TOOL_RESULTS\])(?! [a-z])")
_PART_OF_A_TAG = re.compile(r"<[^\s>]{0,47}|<\S{0,40}(?: n?a?m?e?| t?o?)|`+")
_MARKER_WORDS = ("functools [", "TOOL_CALLS", "TOOL_REQUEST", "tool_call", "tool_code", *FENCES)


def only_calls(text: str, tools: ToolNames) -> list[CallState]:
    """Return the calls that make up all of `text`. Prose that quotes a call has none."""
    if not may_be_calls(text, tools):
        return []
    found = scan(text, tools)
    # Outside a list or a marker, `name(x=1)` may be a line of code that was asked for.
    is_code = not found.is_marked and "{" not in text.partition("(")[0] and text.lstrip()[:1] != "["
    if found.objects or found.is_broken or found.has_prose or is_code:
        return []
    return [each.call for each in found.calls]


def is_attempt(text: str, tools: ToolNames) -> bool:
    """Whether `text` tries to call, though `only_calls` finds nothing in it to run."""
    if may_be_calls(text, tools) and _opens_with_attempt(text, tools):
        return True
    prose = _CODE.sub(lambda code: "`" * len(code[0]), text)
    starts = [_SENTENCE_THEN_MARKER.search(prose), _ANNOUNCEMENT.search(prose)]
    plain = _SENTENCE_THEN_PLAIN_CALL.search(prose)
    if plain and not _INTRODUCTION.search(prose, 0, plain.start()):
        starts.append(plain)
    if prose.rstrip().endswith("</tool_call>") and "<tool_call>" not in prose:
        starts.append(re.search(rf"(?=\{{|{XML_OPENING})", prose))
    is_after_prose = any(_is_last_call(text[start.end() :], tools) for start in starts if start)
    return is_after_prose or _has_lost_its_marker(prose, tools)


def is_empty_call(text: str) -> bool:
    """Whether `text` is a call's markers with nothing inside, as some models decline to call."""
    return bool(text.strip()) and all(token.lastgroup != "word" for token in TOKEN.finditer(text))


def is_made_up_result(text: str) -> bool:
    """Whether the model has written a tool's turn in place of its own."""
    return bool(_RESULT.match(text))


def may_be_calls(beginning: str, tools: ToolNames) -> bool:
    """Whether a reply that begins this way could still turn out to be nothing but calls."""
    at = 0
    while (token := TOKEN.match(beginning, at)) and token.lastgroup != "word":
        if token.lastgroup in ("marker", "xml") or token[0] in ("<|channel|>", "<|start|>"):
            return True
        at = token.end()
    rest = beginning[at : at + 200]
    if rest.startswith(("{", *(f"{name}(" for name in tools))):
        return True
    # The text may stop inside a marker or a name.
    is_part_of_a_word = any(word.startswith(rest) for word in (*tools, *_MARKER_WORDS))
    return is_part_of_a_word or bool(_PART_OF_A_TAG.fullmatch(rest))


def _opens_with_attempt(text: str, tools: ToolNames) -> bool:
    found = scan(text, tools)
    if found.is_broken:
        return found.is_marked or _names_a_tool(text, tools)
    if found.calls:
        return found.calls[0].is_marked or not found.has_prose
    if any(text.lstrip().startswith(f"[{name}(") for name in tools):
        return not re.match(r"\s*\[[^\]]*\)\](?:\(| \w)", text)  # Or a link, or an aside.
    return not found.has_prose and any(_is_flat_call(each, tools) for each in found.objects)


def _is_last_call(rest: str, tools: ToolNames) -> bool:
    """Whether `rest` is a call to one of the tools, and the reply ends with it."""
    found = scan(rest, tools)
    if found.is_broken:  # Its end cannot be found, so go by how the reply ends.
        return _names_a_tool(rest, tools) and not rest.rstrip().endswith((".", "?", "!"))
    is_over = not found.ends_in_prose or "<tool_response>" in rest  # A result that it made up.
    return is_over and any(each.call.name in tools for each in found.calls)


def _has_lost_its_marker(prose: str, tools: ToolNames) -> bool:
    return prose.rstrip().endswith(("}", ")", ">")) and any(
        found["key"] in tools.get(found["name"], ())
        for found in _NAME_THEN_ARGUMENT.finditer(prose)
    )


def _is_flat_call(value: dict[str, Any], tools: ToolNames) -> bool:
    """Whether an object names a tool, with its arguments beside the name or under an odd key."""
    name_key = next((key for key in NAME_KEYS if isinstance(value.get(key), str)), "")
    if not name_key or value[name_key] not in tools or "description" in value:
        return False
    rest = {key: item for key, item in value.items() if key != name_key}
    nested = [item for item in rest.values() if isinstance(item, dict)]
    return any(keys and set(keys) <= set(tools[value[name_key]]) for keys in (rest, *nested))


def _names_a_tool(text: str, tools: ToolNames) -> bool:
    return not tools.keys().isdisjoint(re.findall(r"[\w-]+", text)) or any(
        name in text for name in tools if not re.fullmatch(r"[\w-]+", name)
    )
