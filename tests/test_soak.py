"""1,000 seeded conversations with random faults, over real sockets."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from ollama_agent import AgentError, tool
from tests.support.fake import DROP, Raw, Say, call, capture, line
from tests.support.helpers import Mode

FAULT_RATE = 0.3


def faults(good, request):
    """Each way in which the reply `good` can go wrong."""
    body = b"".join(map(line, good.chunks(request)))
    written = "".join(
        f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in good.calls
    )
    wrong = [("pay", {"account": -1})]
    return [
        DROP,
        *map(capture, ["queue_full", "midstream_error", "overflow_truncate_false", "repeat_abort"]),
        Raw([b"<html>Bad Gateway</html>"], 502),
        Raw([body[: len(body) // 2]], drop=True),
        Raw([body[:-20]]),
        Say(good.text[:4], wrong, end={"done_reason": "length"}),
        Say(good.text[:4], wrong, end={"done": False}),
        Say(end={"eval_count": 35}),
        Say(written),
        Say(written[:-15]),
        Say(calls=wrong, raw='<tool_call>{"name": "pay_preview", "arguments": {"account": -1}}'),
        call("pay", account="mine"),
        call("transfer"),
    ]


def test_every_conversation_ends_right_or_in_a_named_error(server, make, no_backoff):
    dice = [random.Random(seed) for seed in range(1000)]
    paid = Counter()

    @tool(writes=True)
    def pay(account: int) -> str:
        """Pay."""
        paid[account] += 1
        if dice[account].random() < 0.1:
            raise TimeoutError
        return "paid"

    def respond(request):
        # The model keeps asking until it hears that the payment was made, or twice that it may be.
        number = int(request["messages"][0]["content"])
        told = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        is_done = "paid" in told or sum(text.startswith("Outcome unknown") for text in told) == 2
        good = Say(f"Finished {number}") if is_done else call("pay", account=number)
        return (
            dice[number].choice(faults(good, request))
            if dice[number].random() < FAULT_RATE
            else good
        )

    def converse(number):
        mode = Mode(["run", "arun", "stream", "astream"][number % 4])
        try:
            result = mode(make(pay, approve=lambda call: True), str(number))
        except AgentError as error:
            return type(error).__name__
        assert (result.text, paid[number]) == (f"Finished {number}", 1)
        assert mode.shown == result.text * mode.streams
        return "answer"

    server.respond = respond
    with ThreadPoolExecutor(4) as pool:
        endings = Counter(pool.map(converse, range(1000)))
    assert (set(paid.values()), -1 in paid) == ({1}, False)
    assert endings["answer"] > 700
    assert {"OllamaError", "IncompleteReply"} <= endings.keys()
