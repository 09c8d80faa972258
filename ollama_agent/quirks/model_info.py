"""What is known about a server and one of its models."""

import re
from dataclasses import dataclass

from .template import Template

DEFAULT_WINDOW = 4096

RENDERS_SINCE = (0, 11, 5)
KEEPS_CONTEXT_SINCE = (0, 12, 6)
LOGPROBS_SINCE = (0, 12, 11)
LLAMA_SERVER_SINCE = (0, 30, 0)


@dataclass(frozen=True)
class ModelInfo:
    """Everything besides the agent that shapes a request. A recording keeps it for replay.

    The defaults suit a server that cannot be asked.
    """

    version: str | None = None
    trained_length: int | None = None
    num_ctx: int | None = None
    """The window that we ask for, once it has been grown or pinned."""
    logprobs: bool = True
    """Whether to ask for the model's raw tokens, to check the server's parser against them."""
    template: Template | None = None
    can_render: bool = False
    allows_shift: bool = False
    """`shift:false` would reload the model, so a reply's length is checked against the window."""
    sorts_format: bool = False
    """The server puts the properties of `format` in alphabetical order."""
    keeps_tools: bool = False
    """Whether a request for the final answer can list the tools, and so use the prompt cache."""
    has_fixed_window: bool = False
    """The cloud and MLX ignore `num_ctx`."""
    has_parser: bool = False
    """The model has one of Ollama's built-in parsers, in place of the generic one."""

    def predates(self, release: tuple[int, ...]) -> bool:
        """Whether the server is known to be older than `release`."""
        return any(self._number) and self._number < release

    def is_at_least(self, release: tuple[int, ...]) -> bool:
        """Whether the server is known to be `release` or later."""
        return self._number >= release

    @property
    def _number(self) -> tuple[int, ...]:
        # A build from source calls itself 0.0.0.
        return tuple(map(int, re.findall(r"\d{1,9}", self.version or "")[:3]))
