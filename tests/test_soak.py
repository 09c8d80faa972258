"""1,002 seeded conversations with random faults, pauses, restarts and callers, on real sockets."""

import itertools
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import redis

from ollama_agent import AgentError, Context, Defer, DefinitionError, Deny, Paused, tool
from ollama_agent.calling.modes import result_in
from tests.support.droppers import Redis
from tests.support.fake import DROP, ENGINES, Overflow, Raw, Say, call, capture, line, tagged_calls
from tests.support.helpers import Mode, statuses

FAULT_RATE = 0.3
CONVERSATIONS = 334
"""For each engine."""
CALLERS = ("ann", "bob", "cy")
REQUESTS = itertools.count()


def faults(good, request):
    """Each way in which the reply `good` can go wrong."""
    body = b"".join(map(line, good.chunks(request)))
    written = tagged_calls(good.calls)
    wrong = [("pay", {"account": -1})]
    return [
        DROP,
        *map(capture, ["queue_full", "midstream_error", "repeat_abort"]),
        *map(capture, ["parse_builtin_bad", "jinja_cut_in_call"]),
        Overflow(),
        Say("Cut!", wrong, end={"done_reason": "length", "eval_count": 20_000}),
        Raw([b"<html>Bad Gateway</html>"], 502),
        Raw([body[: len(body) // 2]], drop=True),
        Raw([body[:-20]]),
        Say("Cut!", wrong, end={"done_reason": "length"}),
        Say(good.text[:4], wrong, end={"done": False}),
        Say(end={"eval_count": 35}),
        Say(written),
        Say(written[:-15]),
        # Only the generic parser renames calls, and only with that are raw tokens asked for.
        Say(calls=wrong, raw=tagged_calls([("pay_preview", {"account": -1})]))
        if request.get("logprobs")
        else call("pay_preview", account=-1),
        call("pay", account="mine"),
        call("transfer"),
    ]


def payment(number):
    """Neighbouring conversations run at the same time, and make one call for several callers."""
    account, caller = divmod(number, len(CALLERS))
    return account, CALLERS[caller]


def spellings(account):
    notes = {}, {"note": ""}
    return [call("pay", account=kind(account), **n) for kind in (int, str, float) for n in notes]


def context_of(number):
    return {"name": payment(number)[1], "request": next(REQUESTS)}


@pytest.fixture
def lose_connection():
    def write():
        with redis.Redis("127.0.0.1", database.port, retry=None) as client:
            client.incr("paid")

    with Redis("dropped") as database:
        yield write


def test_every_conversation_ends_right_or_in_a_named_error(
    server, make, no_backoff, engine, lose_connection
):
    first_seed = ENGINES.index(engine) * CONVERSATIONS
    dice = [random.Random(first_seed + number) for number in range(CONVERSATIONS)]
    numbers = {payment(number): number for number in range(CONVERSATIONS)}
    paid, approved, denied, seen = [], set(), set(), []

    @tool(writes=True)
    def pay(account: int, user: Context[dict], note: str = "") -> str:
        """Pay."""
        paid.append(key := (account, user["name"]))
        if (luck := dice[numbers[key]].random()) < 0.07:
            seen.append("timed out")
            raise TimeoutError
        if luck < 0.14:
            seen.append("lost its connection")
            lose_connection()
        return "paid"

    def approve(call, user: Context[dict]):
        key = call.arguments["account"], user["name"]
        if dice[numbers[key]].random() < 0.4:
            return Defer()
        approved.add(key)
        return True

    def start():
        return make(pay, approve=approve, caller=lambda user: user["name"])

    def respond(request):
        # The model asks until the payment is made or refused, or is unknown once more than the
        # user has asked for it.
        # After a reply that failed, the request is in JSON, with an example before the question
        # and results in user messages.
        said = [message for message in request["messages"] if message["role"] != "system"]
        said = list(itertools.dropwhile(lambda message: not message["content"].isdigit(), said))
        number = int(said[0]["content"])
        results = map(result_in, said)
        told = list(filter(None, results))
        unknown = sum(text.startswith("Outcome unknown") for text in told)
        asked = sum(message["content"] == str(number) for message in request["messages"])
        is_done = "paid" in told or unknown > asked or any("Too much" in text for text in told)
        asking = dice[number].choice(spellings(payment(number)[0]))
        good = Say(f"Finished {number}") if is_done else asking
        is_faulty = dice[number].random() < FAULT_RATE
        return dice[number].choice(faults(good, request)) if is_faulty else good

    def resume(agent, mode, number, paused):
        key, luck = payment(number), dice[number].random()
        decision = Deny("Too much.") if luck < 0.15 else True
        (approved if decision else denied).add(key)
        state = json.dumps(json.loads(paused.state))

        def decide(decision):
            decisions = {each.id: decision for each in paused.calls}
            return mode.resume(agent, state, decisions, context=context_of(number))

        if luck > 0.6:  # A second click, or a job that is delivered twice.
            seen.append("resumed twice")
            with suppress(AgentError):
                decide(True)
        if luck > 0.8:
            seen.append("denied too late")
            with pytest.raises(DefinitionError, match="cannot be denied"):
                decide(False)
        return decide(decision)

    def maybe_restarted(agent, number, when):
        if dice[number].random() < 0.4:
            seen.append(f"restarted {when}")
            return start()
        return agent

    def converse(number):
        mode, key = Mode(["run", "arun", "stream", "astream"][number % 4]), payment(number)
        agent, history = agents[key[0]], None
        attempt = partial(mode, agent, str(number), context=context_of(number))
        while True:
            try:
                result = attempt()
                if history or "unknown" not in statuses(result):
                    break
                agent = maybe_restarted(agent, number, "before a retry")
                history = json.loads(json.dumps(result.messages))
                options = {"context": context_of(number), "history": history}
                attempt = partial(mode, agent, str(number), **options)
            except Paused as paused:
                agent = maybe_restarted(agent, number, "in a pause")
                attempt = partial(resume, agent, mode, number, paused)
            except AgentError as error:
                return type(error).__name__
        assert (result.text, paid.count(key)) == (f"Finished {number}", int(key not in denied))
        # Only a reply that was cut off can be shown and then started again.
        assert mode.shown.replace("Cut!", "") == result.text * mode.streams
        return "answer"

    # The callers of one account share an agent, and so its unknown writes.
    agents = {account: start() for account, _ in numbers}
    server.respond = respond
    with ThreadPoolExecutor(4) as pool:
        endings = Counter(pool.map(converse, range(CONVERSATIONS)))
    assert len(paid) == len(set(paid))
    assert set(paid) <= approved - denied
    assert endings["answer"] > 0.65 * CONVERSATIONS
    assert {"OllamaError", "IncompleteReply"} <= endings.keys()
    assert "DefinitionError" not in endings
    assert len(set(seen)) == 6
    assert min(len(denied), *Counter(seen).values()) > 5
