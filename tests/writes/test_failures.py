"""What a tool's exception does to the run, with the errors that real libraries raise."""

import argparse
import asyncio
import copy
import importlib
import json
import multiprocessing
import pickle
import signal
import sqlite3
import subprocess
import sys
import urllib.request
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import httpx
import pytest
import requests
import trio

from ollama_agent import Agent, DefinitionError, NotApplied, OutcomeUnknown, Tool, tool
from ollama_agent.examples import health
from ollama_agent.testing import call, scripted
from tests.support.fake import DROP, Raw, error, free_port, until_hang_up
from tests.support.helpers import Bank, called, fail, plus, statuses, yes

PAY = call("pay", amount=5)


def with_httpx(url, timeout):
    httpx.post(url, json={}, timeout=timeout, trust_env=False).raise_for_status()


def with_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        session.post(url, json={}, timeout=timeout).raise_for_status()


def with_urllib(url, timeout):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, b"{}", timeout) as response:
            response.read()
    except urllib.error.HTTPError as refusal:
        refusal.close()
        raise


async def with_aiohttp(url, timeout):
    limit = aiohttp.ClientTimeout(timeout)
    async with aiohttp.request("POST", url, json={}, timeout=limit) as response:
        response.raise_for_status()
        await response.read()


def with_a_wrapper(url, timeout):
    try:
        with_httpx(url, timeout)
    except httpx.HTTPError as cause:
        raise RuntimeError("The payment did not go through.") from cause


@pytest.mark.parametrize(
    "post", [with_httpx, with_requests, with_urllib, with_aiohttp, with_a_wrapper]
)
@pytest.mark.parametrize(
    ("trouble", "status"),
    [
        ("dropped", "unknown"),
        ("dropped in the reply", "unknown"),
        ("silent", "unknown"),
        ("gateway timeout", "unknown"),
        ("server error", "unknown"),
        ("declined", "unknown"),
        ("not listening", "failed"),
    ],
)
def test_a_write_is_unknown_if_it_may_have_arrived(server, post, trouble, status):
    server.respond = lambda request: {
        "dropped": DROP,
        "dropped in the reply": Raw([b"{"], drop=True),
        "silent": Raw([until_hang_up(server)]),
        "gateway timeout": error(504, "slow"),
        "server error": error(500, "oops"),
        "declined": error(402, "no funds"),
    }[trouble]
    url = f"http://127.0.0.1:{free_port()}" if trouble == "not listening" else server.url
    attempts = []

    @tool(writes=True)
    def pay(amount: int):
        """Pay."""
        attempts.append(amount)
        return post(f"{url}/api/chat", 0.3 if trouble == "silent" else 20)

    with scripted(PAY, PAY, "ok"):
        assert statuses(Agent("m", [pay], approve=yes).run("go")) == [status, status]
    assert len(attempts) == (1 if status == "unknown" else 2)


def chained(outer, **links):
    for name, inner in links.items():
        setattr(outer, f"__{name}__", inner)
    return outer


@pytest.mark.parametrize(
    ("raised", "status"),
    [
        (chained(httpx.ConnectTimeout(""), cause=TimeoutError()), "failed"),
        (chained(TimeoutError(), cause=httpx.ConnectTimeout("")), "failed"),
        (httpx.PoolTimeout(""), "failed"),
        (requests.ConnectTimeout(), "failed"),
        (aiohttp.ConnectionTimeoutError(), "failed"),
        (sqlite3.IntegrityError(), "failed"),
        (NotApplied(), "failed"),
        (chained(NotApplied(), context=TimeoutError()), "failed"),
        (OutcomeUnknown(), "unknown"),
        (chained(ValueError(), cause=OutcomeUnknown()), "unknown"),
        (subprocess.CalledProcessError(1, "pay"), "unknown"),
        (ConnectionError(), "unknown"),
        (subprocess.TimeoutExpired("pay", 1), "unknown"),
        # A tool that tries twice.
        (chained(ConnectionError(), context=ConnectionRefusedError()), "unknown"),
        (chained(httpx.ConnectError(""), context=httpx.ReadTimeout("")), "unknown"),
        (chained(ConnectionRefusedError(), context=TimeoutError()), "unknown"),
        (chained(TimeoutError(), context=httpx.ConnectTimeout("")), "unknown"),
        (ExceptionGroup("", [httpx.ConnectTimeout(""), TimeoutError()]), "unknown"),
    ],
)
def test_only_an_error_that_rules_out_arrival_is_a_failure(raised, status):
    with scripted(PAY, "ok"):
        assert statuses(Agent("m", [Bank([fail(raised)]).tool], approve=yes).run("go")) == [status]


class PaymentTimeout(Exception):
    exceptions = None


@dataclass(frozen=True)
class FrozenError(Exception):
    pass


def query_a_missing_table():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("DELETE FROM absent")


@pytest.mark.parametrize(
    ("trouble", "status"),
    [
        (fail(PaymentTimeout()), "failed"),
        (lambda: {}["order"], "failed"),
        (lambda: Path("/absent/file").write_text(""), "failed"),
        (fail(FrozenError()), "failed"),
        (query_a_missing_table, "unknown"),
        (lambda: json.loads("<html>"), "unknown"),
    ],
)
def test_an_error_is_judged_by_whose_code_raised_it(run, trouble, status):
    with scripted(PAY, "ok"):
        (made,) = run(Agent("m", [Bank([trouble]).tool], approve=yes)).calls
    assert (made.status, "Error" in made.output) == (status, True)


