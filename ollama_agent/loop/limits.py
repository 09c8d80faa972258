"""When a run must stop: its budget is spent, or the model is going round in circles."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from .._util import jsonio
from .._util.text import one_line, plural
from ..errors import LimitReached
from ..results import Call, Usage
from ..tools.calls import Toolbox
from .config import Config


@dataclass
class Repeats:
    """How often each call has given its result since any call last gave a new one."""

    results: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def count(self, calls: list[Call], toolbox: Toolbox) -> None:
        """Equal calls within one reply count once: six dice are not a loop."""
        keys = list(map(_identity, calls))
        results = {key: jsonio.digest(call.output) for key, call in zip(keys, calls, strict=True)}
        if not results.items() <= self.results.items():
            self.counts.clear()
        self.results |= results
        for key, call in dict(zip(keys, calls, strict=True)).items():
            tool = toolbox.get(call.name)  # It may have been removed during a pause.
            if not (call.status == "ok" and tool and tool.repeatable):
                self.counts[key] = self.counts.get(key, 0) + 1

    def is_stuck(self, config: Config, steps: int) -> bool:
        """Whether to ask for the answer without tools, before a limit would end the run."""
        most = max(self.counts.values(), default=0)
        return most > 1 and (most >= config.max_repeats - 1 or steps >= config.max_steps)

    def limit(self, calls: Iterable[Call], most: int) -> LimitReached | None:
        for call in calls if max(self.counts.values(), default=0) >= most else ():
            if self.counts.get(_identity(call), 0) >= most:
                return LimitReached(
                    f"Stopped because the model repeats one call: {one_line(call.name)} gave the "
                    f"same result {most} times. If that is meant, make the tool `repeatable`, "
                    "or raise `max_repeats`."
                )
        return None


def budget_limit(config: Config, steps: int, usage: Usage) -> LimitReached | None:
    """What forbids another request, if anything does."""
    if steps >= config.max_steps:
        spent, setting = plural(steps, "step"), "max_steps"
    elif config.max_total_tokens and usage.total_tokens >= config.max_total_tokens:
        spent, setting = plural(usage.total_tokens, "token"), "max_total_tokens"
    else:
        return None
    return LimitReached(f"Stopped after {spent} with no answer. Raise `{setting}` to allow more.")


def _identity(call: Call) -> str:
    return jsonio.digest([call.name, call.arguments])
