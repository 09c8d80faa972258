"""One round of tools, then the answer."""

from datetime import datetime

from ollama_agent import Agent


def get_current_time() -> str:
    """Get the current date and time."""
    return datetime.now().astimezone().strftime("%H:%M %Z on %A %d %B %Y")


agent = Agent(tools=[get_current_time], single_round=True, options={"temperature": 0})
