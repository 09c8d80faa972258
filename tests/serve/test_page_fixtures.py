"""The page's fixtures view, in real headless Chromium."""

import json
import shutil
import threading

import pytest
from playwright.sync_api import expect

from ollama_agent import AgentError, Client, Defer, Paused, Recorder
from ollama_agent.evals import Case, evaluate
from tests.support.fake import Say, call, error
from tests.support.helpers import Bank, plus

pytestmark = pytest.mark.system

BIG = 1234567890123456789
MARKUP = "<img src=x onerror=document.title=1> & #?"


@pytest.fixture
def record(server, make, tmp_path):
    """Records a run under `runs`, which the page calls `./runs/NAME`."""

    def recording(name, *replies, prompt="Add", tools=(plus,)):
        server.script(*replies)
        try:
            agent = make(*tools, max_steps=30, approve=lambda call: True)
            agent.run(prompt, record=tmp_path / "runs" / name)
        except AgentError:
            assert not server.replies

    return recording


@pytest.fixture
def browse(serve, visit, tmp_path):
    def browsing(at="", agent=None, context=None, **policy):
        url = serve(agent, fixtures=tmp_path / "runs", **policy)
        return visit(url, f"#fixtures{at}", **context or {})

    return browsing


def sums(count):
    return [call("plus", x=n, y=1) for n in range(count)]


def test_many_fixtures_are_listed_searched_and_opened_by_keyboard(record, browse, tmp_path):
    record("case-000", "Two")
    record("wrong", error(500, "out of memory"), prompt="Count the zebras")
    for n in range(1, 300):
        shutil.copytree(tmp_path / "runs/case-000", tmp_path / f"runs/case-{n:03}")
    (tmp_path / "runs/case-007/manifest.json").write_text("{")
    page = browse()
    expect(page.locator(".item").first).to_contain_text("case-000")
    expect(page.locator(".item[title^='./'] .badge")).to_have_text(["damaged", "failed"])
    expect(page.get_by_label("Search fixtures")).to_be_focused()
    page.keyboard.type("ZEBRAS failed")
    expect(page.locator(".item:visible")).to_have_count(1)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator(".problems")).to_contain_text("out of memory")
    assert page.url.endswith("#fixtures?name=./runs/wrong")


def test_new_and_changed_fixtures_appear_without_a_reload(record, browse):
    record("first", "One")
    page = browse("?name=./runs/first")
    expect(page.locator(".item").first).to_contain_text("first")
    record(MARKUP, MARKUP)
    record("first", "Another")
    expect(page.locator("#detail .answer")).to_contain_text("Another")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#detail .answer .content")).to_have_text(MARKUP)
    assert page.locator("main img").count() == 0


def test_a_run_leads_with_what_went_wrong_and_a_step_has_a_url(server, record, browse):
    record("long", *sums(12), call("plus", x=BIG), error(500, "out of memory"))
    page = browse("?name=./runs/long")
    problems = page.locator(".problems li")
    expect(problems).to_contain_text(["out of memory", "plus was invalid"])
    expect(problems.last).to_be_in_viewport()
    problems.last.get_by_role("link").click()
    page.reload()
    step = page.locator("#step-13")
    expect(step.get_by_text(f"plus(x={BIG})")).to_be_in_viewport()
    step.get_by_text("Request JSON").click()
    assert step.locator("pre").text_content().encode() == server.bodies[12]


def test_a_pause_is_no_failure(server, make, browse, tmp_path):
    server.script(call("pay", amount=5))
    with pytest.raises(Paused):
        make(Bank().tool, approve=lambda call: Defer()).run("Pay", record=tmp_path / "runs/pay")
    page = browse("?name=./runs/pay")
    expect(page.locator("#step-1")).to_contain_text("It waits for a decision")
    expect(page.locator(".badge")).to_contain_text(["paused", "paused"])
    expect(page.locator(".problems")).to_have_count(0)


def test_a_comparison_opens_at_the_first_difference(record, browse):
    record("a", *sums(15), "Fifteen")
    record("b", *sums(15), call("plus", x=9, y=9), error(500, "out of memory"))
    page = browse("?name=./runs/a")
    page.get_by_label("Compare with").fill("./runs/b")
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text("step 16")
    page.reload()
    expect(page.locator(".outcome")).to_contain_text(["Fifteen", "out of memory"])
    expect(page.locator("#step-16 ins").first).to_be_in_viewport()
    expect(page.locator("#step-17")).to_contain_text("a has no step 17")
    expect(page.locator("#step-3")).to_have_count(0)
    page.get_by_text("Steps 1 to 15: the same").click()
    expect(page.locator("#step-3 .step")).to_have_count(2)


