"""The programs that made the fixtures beside this file, written against release 0.1.0's manual.

Each takes `record=` or `replay=`. They stand for users' programs, so they must not be edited.
"""

from typing import Literal

from pydantic import BaseModel

from ollama_agent import Agent, Client, Tool, tool
from ollama_agent.mcp import mcp_tools

LIVE = {"system": "You are a shop assistant.", "options": {"temperature": 0}}


class Price(BaseModel):
    item: str
    rupees: int


def get_price(item: str) -> str:
    """Get the price of an item in the shop.

    Args:
        item: The item's name, such as shoes or hat.
    """
    return {"shoes": "799 rupees", "hat": "399 rupees"}.get(item.lower(), "unknown item")


def convert(amount: float, currency: str = "EUR", rounded: bool = False, digits: int = 2) -> dict:
    """Convert rupees."""
    return {"amount": amount / 90, "currency": currency}


def find(key: int | str, hint, size: Literal["S", "L"] | None = None) -> list:
    """Find stock."""
    return [key, hint, size]


@tool(writes=True)
def refund(order: int) -> str:
    """Refund an order."""
    if order == 408:
        raise TimeoutError
    if order == 500:
        raise ValueError("no such order")
    return "refunded"


def shop(**settings):
    return Agent("scripted", [get_price, convert, find, refund], **settings)


def plain(**fixture):
    return Agent("smollm2-tools", [get_price], **LIVE).run("How much are the shoes?", **fixture)


def streamed(**fixture):
    agent = Agent("smollm2-tools", [get_price], **LIVE)
    with agent.stream("How much is the hat?", **fixture) as events:
        list(events)
    return events.result


def typed(**fixture):
    agent = Agent("smollm2-tools", [get_price], **LIVE)
    return agent.run("How much is the hat?", output=Price, **fixture)


def garbled(**fixture):
    return Agent("smollm2-garbled", [get_price], **LIVE).run("How much are the shoes?", **fixture)


def forgetful(**fixture):
    return Agent("smollm2-forgetful", [get_price], **LIVE).run("How much is the hat?", **fixture)


def ask(**fixture):
    return shop().run("Help me.", **fixture)


corrected = recovered = swallowed = unreadable = declined = renamed = schemas = ask
hidden_calls = missing_tools = forgetful_in_user_turn = garbled_schemas = ask
failed = retried = grown = old_server = no_logprobs = unapproved = ask


def denied(**fixture):
    return shop(approve=lambda call: False).run("Refund order 7.", **fixture)


def writes(**fixture):
    return shop(approve=lambda call: True).run("Refund my orders.", **fixture)


killed = writes


def limited(**fixture):
    return shop(max_steps=2).run("Help me.", **fixture)


def single_round(**fixture):
    return shop(single_round=True).run("Help me.", **fixture)


def required(**fixture):
    return shop().run("Help me.", tool_choice="required", **fixture)


def no_tools(**fixture):
    return shop().run("Help me.", tool_choice="none", images=[b"picture"], **fixture)


def typed_corrected(**fixture):
    return shop().run("Help me.", output=Price, **fixture)


def hand_written(**fixture):
    parameters = {"type": "object", "properties": {"q": {"type": "string", "maxLength": 9}}}
    definition = {"name": "search", "description": "Search.", "parameters": parameters}
    search = Tool.from_schema(definition, lambda q: [q])
    return Agent("scripted", [search], format="json").run("Help me.", **fixture)


def client(**fixture):
    payload = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}
    return Client().chat(payload, **fixture)


def mcp(config="mcp.json", **fixture):
    with mcp_tools(config, read_only=["get_note"], replay=fixture.get("replay")) as tools:
        return Agent("scripted", tools, approve=lambda call: True).run("Note milk.", **fixture)


agent = shop()
