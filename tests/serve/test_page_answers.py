"""Answers are good to read. In real headless Chromium."""

import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from ollama_agent import Image
from ollama_agent.serve import guard
from tests.support.fake import Raw, call, line, text_line
from tests.support.helpers import returning
from tests.support.page import ask, send

pytestmark = pytest.mark.system

PICTURE = Path(__file__).parents[2] / "docs/page.png"
CODE = 'if a < b:\n    print("<b>")'
ANSWER = f"""Two **things**:

1. [The shop](https://shop.example/a)
2. ![A hat](https://shop.example/hat.png) <img src=x>

| Item | Price |
|---|--:|
| hat | 399 |

```python
{CODE}
```"""


@pytest.mark.parametrize("has_clipboard", [True, False])
def test_markdown_is_rendered_and_can_be_copied(server, serve, visit, has_clipboard):
    server.script(ANSWER)
    page = visit(serve(), permissions=["clipboard-read", "clipboard-write"])
    page.evaluate("window.board = navigator.clipboard")
    if not has_clipboard:
        page.evaluate("delete Navigator.prototype.clipboard")
    send(page, "Go")
    answer = page.locator(".answer")
    expect(answer.locator("li").first).to_have_text("The shop (https://shop.example/a)")
    expect(answer.locator("td.right")).to_have_text("399")
    assert answer.locator("img, b").count() == 0
    for title, text in (("Copy the code", CODE), ("Copy the answer", ANSWER)):
        page.get_by_title(title).click()
        expect(page.get_by_title(title)).to_have_text("Copied")
        assert page.evaluate("board.readText()") == text
    page.reload()
    expect(answer.locator("pre")).to_have_text(CODE)


def test_thinking_follows_its_newest_line_and_folds_away(server, serve, visit):
    release = threading.Event()
    thoughts = (line({"message": {"thinking": f"Thought {n}.\n"}}) for n in range(3000))
    server.script(Raw([*thoughts, lambda _: release.wait(20), text_line("Yes", done=True)]))
    send(page := visit(serve()), "Think")
    box = page.locator(".thinking .content")
    expect(box).to_contain_text("Thought 2999.")
    expect(page.locator("#waiting")).to_contain_text("The model is thinking")
    last, frame = box.locator("div div").last, box.bounding_box()
    bottom = last.bounding_box()["y"] + last.bounding_box()["height"]
    assert bottom == pytest.approx(frame["y"] + frame["height"], abs=2)
    assert max(map(len, box.locator("div div").all_text_contents())) < 1100
    release.set()
    expect(page.locator(".answer")).to_be_visible()
    expect(box).to_be_hidden()
    page.get_by_text("Thinking", exact=True).click()
    expect(box).to_be_visible()


def test_an_inner_agents_steps_and_picture_stand_under_its_call(
    server, serve, visit, make, tmp_path
):
    router = make(make(returning(Image(PICTURE))).as_tool(name="look", description="Looks."))
    server.script(*[call("look", prompt="Look"), call("get"), "A page.", "It is a page."] * 2)
    router.run("Go", record=tmp_path / "runs/look")
    page = visit(serve(router, fixtures=tmp_path / "runs"))
    send(page, "Go")
    for view in ("#log", "#detail"):
        expect(page.locator(f"{view} .answer").last).to_contain_text("It is a page.")
        expect(page.locator(f"{view} .step .inner > .step")).to_have_count(2)
        expect(page.locator(f"{view} .inner img").first).not_to_have_js_property("naturalWidth", 0)
        page.evaluate("location.hash = '#fixtures?name=./runs/look'")


def test_a_limit_is_explained_in_plain_words(server, serve, visit):
    server.script("Hi")
    page = visit(serve(rate=guard.RateLimit.parse("2/hour")))
    ask(page, "Hello", "Hi")
    send(page, "a" * 40_000)
    expect(page.locator("#log .error")).to_contain_text(
        "40,000 characters, and the limit is 32,000"
    )
    send(page, "More")
    expect(page.locator("#log .error").nth(1)).to_contain_text("Try again in 60 minutes.")
