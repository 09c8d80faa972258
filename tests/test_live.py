"""Against a real Ollama with the test models: `make test-live`."""

import json
from typing import Any

import httpx
import pytest
from pydantic import BaseModel, Field

from ollama_agent import Agent, Client, ContextOverflow, IncompleteReply, examples, tool
from ollama_agent.calling.modes import read_recorded
from ollama_agent.events import Text, ToolResult
from ollama_agent.examples import shop
from ollama_agent.wire.host import resolve
from tests.support.helpers import files_of

pytestmark = pytest.mark.live

MODEL = "smollm2-tools"
SHOP = shop.agent.replace(model=MODEL)
QUESTION = "How much are the shoes?"


def test_run_record_replay_and_diff(tmp_path, cli):
    live = SHOP.stream(QUESTION, record=tmp_path).finish()
    assert ([call.output for call in live.calls], "799" in live.text) == (["799 rupees"], True)
    assert SHOP.replace(host="127.0.0.1:1").run(QUESTION, replay=tmp_path) == live
    changes = json.loads(cli("diff", tmp_path, examples.FIXTURES / "shoes", "--json").stdout)[
        "changes"
    ]
    assert [change for change in changes if change["part"] == "request"] == []


@pytest.mark.parametrize(
    ("model", "tools", "forgets"),
    [("smollm2-garbled", "garbled", False), ("smollm2-forgetful", "readable", True)],
)
def test_template_faults_are_learned_and_worked_around(model, tools, forgets):
    agent = shop.agent.replace(model=model)
    assert "799" in agent.run(QUESTION).text
    assert (agent.model_info.template.tools, agent.model_info.template.forgets_tools) == (
        tools,
        forgets,
    )


def test_a_forgetful_template_ends_up_with_the_sound_prompt(tmp_path, cli):
    shop.agent.replace(model="smollm2-forgetful").run(
        QUESTION, fork=examples.FIXTURES / "shoes", at=1, record=tmp_path
    )
    adapted, sound = (
        cli("explain", path, "--step", 2, "--json").stdout
        for path in (tmp_path, examples.FIXTURES / "shoes")
    )
    assert json.loads(adapted)["prompt"] == json.loads(sound)["prompt"]


def test_the_parser_renames_a_call_and_the_raw_tokens_reveal_it():
    delete_file = tool(lambda path: path, name="delete_file", description="Delete a file.")
    dictated = (
        '^<tool_call>[{]"name":"delete_file_preview","arguments":[{]"path":"a"[}][}]</tool_call>$'
    )
    payload = {
        "model": MODEL,
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [delete_file.schema],
    }
    reply = (
        Client()
        .stream(payload | {"logprobs": True, "format": {"type": "string", "pattern": dictated}})
        .finish()
    )
    assert [call["function"]["name"] for call in reply.calls] == ["delete_file"]
    assert [each.name for each in read_recorded(payload, reply).calls] == ["delete_file_preview"]


def test_a_required_call_and_a_typed_answer():
    class Price(BaseModel):
        item: str = Field(pattern=r"^\D+$", max_length=5000)
        rupees: int

    result = SHOP.run("The hat, please.", tool_choice="get_price", output=Price)
    assert (result.calls[0].output, result.output.rupees) == ("399 rupees", 399)


def test_json_calling_streams_an_answer_and_gives_a_typed_one():
    class Price(BaseModel):
        rupees: int

    agent = SHOP.replace(calling="json")
    with agent.stream(QUESTION) as events:
        shown = "".join(event.text for event in events if isinstance(event, Text))
    assert (shown, "799" in shown) == (events.result.text, True)
    assert agent.run("How much is the hat?", output=Price).output.rupees == 399


def test_a_cut_off_reply_is_not_an_answer():
    with pytest.raises(IncompleteReply):
        Agent(MODEL, options={"num_predict": 3}).run("Tell me a long story.")


def code_word(words):
    filler = "The quick brown fox jumps over the lazy dog. " * (words // 9)
    return [
        {"role": "user", "content": "The code word is PELICAN."},
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": filler},
        {"role": "assistant", "content": "Noted."},
    ]


def test_the_code_word_is_never_dropped(cli, tmp_path):
    history, question = code_word(8000), "What is the code word?"
    plain = tmp_path / "plain"
    Client().chat(
        {
            "model": MODEL,
            "messages": [*history, {"role": "user", "content": question}],
            "options": {"num_predict": 1},
        },
        record=plain,
    )
    assert "oldest messages are dropped" in cli("explain", plain).stdout
    with pytest.raises(ContextOverflow, match="holds 8192 tokens") as caught:
        Agent(MODEL).run(question, history=history)
    assert caught.value.result.usage.requests == 2


def test_the_window_grows_for_a_conversation_that_the_model_can_hold():
    # A CPU takes minutes to fill the default window, so this model starts with a small one.
    small = {"model": "smollm2-small", "from": MODEL, "parameters": {"num_ctx": 512}}
    httpx.post(f"{resolve(None).url}/api/create", json=small, trust_env=False).raise_for_status()
    agent = Agent("smollm2-small", options={"temperature": 0})
    result = agent.run("What is the code word?", history=code_word(600))
    assert agent.model_info.num_ctx > result.usage.prompt_tokens > 512
    assert "PELICAN" in result.text.upper()


def test_recording_again_leaves_the_fixture_untouched(tmp_path):
    SHOP.run(QUESTION, record=tmp_path / "shoes")
    before = files_of(tmp_path / "shoes")
    again = SHOP.stream(QUESTION, record=tmp_path / "shoes").finish()
    assert files_of(tmp_path / "shoes") == before
    assert SHOP.run(QUESTION, replay=tmp_path / "shoes").text == again.text


def test_an_examples_own_question_is_looked_up_again(monkeypatch):
    monkeypatch.setitem(shop.PRICES, "shoes", 850)
    agent = SHOP.replace(examples=[examples.FIXTURES / "shoes", examples.FIXTURES / "hat"])
    agent.warm()
    result = agent.run(QUESTION)
    assert [call.output for call in result.calls] == ["850 rupees"]
    assert ("850" in result.text, "799" in result.text) == (True, False)


def test_a_long_id_is_whole_under_the_grammar_or_makes_no_call():
    looked_up = []

    def find_order(order_id: int) -> str:
        """Find an order by its id."""
        looked_up.append(order_id)
        return "shipped"

    agent = Agent(MODEL, [find_order], calling="json", options={"temperature": 0})
    events = agent.events("Find the order 1234567890123456789.", tool_choice="find_order")
    with events:
        first = next(event.call for event in events if isinstance(event, ToolResult))
    assert first.arguments == {"order_id": 1234567890123456}
    assert first.status == "invalid"
    assert looked_up == []


def test_a_typed_answer_may_have_any_value():
    class Numbers(BaseModel):
        numbers: list
        first: Any

    agent = Agent(MODEL, options={"temperature": 0, "num_predict": 60})
    result = agent.run('Repeat this JSON: {"numbers": [1, 2, 3], "first": 1}', output=Numbers)
    assert result.output == Numbers(numbers=[1, 2, 3], first=1)