SDK = """
import socket

class GatewayError(Exception):
    pass

def charge(amount):
    raise GatewayError("no receipt")

def check(amount):
    raise ValueError("no receipt")

def fail_over(port):
    try:
        raise TimeoutError
    except TimeoutError:
        socket.create_connection(("127.0.0.1", port))
"""
SHOP = """
def pay(amount: int):
    "Pay."
    raise ValueError("no funds")
"""


@pytest.fixture(params=["vendored", "installed"])
def load(request, tmp_path, monkeypatch):
    """Imports a module from a folder, which may look like one that pip installs into."""
    if request.param == "installed":
        (tmp_path / "x.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)

    def load(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        monkeypatch.delitem(sys.modules, name, raising=False)
        return importlib.import_module(name)

    return load


@pytest.mark.parametrize("function", ["charge", "check", "fail_over"])
def test_another_packages_error_is_unknown_wherever_it_lies(load, function):
    failing = getattr(load("gateway_sdk", SDK), function)
    bank = Bank([lambda: failing(free_port())])
    assert called([bank.tool], "pay", amount=5).status == "unknown"


def test_the_tools_own_error_is_a_failure_wherever_it_lies(load):
    pay = Tool(load("own_shop", SHOP).pay, writes=True)
    assert called([pay], "pay", amount=5).status == "failed"


def test_a_busy_commit_is_unknown(tmp_path):
    with (
        closing(sqlite3.connect(tmp_path / "db", timeout=0)) as writer,
        closing(sqlite3.connect(tmp_path / "db")) as reader,
    ):
        writer.executescript("CREATE TABLE paid (amount); INSERT INTO paid VALUES (1), (2);")
        reading = reader.execute("SELECT * FROM paid")
        reading.fetchone()
        bank = Bank([lambda: (writer.execute("INSERT INTO paid VALUES (5)"), writer.commit())])
        made = called([bank.tool], "pay", amount=5)
        assert writer.in_transaction
    assert made.status == "unknown"


def test_a_refusal_after_a_redirect_is_unknown(server):
    server.script(Raw([], 303, {"Location": "/receipt"}))
    bank = Bank([lambda: with_urllib(f"{server.url}/api/chat", 20)])
    made = called([bank.tool], "pay", amount=5)
    assert "404" in made.output
    assert made.status == "unknown"


def wrapping_a_timeout():
    try:
        raise TimeoutError
    except TimeoutError:
        raise ValueError("It did not go through.") from None


@pytest.mark.parametrize("timeout", [None, 20])
@pytest.mark.parametrize(
    ("trouble", "status"), [(lambda: int("x"), "failed"), (wrapping_a_timeout, "unknown")]
)
def test_what_the_program_was_handling_does_not_count(run, timeout, trouble, status):
    agent = Agent("m", [Bank([trouble], timeout=timeout).tool], approve=yes)
    try:
        raise httpx.ReadTimeout("an earlier request")
    except httpx.ReadTimeout:
        with scripted(PAY, "ok"):
            assert statuses(run(agent)) == [status]


@pytest.mark.parametrize("post", [with_httpx, with_requests, with_aiohttp])
def test_secrets_in_a_url_reach_neither_the_model_nor_the_log(server, post, tmp_path, caplog):
    url = server.url.replace("//", "//me:SECRET@") + "/weather?appid=SECRET"
    fetch = tool(lambda: post(url, 20), name="fetch", description="Fetch.")
    with scripted(call("fetch"), "ok"):
        result = Agent("m", [fetch]).run("go", record=tmp_path / "f")
    assert "404" in result.calls[0].output
    assert "SECRET" not in str([result, *(f.read_text() for f in tmp_path.rglob("*.json"))])
    assert "Traceback" in caplog.text and "SECRET" not in caplog.text


def test_a_secret_is_also_left_out_of_a_connection_error():
    url = f"http://127.0.0.1:{free_port()}/weather?appid=SECRET"
    fetch = tool(lambda: with_requests(url, 20), name="fetch", description="Fetch.")
    with scripted(call("fetch"), "ok"):
        assert "SECRET" not in str(Agent("m", [fetch]).run("go"))


async def leave():
    sys.exit(3)


@pytest.mark.parametrize("timeout", [None, 20])
@pytest.mark.parametrize("function", [lambda: argparse.ArgumentParser().parse_args(["-x"]), leave])
def test_a_tool_that_exits_has_failed(run, function, timeout):
    exiting = tool(function, name="exit", description="Exit.", timeout=timeout)
    with scripted([call("exit"), call("exit")], "ok"):
        assert statuses(run(Agent("m", [exiting]))) == ["failed", "failed"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_an_async_tool_works_in_a_forked_worker():
    async def threaded():
        """Use a thread."""
        return await asyncio.to_thread(int)

    def work():
        with scripted(call("threaded"), "ok"):
            assert statuses(Agent("m", [threaded], tool_timeout=20).run("go")) == ["ok"]

    work()
    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_trio_is_refused_at_once():
    with scripted(), pytest.raises(DefinitionError, match="asyncio"):
        trio.run(Agent("m", [plus]).arun, "go")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
def test_an_agent_can_be_copied(clone):
    agent = Agent("m", [plus, Bank().tool, health.restart_service], options={"seed": 1})
    with scripted("ok", [call("plus", x=1, y=2), PAY], "ok") as model:
        agent.run("go")
        assert statuses(clone(agent).run("go")) == ["ok", "denied"]
    assert model.requests[0] == model.requests[1]


def test_a_signal_handler_that_exits_during_a_write_ends_the_run():
    agent = Agent("m", [Bank([lambda: signal.raise_signal(signal.SIGTERM)]).tool], approve=yes)
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
    try:
        with scripted(PAY), pytest.raises(SystemExit):
            agent.run("go")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert [write.name for write in agent.unknown_writes] == ["pay"]
