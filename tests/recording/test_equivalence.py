"""Recording again keeps the old files only if today's program can replay them."""

import itertools

import pytest

from ollama_agent import Agent, Client, Defer, Paused, Player, Recorder
from ollama_agent.testing import call, scripted
from ollama_agent.wire import messages as wire
from tests.support.fake import Say
from tests.support.helpers import PAY, Bank, files_of, returning, yes


def is_kept(folder, first, second):
    """Both programs take `record` or `replay`. Whatever is left must replay with the second."""
    with Recorder(folder) as recorder:
        first(record=recorder)
    before = files_of(folder)
    with Recorder(folder) as recorder:
        second(record=recorder)
    second(replay=(player := Player(folder)))
    player.check_all_used()
    assert [each.name for each in folder.parent.iterdir()] == [folder.name]
    return files_of(folder) == before


@pytest.fixture
def paying(server, make):
    """A model that pays and then answers, with other durations every time."""
    durations = itertools.count(1)
    server.respond = lambda request: (
        PAY
        if len(request["messages"]) == 1
        else Say("Paid", raw="Paid", end={"total_duration": next(durations)})
    )
    return make(Bank().tool, approve=yes)


def test_noise_and_streaming_leave_the_files(paying, tmp_path):
    assert is_kept(
        tmp_path / "f",
        lambda **fixture: paying.run("go", **fixture),
        lambda **fixture: paying.stream("go", **fixture).finish(),
    )


def test_a_run_that_pauses_and_resumes_leaves_the_files(paying, tmp_path):
    def program(**fixture):
        with pytest.raises(Paused) as paused:
            paying.run("go", approve=lambda call: Defer(), **fixture)
        paying.resume(paused.value.state, {paused.value.calls[0].id: True}, **fixture)

    assert is_kept(tmp_path / "f", program, program)


def asking(**fields):
    payload = {"model": "m", "messages": [wire.user("go")], **fields}
    return lambda **fixture: Client().chat(payload, **fixture)


def with_history(id):
    made = wire.assistant("", calls=[wire.call(id, "get", {})])
    history = [wire.user("a"), made, wire.result(id, "get", "1"), wire.assistant("b")]
    return lambda **fixture: Agent("m").run("go", history=history, **fixture)


def getting(value, **options):
    agent = Agent("m", [returning(value, **options)], approve=yes)
    return lambda **fixture: agent.run("get", **fixture)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (asking(), asking(logprobs=True)),
        (asking(top_logprobs=1), asking(top_logprobs=2)),
        (with_history("one"), with_history("two")),
        (getting("1"), getting(1)),
        (getting(1), getting(1, writes=True)),
    ],
    ids=["logprobs", "top_logprobs", "own call ids", "type of a result", "now a write"],
)
def test_what_replay_would_notice_replaces_the_files(tmp_path, first, second):
    with scripted(lambda sent: call("get") if sent["messages"][-1]["content"] == "get" else "ok"):
        assert not is_kept(tmp_path / "f", first, second)
