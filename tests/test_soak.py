"""1,002 seeded conversations with random faults, pauses and several callers, over real sockets."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from ollama_agent import AgentError, Context, Defer, Deny, Paused, tool
from tests.support.fake import DROP, ENGINES, Overflow, Raw, Say, call, capture, line, tagged_calls
from tests.support.helpers import Mode

FAULT_RATE = 0.3
CONVERSATIONS = 334
"""For each engine."""
CALLERS = ("ann", "bob", "cy")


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


def test_every_conversation_ends_right_or_in_a_named_error(server, make, no_backoff, engine):
    first_seed = ENGINES.index(engine) * CONVERSATIONS
    dice = [random.Random(first_seed + number) for number in range(CONVERSATIONS)]
    numbers = {payment(number): number for number in range(CONVERSATIONS)}
    paid, approved, denied, resumes = [], set(), set(), []

    @tool(writes=True)
    def pay(account: int, caller: Context[str]) -> str:
        """Pay."""
        paid.append((account, caller))
        if dice[numbers[account, caller]].random() < 0.1:
            raise TimeoutError
        return "paid"

    def approve(call, caller: Context[str]):
        key = call.arguments["account"], caller
        if dice[numbers[key]].random() < 0.4:
            return Defer()
        approved.add(key)
        return True

    def respond(request):
        # The model asks until the payment is made or refused, or has twice had no known outcome.
        number = int(request["messages"][0]["content"])
        told = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        unknown = sum(text.startswith("Outcome unknown") for text in told)
        is_done = "paid" in told or unknown == 2 or any("Too much" in text for text in told)
        good = Say(f"Finished {number}") if is_done else call("pay", account=payment(number)[0])
        is_faulty = dice[number].random() < FAULT_RATE
        return dice[number].choice(faults(good, request)) if is_faulty else good

    def resume(agent, mode, number, paused):
        key, luck = payment(number), dice[number].random()
        decision = Deny("Too much.") if luck < 0.15 else True
        (approved if decision else denied).add(key)
        decisions = {each.id: decision for each in paused.calls}
        if luck > 0.6:  # A second click, or a job that is delivered twice.
            resumes.append("twice")
            with suppress(AgentError):
                mode.resume(agent, paused.state, decisions, context=key[1])
        resumes.append("once")
        return mode.resume(agent, paused.state, decisions, context=key[1])

    def converse(number):
        mode, key = Mode(["run", "arun", "stream", "astream"][number % 4]), payment(number)
        agent = agents[key[0]]
        attempt = partial(mode, agent, str(number), context=key[1])
        while True:
            try:
                result = attempt()
                break
            except Paused as paused:
                attempt = partial(resume, agent, mode, number, paused)
            except AgentError as error:
                return type(error).__name__
        assert (result.text, paid.count(key)) == (f"Finished {number}", int(key not in denied))
        # Only a reply that was cut off can be shown and then started again.
        assert mode.shown.replace("Cut!", "") == result.text * mode.streams
        return "answer"

    # The callers of one account share an agent, and so its unknown writes.
    agents = {account: make(pay, approve=approve, caller=str) for account, _ in numbers}
    server.respond = respond
    with ThreadPoolExecutor(4) as pool:
        endings = Counter(pool.map(converse, range(CONVERSATIONS)))
    assert len(paid) == len(set(paid))
    assert set(paid) <= approved - denied
    assert endings["answer"] > 0.65 * CONVERSATIONS
    assert {"OllamaError", "IncompleteReply"} <= endings.keys()
    assert min(len(denied), resumes.count("twice")) > 5
