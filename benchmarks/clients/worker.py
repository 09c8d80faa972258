"""What the clients share: the tool, and a loop that times jobs for the benchmark."""

import sys
import time

HOST = sys.argv[1]


def get_price(item: str) -> str:
    """Get the price of an item in the shop.

    Args:
        item: The item's name.
    """
    return "799 rupees"


def work(**jobs):
    """Each input line is a job and its prompt. Each output line is CPU time, wall time and size."""
    for line in sys.stdin:
        job, _, prompt = line.strip().partition(" ")
        cpu, wall = time.process_time(), time.perf_counter()
        text = jobs[job](prompt)
        print(time.process_time() - cpu, time.perf_counter() - wall, len(text), flush=True)
