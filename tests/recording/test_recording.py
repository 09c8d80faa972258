import asyncio
import gc
import json
import re
import resource
import signal
import subprocess
import sys
import threading
import uuid

import httpx
import pytest

from ollama_agent import (
    AgentError,
    Client,
    DefinitionError,
    FixtureError,
    LimitReached,
    OllamaError,
    Player,
    Recorder,
    ReplayMismatch,
    tool,
)
from ollama_agent.events import Text
from ollama_agent.recording.store import load
from tests.support.fake import DROP, Raw, Say, call, capture, error, line, text_line, until_hang_up
from tests.support.helpers import PAY, Bank, fail, plus, returning, statuses, yes

FRESH = tool(lambda: {"z": str(uuid.uuid4()), "a": 1}, name="fresh_id", description="Make an id.")


def contents(folder):
    return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def recorded(server, make, folder):
    server.script(call("fresh_id"), "21 °C")
    return make(FRESH).run("tea?", record=folder)


def test_the_exact_bytes_are_stored_and_no_headers(server, make, run, folder):
    reply = b'{"done":true,  "message":{"content":"21 \xc2\xb0C \\u003c"}}\n'
    server.script(Raw([reply[:30], reply[30:]], headers={"set-cookie": "crumb"}))
    run(make(headers={"Authorization": "Bearer hunter2"}), record=folder)
    response = f"001.response.{'ndjson' if run.streams else 'json'}"
    files = contents(folder)
    assert list(files) == ["001.request.json", response, "manifest.json"]
    assert (files["001.request.json"], files[response]) == (server.bodies[0], reply)
    assert not re.search(b"hunter2|crumb|/home/|" + bytes(folder.parent), b"".join(files.values()))


