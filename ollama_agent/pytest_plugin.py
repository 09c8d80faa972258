"""`@pytest.mark.ollama`: every agent and client in the test replays from its fixture.

pytest loads this for every suite, so it imports nothing of weight until a marked test runs.
"""

import inspect
import os.path
import re
import shlex
import zlib
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

if TYPE_CHECKING:
    from .recording.jsondiff import Rule
    from .testing.scope import Scope

T = TypeVar("T")

_CURRENT: "pytest.StashKey[tuple[pytest.Item, Scope]]" = pytest.StashKey()
_USED = pytest.StashKey[set[Path | str]]()
_SHARED = "setup."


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


def fixture_path(item: pytest.Item) -> Path:
    for marker in item.iter_markers("ollama"):
        if given := (marker.args[0] if marker.args else marker.kwargs.get("path")):
            return item.config.rootpath / str(given)
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    name = ".".join([*classes, item.name])
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:100]
    parameters = name.partition("[")[2]
    # Names must stay apart after cleaning, and on file systems that ignore case.
    if safe != name or parameters != parameters.lower():
        safe += f"-{zlib.crc32(name.encode()):08x}"
    return item.path.parent / "fixtures" / item.path.stem / safe


def _open_scope(item: pytest.Item, path: Path) -> "Scope":
    from .testing import scope

    # A module's marker and a test's own add up.
    options = [marker.kwargs for marker in item.iter_markers("ollama")]
    ignore: list[Rule] = []
    for rules in (each.get("ignore", ()) for each in options):
        ignore += [rules] if isinstance(rules, str | re.Pattern) else rules
    run_tools = next((each["run_tools"] for each in options if "run_tools" in each), False)
    test = shlex.quote(f"{os.path.relpath(item.path)}::{str(item.nodeid).partition('::')[2]}")
    record = item.config.getoption("ollama_record")
    return scope.Scope(path, record, f"pytest {test} --ollama-record=", ignore, run_tools)


def _checked(scope: "Scope") -> Generator[None, T, T]:
    """Fail on a miss even if the code under test caught it, with the diff and no stack of ours."""
    try:
        outcome = yield
        scope.check()
        if not scope.misses:
            return outcome
    except Exception:
        if not scope.misses:
            raise
    pytest.fail(str(scope.misses[0]), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    if item.get_closest_marker("ollama"):
        item.config.stash[_CURRENT] = item, _open_scope(item, fixture_path(item))
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: "pytest.FixtureDef[Any]", request: Any
) -> Generator[None, object, object]:
    """A pytest fixture that tests share gets a recording of its own, whichever comes first."""
    current = request.config.stash.get(_CURRENT, None)
    if current is None or request.scope == "function":
        return (yield)
    file = Path(getattr(inspect.getmodule(fixturedef.func), "__file__", None) or current[0].path)
    name = f"{_SHARED}{fixturedef.argname}.{request.param_index}"
    with closing(_open_scope(current[0], file.parent / "fixtures" / file.stem / name)) as scope:
        return (yield from _checked(scope))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    current = item.config.stash.get(_CURRENT, None)
    return (yield from _checked(current[1])) if current else (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    if (current := item.config.stash.get(_CURRENT, None)) is None:
        return (yield)
    from .tools.executor import is_nested

    del item.config.stash[_CURRENT]
    with closing(current[1]):
        token = is_nested.set(True)  # The check for unused exchanges came before these.
        try:
            return (yield)
        finally:
            is_nested.reset(token)


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.config.getoption("ollama_unused") and item.get_closest_marker("ollama"):
        shared = (_SHARED + name for name in getattr(item, "fixturenames", ()))
        item.config.stash[_USED] |= {fixture_path(item).resolve(), *shared}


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
    used = config.stash[_USED]
    unused = sorted(path for path in found - used if path.stem not in used)
    terminalreporter.write_sep("-", f"unused ollama fixtures: {len(unused)}")
    for path in unused:
        terminalreporter.write_line(str(path))


def _is_ours(manifest: Path) -> bool:
    return (manifest.parent / "001.request.json").exists() and "site-packages" not in manifest.parts
