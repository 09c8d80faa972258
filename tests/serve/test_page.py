"""The page, in real headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.fake import Raw, Say, call, text_line, until_hang_up

pytestmark = pytest.mark.system

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser, launch, server):
    pages, requested, errors = [], [], []

    def opening(*flags, **context):
        _, url = launch("serve", "--host", server.url, *flags)
        pages.append(page := browser.new_page(**context))
        page.on("request", lambda request: requested.append(request.url.startswith(url)))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        return page

    yield opening
    for page in pages:
        page.close()
    assert (all(requested), errors) == (True, [])


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_steps_appear_and_open_to_their_json_and_text_stays_text(server, visit):
    server.script(Say(calls=[("get_price", {"item": MARKUP})], thinking=MARKUP), MARKUP, "Again")
    page = visit()
    send(page, MARKUP)
    expect(page.locator(".answer .content")).to_have_text(MARKUP)
    expect(page.locator(".usage").first).to_have_text("20 in · 5 out · 1.0 s")
    page.get_by_text("Request JSON").first.click()
    assert page.locator("pre").first.text_content().encode() == server.bodies[0]
    assert page.locator("#log img, #log b").count() == 0
    send(page, "More")
    expect(page.locator(".answer .content").last).to_have_text("Again")
    assert len(server.requests[-1]["messages"]) == 6


@pytest.mark.parametrize(("tabs", "status"), [(1, "ok"), (2, "denied")])
def test_a_write_is_decided_by_keyboard(server, visit, tabs, status):
    server.script(call("restart_service", service="search"), "Done")
    page = visit()
    page.get_by_label("Agent").select_option("restart")
    send(page, "Restart search")
    expect(page.locator(".approval")).to_be_focused()
    expect(page.locator(".approval pre")).to_contain_text('"service": "search"')
    for key in ["Enter", *["Tab"] * tabs, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator(f"#log .result.{status}")).to_be_visible()


def test_stop_cancels_the_run(server, visit):
    server.script(Raw([text_line("Once upon"), until_hang_up(server)]))
    page = visit()
    send(page, "A story")
    expect(page.get_by_text("Once upon")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    assert server.hung_up.wait(20)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_recordings_and_fixtures_work_without_ollama_on_a_narrow_screen(server, visit, scheme):
    server.stop()
    page = visit(color_scheme=scheme, viewport={"width": 360, "height": 700})
    page.get_by_role("button", name="shoes").click()
    expect(page.locator(".answer")).to_contain_text("799")
    send(page, "Hello")
    expect(page.locator("#log .error")).to_contain_text("not available")
    page.get_by_role("link", name="Fixtures").click()
    page.get_by_label("Compare with").select_option("examples/hat")
    expect(page.locator("#verdict")).to_contain_text("we sent something else")
    expect(page.locator("ins").first).to_contain_text("hat")
    assert page.locator("#fixtures-view").evaluate("view => view.scrollWidth") <= 360


def test_the_page_asks_for_the_token(visit):
    page = visit("--token", "sesame")
    page.get_by_label("needs its token").fill("sesame")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
