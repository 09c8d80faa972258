"""The page never loses track of a write. In real headless Chromium."""

import threading

import pytest
from playwright.sync_api import expect

from ollama_agent import NotApplied, tool
from tests.support.fake import Raw, call, error, together, until_hang_up
from tests.support.helpers import PAY, Bank, fail, returning
from tests.support.network import Link
from tests.support.page import ask, press, send, sent

pytestmark = pytest.mark.system


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def link(serve, make, bank):
    yield (between := Link(serve(make(bank.tool))))
    between.close()


@pytest.fixture
def paid(server, link, visit):
    """A page whose payment has been made, and whose next step waits."""
    server.script(PAY, Raw([until_hang_up(server)]))
    page = visit(link.url)
    # A draft that waits in the box would warm the model, and use up a scripted reply.
    page.route("**/api/warm", lambda route: route.abort())
    send(page, "Pay")
    press(page, "Approve")
    expect(page.locator(".step")).to_have_count(2)
    while len(server.requests) < 2:
        page.wait_for_timeout(20)
    return page


def retries(page):
    return page.get_by_role("button", name="Retry").count()


@pytest.mark.parametrize("then", ["wait", "reload", "send"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_payment_outlasts_a_cut(server, serve, make, link, paid, bank, then, restarts):
    link.cut()
    expect(paid.locator(".fate")).to_contain_text("does not know how this turn ended")
    # The page asks the service first. That must have failed before the link is back.
    with paid.expect_event("requestfailed", lambda asked: asked.url.endswith(("/stop", "/turn"))):
        send(paid, "Did it work?")
    expect(paid.get_by_label("Message")).to_have_value("Did it work?")
    assert (retries(paid), paid.locator(".turn").count()) == (0, 1)
    link.target, link.is_cut = serve(make(bank.tool)) if restarts else link.target, False
    if then == "reload":
        paid.reload()
    if then != "send":
        expect(paid.locator(".fate")).to_contain_text("will see this message and its calls")
    server.script("Yes.")
    ask(paid, "Did it work?", "Yes.")
    assert (sent(server), retries(paid), bank.paid) == (["Pay", "", "paid", "Did it work?"], 0, [5])


def restart(link, new_service):
    link.target = new_service
    link.cut()
    link.is_cut = False


def ask_to_pay_again(page, is_repeat):
    send(page, "Pay")
    if is_repeat:
        expect(page.locator(".approval").last).to_contain_text("may have been applied")
    press(page, "Deny" if is_repeat else "Approve")
    expect(page.locator(".answer")).to_be_visible()


@pytest.mark.parametrize("approves", [False, True])
def test_after_a_restart_only_an_approved_write_is_unknown(
    server, serve, make, visit, link, bank, approves
):
    started, release = threading.Event(), threading.Event()
    bank.trouble += [lambda: (started.set(), release.wait(20))] * approves
    server.script(PAY, PAY, "Done.")
    send(page := visit(link.url), "Pay")
    expect(page.locator(".approval")).to_be_visible()
    if approves:
        press(page, "Approve")
        assert started.wait(20)
    restart(link, serve(make(bank.tool)))
    expect(page.locator(".result")).to_contain_text("may have been" if approves else "Not run")
    ask_to_pay_again(page, is_repeat=approves)
    release.set()
    assert bank.paid == [5]


def test_a_gateways_error_offers_no_retry_where_a_write_may_have_run(serve, make, visit, bank):
    page = visit(serve(make(bank.tool), allowed=["pay"]))
    page.route("**/api/agent/stream", lambda route: route.fulfill(status=504, body="<html>"))
    send(page, "Pay")
    expect(page.locator(".fate")).to_contain_text("a write may have run")
    assert retries(page) == 0


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("told", ["was applied. Its result: paid", "was not applied"])
def test_a_stopped_write_shows_its_outcome(server, serve, visit, make, told, is_inner):
    started, release = threading.Event(), threading.Event()
    ending = fail(NotApplied("no funds")) if "not" in told else bool
    agent = make(Bank([lambda: (started.set(), release.wait(20), ending())]).tool)
    if is_inner:
        agent = make(agent.as_tool(name="billing", description="Pays."))
    server.script(*[call("billing", prompt="Pay")] * is_inner, PAY, "I see.")
    page = visit(serve(agent))
    send(page, "Pay")
    press(page, "Approve")
    assert started.wait(20)
    press(page, "Stop")
    expect(page.locator("#waiting")).to_contain_text("Waiting for a write to end")
    release.set()
    expect(page.locator(".result").last).to_contain_text(told)
    expect(page.locator("#waiting")).to_be_hidden()
    page.reload()
    expect(page.locator(".result").last).to_contain_text(told)
    ask(page, "And?", "I see.")
    assert sent(server)[2].count(told) == 1


def test_new_chat_asks_during_a_write(paid):
    asked = []
    paid.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    press(paid, "New chat")
    assert "write" in asked[0] and paid.locator(".turn").count() == 1
    paid.once("dialog", lambda dialog: dialog.accept())
    press(paid, "New chat")
    expect(paid.locator(".turn")).to_have_count(0)


def test_a_copy_of_the_tab_leaves_the_original_running(server, serve, visit, make, bank):
    server.script(PAY, "Done.")
    send(page := visit(serve(make(bank.tool))), "Pay")
    expect(page.locator(".approval")).to_be_visible()
    with page.expect_popup() as opened:
        page.evaluate("open(location.href)")
    expect(opened.value.locator(".fate")).to_contain_text("in another tab")
    expect(opened.value.get_by_role("button", name="Approve")).to_have_count(0)
    opened.value.reload()
    press(page, "Approve")
    for each in (page, opened.value):
        expect(each.locator(".answer")).to_contain_text("Done.")
        expect(each.locator(".fate")).to_have_count(0)
    assert bank.paid == [5]


def test_escape_stops_after_a_click_in_the_conversation(server, paid):
    paid.locator(".question").click()
    paid.keyboard.press("Escape")
    expect(paid.locator(".stopped")).to_be_visible()
    assert server.hung_up.wait(20)


def test_an_approval_is_readable_and_shows_in_the_other_view(server, serve, visit, make, bank):
    release = threading.Event()
    slow = tool(lambda: release.wait(20), name="audit", description="Audit.")
    server.script(together(call("audit"), call("pay", amount=5, note='One\n"amount": 1')))
    send(page := visit(serve(make(slow, bank.tool))), "Pay")
    expect(page.locator("#waiting")).to_contain_text("Running audit")
    page.get_by_role("link", name="Fixtures").click()
    release.set()
    page.get_by_role("link", name="Waiting for you to approve pay").click()
    lines = ['"amount": 5', '"note":', "│ One", '│ "amount": 1']
    expect(page.locator(".approval pre div")).to_have_text(lines)
    expect(page.get_by_role("button", name="Approve")).to_be_in_viewport()


def test_the_view_follows_after_an_approval(server, serve, visit, make, bank):
    def look(page: int) -> str:
        """Look."""
        return "A line.\n" * 10

    looks = (call("look", page=number) for number in range(6))
    server.script(together(PAY, *looks), call("look", page=9), "Done.")
    send(page := visit(serve(make(bank.tool, look)), viewport={"width": 800, "height": 450}), "Pay")
    press(page, "Approve")
    expect(page.locator(".answer")).to_be_in_viewport()


def test_only_a_served_agents_harmless_recording_goes_on_live(server, serve, visit, make, bank):
    page = visit(serve(make(bank.tool)))
    expect(page.get_by_label("Message")).to_be_focused()
    assert page.locator("#recordings button").count() == 0
    server.script("One", "Two")
    for recording, agent, answer in (("restart", "restart", "One"), ("What time", "shop", "Two")):
        page = visit(serve())
        page.get_by_role("button", name=recording).click()
        expect(page.locator(".answer")).to_be_visible()
        page.get_by_label("Agent").select_option(agent)
        ask(page, "Hello", answer)
        assert sent(server) == ["Hello"]
        expect(page.locator(".turn").first).to_contain_text("the model will not see this turn")


@pytest.mark.parametrize("approves", [False, True])
def test_a_router_pays_once_across_a_restart(server, serve, make, visit, link, bank, approves):
    def router():
        return serve(make(make(bank.tool).as_tool(name="billing", description="Pays.")))

    started, release = threading.Event(), threading.Event()
    bank.trouble += [lambda: (started.set(), release.wait(20))] * approves
    server.script(*[call("billing", prompt="Pay"), PAY] * 2, "Over.", "Done.")
    link.target = router()
    send(page := visit(link.url), "Pay")
    expect(page.locator(".inner .approval")).to_be_visible()
    if approves:
        press(page, "Approve")
        assert started.wait(20)
    restart(link, router())
    expect(page.locator(".result").last).to_contain_text("amount=5" if approves else "Not run")
    ask_to_pay_again(page, is_repeat=approves)
    release.set()
    assert bank.paid == [5]


def test_a_retry_that_has_paid_is_gone(server, serve, visit, make, bank):
    server.script(error(400, "no"), PAY, "Done.")
    send(page := visit(serve(make(bank.tool), allowed=["pay"])), "Pay")
    press(page, "Retry")
    expect(page.locator(".answer")).to_be_visible()
    assert (retries(page), bank.paid) == (0, [5])


def test_a_huge_result_does_not_cost_a_reload_the_payment(server, serve, visit, make, bank):
    server.script(together(call("get"), PAY), Raw([until_hang_up(server)]), "Yes.")
    send(page := visit(serve(make(returning("x " * 3_000_000), bank.tool), allowed=["pay"])), "Pay")
    expect(page.locator(".step")).to_have_count(2)
    while len(server.requests) < 2:
        page.wait_for_timeout(20)
    page.reload()
    ask(page, "Paid?", "Yes.")
    assert sent(server)[-2:] == ["paid", "Paid?"]


def test_a_lost_turn_that_cannot_be_rebuilt_still_ends(visit, link):
    page = visit(link.url)
    expect(page.get_by_label("Message")).to_be_focused()
    link.cut()
    send(page, "a" * 33_000)
    expect(page.locator(".fate")).to_contain_text("does not know")
    link.is_cut = False
    expect(page.get_by_role("button", name="Edit")).to_be_visible()
