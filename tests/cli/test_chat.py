import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ollama_agent._util.text import argument_lines
from tests.support.fake import Raw, Say, call, error, line, text_line, until_hang_up
from tests.support.terminal import Terminal, pasted

AGENTS = """
from ollama_agent import Agent, Context, Defer, Deny, tool

def double(x: int) -> int:
    "Double a number."
    return 2 * x

def essay() -> str:
    "Write at length."
    return "word " * 9000

@tool(writes=True)
def erase(name: str) -> str:
    "Erase."
    return "erased"

async def careful(call):
    return Deny("never") if call.arguments["name"] == "root" else Defer()

def whoami(user: Context[str]) -> str:
    "Name the user."

@tool(writes=True)
def ship() -> str:
    "Ship."
    raise TimeoutError

agent = Agent("m", [double, essay, erase], system="Be brief.")
deferring = agent.replace(approve=careful)
shipper = Agent("m", [ship])
router = Agent("m", [agent.as_tool(name="clerk", description="Erases.")])
personal = Agent("m", [whoami])
"""
CHAT = ("chat", "--agent", "mine.py")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, server):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    (tmp_path / "mine.py").write_text(AGENTS)


@pytest.fixture
def terminal(server):
    started, respond = [], server.respond
    server.respond = lambda request: Say(".") if is_warming(request) else respond(request)
    yield lambda *args: started.append(Terminal(*args)) or started[-1]
    for each in started:
        each.close()


def is_warming(request):
    return request.get("options", {}).get("num_predict") == 1


def said(server):
    """What each request held, without the system prompt."""
    asked = [request for request in server.requests if not is_warming(request)]
    return [[message["content"] for message in request["messages"][1:]] for request in asked]


def test_commands_are_not_sent_to_the_model(server, cli):
    server.script("A", "B")
    done = cli(*CHAT, input="/help\n/tools\n/retry\n/nope\n/clear all\n/etc/hosts?\n /tmp\n/bye\nx")
    assert said(server) == [["/etc/hosts?"], ["/etc/hosts?", "A", "/tmp"]]
    shown = ["/retry  Send", "erase(name) [writes]  Erase.", "no message", "Unknown command: /nope"]
    assert ([each for each in shown if each not in done.stderr], done.stdout) == ([], "A\nB\n")


def test_clear_and_retry_record_and_replay(server, cli):
    server.script("A", "B", "C", error(400, "no"), "D")
    chat = cli(*CHAT, "--record", "out", input="1\n2\n/retry\n/clear\n3\n/retry\n")
    assert said(server) == [["1"], ["1", "A", "2"], ["1", "A", "2"], ["3"], ["3"]]
    replay = cli("replay", "out", "--agent", "mine.py")
    assert (replay.exit_code, replay.stdout, chat.stdout) == (0, "A\nB\nC\nD\n", "A\nB\nC\nD\n")
    server.script("E", "F")
    cli(*CHAT, "--continue", "out", input="/retry\n4\n")
    assert said(server)[-2:] == [["3"], ["3", "E", "4"]]


def test_retry_does_not_forget_a_write(server, cli):
    server.script(call("erase", name="x"), "Gone", "Already gone")
    cli(*CHAT, "--allow", "erase", input="Erase\n/retry\n")
    assert said(server)[-1] == ["Erase", "", "erased", "Gone", "Erase"]


@pytest.mark.parametrize(
    "turn",
    [
        [Say("Wait.", [("double", {"x": "2"}), ("essay", {})], "Hm."), Say("Four", thinking="So.")],
        [call("erase", name="x"), call("absent"), "No"],
        [Say(raw='<tool_call>{"name": "double", "argu'), "Sorry"],
        [call("double", x=2), error(400, "no")],
        [error(400, "no")],
        [Say("Cut", end={"done_reason": "length"})] * 3,
        [Say('<tool_call>{"name": "double", "argu')] * 3,
    ],
)
def test_continue_sends_what_an_unbroken_chat_would(server, cli, turn):
    def last_request(*sittings):
        for at, text in enumerate(sittings):
            cli(*CHAT, "--continue" if at else "--record", "out", input=text)
        return server.requests[-1]["messages"]

    def respond(request):
        if request["messages"][-1]["content"] == "2":
            server.replies.clear()
            server.script(*turn)
        is_plain = request["messages"][-1]["content"] in ("1", "3")
        return Say("Yes") if is_plain else server.replies.pop(0)

    server.respond = respond
    assert last_request("1\n2\n", "3\n") == last_request("1\n2\n3\n")


