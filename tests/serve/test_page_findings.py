"""Findings on the page, in real headless Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.endpoints import write_fixture
from tests.support.fake import Say, call, line
from tests.support.helpers import plus, returning
from tests.support.page import press

pytestmark = pytest.mark.system

SOUND = {
    "model": "m",
    "messages": [{"role": "user", "content": "Add"}],
    "tools": [{"type": "function", "function": {"name": "plus", "description": "Add."}}],
    "stream": False,
}
FAULTY = SOUND | {"format": "json"}
CAUSE = "cannot call any of the `tools`"
LOG = "ok " * 100 + "FAILED " + "ok " * 100


@pytest.fixture
def recorded(tmp_path):
    def recording(name, *payloads):
        exchanges = [("/api/chat", each, line(Say("[3]").chunks(each)[0])) for each in payloads]
        write_fixture(tmp_path / "runs" / name, *exchanges)

    return recording


@pytest.fixture
def browse(serve, visit, tmp_path):
    def browsing(query, **context):
        return visit(serve(fixtures=tmp_path / "runs"), f"#fixtures?{query}", **context)

    return browsing


@pytest.fixture
def route(server, make, tmp_path):
    """Records a router, whose agent gives these replies."""

    def recording(name, *replies, suffix=""):
        def clerk(task: str) -> str:
            """Ask the clerk."""
            return make(plus).run(task).text + suffix

        server.script(call("clerk", task="Add"), *replies, f"It is {replies[-1]}{suffix}")
        make(clerk).run("Go", record=tmp_path / "runs" / name)

    return recording


@pytest.fixture
def routers(route, browse):
    route("a", call("plus", x=1, y=3), call("plus", x=4, y=1), "5")
    route("b", call("plus", x=1, y=2), "3")
    return browse("name=./runs/a&with=./runs/b")


@pytest.fixture
def editor(recorded, browse):
    recorded("a", SOUND)
    return browse("name=./runs/a&edit=1")


def findings(within):
    return within.locator(".row:has(> .label:text-is('finding')) > .content")


def edit(page, payload):
    page.get_by_label("Request", exact=True).fill(json.dumps(payload))


def test_a_run_shows_a_repeated_finding_once_at_its_first_step(recorded, browse):
    recorded("a", SOUND, FAULTY, FAULTY)
    page = browse("name=./runs/a")
    expect(findings(page.locator("#step-2"))).to_contain_text(CAUSE)
    expect(findings(page)).to_have_count(1)
    expect(page.locator(".problems li")).to_contain_text(CAUSE)


def test_a_sound_run_has_no_finding(recorded, browse):
    recorded("a", SOUND)
    page = browse("name=./runs/a")
    expect(page.locator(".heading .badge")).to_have_text("ok")
    expect(findings(page)).to_have_count(0)


def test_a_cut_result_is_shown_as_the_model_got_it(server, make, browse, tmp_path):
    server.script(call("get"), "All passed.")
    make(returning(LOG), max_result=100).run("Test", record=tmp_path / "runs/a")
    page = browse("name=./runs/a")
    got = server.requests[1]["messages"][-1]["content"]
    expect(page.locator("#step-1 .result .content")).to_have_text(got)
    expect(findings(page)).to_contain_text("`max_result` is 100")
    expect(page.get_by_text("FAILED ok")).to_be_hidden()
    page.get_by_text("The result before it was cut").click()
    expect(page.get_by_text("FAILED ok")).to_be_visible()


@pytest.mark.parametrize(("first", "second"), [("sound", "faulty"), ("faulty", "sound")])
def test_a_comparison_says_which_side_has_a_finding(recorded, browse, first, second):
    recorded("sound", SOUND)
    recorded("faulty", FAULTY)
    page = browse(f"name=./runs/{first}&with=./runs/{second}")
    expect(page.get_by_text("Only in faulty:")).to_contain_text(CAUSE)
    expect(page.get_by_text("Only in sound:")).to_have_count(0)


def test_a_comparison_of_routers_begins_inside_the_agent(routers):
    expect(routers.locator(".compared > h3")).to_have_text(
        [
            "Step 2, inside a call of step 1",
            "Step 3, inside a call of step 1",
            "Step 4 of a, inside a call of step 1",
            "Results of step 1",
            "Step 4",
        ]
    )
    expect(routers.locator("#step-2 .opens-here")).to_be_in_viewport()


def test_each_of_two_steps_with_one_number_has_its_own_link(routers):
    routers.get_by_role("link", name="Step 4 of a").click()
    expect(routers.locator(".linked > h3")).to_contain_text("Step 4 of a")
    routers.get_by_role("link", name="Step 4", exact=True).click()
    expect(routers.locator(".linked > h3")).to_have_text("Step 4")


def test_a_comparison_opens_at_a_result_that_is_the_first_difference(route, browse):
    route("a", "3")
    route("b", "3", suffix="!")
    page = browse("name=./runs/a&with=./runs/b")
    expect(page.locator(".compared:has(.opens-here) > h3")).to_have_text("Results of step 1")


def test_show_prompt_has_the_findings_of_the_edited_request(editor):
    edit(editor, FAULTY)
    press(editor, "Show prompt")
    expect(editor.locator("#detail pre")).to_contain_text("<user>Add</>")
    expect(findings(editor)).to_contain_text(CAUSE)


def test_show_prompt_says_what_the_template_leaves_out(server, editor):
    server.faults.add("missing")
    press(editor, "Show prompt")
    expect(findings(editor)).to_contain_text("plus")


def test_show_prompt_has_no_finding_for_a_sound_request(editor):
    press(editor, "Show prompt")
    expect(editor.locator("#detail pre")).to_contain_text("<user>Add</>")
    expect(findings(editor)).to_have_count(0)


def test_send_has_the_findings_of_the_new_request(server, editor):
    server.script("[3]")
    edit(editor, FAULTY)
    press(editor, "Send")
    expect(findings(editor.locator("#detail .step").last)).to_contain_text(CAUSE)
    expect(findings(editor)).to_have_count(1)


def test_send_has_the_findings_of_the_new_reply(server, editor):
    server.script(Say(end={"eval_count": 30}))
    press(editor, "Send")
    expect(findings(editor)).to_contain_text("wrote 30 tokens")
