"""Time a look-up with and without `final=True` on live models, and count the exact answers.

Usage: final.py MODEL...
"""

import statistics
import sys
import time

from harness import OPTIONS, print_table

from ollama_agent import Agent, LimitReached, Tool

ORDERS = (4417, 90210, 538, 77031, 2046, 61209)


def code(order: int) -> str:
    return f"IN{order * 7919:09}XK"


def track(order: int) -> str:
    """Say where an order is."""
    return f"Order {order} is with the courier, under the code {code(order)}."


def answer(agent: Agent, order: int) -> str:
    try:
        return agent.run(f"Where is order {order}?").text
    except LimitReached:  # The model kept repeating its call.
        return ""


def row(model: str) -> list[str]:
    base = Agent(model, options=OPTIONS, think=False if "smollm3" in model else None)
    agents = [base.replace(tools=[Tool(track, final=final)]) for final in (False, True)]
    seconds, exact = ([], []), [0, 0]
    for order in ORDERS:
        for at, agent in enumerate(agents):
            agent.warm()  # So that neither finds its question in the cache.
            started = time.perf_counter()
            exact[at] += code(order) in answer(agent, order)
            seconds[at].append(time.perf_counter() - started)
    plain, final = map(statistics.median, seconds)
    counts = " and ".join(f"{count}/{len(ORDERS)}" for count in exact)
    return [model, f"{plain:.1f} s", f"{final:.1f} s", f"{final / plain:.2f}", counts]


if __name__ == "__main__":
    print_table(["Model", "Usual", "Final", "Ratio", "Has the code"], list(map(row, sys.argv[1:])))