def test_a_recorded_chat_about_a_large_image_goes_on(server, cli, tmp_path):
    (tmp_path / "big.png").write_bytes(bytes(20_000_000))
    server.respond = lambda request: server.bodies.clear() or Say(str(len(request["messages"])))
    cli("run", "Look", "--image", "big.png", "--record", "out")
    done = [cli("chat", "--continue", "out", input=text) for text in ("a\nb\nc\nd\ne\n", "f\n")]
    assert [each.stdout.split() for each in done] == [["3", "5", "7", "9", "11"], ["13"]]
    assert (tmp_path / "out/manifest.json").stat().st_size < 30_000_000  # The image, once.
    shutil.rmtree(tmp_path / "out")


def test_a_deferred_write_without_a_terminal_says_what_to_do(server, cli):
    server.script(call("erase", name="x"), "No")
    done = cli("run", "go", "--agent", "mine.py:deferring", "--json", input="y\n")
    assert json.loads(done.stdout)["calls"][0]["status"] == "denied"
    assert "no terminal to approve this write on. To let it run: --allow erase" in done.stderr


@pytest.mark.parametrize("command", [["chat"], ["run", "go"]])
def test_an_agent_that_needs_a_context_is_refused_at_once(cli, command):
    done = cli(*command, "--agent", "mine.py:personal")
    assert (done.exit_code, "whoami needs a context, which the" in done.stderr) == (2, True)


def test_piped_input_loads_no_line_editor(server):
    server.script("A")
    command = [sys.executable, "-X", "importtime", "-m", "ollama_agent", *CHAT]
    done = subprocess.run(command, input="1\n", capture_output=True, text=True)
    assert (done.stdout, "prompt_toolkit" in done.stderr, len(server.bodies)) == ("A\n", False, 1)


def test_arguments_are_shown_whole_and_cannot_pose_as_others():
    edits = [{"old": 'a\r\n"path": "b"\x1b[2J', "n": 1}]
    assert list(argument_lines({"path": "a\u200b", "edits": edits, "long": "x" * 40}, 40)) == [
        '  "path": "a\\u200b"',
        '  "edits":',
        "    [0]",
        '      "old":',
        "        │ a\\r",
        '        │ "path": "b"\\u001b[2J',
        '      "n": 1',
        '  "long":',
        f"    │ {'x' * 34}",
        "    ┆ xxxxxx",
    ]


def test_a_stopped_reply_is_forgotten_and_its_retry_replays(server, terminal, cli):
    hold = until_hang_up(server)
    server.script(Raw([text_line("Once upon"), hold]), Raw([hold]), "The end")
    chat = terminal(*CHAT, "--record", "out")
    chat.enter("tory\x01s\r")
    chat.expect("Once upon", "\x03")
    chat.enter("/retry\r")
    chat.expect("waiting for m", "\x03")
    chat.enter("/retry\r")
    assert (chat.end(), said(server)) == (0, [["story"]] * 3)
    assert cli("replay", "out", "--agent", "mine.py").stdout == "The end\n"


@pytest.mark.parametrize(
    "keys", [pasted("  a\r\n/clear\r\nb\r\n") + "\r", "  a\r/clear\rb\r"], ids=["marked", "bare"]
)
def test_a_pasted_block_is_one_message(server, terminal, keys):
    server.script("A")
    chat = terminal(*CHAT)
    chat.enter(keys)
    assert (chat.end(), said(server)) == (0, [["  a\n/clear\nb"]])


