"""Split off the reasoning that a model has leaked into its text."""

import re

REASONING_TAGS = {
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
_MOST_TAGS = 20
CODE = (
    r"(?s:(?P<fence>`{3,}|~{3,}) ?(?!tool_)[\w+-]*\r?\n.*?(?:(?P=fence)|\Z))|`[^`\n]+`"
    r"|(?:(?<=\n\n)|(?<=\n\r\n))(?:(?: {4}|\t).*\n?)+"
)
"""Code in Markdown: fenced, inline or indented."""
_QUOTED = rf"""{CODE}|[:=] ?"(?:[^"\\\n]|\\.)*+"?|(?s:<parameter.*?(?:</parameter>|\Z))"""
"""Code and arguments, in which a tag is only text."""


def split_reasoning(text: str, end_of_thinking: str) -> tuple[str, str]:
    """Split `text` into the reasoning at its start, and the rest without leading newlines."""
    blocks: list[str] = []
    while len(blocks) < _MOST_TAGS and (parts := _first_block(text, end_of_thinking)):
        blocks.append(parts[0].strip())
        text = parts[1].lstrip()
        if not text.startswith((*REASONING_TAGS, *REASONING_TAGS.values())):
            break
    for opening, closing in _ANSWER_TAGS.items():
        if blocks and text.startswith(opening):
            text = text.removeprefix(opening).removesuffix(closing).strip()
    return "\n".join(filter(None, blocks)), text.lstrip("\r\n")


def _first_block(text: str, end_of_thinking: str) -> tuple[str, str] | None:
    start = text.lstrip()
    if opening := next((tag for tag in REASONING_TAGS if start.startswith(tag)), ""):
        before, is_closed, after = start.removeprefix(opening).partition(REASONING_TAGS[opening])
        # With a space or a stop after it, and more on its line, a tag is part of a sentence.
        line = (after if is_closed else before).partition("\n")[0]
        is_mentioned = (
            re.match(r"[ ,.:;]", before) and "\n" not in before and re.search(r"\w", line)
        )
        return None if is_mentioned else (before, after)
    # A template may have opened the reasoning, so the model's own closing tag can come alone.
    if end_of_thinking and end_of_thinking in text:
        tag = re.escape(end_of_thinking)
        for found in re.finditer(
            rf"""{_QUOTED}| {tag} |(?P<tag>{tag})(?![.,;:)*'"](?!\w))""", text
        ):
            if found["tag"]:
                return text[: found.start()], text[found.end() :]
    return None