def test_every_edit_of_a_long_text_is_shown(record, browse):
    lines = [f"Rule {number}." for number in range(1, 41)]
    record("a", "Yes", prompt="\n".join(lines))
    for number in (2, 20, 38):
        lines[number - 1] = f"Edit {number}."
    record("b", "Yes", prompt="\n".join(lines))
    page = browse("?name=./runs/a&with=./runs/b")
    expect(page.locator("#step-1 del")).to_have_text(['"Rule 2."', '"Rule 20."', '"Rule 38."'])
    expect(page.locator("#step-1 ins")).to_have_text(['"Edit 2."', '"Edit 20."', '"Edit 38."'])


def test_a_request_is_edited_sent_and_rendered_and_no_tool_runs(server, record, browse, make):
    bank = Bank()
    record("pay", call("pay", amount=5), "Paid", prompt="Pay five", tools=[bank.tool])
    page = browse("?name=./runs/pay", make(bank.tool, approve=lambda call: True))
    page.get_by_role("link", name="Edit and send").first.click()
    editor = page.get_by_label("Request", exact=True)
    edited = editor.input_value().replace("Pay five", "Pay more")

    editor.fill("{")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#detail .error")).to_contain_text("not a JSON object")

    editor.fill(edited)
    page.get_by_role("button", name="Show prompt").click()
    expect(page.locator("#detail pre")).to_contain_text("<user>Pay more</>")

    server.script(Say(calls=[("pay", {"amount": BIG})]))
    editor.press("Control+Enter")
    expect(page.locator("#detail .call .content")).to_have_text(
        ["pay(amount=5)", f"pay(amount={BIG})"]
    )
    expect(page.get_by_text("The reply differs")).to_be_visible()
    assert (server.bodies[2:], bank.paid) == ([edited.encode()], [5])


def test_editing_is_not_offered_on_a_public_address(browse):
    page = browse("?name=examples/shoes&edit=1", is_local=False)
    expect(page.locator("#step-1")).to_be_visible()
    expect(page.get_by_text("Edit and send")).to_have_count(0)


@pytest.mark.parametrize(("served", "name"), [("runs", "./runs/after"), ("runs/after", "./after")])
def test_an_evaluation_leads_to_its_runs_and_their_differences(
    server, serve, visit, make, tmp_path, served, name
):
    expected = [{"name": "plus", "arguments": {"x": BIG, "y": 1}}]
    cases = [Case(id="hello", prompt="Hi", calls=[]), Case(id=MARKUP, prompt="Add", calls=expected)]
    server.script("Hi", call("plus", x=BIG, y=1), "Right", "Hi", call("plus", x=1, y=1), "Wrong")
    before, after = tmp_path / "runs/before", tmp_path / "runs/after"
    evaluate(make(plus), cases, record=before)
    evaluate(make(plus), cases, record=after, baseline=before)

    page = visit(serve(fixtures=tmp_path / served), "#fixtures")
    page.locator(f".item[title='{name}']").get_by_text("1 failed").click()
    expect(page.get_by_role("heading", name="1 of 2 passed")).to_be_visible()
    broken = page.locator("tbody tr").first
    expect(broken.locator(".badge")).to_have_text(["failed", "broken"])
    expect(broken.locator("code")).to_have_text([f"plus(x={BIG}, y=1)", "plus(x=1, y=1)"])
    broken.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#detail .answer")).to_contain_text("Wrong")
    page.go_back()
    broken.get_by_role("link", name="Difference").click()
    expect(page.locator(".outcome .content")).to_have_text(["Right", "Wrong"])


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_recordings_and_fixtures_work_without_ollama_on_a_narrow_screen(server, browse, scheme):
    server.stop()
    page = browse(context={"color_scheme": scheme, "viewport": {"width": 360, "height": 700}})
    page.get_by_role("link", name="shoes").click()
    page.get_by_label("Compare with").fill("examples/hat")
    page.keyboard.press("Enter")
    expect(page.locator("ins").first).to_contain_text("hat")
    assert page.locator("#pane").evaluate("pane => pane.scrollWidth") <= 360
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("button", name="shoes").click()
    expect(page.locator("#log .answer")).to_contain_text("799")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_edit_gets_the_verdict_of_rerun_once_and_revert_clears_it(server, record, browse):
    record("sum", call("plus", x=1, y=2), "Three")
    page = browse("?name=./runs/sum&edit=1")
    editor = page.get_by_label("Request", exact=True)
    original = editor.input_value()
    editor.fill(original.replace('"model": "m"', '"model": "other"'))
    server.script(call("plus", y=2, x="1"))
    page.get_by_role("button", name="Send").dblclick(delay=100)
    expect(page.get_by_text("The reply is the same")).to_be_visible()
    assert len(server.requests) == 3
    page.get_by_role("button", name="Revert").click()
    expect(page.get_by_text("The reply is")).to_have_count(0)
    editor.fill(original.replace('"model": "m",', ""))
    page.get_by_role("button", name="Show prompt").click()
    expect(page.locator("#detail .error")).to_contain_text('has no "model"')