def test_refusing_with_a_reason_and_always_allowing(server, terminal):
    names = ("a", "b", "c", "root")
    server.script(*(call("erase", name=name) for name in names), "Done")
    chat = terminal("chat", "--agent", "mine.py:deferring")
    chat.enter("go\r")
    assert '"name": "a"' in chat.enter("yes but not that\r")
    chat.enter("n keep it\r")
    chat.enter("a\r")
    assert chat.end() == 0
    first, second, third, last = said(server)[-1][2::2]
    assert ("keep it" in first, second, third, "never" in last) == (True, "erased", "erased", True)


def test_a_repeat_is_asked_about_even_after_always(server, terminal):
    server.script(*[call("erase", name=name) for name in "abaa"], "Done")
    chat = terminal(*CHAT)
    assert "repeat" not in chat.enter("go\r")
    chat.enter("a\r")
    chat.expect("This is a repeat", "")
    chat.enter("y\r")
    chat.enter("n\r")
    assert chat.end() == 0
    assert [told[:7] for told in said(server)[-1][2::2]] == [*["erased"] * 3, "Not run"]


@pytest.mark.parametrize("allow", [[], ["--allow", "ship"]])
def test_a_person_who_has_checked_can_run_an_unknown_write(server, terminal, allow):
    server.script(call("ship"), "Unsure", call("ship"), "Unsure again")
    chat = terminal("chat", "--agent", "mine.py:shipper", *allow)
    chat.enter("go\r")
    if not allow:
        chat.enter("y\r")
    chat.enter("I checked, do it\r")
    chat.expect("may have been applied", "")
    chat.enter("y\r")
    assert chat.end() == 0
    assert "the write timed out" in said(server)[-1][-1]


def test_the_question_says_that_an_earlier_turn_made_the_write(server, terminal):
    server.script(call("erase", name="a"), error(400, "crashed"), call("erase", name="a"), "Done")
    chat = terminal(*CHAT)
    chat.enter("go\r")
    chat.enter("y\r")
    chat.enter("continue\r")
    chat.expect("made earlier in this conversation", "")
    chat.enter("n\r")
    assert chat.end() == 0


def test_retry_keeps_a_turn_whose_inner_agent_made_a_write(server, cli):
    server.script(call("clerk", prompt="Erase a."), call("erase", name="a"), "Erased", "Done", "Hm")
    ran = cli("chat", "--agent", "mine.py:router", "--allow", "erase", input="go\n/retry\n/tools\n")
    assert "it stays in the conversation" in ran.stderr
    assert "clerk(prompt) [writes]" in ran.stderr


def test_allow_lets_no_repeat_run(server, cli):
    server.script(*[call("erase", name="a")] * 2, "Done")
    cli("run", "go", "--agent", "mine.py", "--allow", "erase")
    assert "already done" in said(server)[-1][-1]


def test_text_typed_ahead_or_pasted_answers_no_approval(server, terminal):
    typed = threading.Event()
    slow = Raw([text_line("Sure. "), lambda _: typed.wait(60)])
    slow.parts += map(line, call("erase", name="x").chunks({"model": "m"}))
    server.script(slow, "Not done")
    chat = terminal(*CHAT)
    chat.enter("go\r")
    chat.expect("Sure.", "y\ry")
    typed.set()
    assert "Ignored what was typed" in chat.enter(pasted("y") + "\r")
    assert (chat.end(), "refused" in said(server)[-1][-1]) == (0, True)


def test_warming_starts_before_the_first_message_and_does_not_delay_the_exit(server, terminal):
    warming, released = threading.Event(), threading.Event()
    server.respond = lambda request: Raw([lambda _: (warming.set(), released.wait(120))])
    chat = terminal(*CHAT, "--record", "out")
    assert (warming.wait(60), chat.end(), Path("out").exists()) == (True, 0, False)
    released.set()


def test_a_script_can_wait_for_the_prompt(terminal):
    chat = terminal(*CHAT)
    chat.expect("> ", "\x04")
    assert chat.process.wait(60) == 0
