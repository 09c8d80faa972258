"""Use the page's chat as a person would."""

import threading

from playwright.sync_api import expect


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text, answer):
    send(page, text)
    expect(page.locator(".turn").last.locator(".answer .content")).to_have_text(answer)


def press(page, name):
    button = page.get_by_role("button", name=name, exact=True).last
    expect(button).to_be_enabled()
    button.click()


def centre(page, name):
    button = page.get_by_role("button", name=name, exact=True)
    expect(button).to_be_enabled()
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def sent(server):
    return [m["content"] for m in server.requests[-1]["messages"] if m["role"] != "system"]


def held(server, reply):
    """Scripts a reply that waits until the event which is returned has been set."""
    release = threading.Event()
    server.respond = lambda request: release.wait(20) and reply
    return release
