"""A server that goes away is started again, and no call reaches it twice."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ollama_agent import Agent
from ollama_agent.mcp import connection, mcp_tools
from ollama_agent.testing import call, scripted
from tests.support import raw_mcp
from tests.support.fake import free_port, wait_for_port
from tests.support.helpers import SCRIPT, called, yes


@pytest.fixture
def stdio(tmp_path):
    """The tools of a server, and a function that lists the process which got each call."""
    (log := tmp_path / "calls").touch()
    listed = [{"name": "pay", "log": str(log)}, {"name": "crash", "log": str(log), "exits": True}]
    with mcp_tools(raw_mcp.config(tmp_path, listed)) as tools:
        yield tools, lambda: list(map(int, log.read_text().split()))


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    time.sleep(0.2)


def test_a_server_that_died_earlier_is_started_again(stdio):
    tools, pids = stdio
    for _ in range(connection.MOST_RESTARTS + 2):
        assert called(tools, "pay").status == "ok"
        kill(pids()[-1])
    assert len(set(pids())) == len(pids()) == connection.MOST_RESTARTS + 2


def test_a_call_that_may_have_arrived_is_not_sent_again(stdio, monkeypatch):
    tools, pids = stdio
    outcomes = [called(tools, "crash").status for _ in range(6)]
    assert (outcomes, len(pids())) == (["unknown"] * 4 + ["failed"] * 2, 4)
    monkeypatch.setattr(connection, "RESTART_SECONDS", 0)
    assert called(tools, "pay").status == "ok"


def test_a_server_that_cannot_start_again_fails_the_call(stdio, tmp_path):
    tools, pids = stdio
    called(tools, "crash")
    (tmp_path / "raw.tools.json").unlink()
    done = called(tools, "pay")
    assert (done.status, "Cannot connect" in done.output, len(pids())) == ("failed", True, 1)


@pytest.mark.parametrize("between", [[], ["look"]])
def test_a_runs_first_write_after_a_restart_does_not_run(tmp_path, between):
    (log := tmp_path / "calls").touch()
    listed = [{"name": name, "log": str(log)} for name in ("use", "look", "wipe")]

    def after_a_restart(request):
        kill(int(log.read_text()))
        return [call(name) for name in (*between, "wipe", "wipe")]

    with (
        mcp_tools(raw_mcp.config(tmp_path, listed), read_only=["look"]) as tools,
        scripted(call("use"), after_a_restart, call("wipe"), "Done."),
    ):
        *_, refused, in_same_reply, retried = Agent("m", tools, approve=yes).run("go").calls
    assert refused.status == "failed"
    assert "has restarted" in refused.output
    assert in_same_reply.status == "failed"
    assert retried.status == "ok"
    assert len(log.read_text().split()) == 2 + len(between)


@contextmanager
def listening(port, transport):
    with subprocess.Popen([sys.executable, SCRIPT, str(port), transport]) as process:
        try:
            wait_for_port(port)
            yield
        finally:
            process.kill()


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_a_large_result_arrives_and_a_restart_is_outlasted(transport, path):
    config = {"a": {"url": f"http://127.0.0.1:{(port := free_port())}/{path}"}}
    (first := listening(port, transport)).__enter__()
    with mcp_tools(config) as tools:
        try:
            assert len(called(tools, "get_note", number=-3_000_000).output) == 3_000_000
        finally:
            first.__exit__(None, None, None)
        time.sleep(0.2)
        assert called(tools, "add_note", text="lost").status == "failed"
        with listening(port, transport):
            assert called(tools, "add_note", text="milk").status == "ok"
            assert called(tools, "get_note", number=1).output == "milk"


class Sessions(BaseHTTPRequestHandler):
    """Answers with events, and only within a session that it knows."""

    def do_POST(self):
        state = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        session = self.headers["mcp-session-id"]
        if request["method"] == "initialize":
            state.started.append(session := f"s{len(state.started)}")
            state.known.add(session)
        is_call = request["method"] == "tools/call"
        is_lost = session and (session not in state.known or (is_call and state.forgets))
        state.calls += is_call and not is_lost
        if is_call and state.dies:
            return self.die_after_an_event_id()
        self.send_response(state.refusal if is_lost else 200 if "id" in request else 202)
        self.send_header("content-type", "text/event-stream")
        self.send_header("mcp-session-id", session) if session else None
        self.end_headers()
        if "id" in request and not is_lost:
            reply = {"jsonrpc": "2.0", "id": request["id"]} | raw_mcp.answer(request, state.file)
            self.wfile.write(f"data: {json.dumps(reply)}\n\n".encode())
        return None

    def die_after_an_event_id(self):
        """An id invites the SDK to reconnect, as a server with an event store does."""
        self.server.shutdown()
        self.server.socket.close()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(b"id: 1\nretry: 10\ndata: \n\n")

    def log_message(self, *args):
        pass


@pytest.fixture
def http(tmp_path):
    large = {"content": [{"type": "text", "text": "x" * 2_000_000}]}
    raw_mcp.entry(tmp_path, ["pay", {"name": "large", "result": large}])
    with ThreadingHTTPServer(("127.0.0.1", 0), Sessions) as server:
        vars(server).update(started=[], known=set(), calls=0, forgets=False, dies=False)
        server.refusal, server.file = 404, tmp_path / "raw.tools.json"
        server.config = {"a": {"url": f"http://127.0.0.1:{server.server_port}"}}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_an_expired_session_is_started_again_once_for_all_its_calls(http):
    async def together(tool):
        return await asyncio.gather(*(tool() for _ in range(4)))

    with mcp_tools(http.config) as tools:
        http.known.clear()
        assert len(asyncio.run(together(tools[0]))) == 4
        assert (http.calls, len(http.started)) == (4, 2)
        http.forgets = True
        assert {called(tools, "pay").status for _ in range(8)} == {"failed"}
        assert (http.calls, len(http.started)) == (4, 2 + connection.MOST_RESTARTS)


def test_after_a_400_only_the_next_call_gets_a_new_session(http):
    with mcp_tools(http.config) as tools:
        http.known.clear()
        http.refusal = 400
        assert [called(tools, "pay").status for _ in range(2)] == ["failed", "ok"]
        assert (http.calls, len(http.started)) == (1, 2)


def test_a_refused_reconnection_after_the_call_was_taken_is_unknown(http):
    with mcp_tools(http.config) as tools:
        http.dies = True
        assert called(tools, "pay").status == "unknown"
    assert http.calls == 1


def test_an_event_has_a_stated_limit(http, monkeypatch):
    with mcp_tools(http.config) as tools:
        assert len(called(tools, "large").output) == 2_000_000
    monkeypatch.setattr(connection, "MAX_EVENT_BYTES", 1_000_000)
    with mcp_tools(http.config, read_only="large") as tools:
        assert "1000000 byte limit" in called(tools, "large").output
        assert called(tools, "pay").status == "ok"