def test_compare_with_takes_a_unique_match_and_a_miss_keeps_the_run(record, browse):
    record("that", "One")
    page = browse("?name=examples/shoes")
    for text, said in (("zebra", "No fixture has this name"), ("examples", "fixtures fit")):
        page.get_by_label("Compare with").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator(".picker")).to_contain_text(said)
        expect(page.locator("#step-1")).to_be_visible()
    page.get_by_label("Compare with").fill("hat")
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_be_visible()
    assert page.url.endswith("with=examples/hat")


def test_a_failed_case_says_what_was_expected_and_is_found(server, browse, make, tmp_path):
    server.script("Hi", "Hi")
    cases = [Case(id="good", prompt="Hi"), Case(id="sum", prompt="Add", calls=[{"name": "plus"}])]
    evaluate(make(plus), cases, record=tmp_path / "runs/trial")
    page = browse()
    page.get_by_label("Search fixtures").fill("failed")
    page.locator(".item[title$='m/sum']").click()
    expect(page.locator(".heading .badge")).to_have_text("failed")
    expect(page.locator(".problems code")).to_have_text(["plus()", "no call"])
    page.get_by_role("link", name="its evaluation").click()
    expect(page.get_by_role("heading", name="1 of 2 passed")).to_be_visible()


def test_a_baseline_gets_the_command_lines_verdict(server, browse, make, tmp_path):
    def run(name, id, *replies, **options):
        server.script(*replies)
        case = Case(id=id, prompt=id, answer_contains="Hi")
        evaluate(make(), [case], repeat=len(replies), record=tmp_path / "runs" / name, **options)

    run("base", "a", "Hi")
    run("other", "b", "Hi", baseline=tmp_path / "runs/base")
    run("flaky", "a", "Hi", "No", "Hi", baseline=tmp_path / "runs/base")
    expect(browse("?evaluation=./runs/other").locator(".scores")).to_contain_text("nothing can be")
    page = browse("?evaluation=./runs/flaky")
    expect(page.locator("tbody .badge")).to_have_text(["failed", "broken", "passed", "passed"])
    expect(page.locator(".scores")).to_contain_text("0 fixed, 1 broken. The difference could be")


def test_search_finds_an_error_and_a_later_question(server, make, browse, tmp_path):
    server.script("One", error(500, "out of memory"))
    with Recorder(tmp_path / "runs/chat") as recorder, pytest.raises(AgentError):
        make().run("Zebras?", history=make().run("Hi", record=recorder).messages, record=recorder)
    page = browse()
    for words in ("zebras", "out of memory"):
        page.get_by_label("Search fixtures").fill(words)
        expect(page.locator(".item:visible")).to_contain_text(["chat"])


def test_another_clients_requests_can_be_told_apart_and_read(server, browse, tmp_path):
    name = f"{'a_very_long_name_' * 4}two"
    body = '{"model":"%s","messages":[{"role":"user","content":"Hi, {x}"}],"options":{"seed":%s}}'
    server.respond = lambda request: Say("Hello")
    with Recorder(tmp_path / "runs" / name) as recorder:
        for fields in (("a", BIG), ("b", BIG), ("b", "1e999")):
            Client(server.url).chat((body % fields).encode(), record=recorder)
    page = browse(f"?name=./runs/{name}")
    expect(page.locator("#step-2 .setup")).to_have_text(["modelb"])
    expect(page.locator("#step-3 .setup")).to_contain_text(["Infinity"])
    assert page.locator(".item .title").first.evaluate("e => e.scrollWidth <= e.clientWidth")
    page.locator("#step-1").get_by_text("Request JSON").click()
    indented = json.dumps(json.loads(body % ("a", BIG)), indent=2)
    assert page.locator("#step-1 pre").text_content() == indented


def test_a_run_that_is_still_recording_is_no_failure_and_stays_open(server, make, browse, tmp_path):
    steps = threading.Semaphore(1)
    replies = [*sums(2), Say("Done")]
    server.respond = lambda request: steps.acquire(timeout=60) and replies.pop(0)
    options = {"record": tmp_path / "runs/slow"}
    (running := threading.Thread(target=make(plus).run, args=["Add"], kwargs=options)).start()
    page = browse()
    page.get_by_role("link", name="slow").click()
    expect(page.locator("#step-2")).to_contain_text("Waiting for this reply")
    expect(page.locator(".heading .badge")).to_have_text("recording")
    assert page.locator(".problems").count() == 0
    for step in (1, 2):
        page.locator(f"#step-{step}").get_by_text("Request JSON").click()
    steps.release(2)
    running.join()
    expect(page.locator(".heading .badge")).to_have_text("ok")
    expect(page.locator("#detail pre:visible")).to_have_count(2)
