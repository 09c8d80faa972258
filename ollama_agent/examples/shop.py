"""A shop assistant with one tool."""

from ollama_agent import Agent

PRICES = {"shoes": 799, "hat": 399, "bag": 1420, "shorts": 1299, "pants": 1699}


def get_price(item: str) -> str:
    """Get the price of an item in the shop.

    Args:
        item: The item's name, such as shoes or hat.
    """
    name = item.strip().lower()
    if name not in PRICES:
        return f"Unknown item: {item}. The shop sells {', '.join(PRICES)}."
    return f"{PRICES[name]} rupees"


agent = Agent(tools=[get_price], system="You are a shop assistant.", options={"temperature": 0})
