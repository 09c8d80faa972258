"""The programs that made the fixtures beside this file, written against release 0.2.0's manual.

Each takes `record=` or `replay=`. They stand for users' programs, so they must not be edited.
"""

import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pydantic import BaseModel

from ollama_agent import (
    Agent,
    Client,
    Context,
    Defer,
    Deny,
    IdempotencyKey,
    Paused,
    Player,
    Recorder,
    tool,
)
from ollama_agent.evals import evaluate
from ollama_agent.mcp import mcp_tools

HERE = Path(__file__).parent
LIVE = {"system": "You are a shop assistant.", "options": {"temperature": 0}}
BALANCES = {"ada": 1000}


class Price(BaseModel):
    item: str
    rupees: int


class Choice(BaseModel):
    name: str


def get_price(item: str) -> str:
    """Get the price of an item in the shop.

    Args:
        item: The item's name, such as shoes or hat.
    """
    return {"shoes": "799 rupees", "hat": "399 rupees"}.get(item.lower(), "unknown item")


def convert(amount: float, currency: str = "EUR") -> dict:
    """Convert rupees."""
    return {"amount": amount / 90, "currency": currency}


def search(query: str = "") -> list:
    """Search the catalogue."""
    return [query]


def read_page(number: int) -> str:
    """Read a page of the catalogue."""
    return f"Page {number} lists hats. " * 30


@tool(writes=True)
def refund(order: int) -> str:
    """Refund an order."""
    if order == 408:
        raise TimeoutError
    if order == 500:
        raise ValueError("no such order")
    if order == 999:
        time.sleep(60)
    return "refunded"


@tool(writes=True, state=lambda amount, account: BALANCES[account])
def pay(amount: int, account: Context[str], key: IdempotencyKey) -> dict:
    """Pay an amount."""
    return {"paid": amount, "key": key}


@tool(writes=True)
def send_receipt(text: str, key: IdempotencyKey) -> dict:
    """Send a receipt."""
    return {"sent": text, "key": key}


def shop(**settings):
    return Agent("scripted", [get_price, convert, refund], **settings)


def live(model, **settings):
    return Agent(model, [get_price], **LIVE, **settings)


@contextmanager
def shared(record=None, replay=None, run_tools=False):
    """The keywords that put several runs in one fixture."""
    player = Player(replay, run_tools=run_tools) if replay else None
    with Recorder(record) if record else nullcontext() as recorder:
        yield {"record": recorder, "replay": player}
    if player:
        player.check_all_used()


def plain(**fixture):
    return live("smollm2-tools").run("How much are the shoes?", **fixture)


def streamed(**fixture):
    with live("smollm2-tools").stream("How much is the hat?", **fixture) as events:
        list(events)
    return events.result


def typed(**fixture):
    return live("smollm2-tools").run("How much is the hat?", output=Price, **fixture)


def garbled(**fixture):
    return live("smollm2-garbled").run("How much are the shoes?", **fixture)


def forgetful(**fixture):
    return live("smollm2-forgetful").run("How much is the hat?", **fixture)


def granite(**fixture):
    return live("granite-tools").run("How much are the shoes?", **fixture)


def smollm3(**fixture):
    return live("smollm3-tools", think=False).run("How much are the shoes?", **fixture)


def ask(**fixture):
    return shop().run("Help me.", **fixture)


corrected = recovered = swallowed = unreadable = declined = leaked_reasoning = ask
parallel = retried = failed = grown = ask


def limited(**fixture):
    return shop(max_steps=2).run("Help me.", **fixture)


def single_round(**fixture):
    return shop(single_round=True).run("Help me.", **fixture)


def required(**fixture):
    return shop().run("Help me.", tool_choice="required", **fixture)


def no_tools(**fixture):
    return shop().run("Help me.", tool_choice="none", **fixture)


def images(**fixture):
    return shop().run("What is this?", images=[b"picture", b"\x89PNG\r\n"], **fixture)


def examples(**fixture):
    greeting = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    return shop(examples=[HERE / "parallel", greeting]).run("How much is the hat?", **fixture)


