"""Tell a model that is going round in circles from one that is making progress."""

from collections import Counter
from collections.abc import Iterable

from .._util import jsonio
from .._util.text import one_line
from ..errors import LimitReached
from ..tools.calls import Job


class Repeats:
    """How often each call has given its result since any call last gave a new one."""

    def __init__(self) -> None:
        self._results: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    @property
    def is_stuck(self) -> bool:
        return any(count > 2 for count in self._counts.values())

    def count(self, jobs: Iterable[Job]) -> None:
        """Equal calls within one turn count once: six dice are not a loop."""
        results = {_identity(job): job.content for job in jobs}
        if not results.items() <= self._results.items():
            self._counts.clear()
        self._counts.update(results.keys())
        self._results |= results

    def limit(self, jobs: Iterable[Job], most: int) -> LimitReached | None:
        for job in jobs:
            if self._counts[_identity(job)] >= most:
                return LimitReached(
                    f"Stopped because the model repeats one call: {one_line(job.call.name)} "
                    f"gave the same result {most} times. Raise `max_repeats` if that is meant."
                )
        return None


def _identity(job: Job) -> str:
    return jsonio.canonical([job.call.name, job.call.arguments])
