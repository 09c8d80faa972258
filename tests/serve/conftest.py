import shutil
import threading

import pytest
import uvicorn

from ollama_agent import examples
from ollama_agent._util import asgi
from ollama_agent.serve import create_app, guard


class Services:
    """Starts the service on a thread, with the given agent or the examples, and returns its URL."""

    def __init__(self, server):
        self._server, self._started = server, []

    def __call__(self, agent=None, allowed=(), fixtures=None, **policy):
        served = {"agent": agent} if agent else {n: examples.example(n) for n in examples.AGENTS}
        agents = {name: each.replace(host=self._server.url) for name, each in served.items()}
        app = create_app(agents, guard.Policy(**policy), allowed, fixtures)
        config = uvicorn.Config(
            app, log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1
        )
        service, listener = uvicorn.Server(config), asgi.bound("127.0.0.1", 0)
        thread = threading.Thread(target=service.run, args=[[listener]], daemon=True)
        self._started.append((service, thread))
        url = asgi.url(listener)
        thread.start()
        return url

    def stop(self):
        for service, thread in self._started:
            service.should_exit = True
            thread.join(20)


@pytest.fixture
def serve(server):
    yield (services := Services(server))
    services.stop()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(serve, browser):
    """Opens a URL. The page may raise no error, and load nothing from elsewhere."""
    pages, foreign, errors = [], [], []

    def opening(url, at="", **context):
        pages.append(page := browser.new_context(**context).new_page())
        page.on("request", lambda sent: sent.url.startswith(url) or foreign.append(sent.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{url}/{at}")
        return page

    yield opening
    for page in pages:
        page.context.close()
    assert (foreign, errors) == ([], [])
