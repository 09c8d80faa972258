"""The page in Chromium, through nginx, on a real Ollama: `make test-live`."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.fake import free_port
from tests.support.network import nginx
from tests.support.page import press, send

pytestmark = pytest.mark.live

MANUAL = Path(__file__).parents[2] / "docs/service.md"
MINUTES = 180_000


def test_a_write_is_approved_and_answered(launch, visit, tmp_path):
    origin = f"http://127.0.0.1:{(port := free_port())}"
    agent = "--agent", "restart", "--model", "smollm2-tools"
    _, url = launch("serve", *agent, "--origin", origin, "--token", "sesame")
    location = re.search(r"```nginx\n(location.*?)```", MANUAL.read_text(), re.S)[1]
    site = f"server {{ listen 127.0.0.1:{port}; {location.replace('http://127.0.0.1:8000', url)} }}"
    with nginx(tmp_path, site, port):
        page = visit(origin)
        page.get_by_label("needs its token").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_label("Agent")).to_have_value("restart")
        send(page, "Restart the search service.")
        expect(page.locator(".approval")).to_contain_text('"search"', timeout=MINUTES)
        press(page, "Approve")
        expect(page.locator(".result.ok")).to_have_count(1)
        expect(page.locator("#waiting")).to_contain_text("The model is writing", timeout=MINUTES)
        expect(page.locator(".answer .markdown")).to_contain_text("search", timeout=MINUTES)
