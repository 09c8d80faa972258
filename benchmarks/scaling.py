"""Check that time and peak memory follow the bytes of a fixture."""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from harness import print_table, scripted_server

from ollama_agent import Agent, tool
from ollama_agent.diffing.diff import diff
from ollama_agent.diffing.jsondiff import Differ
from ollama_agent.diffing.timeline import timeline
from ollama_agent.recording.store import load

SHAPES = [(20, 100), (200, 100), (20, 100_000), (20, 1_000_000)]


def measure(work: Callable[[], object]) -> str:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{1000 * statistics.median(times):,.0f} ms, {peak / 1e6:,.1f} MB"


def row(host: str, folder: Path, steps: int, size: int) -> list[str]:
    def agent(filler: str) -> Agent:
        get_price = tool(
            lambda item: "x" * (size - 1) + filler, name="get_price", description="Price."
        )
        # Results are sent whole, so that the requests grow with them.
        return Agent("m", [get_price], host=host, max_steps=steps, max_result=size)

    prompt, first = f"calls {steps - 1}", agent("a")
    agent("b").run(prompt, record=folder / "other")
    fresh = (folder / str(number) for number in range(4))
    costs = [
        measure(lambda: first.run(prompt, record=next(fresh))),
        measure(lambda: first.run(prompt, replay=folder / "0")),
        measure(lambda: timeline(load(folder / "0"))),
        measure(lambda: diff(folder / "0", folder / "other")),
    ]
    stored = sum(file.stat().st_size for file in (folder / "0").iterdir())
    return [str(steps), f"{size:,} B", f"{stored / 1e6:,.2f} MB", *costs]


def main() -> None:
    rows = []
    with scripted_server() as host:
        for steps, size in SHAPES:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(row(host, Path(folder), steps, size))
    print_table(["Steps", "Each result", "Fixture", "Record", "Replay", "Show", "Diff"], rows)

    same = [{"role": "user", "content": "again"} for _ in range(10_000)]
    longer = [*same[:5000], {"role": "user", "content": "new"}, *same[5000:]]
    cost = measure(lambda: list(Differ().changes({"messages": same}, {"messages": longer})))
    print(f"Diff of 10,000 identical messages with one inserted: {cost}.")


if __name__ == "__main__":
    main()
