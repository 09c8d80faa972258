"""`@pytest.mark.ollama`: every agent and client in the test replays from its fixture.

pytest loads this for every suite, so it imports nothing of weight until a marked test runs.
"""

import os.path
import re
import shlex
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .diff import Rule
    from .scope import Scope

_SCOPE: "pytest.StashKey[Scope]" = pytest.StashKey()
_USED = pytest.StashKey[set[Path]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ollama", "recorded Ollama runs")
    group.addoption(
        "--ollama-record",
        choices=["none", "missing", "all"],
        default="none",
        help="which fixtures of `ollama` tests to record from a live server (default: none)",
    )
    group.addoption(
        "--ollama-unused", action="store_true", help="list the fixtures that no test uses"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ollama(path=None, ignore=(), run_tools=False): replay agents and clients from a fixture",
    )
    config.stash[_USED] = set()
    if config.getoption("ollama_unused"):
        config.option.collectonly, config.option.verbose = True, -2


def fixture_path(item: pytest.Item, marker: pytest.Mark) -> Path:
    if given := (marker.args[0] if marker.args else marker.kwargs.get("path")):
        return item.config.rootpath / str(given)
    name = ".".join(
        [*(node.name for node in item.listchain() if isinstance(node, pytest.Class)), item.name]
    )
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:100]
    parameters = name.partition("[")[2]
    # Names must stay apart after cleaning, and on file systems that ignore case.
    if safe != name or parameters != parameters.lower():
        safe += f"-{zlib.crc32(name.encode()):08x}"
    return item.path.parent / "fixtures" / item.path.stem / safe


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if marker := item.get_closest_marker("ollama"):
        from . import scope

        # A module's rules and a test's own add up.
        ignore: list[Rule] = []
        for each in item.iter_markers("ollama"):
            rules = each.kwargs.get("ignore", ())
            ignore += [rules] if isinstance(rules, str | re.Pattern) else rules
        test = shlex.quote(f"{os.path.relpath(item.path)}::{str(item.nodeid).partition('::')[2]}")
        item.stash[_SCOPE] = scope.Scope(
            fixture_path(item, marker),
            record=item.config.getoption("ollama_record"),
            command=f"pytest {test} --ollama-record=",
            ignore=ignore,
            run_tools=marker.kwargs.get("run_tools", False),
        )
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    if (scope := item.stash.get(_SCOPE, None)) is None:
        return (yield)
    from .errors import AgentError

    try:
        try:
            yield
        except Exception:
            scope.raise_first_miss()  # The code under test may have caught the real cause.
            raise
        scope.check()
        return None
    except AgentError as error:
        if error not in scope.misses:
            raise
        message = str(error)
    # Outside the handler, so that the report is the diff and not our own stack.
    pytest.fail(message, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        return (yield)
    finally:
        if scope := item.stash.get(_SCOPE, None):
            del item.stash[_SCOPE]
            scope.close()


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.config.getoption("ollama_unused") and (marker := item.get_closest_marker("ollama")):
        item.config.stash[_USED].add(fixture_path(item, marker).resolve())


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if not config.getoption("ollama_unused"):
        return
    if terminalreporter.stats.get("error"):
        terminalreporter.write_line(
            "Fix the collection errors first: they hide which fixtures are used."
        )
        return
    # Only whole files and folders are searched: one test says nothing about its neighbours.
    found: set[Path] = set()
    for place in (config.invocation_params.dir / arg for arg in config.args if "::" not in arg):
        pattern = "**/fixtures/*/*" if place.is_dir() else f"fixtures/{place.stem}/*"
        folders = (place if place.is_dir() else place.parent).glob(f"{pattern}/manifest.json")
        found |= {manifest.parent.resolve() for manifest in folders if _is_ours(manifest)}
    unused = sorted(found - config.stash[_USED])
    terminalreporter.write_sep("-", f"unused ollama fixtures: {len(unused)}")
    for path in unused:
        terminalreporter.write_line(str(path))


def _is_ours(manifest: Path) -> bool:
    return (manifest.parent / "001.request.json").exists() and "site-packages" not in manifest.parts