def test_recording_does_not_delay_a_stream(server, make, folder):
    seen = threading.Event()
    server.script(
        Raw([text_line("One"), lambda _: seen.wait(20) or 1 / 0, text_line("Two", done=True)])
    )
    with make().stream("go", record=folder) as events:
        texts = [(event.text, seen.set())[0] for event in events if isinstance(event, Text)]
    assert (
        texts
        == [e.text for e in make().stream("go", replay=folder) if isinstance(e, Text)]
        == ["One", "Two"]
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_replay_needs_no_server_and_runs_no_tool(server, make, run, folder, streamed):
    bank = Bank()
    server.script(Say("So.", [("fresh_id", {}), *PAY.calls, ("nope", {})], thinking="Hm"), "Done")
    agent = make(FRESH, bank.tool, approve=yes)
    live = (agent.stream if streamed else agent.events)("go", record=folder).finish()
    server.stop()
    assert run(make(FRESH, bank.tool), replay=folder) == live
    assert bank.paid == [5]


def test_tools_run_for_real_on_request_and_the_mismatch_names_the_tool(make, run, recorded, folder):
    with pytest.raises(ReplayMismatch, match=r"step 2.*\n.*\(result of fresh_id\)"):
        run(make(FRESH), "tea?", replay=folder, run_tools=True)


def test_a_changed_request_fails_briefly_and_never_goes_live(server, make, run, recorded, folder):
    described = tool(FRESH.function, name="fresh_id", description="Make\na " + "long " * 500)
    asked = len(server.headers)
    with pytest.raises(ReplayMismatch) as caught:
        run(
            make(described, options={"seed": 1}, think=True, keep_alive=1), "coffee?", replay=folder
        )
    lines = str(caught.value).splitlines()
    assert "step 1" in lines[0]
    assert lines[1:4] == ["messages[0].content (user)", '  - "tea?"', '  + "coffee?"']
    assert lines[4] == "tools[0].function.description (fresh_id)"
    assert f"record={str(folder)!r}" in lines[-1]
    assert (len(lines) <= 12, max(map(len, lines[1:-1])) < 130, len(server.headers)) == (
        True,
        True,
        asked,
    )


def test_missing_unused_and_surplus_exchanges_have_their_own_messages(
    server, make, recorded, folder
):
    with pytest.raises(FixtureError, match="no fixture at"):
        make().run("tea?", replay=folder / "absent")
    with pytest.raises(ReplayMismatch, match="step 2 was never requested"):
        make(FRESH, max_steps=1).run("tea?", replay=folder)
    player = Player(folder)
    make(FRESH).run("tea?", replay=player)
    with pytest.raises(ReplayMismatch, match="one request too many"):
        make(FRESH).run("tea?", replay=player)


def test_changing_values_can_be_ignored(make, recorded, folder):
    for rule in ("messages[0].content", re.compile("tea|coffee")):
        assert make(FRESH).run("coffee?", replay=Player(folder, ignore=[rule])).text == "21 °C"


@pytest.mark.parametrize(
    ("replies", "settings"),
    [
        ([capture("midstream_error")], {}),
        ([Raw([text_line("Half")])], {}),
        ([Raw([b"<html>"], 502)] * 4, {}),
        ([Raw([b"not json\n"])], {}),
        ([DROP] * 4, {}),
        ([capture("overflow_truncate_false")] * 3, {}),
        ([call("plus", x=1, y=1)] * 2, {"max_steps": 2}),
        ([Raw([lambda connection: connection.recv(1)])], {"max_seconds": 0.3}),
    ],
)
def test_a_failed_run_replays_as_the_same_failure(
    server, make, run, folder, no_backoff, cli, replies, settings
):
    server.script(*replies)
    with pytest.raises(AgentError) as live:
        run(make(plus, **settings), record=folder)
    server.stop()
    with pytest.raises(type(live.value)) as replayed:
        run(make(plus, **settings), replay=folder)
    assert (str(replayed.value), replayed.value.result) == (str(live.value), live.value.result)
    played = cli("replay", folder)
    assert (played.exit_code, played.stdout, str(live.value) in played.stderr) == (1, "", True)


def test_a_grown_window_replays(server, make, folder):
    server.script(capture("overflow_truncate_false"), "a", "b")
    agent = make()
    agent.run("first", record=folder / "1")
    agent.run("second", record=folder / "2")
    assert [
        agent.run(prompt, replay=folder / n).text for n, prompt in [("2", "second"), ("1", "first")]
    ] == ["b", "a"]


def test_only_a_finished_run_replaces_a_good_fixture(server, make, recorded, folder):
    before = contents(folder)
    server.script(error(400, "no"), "new")
    with pytest.raises(OllamaError) as caught:
        make().run("again", record=folder)
    assert contents(folder) == before
    assert "run.partial" in caught.value.__notes__[0]
    make().run("again", record=folder)
    assert list(contents(folder)) == ["001.request.json", "001.response.json", "manifest.json"]
    assert list(folder.parent.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("name", "text"), [("notes.txt", "mine"), ("manifest.json", '{"name": "my app"}')]
)
def test_a_folder_that_holds_anything_else_is_refused(server, make, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(FixtureError, match=name):
        make().run("go", record=tmp_path)
    assert (contents(tmp_path), server.headers) == ({name: text.encode()}, [])


def test_two_recorders_never_share_a_folder(make, folder):
    with Recorder(folder), pytest.raises(FixtureError, match="Another run is recording"):
        make().run("go", record=folder)


def test_concurrent_runs_share_one_recorder_and_replay_in_any_order(server, make, folder):
    server.respond = lambda r: (
        call("fresh_id") if len(r["messages"]) == 1 else Say(r["messages"][-1]["content"])
    )

    async def gather(prompts, **fixture):
        results = await asyncio.gather(*(make(FRESH).arun(prompt, **fixture) for prompt in prompts))
        return dict(zip(prompts, results, strict=True))

    with Recorder(folder) as recorder:
        live = asyncio.run(gather("abcdef", record=recorder))
    player = Player(folder)
    assert asyncio.run(gather("fedcba", replay=player)) == live
    player.check_all_used()


def test_a_client_records_and_replays(server, folder):
    server.script("Hi")
    payload = {"model": "m", "messages": []}
    live = Client(server.url).chat(payload, record=folder)
    assert Client(server.url).chat(dict(reversed(payload.items())), replay=folder) == live


PAYER = """
import os, sys
from ollama_agent import Agent, tool

def log(text):
    with open(sys.argv[1], "a") as file:
        file.write(text)

@tool(writes=True)
def pay(amount: int) -> str:
    "Pay."
    log(str(amount))
    if amount == 2:
        os.kill(os.getpid(), int(sys.argv[2]))
    return "paid"

agent = Agent("m", [pay], host=sys.argv[3], approve=lambda call: True)
result = agent.run("go", **dict(zip(["record", "fork"], sys.argv[4:])))
print(*[call.status for call in result.calls])
"""


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_is_readable_and_resumes_without_repeating_a_write(server, folder, cli, sent):
    def launch(*fixtures):
        command = [sys.executable, "-c", PAYER, ledger, str(int(sent)), server.url, *fixtures]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    ledger = folder.with_name("ledger")
    server.script(
        call("pay", amount=1), Say(calls=[("pay", {"amount": 2}), ("pay", {"amount": 3})])
    )
    assert launch(folder).returncode == -sent
    fixture = load(folder)
    assert fixture.outcome == "incomplete"
    assert [[call.status for call in each.results] for each in fixture.steps] == [
        ["ok"],
        ["unknown"],
    ]
    assert "incomplete" in cli("show", folder).stdout
    assert cli("replay", folder).exit_code == 1

    server.script(call("pay", amount=2), "Done")
    assert launch(folder.with_name("resumed"), folder).stdout == "ok unknown ok unknown\n"
    assert ledger.read_text() == "123"


def test_a_kill_mid_reply_leaves_the_old_fixture_and_the_finished_steps(server, recorded, folder):
    before, waiting = contents(folder), threading.Event()
    server.script(call("pay", amount=1), Raw([lambda _: waiting.set(), until_hang_up(server)]))
    with subprocess.Popen(
        [sys.executable, "-c", PAYER, folder.with_name("ledger"), "9", server.url, folder]
    ) as process:
        waiting.wait(60)
        process.kill()
    assert contents(folder) == before
    partial = folder.with_name("run.partial")
    with (partial / "journal.ndjson").open("a") as journal:
        journal.write('["exchanges",1,{"sta')
    assert [exchange.is_finished for exchange in load(partial).steps] == [True, False]


def test_a_full_disk_stops_the_run_before_an_unrecorded_write(server, folder):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    ledger = folder.with_name("ledger")
    server.script(call("pay", amount=1), Say("x" * 5000, [("pay", {"amount": 3})]))
    command = [sys.executable, "-B", "-c", PAYER, ledger, "9", server.url, folder]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=fill_disk)
    assert "FixtureError: Cannot record to" in done.stderr
    fixture = load(folder)
    assert (fixture.outcome, fixture.steps[0].is_finished, ledger.read_text()) == (
        "incomplete",
        True,
        "1",
    )


def test_a_fork_replays_its_first_steps_and_goes_on_live(server, make, run, recorded, folder):
    server.script("Another answer")
    forked, agent = folder.with_name("forked"), make(FRESH, system="New.").replace(model="other")
    result = run(agent, "coffee?", fork=folder, at=1, record=forked)
    assert (result.calls, result.text) == (recorded.calls, "Another answer")
    assert (len(server.requests), server.requests[2]["model"]) == (3, "other")
    assert [exchange.entry.inherited for exchange in load(forked).steps] == [True, False]
    assert run(agent, "coffee?", replay=forked) == result
    with pytest.raises(DefinitionError, match="new folder"):
        run(agent, fork=folder, record=folder)


def test_a_failed_run_resumes_after_its_last_good_step(server, make, folder):
    bank = Bank()
    server.script(PAY, capture("midstream_error"), "Done")
    with pytest.raises(OllamaError):
        make(bank.tool, approve=yes).run("go", record=folder)
    assert (statuses(make(bank.tool, approve=yes).run("go", fork=folder)), bank.paid) == (
        ["ok"],
        [5],
    )


def test_a_run_stopped_by_a_limit_resumes_with_the_call_it_did_not_make(server, make, folder):
    server.script(call("plus", x=1, y=1), "2")
    with pytest.raises(LimitReached):
        make(plus, max_steps=1).run("go", record=folder)
    assert statuses(make(plus).run("go", fork=folder)) == ["ok"]


def resave(data, indent):
    decoder, text, values = json.JSONDecoder(), data.decode(), []
    while text := text.lstrip():
        value, end = decoder.raw_decode(text)
        values.append(json.dumps(value, indent=indent, sort_keys=True))
        text = text[end:]
    return "\n".join(values).encode()


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.strip(),
        *(lambda data, indent=indent: resave(data, indent) for indent in (None, 0, 4, "\t")),
    ],
)
def test_files_as_people_save_them_replay_the_same(server, make, run, folder, cli, save):
    server.script(call("fresh_id"), "21 °C")
    live = run(make(FRESH), record=folder)
    copy = folder.with_name("copy")
    copy.mkdir()
    for name, data in contents(folder).items():
        (copy / name).write_bytes(save(data))
    assert run(make(FRESH), replay=copy) == live
    assert cli("diff", folder, copy).exit_code == 0


