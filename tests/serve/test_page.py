"""The page's chat, in real headless Chromium."""

import re
import threading

import pytest
from playwright.sync_api import expect

from ollama_agent.serve import guard, turn
from tests.support.fake import DROP, Raw, Say, call, capture, error, text_line, until_hang_up
from tests.support.helpers import PAY, Bank, fail
from tests.support.page import ask, centre, held, press, send, sent

pytestmark = pytest.mark.system

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
LONG = "A line.\n" * 80
BIG = 1234567890123456789


def test_steps_appear_and_open_to_their_json_and_text_stays_text(server, serve, visit):
    server.script(Say(calls=[("get_price", {"item": MARKUP})], thinking=MARKUP), MARKUP, "Again")
    page = visit(serve())
    ask(page, MARKUP, MARKUP)
    expect(page.locator(".usage").first).to_have_text(re.compile(r"20 in · \d+ out · 1.0 s"))
    page.get_by_text("Request JSON").first.click()
    assert page.locator("pre").first.text_content().encode() == server.bodies[0]
    assert page.locator("#log img, #log b").count() == 0
    ask(page, "More", "Again")
    assert len(server.requests[-1]["messages"]) == 6


@pytest.mark.parametrize(("tabs", "paid"), [(1, [5]), (2, [])])
def test_a_write_is_decided_by_keyboard(server, serve, visit, make, tabs, paid):
    server.script(PAY, "Done")
    page = visit(serve(make((bank := Bank()).tool)))
    send(page, "Pay")
    expect(page.locator(".approval")).to_be_focused()
    expect(page.locator(".approval pre")).to_contain_text('"amount": 5')
    expect(page.get_by_role("button", name="Deny")).to_be_enabled()
    for key in ["Enter", *["Tab"] * tabs, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".answer")).to_be_visible()
    expect(page.get_by_label("Message")).to_be_focused()
    assert bank.paid == paid


@pytest.mark.parametrize("guards", [{}, {"reconcile": lambda amount: True}])
@pytest.mark.parametrize("leave", [lambda page: press(page, "Stop"), lambda page: page.reload()])
def test_a_write_stopped_at_its_approval_is_asked_about_again(
    server, serve, visit, make, guards, leave
):
    server.script(PAY, PAY, "Done")
    page = visit(serve(make((bank := Bank(**guards)).tool)))
    send(page, "Pay")
    expect(page.locator(".approval")).to_be_visible()
    leave(page)
    expect(page.locator(".result")).to_contain_text("Not run")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    send(page, "Pay")
    press(page, "Approve")
    expect(page.locator(".answer")).to_be_visible()
    assert bank.paid == [5]
    assert sent(server)[2::3] == page.locator(".result .content").all_text_contents()


@pytest.mark.parametrize("gap", [0, 100, 250])
def test_a_double_click_approves_one_write(server, serve, visit, make, gap):
    server.script(LONG, Say(calls=[("pay", {"amount": 1}), ("pay", {"amount": 2})]), "Done")
    page = visit(serve(make((bank := Bank()).tool)))
    ask(page, "Fill the window", LONG)
    send(page, "Pay both")
    page.mouse.move(*centre(page, "Approve"))
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.wait_for_timeout(gap)
    expect(page.locator(".result.ok")).to_be_visible()
    press(page, "Deny")
    expect(page.locator(".answer").nth(1)).to_be_visible()
    assert bank.paid == [1]


def test_a_button_that_has_just_appeared_takes_no_click(server, serve, visit, make):
    server.script(PAY, "Done")
    page = visit(serve(make((bank := Bank()).tool)))
    page.evaluate(
        """new MutationObserver(() => document.querySelector(".approval .primary")?.click())
            .observe(document.body, { childList: true, subtree: true })"""
    )
    send(page, "Pay")
    press(page, "Deny")
    expect(page.locator(".answer")).to_be_visible()
    assert bank.paid == []


def test_a_double_click_on_send_does_not_stop(server, serve, visit):
    release, page = held(server, Say("Done")), visit(serve())
    page.get_by_label("Message").fill("Hello")
    page.mouse.dblclick(*centre(page, "Send"), delay=30)
    release.set()
    expect(page.locator(".answer")).to_contain_text("Done")


@pytest.mark.parametrize("ending", ["cut off", "crash", "stop"])
def test_an_unfinished_turn_is_marked_as_dropped_and_can_be_retried(server, serve, visit, ending):
    unfinished = {
        "cut off": Say("Once upon", end={"done_reason": "length"}),
        "crash": Raw([text_line("Once upon")], drop=True),
        "stop": Raw([text_line("Once upon"), until_hang_up(server)]),
    }
    server.script(unfinished[ending], "What?", "The end")
    page = visit(serve())
    send(page, "A story")
    expect(page.locator(".text")).to_contain_text("Once upon")
    if ending == "stop":
        press(page, "Stop")
        assert server.hung_up.wait(20)
    expect(page.locator(".turn.dropped")).to_contain_text("the model will not see this turn")
    ask(page, "continue", "What?")
    assert sent(server) == ["continue"]
    press(page, "Retry")
    expect(page.locator(".answer").last).to_contain_text("The end")
    assert sent(server) == ["continue", "What?", "A story"]


