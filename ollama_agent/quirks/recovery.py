"""Work out what the model really said, past the server's parser: calls, reasoning or an answer.

The raw tokens in `logprobs` can have gaps. So there is one rule: they may start a call or change
an argument only where they are shown to be complete and to lie outside the model's thinking.
Otherwise the server's reading stands, and they can at most stop a call that was clearly renamed.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from .._util.jsonio import compact
from ..events import Retry, Text, Thinking
from ..results import Json
from ..tools.arguments import EXACT_INTEGERS
from ..tools.calls import CallState
from ..wire.reply import Reply
from . import text_calls
from .text_calls import Found, Scan, ToolNames, as_object, pattern, scan

_TOKENS_OF_A_CALL = 10
_LOST = "\ufffd"
"""What a token that ends inside a character reaches us as."""
_JSON_STRING = pattern(r'"(?:[^"\\]|\\.)*+"?')
_IN_PROSE = "it stood among other words, so it may have been only quoted"

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant",
}
_ANSWER_TAGS = {
    "<|channel|>final<|message|>": "<|return|>",
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
    "<|START_TEXT|>": "<|END_TEXT|>",
    "<|begin_of_solution|>": "<|end_of_solution|>",
}
_CLOSING = pattern("|".join(map(re.escape, _TAGS.values())))
_MOST_TAGS = 20
# What follows a tag that is only a word in a sentence.
_SENTENCE_GOES_ON = pattern(r""" [a-z(]|[,.;:)]|[`'"](?![\w`])""")
_SENTENCE_END = pattern(r"[.!?\u3002\uff01\uff1f] ?\Z")

_LONGEST_WRAPPING = 200


class ParsedReply(NamedTuple):
    """What a reply turned out to be: calls, an answer, or neither."""

    text: str
    thinking: str = ""
    calls: Sequence[CallState] = ()
    is_malformed: bool = False
    """The model tried to call, and `text` is its attempt if that is known."""
    is_declined: bool = False
    """The model made no call and gave no answer, so it is asked for one without tools."""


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


def parse(reply: Reply, tools: ToolNames) -> ParsedReply:
    """Read a complete reply. With no `tools`, its text is never taken for a call."""
    leaked, text = split_reasoning(reply.text)
    parsed = _parse(reply, text, tools) if tools or reply.calls else ParsedReply(text)
    return parsed._replace(thinking="\n".join(filter(None, (reply.thinking, leaked))))


def _parse(reply: Reply, text: str, tools: ToolNames) -> ParsedReply:
    served = served_calls(reply)
    if not served and (calls := text_calls.only_calls(text, tools)):
        return ParsedReply("", calls=list(map(_recovered, calls)))

    raw, is_complete = _raw_after_thinking(reply)
    leaked, raw = split_reasoning(raw)
    if is_complete and raw and _is_any_drafted(served, leaked, raw, tools):
        return ParsedReply("", is_malformed=True)
    # The server keeps the text before a call, so what follows it is what the server took away.
    taken = _after(raw, text.strip())
    written = scan(taken, tools)
    if is_complete and _LOST not in raw and _is_answer_taken(text, taken, written, served, tools):
        return ParsedReply(raw.strip())
    if is_complete and (parsed := _from_complete(written, served, text)):
        return parsed._replace(text=raw.strip()) if parsed.is_malformed else parsed
    if served:
        if any(_is_renamed(call, written, taken) for call in served):
            return ParsedReply("", is_malformed=True)
        return ParsedReply(text, calls=[_exact(call, written.calls) for call in served])
    return _without_calls(reply, text, taken, written, tools)


def _without_calls(
    reply: Reply, text: str, taken: str, written: Scan, tools: ToolNames
) -> ParsedReply:
    """Tell an answer from a failed call, and from a choice not to call."""
    if text_calls.is_empty_call(text) and scan(text, {}).is_marked:
        return ParsedReply(text, is_declined=True)
    if text_calls.is_made_up_result(text):
        return ParsedReply("", is_declined=True)
    if text_calls.is_attempt(text, tools):
        return ParsedReply(text, is_malformed=True)
    # A swallowed call cannot run from tokens with gaps, but the text before it is no answer.
    is_swallowed = written.is_marked and not scan(text, {}).is_marked
    if text.strip() and not (is_swallowed and (written.calls or written.is_broken)):
        return ParsedReply(text)
    if reply.logprobs:
        is_declined = text_calls.is_empty_call(taken)
        is_malformed = bool(taken.strip()) and not is_declined
        return ParsedReply(text, is_malformed=is_malformed, is_declined=is_declined)
    is_long = reply.metric("eval_count") >= _TOKENS_OF_A_CALL
    return ParsedReply("", is_malformed=is_long and not (reply.thinking or reply.text.strip()))


def _raw_after_thinking(reply: Reply) -> tuple[str, bool]:
    """Return the tokens after the thinking, and whether they are surely all that was written."""
    raw = "".join(entry["token"] for entry in reply.logprobs)
    # The token that ends a reply is counted, and has no entry.
    is_complete = len(reply.logprobs) >= max(1, reply.metric("eval_count") - 1)
    if thinking := reply.thinking.strip():
        _, found, after = raw.partition(thinking)
        raw = after if found else raw[_end_of_subsequence(raw, thinking) :]
        raw, is_complete = re.sub(r"^\s*(</\w+>|\[/\w+\])", "", raw), is_complete and bool(found)
    is_complete = is_complete and _is_subsequence(_ascii(reply.text).strip(), raw)
    return raw, is_complete


def _is_any_drafted(served: list[CallState], leaked: str, rest: str, tools: ToolNames) -> bool:
    """Whether the server took a call from reasoning that it did not know for reasoning."""
    drafted = [each.call for each in scan(leaked, tools).calls]
    suspects = [call for call in served if any(_is_same(each, call) for each in drafted)]
    made = [each.call for each in scan(rest, tools).calls] if suspects else []
    return not all(any(_is_same(each, call) for each in made) for call in suspects)


def _is_answer_taken(
    text: str, taken: str, written: Scan, served: list[CallState], tools: ToolNames
) -> bool:
    """Whether the server's parser took an answer, or the rest of one, for a call."""
    if not served:  # It stopped at a marker in the middle of a sentence.
        is_unfinished = bool(re.search(r"\w [`\"']?\Z", text[-3:]))
        return is_unfinished and written.ends_in_prose and not written.is_broken
    # Under a template without markers, any JSON that holds a tool's name becomes its arguments.
    is_only_json = not (text.strip() or written.calls or written.is_marked or written.has_prose)
    is_whole = [call.arguments for call in served] == written.objects
    return is_only_json and is_whole and not text_calls.is_attempt(taken, tools)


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
    unclaimed, proposals = list(served), list[CallState]()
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