def test_a_folder_of_only_the_pairs_is_a_fixture(make, run, recorded, folder):
    (folder / "manifest.json").unlink()
    assert run(make(FRESH), "tea?", replay=folder).messages == recorded.messages


def oversize(file):
    with file.open("r+b") as opened:
        opened.truncate(2**32)


@pytest.mark.parametrize("name", ["001.request.json", "002.response.json", "manifest.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(file.read_bytes()[:-30]),
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(b"[1]"),
        lambda file: file.write_bytes(b"[" * 100_000 + b"]" * 100_000),
        lambda file: file.write_text(file.read_text("utf-8"), "utf-16"),
        oversize,
    ],
)
def test_a_damaged_file_is_named(make, recorded, folder, cli, name, damage):
    damage(folder / name)
    with pytest.raises(FixtureError, match=name):
        make(FRESH).run("tea?", replay=folder)
    assert cli("show", folder).exit_code == 2


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 99}, "Upgrade ollama-agent"),
        ({"exchanges": [{"run": 7}]}, "no run 7"),
        ({"exchanges": [{"status": "fine"}]}, "damaged at exchanges.0..status"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(recorded, folder, change, said):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | change))
    with pytest.raises(FixtureError, match=f"manifest.json.*{said}"):
        load(folder)


def test_a_missing_file_is_named(recorded, folder):
    (folder / "001.response.json").unlink()
    with pytest.raises(FixtureError, match=r"001\.response\.json"):
        load(folder)