def test_a_failed_turn_keeps_its_calls(server, serve, visit):
    server.script(call("get_price", item="hat"), Raw([text_line("It is")], drop=True), "399")
    page = visit(serve())
    send(page, "Hat?")
    expect(page.locator(".fate")).to_contain_text("The model will see this message and its calls")
    expect(page.locator(".void")).to_have_text("droppedIt is")
    ask(page, "continue", "399")
    assert sent(server) == ["Hat?", "", "399 rupees", "continue"]


def test_a_write_that_is_stopped_while_it_runs_is_unknown(server, serve, visit, make):
    started, release = threading.Event(), threading.Event()
    bank = Bank([lambda: (started.set(), release.wait(20))])
    server.script(PAY, PAY, "Wait")
    page = visit(serve(make(bank.tool), allowed=["pay"]))
    send(page, "Pay")
    assert started.wait(20)
    page.keyboard.press("Escape")
    expect(page.locator(".result.unknown")).to_contain_text("may have been applied")
    send(page, "Pay")
    expect(page.locator(".approval")).to_contain_text("is still running")
    press(page, "Deny")
    expect(page.locator(".answer")).to_contain_text("Wait")
    release.set()
    assert bank.paid == [5]


def test_a_follow_up_to_a_recording_is_sent_with_it(server, serve, visit):
    server.script("Yes")
    page = visit(serve())
    page.get_by_role("button", name="What time").click()
    answer = page.locator(".answer .content").text_content()
    ask(page, "Sure?", "Yes")
    assert sent(server)[0] == page.locator(".question").first.text_content()
    assert sent(server)[-2:] == [answer, "Sure?"]
    expect(page.get_by_label("Agent")).to_have_value("clock")


@pytest.mark.parametrize("trouble", ["stop", 429, 413])
def test_what_ended_a_turn_is_in_view(server, serve, visit, trouble):
    server.script(LONG, Raw([text_line(LONG), until_hang_up(server)]))
    page = visit(serve(rate=guard.RateLimit.parse("1/hour" if trouble == 429 else "none")))
    ask(page, "Fill the window", LONG)
    send(page, "a " * 20_000 if trouble == 413 else "More")
    if trouble == "stop":
        expect(page.locator(".text")).to_be_visible()
        page.locator("#scroller").evaluate("scroller => scroller.scrollTop = 0")
        press(page, "Stop")
    expect(page.locator("#log .error, #log .stopped")).to_be_in_viewport(ratio=1)
    press(page, "Edit")
    assert page.get_by_label("Message").input_value().startswith(("a a", "More"))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (None, "Start it with `ollama serve`"),
        (error(500, "model requires more system memory"), "more system memory"),
        (capture("no_tools"), "does not support tools. Choose a model"),
    ],
)
def test_on_loopback_a_failure_gives_its_cause(server, serve, visit, reply, cause):
    server.script(reply) if reply else server.stop()
    page = visit(serve())
    send(page, "Hello")
    expect(page.locator("#log .error")).to_contain_text(cause)


def sign_in(page, token):
    page.get_by_label("needs its token").fill(token)
    page.keyboard.press("Enter")


@pytest.mark.parametrize("wrong", ["\u201csesame\u201d", "сезам", "open\x7f"])
def test_a_wrong_token_brings_the_form_back(serve, visit, wrong):
    page = visit(serve(token="ключ"))
    sign_in(page, wrong)
    expect(page.get_by_text("That token is not right")).to_be_visible()
    page.reload()
    expect(page.get_by_text("That token is not right")).to_be_visible()
    sign_in(page, "ключ")
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_token_that_changes_is_asked_for_and_nothing_is_lost(server, serve, visit):
    server.script("One", "Two")
    page = visit(serve(token="sesame"))
    sign_in(page, "sesame")
    ask(page, "First", "One")
    page.evaluate("sessionStorage.setItem('token', 'outdated')")
    send(page, "Second")
    expect(page.get_by_text("That token is not right")).to_be_visible()
    sign_in(page, "sesame")
    expect(page.locator(".answer").last).to_contain_text("Two")
    assert sent(server) == ["First", "One", "Second"]


def test_large_integers_stay_exact(server, serve, visit, make):
    def lookup_order(order_id: int) -> dict:
        """Look up an order."""
        return {"id": order_id}

    server.script(call("lookup_order", order_id=BIG), "Found", "Yes")
    page = visit(serve(make(lookup_order)))
    ask(page, "Find it", "Found")
    page.reload()
    expect(page.locator(".call .content")).to_have_text(f"lookup_order(order_id={BIG})")
    expect(page.locator(".result .content")).to_have_text(f'{{"id": {BIG}}}')
    ask(page, "Sure?", "Yes")
    assert server.bodies[-1].count(str(BIG).encode()) == 2


