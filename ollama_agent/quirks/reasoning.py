"""Tell reasoning that has leaked into a reply's text from the answer."""

import re
from itertools import islice

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|><|start|>assistant",
}
_CLOSING = re.compile("|".join(map(re.escape, _TAGS.values())))
_MOST_MENTIONS = 20
_FINAL = "<|channel|>final<|message|>"
# What follows a tag that is only a word in a sentence.
_SENTENCE_GOES_ON = re.compile(r" [a-z(]|[,.;:)`'\"]")


def split(text: str) -> tuple[str, str]:
    """The reasoning at the start of `text`, and the rest. Text about the tags stays whole."""
    start = text.lstrip()
    opening = next((tag for tag in _TAGS if start.startswith(tag)), "")
    body = start.removeprefix(opening)
    for closing in islice(_CLOSING.finditer(body), _MOST_MENTIONS):
        before, after = body[: closing.start()], body[closing.end() :]
        is_a_word = _SENTENCE_GOES_ON.match(after) and not (opening and before.endswith("\n"))
        # A template may have opened the reasoning, so a closing tag can come alone.
        if not is_a_word and (opening or _ends_reasoning(before)):
            return before.strip(), after.removeprefix(_FINAL).lstrip()
    return (body.strip(), "") if opening and body.startswith("\n") else ("", text)


def may_be_reasoning(beginning: str) -> bool:
    start = beginning.lstrip()
    is_opening = any(start.startswith(tag) or tag.startswith(start) for tag in _TAGS)
    return is_opening or bool(_CLOSING.search(start))


def _ends_reasoning(before: str) -> bool:
    is_code = before.count("```") % 2 or before.rpartition("\n")[2].count("`") % 2
    is_introduced = before.rstrip().endswith(":") or any(tag in before for tag in _TAGS)
    is_a_word = before.endswith((" ", '"', "'", "(")) and not before.rstrip(" ").endswith(".")
    return not (is_code or is_introduced or is_a_word)