def test_an_empty_recording_replaces_nothing(recorded, folder):
    before = contents(folder)
    with Recorder(folder):
        pass
    assert contents(folder) == before


def test_resuming_needs_the_same_prompt_and_the_latest_attempt(server, make, recorded, folder):
    with pytest.raises(DefinitionError, match="not the recorded one"):
        make(FRESH).run("coffee?", fork=folder)
    with pytest.raises(OllamaError):
        make(FRESH).run("tea?", record=folder)
    with pytest.raises(FixtureError, match=r"run\.partial holds a later"):
        make(FRESH).run("tea?", fork=folder)


def test_a_typed_run_replays_from_the_command_line(server, make, folder, cli):
    server.script("[1]")
    make().run("go", output=list[int], record=folder)
    assert cli("replay", folder, "--model", "m").stdout == "[1]\n"


def test_one_ignore_rule_may_be_given_bare(make, recorded, folder):
    with pytest.raises(ReplayMismatch):
        make(FRESH).run("coffee?", replay=Player(folder, ignore="messages[*].images"))


@pytest.mark.parametrize("approve", [None, yes])
def test_a_write_that_has_become_a_read_is_a_mismatch(server, make, folder, approve):
    bank = Bank()
    server.script(PAY, "ok")
    make(bank.tool, approve=approve).run("go", record=folder)
    with pytest.raises(ReplayMismatch, match="pay was a write"):
        make(bank.pay).run("go", replay=folder)


def interrupt_a_payment(server, make, folder):
    bank = Bank([fail(KeyboardInterrupt())])
    server.script(PAY)
    with pytest.raises(KeyboardInterrupt):
        make(bank.tool, approve=yes).run("go", record=folder)
    return bank


