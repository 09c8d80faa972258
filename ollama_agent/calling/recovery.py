"""Work out what the model really said, past the server's parser: calls, reasoning or an answer.

The raw tokens in `logprobs` can have gaps. So there is one rule: they may start a call or change
an argument only where they are shown to be complete and to lie outside the model's thinking.
Otherwise the server's reading stands, and they can at most stop a call that was clearly renamed.
"""

import re
from dataclasses import replace
from decimal import Decimal
from itertools import dropwhile
from typing import Any

from .._util.jsonio import compact
from .._util.patterns import pattern
from ..quirks.reasoning import REASONING_TAGS, split_reasoning
from ..tools.arguments import EXACT_INTEGERS
from ..tools.calls import CallState
from ..wire.reply import Reply
from . import text_calls
from .protocol import Expected, ParsedReply
from .text_calls import Found, Scan, Tools, as_object, scan

_LOST = "\ufffd"
"""What a token that ends inside a character reaches us as."""
_JSON_STRING = pattern(r'"(?:[^"\\]|\\.)*+"?')
_IN_PROSE = "it stood among other words, so it may have been only quoted"

_NUMBER = pattern(r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")


def served_calls(reply: Reply) -> list[CallState]:
    """Return the calls as the server read them."""
    return [
        CallState(
            call["function"]["name"],
            as_object(call["function"].get("arguments")),
            id=call["id"] if isinstance(call.get("id"), str) else "",
        )
        for call in reply.calls
    ]


def parse(reply: Reply, expected: Expected) -> ParsedReply:
    """Read a complete reply to a native request."""
    leaked, text = split_reasoning(reply.text, expected.end_of_thinking)
    may_be_calls = expected.tools or reply.calls
    parsed = _parse(reply, text, expected) if may_be_calls else ParsedReply(text)
    return parsed._replace(thinking=all_thinking(reply, leaked))


def all_thinking(reply: Reply, leaked: str) -> str:
    """Return the reasoning that the server set apart, and then what it left in the text."""
    return "\n".join(filter(None, (reply.thinking, leaked)))


def _parse(reply: Reply, text: str, expected: Expected) -> ParsedReply:
    served = served_calls(reply)
    tools = expected.tools
    raw, is_complete = _raw_after_thinking(reply)
    leaked, raw = split_reasoning(raw, expected.end_of_thinking)
    if not served and (said := _read_text(text, tools)).calls:
        return said
    if is_complete and raw and _is_any_drafted(served, leaked, raw, tools):
        return ParsedReply("", is_malformed=True)
    # The server keeps the text before a call, so what follows it is what the server took away.
    taken = _after(raw, text.strip())
    written = scan(taken, tools)
    # A built-in parser renames nothing, and its syntax is seldom ours: the tokens only check it.
    if is_complete and not expected.has_parser:
        if _LOST not in raw and _is_answer_taken(raw, taken, written, served, tools):
            return ParsedReply(raw.strip())
        if parsed := _from_complete(written, served, text):
            return parsed._replace(text=raw.strip()) if parsed.is_malformed else parsed
    if served:
        calls = [_exact(call, written.calls) for call in served]
        is_renamed = not expected.has_parser and any(_is_renamed(c, written, taken) for c in served)
        if is_renamed or any(_may_be_rounded(call.arguments, raw) for call in calls):
            return ParsedReply("", is_malformed=True)
        return ParsedReply(text, calls=calls)
    # A swallowed call cannot run from tokens with gaps, but the text before it is no answer.
    is_swallowed = written.is_marked or (taken.strip() and not text.strip())
    return ParsedReply(text, is_malformed=True) if is_swallowed else said


def _read_text(text: str, tools: Tools) -> ParsedReply:
    """Sort a reply's text by its structure, as calls, a failure, a doubtful reply or an answer."""
    if calls := text_calls.only_calls(text, tools) or text_calls.calls_after_stray_word(
        text, tools
    ):
        return ParsedReply("", calls=list(map(_recovered, calls)))
    if "Action:" in text and text_calls.is_acted_out(text, tools):
        return ParsedReply(text, is_malformed=True)
    if not re.search(r"[<\[{(]|```", text):
        return ParsedReply(text, breaks_off=text_calls.breaks_off(text))
    found = scan(text, tools, is_prose=True)
    made = list(dropwhile(lambda each: not each.is_marked, found.calls))
    before, rest = (text[: found.marked_at], text[found.marked_at :]) if made else (text, "")
    if (
        found.is_broken
        or text_calls.has_made_up_result(before)
        or text_calls.is_failed_call(text, tools)
        or text_calls.is_tool_list(text, tools)
    ):
        return ParsedReply(text, is_malformed=True)
    # A call that words follow must begin its line, and must not lie in reasoning.
    is_inline = bool(before.rpartition("\n")[2].strip())
    is_shown = found.ends_in_prose and (
        is_inline or any(t in rest for t in REASONING_TAGS.values())
    )
    if made and not is_shown:
        calls = [e.call if e.is_marked else replace(e.call, flaw=_IN_PROSE) for e in made]
        return ParsedReply(before.rstrip(), calls=list(map(_recovered, calls)))
    has_raw_call = bool(made) or text_calls.ends_in_call(text, tools)
    return ParsedReply(text, breaks_off=text_calls.breaks_off(text), has_raw_call=has_raw_call)


def _raw_after_thinking(reply: Reply) -> tuple[str, bool]:
    """Return the tokens after the thinking, and whether they are surely all that was written."""
    raw = "".join(entry["token"] for entry in reply.logprobs)
    # The token that ends a reply is counted, and has no entry.
    is_complete = len(reply.logprobs) >= max(1, reply.metric("eval_count") - 1)
    if thinking := reply.thinking.strip():
        _, found, after = raw.partition(thinking)
        raw = after if found else raw[_end_of_subsequence(raw, thinking) :]
        raw = re.sub(r"^\s*(</\w+>|\[/\w+\])", "", raw)
        is_complete = is_complete and bool(found)
    is_complete = is_complete and _is_subsequence(_ascii(reply.text).strip(), raw)
    return raw, is_complete


def _is_any_drafted(served: list[CallState], leaked: str, rest: str, tools: Tools) -> bool:
    """Whether the server took a call from reasoning that it did not know for reasoning."""
    drafted = [each.call for each in scan(leaked, tools).calls]
    suspects = [call for call in served if any(_is_same(each, call) for each in drafted)]
    made = [each.call for each in scan(rest, tools).calls] if suspects else []
    return not all(any(_is_same(each, call) for each in made) for call in suspects)


def _is_answer_taken(
    raw: str, taken: str, written: Scan, served: list[CallState], tools: Tools
) -> bool:
    """Whether the server's parser took an answer, or the rest of one, for a call."""
    whole = _read_text(raw, tools)
    if whole.calls or whole.is_malformed or whole.is_doubtful or not taken.strip():
        return False
    follows_text = raw.strip() != taken.strip()
    if not served or written.is_marked:  # It stopped at a marker that an answer only shows.
        return follows_text and bool(text_calls.MARKED.match(taken.lstrip()))
    # Under a template without markers, any JSON that holds a tool's name becomes its arguments.
    is_only_json = not (follows_text or written.calls or written.has_prose)
    is_whole = [call.arguments for call in served] == written.objects
    return is_only_json and is_whole


def _after(raw: str, text: str) -> str:
    raw = raw.lstrip()
    return raw[len(text) :] if raw.startswith(text) else raw[_end_of_subsequence(raw, text) :]


def _from_complete(written: Scan, served: list[CallState], text: str) -> ParsedReply | None:
    """Return the calls that the raw tokens show. None if they add nothing, or are in doubt."""
    is_attempted = bool(served) or not text.strip() or written.is_marked
    # If only the server can read a call, it is in a syntax that we do not know.
    if written.is_broken and is_attempted and (written.calls or not served):
        return ParsedReply("", is_malformed=True)
    # An object that the server took for arguments is not a call, whatever it looks like.
    made = [
        each
        for each in written.calls
        if not any(call.arguments == each.source and call.name != each.call.name for call in served)
    ]
    if not made or not is_attempted:
        return None
    unclaimed = list(served)
    proposals = list[CallState]()
    for each in made:
        call = each.call
        match = next((s for s in unclaimed if _is_same(call, s)), None)
        is_quoted = each.is_quoted and (proposals or not match)
        flaw = call.flaw or (_IN_PROSE if is_quoted else "")
        if match:
            unclaimed.remove(match)
            proposals.append(replace(_exact(match, [each]), flaw=flaw))
        else:
            proposals.append(_recovered(replace(call, flaw=flaw)))
    # The parser mixes up names and objects, and invents neither: else the tokens have a gap.
    if not all(any(_is_made_from(call, each) for each in made) for call in unclaimed):
        return None
    return ParsedReply(text, calls=proposals)


def _is_made_from(served: CallState, written: Found) -> bool:
    """Whether the parser can have made `served` of a call to another tool."""
    call = written.call
    if _is_subsequence(call.name, served.name):  # The same name, or that name with a gap.
        return False
    names_it = served.name in call.name or served.name in compact(call.arguments)
    return names_it or _agrees(call.arguments, served.arguments)


def _is_renamed(served: CallState, written: Scan, raw: str) -> bool:
    if any(_is_same(each.call, served) for each in written.calls):
        return False
    others = [each for each in written.calls if each.source != served.arguments]
    if any(_is_made_from(served, each) for each in others):
        return True
    # In a syntax that we cannot read, the name still shows: inside a longer one, or a sentence.
    name = re.escape(served.name)
    is_whole = re.search(rf"(?<![\w-]){name}(?![\w-])", raw)
    unquoted = _JSON_STRING.sub(lambda string: "" if " " in string[0] else string[0], raw)
    is_quoted = not written.calls and served.name in raw and served.name not in unquoted
    return is_quoted or (not is_whole and bool(re.search(rf"[_-]{name}|{name}[_-]\w", raw)))


def _is_same(written: CallState, served: CallState) -> bool:
    return written.name == served.name and _agrees(written.arguments, served.arguments)


def _exact(served: CallState, written: list[Found]) -> CallState:
    """Return the call with its numbers as the model wrote them, if the tokens agree with it."""
    same = {
        compact(each.call.arguments): each.call for each in written if _is_same(each.call, served)
    }
    if len(same) != 1:
        return served
    (call,) = same.values()
    return CallState(served.name, _with_numbers(served.arguments, call.arguments), id=served.id)


def _recovered(call: CallState) -> CallState:
    is_lossy = _LOST in compact(call.arguments)
    flaw = call.flaw or ("some characters were lost on the way" if is_lossy else "")
    return replace(call, recovered=True, flaw=flaw)


def _agrees(written: Any, served: Any) -> bool:
    """Whether two values are equal, apart from split characters and digits past a float's."""
    if isinstance(written, dict) and isinstance(served, dict):
        if written.keys() == served.keys():
            return all(_agrees(written[key], served[key]) for key in written)
        # Keys that lost their characters can collide, and then only the server has them all.
        is_lossy = any(_LOST in key for key in written)
        return is_lossy and all(
            any(_agrees(key, k) and _agrees(value, v) for k, v in served.items())
            for key, value in written.items()
        )
    if isinstance(written, list) and isinstance(served, list):
        return len(written) == len(served) and all(map(_agrees, written, served))
    if isinstance(written, str) and isinstance(served, str) and _LOST in written:
        return _ascii(written) == _ascii(served)
    if type(written) is int and type(served) in (int, float) and abs(written) < 10**300:
        return float(written) == float(served)
    return bool(written == served)


def _with_numbers(served: Any, written: Any) -> Any:
    """Put back the numbers that Go changed: it rounds large integers, and prints 2.0 as 2."""
    if isinstance(served, dict):
        return {k: _with_numbers(v, written[k]) if k in written else v for k, v in served.items()}
    if isinstance(served, list):
        return list(map(_with_numbers, served, written))
    is_lost = type(written) is float or (type(written) is int and abs(written) >= EXACT_INTEGERS)
    return written if is_lost else served


def _may_be_rounded(value: Any, raw: str) -> bool:
    """Whether `value` holds a number that a float would round, and that the tokens lack."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_may_be_rounded(item, raw) for item in items)
    if type(value) not in (int, float) or abs(value) < EXACT_INTEGERS:
        return False
    return Decimal(str(value)) not in map(Decimal, _NUMBER.findall(raw))


def _ascii(text: str) -> str:
    return text.encode("ascii", "ignore").decode()


def _is_subsequence(part: str, whole: str) -> bool:
    rest = iter(whole)
    return part in whole or all(character in rest for character in part)


def _end_of_subsequence(raw: str, text: str) -> int:
    """Return how much of `raw` can be `text` with gaps."""
    rest = iter(text)
    marks = ((at, each) for at, each in enumerate(raw) if each != _LOST and not each.isspace())
    return next((at for at, each in marks if each not in rest), len(raw))
