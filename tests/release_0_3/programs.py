"""The programs that made the fixtures beside this file, written against release 0.3.0's manual.

Each takes `record=` or `replay=`. They stand for users' programs, so they must not be edited.
"""

import os
from contextlib import nullcontext
from pathlib import Path

from pydantic import BaseModel

from ollama_agent import (
    Agent,
    Client,
    Defer,
    IdempotencyKey,
    Image,
    Paused,
    Player,
    Recorder,
    tool,
)

HERE = Path(__file__).parent
LIVE = {"system": "You are a shop assistant.", "options": {"temperature": 0}}


class Parcel(BaseModel):
    order: int
    city: str


def get_price(item: str) -> str:
    """Get the price of an item in the shop."""
    return {"shoes": "799 rupees", "hat": "399 rupees"}.get(item.lower(), "unknown item")


@tool(writes=True)
def refund(order: int, key: IdempotencyKey) -> dict:
    """Refund an order."""
    if order == 408:
        raise TimeoutError
    return {"refunded": order, "key": key}


@tool(final=True)
def track(order: int) -> Parcel:
    """Say where an order is."""
    return Parcel(order=order, city="Pune")


def photograph(item: str) -> Image:
    """Take a picture of an item."""
    return Image(b"\x89PNG\r\n\x1a\n" + item.encode())


def search(query: str) -> list:
    """Search the help pages."""
    return Client().embed({"model": "scripted", "input": [query]})["embeddings"][0]


def read_settings(padding: int = 0) -> str:
    """Read the shop's settings."""
    return f"key: {os.environ['SHOP_API_KEY']}\n{'#' * padding}\ndb: {os.environ['DATABASE_URL']}"


def connect() -> str:
    """Connect to the shop."""
    raise ValueError(f"{os.environ['SHOP_API_KEY']} has expired")


@tool(writes=True)
def save_key(key: str) -> bool:
    """Save the shop's key."""
    return key == os.environ["SHOP_API_KEY"]


def list_folder(path: str) -> list:
    """List a folder."""
    return [f"{path}/notes.txt"]


def router(approve=lambda call: Defer() if call.arguments["order"] == 7 else True):
    billing = Agent("scripted", [get_price, refund])
    tools = [billing.as_tool(name="billing", description="Refunds orders.")]
    return Agent("scripted", tools, approve=approve)


def router_pauses(**fixture):
    """Its inner agent refunds order 6, and waits for approval of order 7."""
    return router().run("Refund orders 6 and 7.", **fixture)


def router_resumes(**fixture):
    try:
        return router_pauses(**fixture)
    except Paused as paused:
        return router().resume(paused.state, {paused.calls[0].id: True}, **fixture)


def stored_router_resumes(decisions, **fixture):
    """Goes on from the state that `router_pauses` left."""
    state = (HERE / "router.state.json").read_text(encoding="utf-8")
    return router().resume(state, decisions, **fixture)


def inner_unknown(history=None, **fixture):
    return router().run("Refund order 408.", history=history, **fixture)


def agent_in_function(**fixture):
    def ask_clerk(question: str) -> str:
        """Ask the clerk."""
        return Agent("scripted", [get_price]).run(question).text

    return Agent("scripted", [ask_clerk]).run("How much is the hat?", **fixture)


def in_json(**fixture):
    agent = Agent("granite-tools", [get_price], calling="json", **LIVE)
    return agent.run("How much are the shoes?", **fixture)


def final(**fixture):
    return Agent("smollm2-tools", [track], **LIVE).run("Where is order 7?", **fixture)


def image(**fixture):
    return Agent("scripted", [photograph]).run("Show me the hat.", **fixture)


def embedding(**fixture):
    return Client().embed({"model": "scripted", "input": ["hat", "shoes"]}, **fixture)


def embedding_in_tool(**fixture):
    return Agent("scripted", [search]).run("How do returns work?", **fixture)


def secret(**fixture):
    """Has secrets in its prompt, a whole and a cut result, an error, a write and the answer."""
    tools = [read_settings, connect, save_key]
    agent = Agent("scripted", tools, approve=lambda call: True, max_result=200)
    return agent.run(f"Check {os.environ['SHOP_API_KEY']}.", **fixture)


def former_secrets(**fixture):
    """Its prompt has a header's value and a variable's, which that release took for secrets."""
    headers = {"Authorization": "Bearer t0ken-of-the-shop", "X-User-Email": "ada@example.com"}
    prompt = f"Write to ada@example.com at {os.environ['COOKIE_DOMAIN']} with t0ken-of-the-shop."
    return Agent("scripted", headers=headers).run(prompt, **fixture)


def substitute(folder="/srv/recorded", record=None, replay=None):
    names = {"FOLDER": folder}
    player = Player(replay, substitute=names, run_tools=True) if replay else None
    with Recorder(record, substitute=names) if record else nullcontext() as recorder:
        agent = Agent("scripted", [list_folder])
        return agent.run(f"What is in {folder}?", record=recorder, replay=player)