@pytest.mark.parametrize("resumed", ["run", "run.partial"])
def test_a_failed_attempt_does_not_hide_an_unfinished_write(server, make, folder, resumed):
    bank = interrupt_a_payment(server, make, folder)
    server.script(capture("model_404"), PAY, "ok")
    with pytest.raises(OllamaError):
        make(bank.tool, approve=yes).run("go", record=folder)
    result = make(bank.tool, approve=yes).run("go", fork=folder.with_name(resumed))
    assert (set(statuses(result)), bank.paid) == ({"unknown"}, [5])


@pytest.mark.parametrize("has_good_fixture", [False, True])
def test_an_unfinished_write_is_set_aside_and_never_deleted(server, make, folder, has_good_fixture):
    if has_good_fixture:
        server.script("First")
        make().run("go", record=folder)
    interrupt_a_payment(server, make, folder)
    server.script("Second")
    make().run("go", record=folder)
    kept = load(folder.with_name("run.unfinished-1"))
    assert [call.status for call in kept.records] == ["unknown"]
    assert make().run("go", replay=folder).text == "Second"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_run_cancelled_after_a_replys_last_byte_resumes(server, make, folder, streamed):
    async def cancel():
        agent = make(plus, transport=httpx.MockTransport(answer))
        run = (
            agent.astream("go", record=folder).finish()
            if streamed
            else agent.arun("go", record=folder)
        )
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(run)

    def answer(request):
        async def body():
            yield b"".join(map(line, call("plus", x=1, y=1).chunks(json.loads(request.content))))
            raise asyncio.CancelledError

        is_chat = request.url.path == "/api/chat"
        return httpx.Response(200, content=body()) if is_chat else httpx.Response(404)

    asyncio.run(cancel())
    server.script("2")
    assert (statuses(make(plus).run("go", fork=folder)), len(server.requests)) == (["ok"], 1)


def test_breaking_out_of_a_stream_frees_the_folder(server, make, folder):
    server.script("Hello there", "Again")
    gc.disable()
    try:
        for event in make().stream("go", record=folder):
            if isinstance(event, Text):
                break
        assert make().run("go", record=folder).text == "Again"
    finally:
        gc.enable()


def test_a_chat_stores_its_history_once_and_continues_with_the_same_messages(server, make, folder):
    agent, history = make(returning("x" * 500), system="S", max_result=100), None
    with Recorder(folder) as recorder:
        for turn in range(4):
            server.script(
                Say("So.", [("get", {})], thinking="Hm"), Say(), Say("Done", thinking="Ok")
            )
            images = [] if turn else [b"picture" * 1000]
            history = agent.run("go", history=history, images=images, record=recorder).messages
        assert (folder / "journal.ndjson").read_text().count(history[1]["images"][0]) == 1
    fixture = load(folder)
    assert fixture.conversation() == history
    assert fixture.turns[3].asked.history == history[:-4]


def test_a_fork_uses_a_result_that_was_edited_by_hand(server, make, folder):
    server.script(Say(calls=[("plus", {"x": 20, "y": 22}), ("get", {})]), "42", "7")
    agent = make(plus, returning("x" * 500), max_result=100)
    agent.run("go", record=folder)
    request = folder / "002.request.json"
    request.write_text(request.read_text().replace('"42"', '"7"'))
    assert [each.output for each in agent.run("go", fork=folder, at=1).calls] == ["7", "x" * 500]


def test_runs_in_reverse_order_are_found_without_comparing_them_all(
    server, make, folder, monkeypatch
):
    server.respond = lambda request: Say("ok")
    agent, prompts = make(), [f"question {number}" for number in range(40)]
    with Recorder(folder) as recorder:
        for prompt in prompts:
            agent.run(prompt, record=recorder)
    compared, changes = [], Player._changes
    monkeypatch.setattr(Player, "_changes", lambda *args: compared.append(1) or changes(*args))
    player = Player(folder)
    for prompt in reversed(prompts):
        agent.stream(prompt, replay=player).finish()
    assert len(compared) <= 2 * len(prompts)


def test_recording_syncs_off_the_event_loop(server, make, folder, monkeypatch):
    threads = []
    monkeypatch.setattr("os.fsync", lambda descriptor: threads.append(threading.current_thread()))
    server.script(PAY, "ok", PAY, "changed")
    for _ in "ab":
        asyncio.run(make(Bank().tool, approve=yes).arun("go", record=folder))
    assert threads and threading.current_thread() not in threads
