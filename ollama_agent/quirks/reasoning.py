"""Tell reasoning that has leaked into a reply's text from the answer."""

import re
from itertools import islice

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
_CLOSING = re.compile("|".join(map(re.escape, _TAGS.values())))
_MOST_TAGS = 20
# What follows a tag that is only a word in a sentence.
_SENTENCE_GOES_ON = re.compile(r""" [a-z(]|[,.;:)]|[`'"](?![\w`])""")
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f] ?\Z")


def split(text: str) -> tuple[str, str]:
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
