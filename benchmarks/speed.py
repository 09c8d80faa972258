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

ROUNDS = 21
ENVIRONMENTS = {"floor": "ollama", "ollama": "ollama", "langchain": "langchain", "ours": "ours"}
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


def medians(measures: dict[str, Callable[[], float]]) -> dict[str, float]:
    """In milliseconds, taking turns, after one round to warm up."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(ROUNDS + 1)]
    return {name: 1000 * statistics.median(each[name] for each in rounds[1:]) for name in measures}


def row(title: str, times: dict[str, float]) -> list[str]:
    print(f"measured: {title}", file=sys.stderr)
    return [
        title,
        *(f"{ms:,.1f} ms" for ms in times.values()),
        f"{times['ours'] / times['ollama']:.2f}",
    ]


def main() -> None:
    with ExitStack() as stack:
        host = stack.enter_context(scripted_server())
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {name: Worker(name, host, stack) for name in ENVIRONMENTS}

        cold = medians({name: worker.time_from_cold for name, worker in workers.items()})
        rows = [row("New process to first answer, one tool round (wall)", cold)]
        for title, job in CPU_JOBS.items():
            rows.append(
                row(
                    title,
                    medians({n: lambda w=w, j=job: w.time(j)[CPU] for n, w in workers.items()}),
                )
            )
        print_table(["Work", "Floor", "`ollama`", "LangChain", "Ours", "Ours / `ollama`"], rows)

        ours, peer, fresh = workers["ours"], workers["ollama"], iter(range(ROUNDS + 1))
        for worker in (ours, peer):
            worker.time(f"record {scratch}/run")
        times = medians(
            {
                "vcrpy": lambda: peer.time(f"replay {scratch}/run")[WALL],
                "replay": lambda: ours.time(f"replay {scratch}/run")[WALL],
                "record": lambda: ours.time(f"record {scratch}/{next(fresh)}")[WALL],
                "run": lambda: ours.time("run calls 9")[WALL],
            }
        )
    speedup = times["vcrpy"] / times["replay"]
    print(f"Replay: {times['replay']:.1f} ms; vcrpy: {times['vcrpy']:.1f} ms, {speedup:.1f} times.")
    print(f"Recording: {(times['record'] - times['run']) / 10:.2f} ms an exchange.\n")


if __name__ == "__main__":
    main()
