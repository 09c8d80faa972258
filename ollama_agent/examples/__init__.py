"""Example agents, and recordings of them made with the test model."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..agent import Agent

AGENTS = {
    "shop": "shop:agent",
    "books": "books:agent",
    "clock": "clock:agent",
    "health": "health:agent",
    "restart": "health:operator",
    "summariser": "summariser:agent",
    "helpdesk": "helpdesk:agent",
}
RECORDINGS = {
    "shoes": "shop",
    "hat": "shop",
    "greeting": "shop",
    "books": "books",
    "clock": "clock",
    "health": "health",
    "restart": "restart",
    "summary": "summariser",
}
"""Each shipped fixture, and the agent that it is a run of."""
RECORDED_MODEL = "smollm2-tools"

_HERE = Path(__file__).parent
CASES = {name: _HERE / f"{name}_cases.jsonl" for name in ("shop", "helpdesk")}
"""Model-labelled cases for the agents of these names."""
# A wheel carries the repository's `fixtures` folder inside this package.
FIXTURES = _HERE / "fixtures" if (_HERE / "fixtures").is_dir() else _HERE.parents[1] / "fixtures"


def example(name: str) -> "Agent":
    module, _, attribute = AGENTS[name].partition(":")
    agent: Agent = getattr(import_module(f".{module}", __name__), attribute)
    return agent
