"""The rules for the context window, which Ollama overflows in silence unless it is told not to."""

from collections.abc import Iterator

from .exchange import Exchange, Finding

_DEFAULT_WINDOWS = (2048, 4096, 32768, 262144)
_SPARE_WORDS = 100
"""A template may leave out a little on purpose, such as the text beside a call."""


def lost_prompt(exchange: Exchange) -> Iterator[Finding]:
    """Find a prompt that did not fit. No tokenizer makes fewer tokens than a text has words."""
    if exchange.is_ours or exchange.request.get("truncate") is False:
        return
    window = _window_asked_for(exchange)
    counted = exchange.answer.usage.prompt_tokens if exchange.answer else 0
    if counted and counted in ((window,) if window else _DEFAULT_WINDOWS):
        problem = (
            f"The prompt fills the window of {counted:,} tokens exactly, so Ollama has cut it. "
            "It cuts the start, where the system text and the tools are."
        )
        yield Finding("lost-prompt", problem, larger_window(exchange))
    elif counted and _has_more_words(exchange, counted + counted // 10 + _SPARE_WORDS):
        problem = (
            f"The model got {counted:,} tokens, and the messages have more words than that. "
            "Ollama drops the oldest messages that do not fit in the window."
        )
        yield Finding("lost-prompt", problem, larger_window(exchange))
    elif window and not exchange.reply and _has_more_words(exchange, window):
        problem = (
            f"The messages have more words than the window has tokens ({window:,}), so Ollama "
            "drops the oldest."
        )
        yield Finding("lost-prompt", problem, larger_window(exchange))


def shifted_window(exchange: Exchange) -> Iterator[Finding]:
    """Find a reply that outgrew the window, and went on without the prompt's start."""
    window = _window_asked_for(exchange)
    if exchange.is_ours or not (window and exchange.answer and exchange.messages):
        return
    usage = exchange.answer.usage
    if usage.prompt_tokens < window < usage.total_tokens - 1:
        yield Finding(
            "shifted-window",
            f"The prompt and the reply take {usage.total_tokens:,} tokens, and the window has "
            f"{window:,}. Ollama discarded the start of the prompt while the model wrote.",
            "Raise `num_ctx`, or send `shift: false` to have the reply end there.",
        )


def cut_results(exchange: Exchange) -> Iterator[Finding]:
    """Find the results that an agent of ours shortened."""
    for tool, length, limit in exchange.cut_results:
        yield Finding(
            "cut-result",
            f"The result of {tool} has {length:,} characters, and `max_result` is {limit:,}. "
            "The model did not get its middle, which was cut out.",
            "Raise `max_result`, or have the tool return less.",
            tool,
        )


def larger_window(exchange: Exchange) -> str:
    """Say how to get a larger window at this endpoint."""
    if exchange.is_openai:
        return "Raise `num_ctx` in a Modelfile, or OLLAMA_CONTEXT_LENGTH on the server."
    return "Raise `num_ctx` in `options`, and send `truncate: false` to get an error instead."


def _window_asked_for(exchange: Exchange) -> int | None:
    size = exchange.options.get("num_ctx")
    return size if isinstance(size, int) and size > 0 else None


def _has_more_words(exchange: Exchange, limit: int) -> bool:
    words = 0
    for message in exchange.messages:
        if isinstance(content := message.get("content"), str):
            words += len(content.split(maxsplit=min(limit, len(content))))
            if words > limit:
                return True
    return False


RULES = (lost_prompt, shifted_window, cut_results)