def typed_corrected(**fixture):
    return shop().run("Help me.", output=Price, **fixture)


def typed_like_a_call(**fixture):
    return Agent("scripted", [search]).run("Which tool do you have?", output=Choice, **fixture)


def run_options(**fixture):
    agent = shop(options={"temperature": 0, "seed": 1}, keep_alive="1m")
    return agent.run("Help me.", options={"seed": 7, "top_k": 5}, **fixture)


def dropped_result(**fixture):
    return reader.run("Read the catalogue.", **fixture)


def writes(**fixture):
    def approve(call):
        return {403: False, 451: Deny("It is too old.")}.get(call.arguments["order"], True)

    return shop(approve=approve).run("Refund my orders.", **fixture)


killed = writes


def clerk():
    return shop(approve=lambda call: Defer())


def ends_in_pause(**fixture):
    return clerk().run("Refund order 7.", **fixture)


def resumed(**fixture):
    try:
        return ends_in_pause(**fixture)
    except Paused as paused:
        return clerk().resume(paused.state, {paused.calls[0].id: True}, **fixture)


def two_pauses(**fixture):
    try:
        return clerk().run("Refund orders 7 and 8.", **fixture)
    except Paused as paused:
        first = paused
    try:
        return clerk().resume(first.state, {first.calls[0].id: True}, **fixture)
    except Paused as paused:
        return clerk().resume(paused.state, {paused.calls[0].id: Deny("One is enough.")}, **fixture)


def stored(name):
    return (HERE / "states" / f"{name}.json").read_text(encoding="utf-8")


def resumed_simple(decisions=None, **fixture):
    """Goes on from the state that `ends_in_pause` left."""
    decisions = {"id0": True} if decisions is None else decisions
    return clerk().resume(stored("simple"), decisions, **fixture)


def cashier():
    return Agent(
        "scripted",
        [get_price, pay, send_receipt],
        system="You are a cashier.",
        options={"temperature": 0},
        approve=lambda call: Defer() if call.name == "pay" else True,
    )


def pause_rich(**fixture):
    asked = {"output": Price, "options": {"seed": 7}, "context": "ada"}
    return cashier().run("Buy the hat for ₹399.", **asked, **fixture)


def resumed_rich(decisions=None, state="rich", **fixture):
    """Goes on from a state that `pause_rich` left."""
    decisions = {"id0": True} if decisions is None else decisions
    return cashier().resume(stored(state), decisions, output=Price, context="ada", **fixture)


def several_runs(**fixture):
    with shared(**fixture) as both:
        first = shop().run("How much is the hat?", **both)
        shop().run("Good morning!", **both)
        return shop().run("And the shoes?", history=first.messages, **both)


def forked(**fixture):
    """Recorded with `fork=HERE / "parallel", at=1`."""
    return shop(system="Be brief.").run("Help me.", **fixture)


def with_expert(**fixture):
    def ask_expert(question: str) -> str:
        """Ask the expert on prices."""
        return Agent("scripted", [get_price]).run(question, **fixture).text

    return Agent("scripted", [ask_expert])


def nested(**fixture):
    with shared(**fixture) as both:
        return with_expert(**both).run("Help me.", **both)


def client(**fixture):
    payload = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}
    return Client().chat(payload, **fixture)


def mcp(config="mcp.json", **fixture):
    with mcp_tools(config, read_only=["get_note"], replay=fixture.get("replay")) as tools:
        return Agent("scripted", tools, approve=lambda call: True).run("Note milk.", **fixture)


def evaluation(**folders):
    """Takes `record=` and `baseline=`."""
    return evaluate(shop(), HERE / "cases.jsonl", **folders)


# For `--agent`.
agent = shop()
live_agent = live("smollm2-tools")
unthinking = live("smollm3-tools", think=False)
one_round = shop(single_round=True)
kept_alive = shop(keep_alive="1m")
reader = Agent("scripted", [read_page], drop_old_turns=True, options={"num_ctx": 2048})
manager = with_expert()
till = cashier()