def split_reasoning(text: str) -> tuple[str, str]:
    """Split `text` into the reasoning at its start, and the rest. Text about tags stays whole."""
    blocks: list[str] = []
    while len(blocks) < _MOST_TAGS and (parts := _first_block(text)):
        blocks.append(parts[0].strip())
        text = parts[1].lstrip()
        if not text.startswith((*_TAGS, *_TAGS.values())):
            break
    for opening, closing in _ANSWER_TAGS.items():
        if blocks and text.startswith(opening):
            text = text.removeprefix(opening).removesuffix(closing).strip()
    return "\n".join(filter(None, blocks)), text


def may_be_reasoning(beginning: str) -> bool:
    start = beginning.lstrip()
    is_opening = any(start.startswith(tag) or tag.startswith(start) for tag in _TAGS)
    return is_opening or bool(_CLOSING.search(start))


def _first_block(text: str) -> tuple[str, str] | None:
    start = text.lstrip()
    opening = next((tag for tag in _TAGS if start.startswith(tag)), "")
    body = start.removeprefix(opening)
    # A template may have opened the reasoning, so a closing tag can come alone.
    ends_block = _ends_opened if opening else _ends_unopened
    for closing in islice(_CLOSING.finditer(body), _MOST_TAGS):
        before, after = body[: closing.start()], body[closing.end() :]
        if ends_block(before, after):
            return before, after
    is_unfinished = opening and re.match(r"\r?\n|[A-Z]", body) and not _CLOSING.search(body)
    return (body, "") if is_unfinished else None


def _ends_opened(before: str, after: str) -> bool:
    return before.endswith("\n") or not _SENTENCE_GOES_ON.match(after)


def _ends_unopened(before: str, after: str) -> bool:
    is_code = len(re.findall(r"^ *```", before, re.M)) % 2
    is_argument = before.count("<parameter") > before.count("</parameter")
    is_introduced = before.rstrip().endswith(":") or any(f"\n{tag}" in before for tag in _TAGS)
    if is_code or is_argument or is_introduced or _SENTENCE_GOES_ON.match(after):
        return False
    if not before or before.endswith("\n"):
        return True
    # Within a line, it must stand between two sentences, outside any quotation, call or JSON.
    line = before.rpartition("\n")[2]
    is_quoted = line.count("`") % 2 or line.count('"') % 2 or any(tag in before for tag in _TAGS)
    is_glued = line[-1].isascii() and line[-1].isalnum() and not after[:1].islower()
    return not is_quoted and (is_glued or bool(_SENTENCE_END.search(line[-2:])))


class TextRelay:
    """Turns one reply's chunks into events, holding back what may be a call or reasoning."""

    def __init__(self, tools: ToolNames) -> None:
        self._tools = tools
        self._held: str | None = ""
        self._shown: list[str] = []
        self._thought = 0

    def events(self, chunks: list[Json]) -> list[object]:
        events: list[object] = []
        for chunk in chunks:
            if message := chunk.get("message"):
                if thinking := message.get("thinking"):
                    self._thought += len(thinking)
                    events.append(Thinking(thinking))
                text = message.get("content")
                if text and (self._held is None or (text := self._hold(self._held, text))):
                    self._shown.append(text)
                    events.append(Text(text))
        return events

    def release(self, text: str, thinking: str) -> Iterator[object]:
        """Yield what was held back, now that the reply's text and thinking are known."""
        shown = "".join(self._shown)
        if not text.startswith(shown):
            yield Retry("The text so far was the model's reasoning.")
            shown = ""
        if leaked := thinking[self._thought :]:
            yield Thinking(leaked)
        if rest := text[len(shown) :]:
            yield Text(rest)

    def _hold(self, held: str, text: str) -> str:
        if len(held) > _LONGEST_WRAPPING:  # It is held to the end.
            return ""
        self._held = beginning = held + text
        may_be_calls = self._tools and text_calls.may_be_calls(beginning, self._tools)
        if may_be_calls or may_be_reasoning(beginning):
            return ""
        self._held = None
        return beginning
