"""Serve the support example, with trouble around its refunds: `TROUBLE DATABASE --port N`."""

import functools
import os
import random
import signal
import sys
import time

from ollama_agent import Tool
from ollama_agent.examples import support

TROUBLE = sys.argv.pop(1)
TIMEOUT = 2
tried = set()


def trouble_for(user):
    if TROUBLE != "timeouts":
        return TROUBLE
    is_first = user not in tried
    tried.add(user)
    kinds = ["none", "timeout before", "timeout after", "slow before", "slow after"]
    return random.Random(user).choice(kinds) if is_first else "none"


def suffer(trouble, moment):
    if trouble == f"kill {moment}":
        os.kill(os.getpid(), signal.SIGKILL)
    if trouble == f"timeout {moment}":
        raise TimeoutError
    if trouble == f"slow {moment}":
        time.sleep(TIMEOUT + 0.5)


@functools.wraps(support.refund)
def refund(**arguments):
    customer = arguments["customer"]
    trouble = trouble_for(customer.user)
    suffer(trouble, "before")
    result = support.refund(**arguments)
    # The example's key would hide a repeated write, so each one that gets this far is counted.
    customer.database.query("INSERT INTO writes VALUES (?)", customer.user)
    suffer(trouble, "after")
    return result


timeout = TIMEOUT if TROUBLE == "timeouts" else 60
support.agent = support.agent.replace(tools=[support.list_orders, Tool(refund, timeout=timeout)])
support.main()