def test_the_conversation_outlasts_a_reload_and_another_agent(server, serve, visit):
    server.script("One", "Two", "Three")
    page = visit(serve())
    ask(page, "First", "One")
    page.get_by_label("Agent").press("ArrowDown")
    page.get_by_label("Message").fill("Second")
    page.reload()
    expect(page.get_by_label("Agent")).to_have_value("books")
    page.get_by_label("Message").press("Enter")
    expect(page.locator(".answer .content")).to_have_text(["One", "Two"])
    assert sent(server) == ["First", "One", "Second"]
    press(page, "New chat")
    ask(page, "Third", "Three")
    assert sent(server) == ["Third"]


def test_a_conversation_too_large_for_storage_keeps_all_but_its_json(server, serve, visit):
    server.script(Raw([text_line("One"), b" " * 6_000_000, text_line("", done=True)]))
    page = visit(serve())
    ask(page, "First", "One")
    page.reload()
    expect(page.locator(".answer")).to_contain_text("One")


def test_an_approval_says_that_it_is_a_repeat(server, serve, visit, make):
    server.script(PAY, PAY, "Done")
    page = visit(serve(make((bank := Bank()).tool)))
    send(page, "Pay")
    expect(page.locator(".approval")).not_to_contain_text("repeat")
    press(page, "Approve")
    expect(page.locator(".approval").nth(1)).to_contain_text("This is a repeat")
    press(page, "Deny")
    expect(page.locator(".answer")).to_be_visible()
    assert bank.paid == [5]


@pytest.mark.parametrize(
    ("trouble", "said"),
    [([], "made earlier in this conversation"), ([fail(TimeoutError())], "may have been applied")],
)
def test_an_approval_tells_of_an_earlier_turns_write(server, serve, visit, make, trouble, said):
    server.script(PAY, "First", PAY, "Second")
    page = visit(serve(make((bank := Bank(trouble)).tool)))
    send(page, "Pay")
    press(page, "Approve")
    expect(page.locator(".answer")).to_contain_text("First")
    send(page, "I checked, do it")
    expect(page.locator(".approval").nth(1)).to_contain_text(said)
    press(page, "Approve")
    expect(page.locator(".answer").nth(1)).to_contain_text("Second")
    assert bank.paid == [5, 5]


def test_an_approval_says_that_it_expired(server, serve, visit, make, monkeypatch):
    monkeypatch.setattr(turn, "APPROVAL_SECONDS", 0.1)
    server.script(PAY, "Never mind")
    page = visit(serve(make((bank := Bank()).tool)))
    ask(page, "Pay", "Never mind")
    expect(page.locator(".approval")).to_contain_text("expired")
    assert (page.locator(".approval button").count(), bank.paid) == (0, [])
    assert "refused" not in page.locator("#log").inner_text()


@pytest.mark.parametrize("before", ["and th", ""])
def test_typing_goes_on_when_an_approval_arrives(server, serve, visit, make, before):
    release, page = held(server, PAY), visit(serve(make((bank := Bank()).tool)))
    send(page, "Pay")
    page.keyboard.type(before)
    release.set()
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.keyboard.type("en this")
    expect(page.get_by_label("Message")).to_have_value(f"{before}en this")
    assert bank.paid == []


def test_a_step_that_was_retried_says_so(server, serve, visit, no_backoff):
    server.script(DROP, "Done")
    page = visit(serve())
    ask(page, "Hello", "Done")
    expect(page.locator(".step").first).to_contain_text("broke off")
    assert "waiting" not in page.locator("#log").inner_text()


def test_a_stream_that_breaks_off_still_gets_its_history(server, serve, visit):
    def losing(route):
        route.fetch()
        route.abort()

    server.script(call("get_price", item="hat"), "399", "Yes")
    page = visit(serve())
    page.route("**/api/agent/stream", losing, times=1)
    ask(page, "Hat?", "399")
    expect(page.locator(".result")).to_contain_text("399 rupees")
    ask(page, "Sure?", "Yes")
    assert len(sent(server)) == 5


def test_old_turns_are_dropped_visibly_when_the_window_is_full(server, serve, visit, make):
    def respond(request):
        is_full = len(request["messages"]) > 3
        return capture("overflow_truncate_false") if is_full else Say("Yes")

    server.respond = respond
    page = visit(serve(make(options={"num_ctx": 512})))
    for number, question in enumerate(["One", "Two", "Three", "Four"], start=1):
        send(page, question)
        expect(page.locator(".answer")).to_have_count(number)
    expect(page.locator(".turn").last).to_contain_text("dropped 1 old turn")
    expect(page.locator(".turn:not(.dropped) .question")).to_have_text(["Three", "Four"])
    assert sent(server) == ["Three", "Yes", "Four"]


def test_typing_warms_the_model_once(server, serve, visit):
    server.respond = lambda request: Say("x")
    page, hints = visit(serve()), []
    page.on("request", lambda request: request.url.endswith("/warm") and hints.append(request))
    with page.expect_response("**/api/warm"):
        page.get_by_label("Message").press_sequentially("How much is the hat?", delay=120)
    assert len(hints) == 1
