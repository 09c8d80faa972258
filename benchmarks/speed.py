"""Time four clients against one scripted server. The argument holds their environments."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from harness import print_table, scripted_server

ROUNDS = 61
ENVIRONMENTS = {"floor": "ollama", "ollama": "ollama", "ours": "ours", "langchain": "langchain"}
CPU_JOBS = {
    "Ten-request run (client CPU)": "run calls 9",
    "The same, logprobs sent when asked for": "run calls 9 logprobs",
    "5,000-chunk stream (client CPU)": "stream chunks 5000",
    "The same, one HTTP chunk a line": "stream chunks 5000 framed",
    "The same, and logprobs when asked for": "stream chunks 5000 framed logprobs",
}
CPU, WALL = 0, 1


class Worker:
    def __init__(self, name: str, host: str, stack: ExitStack) -> None:
        python = Path(sys.argv[1], ENVIRONMENTS[name], "bin/python")
        self._command = [python, Path(__file__).parent / f"clients/{name}_client.py", host]
        self._process = stack.enter_context(self._start())

    def _start(self) -> subprocess.Popen[str]:
        return subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def time(self, job: str, process: subprocess.Popen[str] | None = None) -> list[float]:
        process = process or self._process
        print(job, file=process.stdin, flush=True)
        *times, size = map(float, process.stdout.readline().split())
        assert size == (15_000 if job.startswith("stream") else len("Done.")), "a wrong answer"
        return times

    def time_from_cold(self) -> float:
        started = time.perf_counter()
        with self._start() as process:
            self.time("run calls 1", process)
            return time.perf_counter() - started


def take_turns(measures: dict[str, Callable[[], float]]) -> list[dict[str, float]]:
    """Return each round's times in milliseconds, after one round to warm up."""
    rounds = range(ROUNDS + 1)
    return [{name: 1000 * measure() for name, measure in measures.items()} for _ in rounds][1:]


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def row(title: str, rounds: list[dict[str, float]]) -> list[str]:
    print(f"measured: {title}", file=sys.stderr)
    # A shared machine's speed drifts, so clients are compared within each round.
    ratio = statistics.median(each["ours"] / each["ollama"] for each in rounds)
    return [title, *(f"{ms:,.1f} ms" for ms in medians(rounds).values()), f"{ratio:.2f}"]


def main() -> None:
    with ExitStack() as stack:
        host = stack.enter_context(scripted_server())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {name: Worker(name, host, stack) for name in ENVIRONMENTS}

        cold = take_turns({name: worker.time_from_cold for name, worker in workers.items()})
        rows = [row("New process to first answer, one tool round (wall)", cold)]
        for title, job in CPU_JOBS.items():
            jobs = {name: lambda w=w, j=job: w.time(j)[CPU] for name, w in workers.items()}
            rows.append(row(title, take_turns(jobs)))
        print_table(["Work", "Floor", "`ollama`", "Ours", "LangChain", "Ours / `ollama`"], rows)

        ours, peer, fresh = workers["ours"], workers["ollama"], iter(range(ROUNDS + 1))
        for worker in (ours, peer):
            worker.time(f"record {scratch}/run")
        rounds = take_turns(
            {
                "vcrpy": lambda: peer.time(f"replay {scratch}/run")[WALL],
                "replay": lambda: ours.time(f"replay {scratch}/run")[WALL],
                "record": lambda: ours.time(f"record {scratch}/{next(fresh)}")[WALL],
                "run": lambda: ours.time("run calls 9")[WALL],
            }
        )
    times = medians(rounds)
    speedup = times["vcrpy"] / times["replay"]
    print(f"Replay: {times['replay']:.1f} ms; vcrpy: {times['vcrpy']:.1f} ms, {speedup:.1f} times.")
    print(f"Recording: {(times['record'] - times['run']) / 10:.2f} ms an exchange.\n")


if __name__ == "__main__":
    main()
