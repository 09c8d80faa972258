"""The support example, in real processes that share one database."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ollama_agent.examples import support
from tests.support.fake import Say, call, error, free_port, wait_for_port


def insisting_model(request):
    """Asks for the refund, and once more if its outcome is unknown."""
    results = [m["content"] for m in request["messages"] if m["role"] == "tool"]
    if not results or (len(results) == 1 and results[0].startswith("Outcome unknown")):
        return call("refund", order=1, amount=100)
    return Say(results[-1])


class Shop:
    def __init__(self, path, ollama):
        self.database, self.processes, self.tokens = support.Database(str(path)), [], {}
        self.client = httpx.Client(timeout=120, trust_env=False, headers={"connection": "close"})
        self.environment = os.environ | {"OLLAMA_HOST": ollama}
        support.create_app(self.database, support.agent)
        self.database.query("CREATE TABLE writes (user TEXT)")
        self.add_users("alice", "bob")

    def add_users(self, *names):
        self.tokens |= {name: self.database.add_user(name) for name in names}

    def start(self, trouble="none"):
        port = free_port()
        command = [sys.executable, "-m", "tests.support.troubled_shop", trouble, self.database.path]
        self.processes.append(subprocess.Popen([*command, f"--port={port}"], env=self.environment))
        wait_for_port(port)
        return f"http://127.0.0.1:{port}"

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def post(self, url, user, **body):
        headers = {"authorization": f"Bearer {self.tokens.get(user, user)}"}
        return self.client.post(url, json=body, headers=headers)

    def ask(self, url, user="alice"):
        return self.post(f"{url}/chat", user, message="Refund 100 rupees of order 1.").json()

    def decide(self, url, asked, user="alice", approve=True):
        return self.post(f"{url}/approvals/{asked['approval']}", user, approve=approve)

    def users_in(self, table):
        return sorted(row["user"] for row in self.database.query(f"SELECT user FROM {table}"))


@pytest.fixture
def shop(tmp_path, server):
    server.respond = insisting_model
    shop = Shop(tmp_path / "shop.db", server.url)
    with shop.client:
        yield shop
    shop.stop()


def test_an_approval_survives_a_restart_and_only_its_user_can_give_it(shop, server):
    asked = shop.ask(shop.start())
    assert (asked["refunds"], shop.users_in("refunds")) == ([{"order": 1, "amount": 100}], [])
    shop.stop()
    url = shop.start()
    assert shop.decide(url, asked, "bob").status_code == 409
    assert shop.decide(url, asked, "stranger").status_code == 401
    assert shop.decide(url, asked, approve="no").status_code == 400
    assert shop.decide(url, asked).json()["answer"] == "Refunded 100 rupees for order 1."
    assert shop.decide(url, asked).status_code == 409
    assert (shop.users_in("refunds"), len(server.requests)) == (["alice"], 2)


def test_refusals_and_failures_are_reported_with_what_ran(shop, server):
    url = shop.start()
    denied = shop.decide(url, shop.ask(url), approve=False)
    assert denied.json()["calls"] == [["refund", "denied"]]
    replies = iter([call("refund", order=1, amount=800), error(400, "at secret-host")])
    server.respond = lambda request: next(replies)
    too_much = shop.decide(url, shop.ask(url))
    assert (too_much.status_code, too_much.json()["calls"]) == (502, [["refund", "failed"]])
    assert (shop.users_in("refunds"), "secret-host" in too_much.text) == ([], False)


def test_approving_in_two_processes_at_once_refunds_once(shop):
    urls = [shop.start(), shop.start()] * 4
    asked = shop.ask(urls[0])
    with ThreadPoolExecutor(len(urls)) as pool:
        codes = sorted(pool.map(lambda url: shop.decide(url, asked).status_code, urls))
    assert (codes, shop.users_in("writes")) == ([200] + [409] * 7, ["alice"])


@pytest.mark.parametrize(("moment", "made"), [("before", []), ("after", ["alice"])])
def test_a_process_killed_in_the_write_refunds_once_when_its_claim_expires(shop, moment, made):
    asked = shop.ask(doomed := shop.start(f"kill {moment}"))
    with pytest.raises(httpx.TransportError):
        shop.decide(doomed, asked)
    assert shop.decide(url := shop.start(), asked).status_code == 409
    assert shop.users_in("refunds") == made
    shop.database.query("UPDATE pauses SET claimed_at = claimed_at - ?", support.CLAIM_SECONDS)
    assert shop.decide(url, asked, approve=False).json()["calls"] == [["refund", "ok"]]
    assert shop.users_in("refunds") == ["alice"]


def test_fifty_users_with_random_timeouts_get_one_refund_each(shop):
    users = [f"user{number:02}" for number in range(50)]
    shop.add_users(*users)
    url = shop.start("timeouts")

    def insist(user):
        statuses = []
        while "ok" not in statuses:
            assert len(statuses) < 2000
            reply = shop.ask(url, user)
            while "approval" in reply:
                reply = shop.decide(url, reply, user).json()
            statuses += [status for _, status in reply["calls"]]
        return statuses

    with ThreadPoolExecutor(len(users)) as pool:
        histories = list(pool.map(insist, users))
    assert shop.users_in("refunds") == shop.users_in("writes") == users
    assert sum("unknown" in statuses for statuses in histories) > 25


def test_a_customer_lists_only_their_own_orders(shop):
    alice, bob = (support.Customer(name, shop.database) for name in ("alice", "bob"))
    support.refund(1, 100, alice, "key")
    assert [order["refunded"] for order in support.list_orders(alice)] == [100, 0]
    assert [order["refunded"] for order in support.list_orders(bob)] == [0, 0]


def test_a_missing_extra_is_named_with_no_traceback():
    code = "import runpy, sys; sys.modules['uvicorn'] = None; "
    code += f"runpy.run_module({support.__name__!r}, run_name='__main__')"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert stderr.startswith("This needs the extra 'serve'")
