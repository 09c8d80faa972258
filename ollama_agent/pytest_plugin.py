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
    from .results import RunTools
    from .testing.scope import FixtureScope

T = TypeVar("T")

_CURRENT: "pytest.StashKey[tuple[pytest.Item, FixtureScope]]" = pytest.StashKey()
_USED = pytest.StashKey[set[Path | str]]()
_RUN_TOOLS: "pytest.StashKey[RunTools]" = pytest.StashKey()
_SHARED = "setup."
_RUN_TOOLS_VALUES: "dict[str, RunTools]" = {"false": False, "true": True, "reads": "reads"}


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
    # Two flags, since one with an optional value would take the path that follows it.
    for flag, value, what in (
        ("--ollama-run-tools", "true", "the tools and the approver for real"),
        ("--ollama-run-tools=reads", "reads", "reads for real; writes keep their recorded results"),
    ):
        help = f"while replaying, run {what}"
        group.addoption(flag, action="store_const", const=value, dest="ollama_run_tools", help=help)
    parser.addini(
        "ollama_run_tools", "run tools while replaying: true, false or reads", default="false"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ollama(path=None, ignore=(), run_tools=False): replay agents and clients from a fixture",
    )
    config.stash[_USED] = set()
    run_tools = str(config.getoption("ollama_run_tools") or config.getini("ollama_run_tools"))
    if run_tools.lower() not in _RUN_TOOLS_VALUES:
        raise pytest.UsageError(
            f"ollama_run_tools must be true, false or reads, not {run_tools!r}."
        )
    config.stash[_RUN_TOOLS] = _RUN_TOOLS_VALUES[run_tools.lower()]
    if config.getoption("ollama_unused"):
        config.option.collectonly, config.option.verbose = True, -2


def fixture_path(item: pytest.Item) -> Path:
    for marker in item.iter_markers("ollama"):
        if given := (marker.args[0] if marker.args else marker.kwargs.get("path")):
            return item.config.rootpath / str(given)
    name = ".".join([*_classes(item), item.name])
    return item.path.parent / "fixtures" / item.path.stem / _folder_name(name)


def _classes(node: pytest.Item | pytest.Collector) -> list[str]:
    return [each.name for each in node.listchain() if isinstance(each, pytest.Class)]


def _folder_name(name: str) -> str:
    safe = re.sub(r"[^\w.\[\]-]", "_", name, flags=re.ASCII)[:100]
    parameters = name.partition("[")[2]
    # Names must stay apart after cleaning, and on file systems that ignore case.
    if safe != name or parameters != parameters.lower():
        safe += f"-{zlib.crc32(name.encode()):08x}"
    return safe


def _shared_path(item: pytest.Item, fixturedef: "pytest.FixtureDef[Any]", request: Any) -> Path:
    """Name a shared fixture for the class that defines it, its users and its parameters."""
    from .testing.scope import is_format_1

    file = Path(getattr(inspect.getmodule(fixturedef.func), "__file__", None) or item.path)
    folder, name = file.parent / "fixtures" / file.stem, f"{_SHARED}{fixturedef.argname}"
    defined_in, labels = fixturedef.baseid.split("::")[1:], []
    if request.scope in ("module", "class") and item.path != file:
        labels.append(request.node.nodeid.partition("::")[0].removesuffix(".py"))
    if request.scope == "class" and (users := request.node.nodeid.split("::")[1:]) != defined_in:
        labels += users
    labels += _parameters(item, fixturedef.argname)
    suffix = ".".join(defined_in or "0") + (f"[{'-'.join(labels)}]" if labels else "")
    path, in_0_1 = (
        folder / _folder_name(f"{name}.{suffix}"),
        folder / f"{name}.{request.param_index}",
    )
    is_recording = item.config.getoption("ollama_record") == "all"
    return in_0_1 if not (is_recording or path.exists()) and is_format_1(in_0_1) else path


def _parameters(item: Any, argname: str) -> list[str]:
    """Return the values that a fixture, and all that it depends on, are parametrized with."""
    if not hasattr(item, "callspec"):
        return []
    names, definitions = [argname], item._fixtureinfo.name2fixturedefs
    for name in names:
        needed = {each for fixture in definitions.get(name, ()) for each in fixture.argnames}
        names += sorted(needed.difference(names))
    values = {name: item.callspec.params[name] for name in names if name in item.callspec.params}
    return [
        str(value)
        if isinstance(value, str | int | float)
        else f"{name}{item.callspec.indices[name]}"
        for name, value in values.items()
    ]


def _open_scope(item: pytest.Item, path: Path) -> "FixtureScope":
    from .testing import scope

    # A module's marker and a test's own add up.
    options = [marker.kwargs for marker in item.iter_markers("ollama")]
    ignore: list[Rule] = []
    for rules in (each.get("ignore", ()) for each in options):
        ignore += [rules] if isinstance(rules, str | re.Pattern) else rules
    chosen = (each["run_tools"] for each in options if "run_tools" in each)
    run_tools = next(chosen, item.config.stash[_RUN_TOOLS])
    test = shlex.quote(f"{os.path.relpath(item.path)}::{str(item.nodeid).partition('::')[2]}")
    record = item.config.getoption("ollama_record")
    return scope.FixtureScope(path, record, f"pytest {test} --ollama-record=", ignore, run_tools)


def _checked(scope: "FixtureScope") -> Generator[None, T, T]:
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
    """Give a pytest fixture that tests share a recording of its own."""
    current = request.config.stash.get(_CURRENT, None)
    if current is None or request.scope == "function":
        return (yield)
    with closing(_open_scope(current[0], _shared_path(current[0], fixturedef, request))) as scope:
        return (yield from _checked(scope))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    current = item.config.stash.get(_CURRENT, None)
    return (yield from _checked(current[1])) if current else (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    if (current := item.config.stash.get(_CURRENT, None)) is None:
        return (yield)
    del item.config.stash[_CURRENT]
    with closing(current[1]) as scope:
        scope.is_tearing_down = True  # The check for unused exchanges has been made.
        return (yield)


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
    from .recording.store import MANIFEST, fixtures_in

    # Only whole files and folders are searched: one test says nothing about its neighbours.
    found: set[Path] = set()
    for place in (config.invocation_params.dir / arg for arg in config.args if "::" not in arg):
        root = place if place.is_dir() else place.parent / "fixtures" / place.stem
        recorded = (each for each in fixtures_in(root).values() if (each / MANIFEST).exists())
        found |= {each.resolve() for each in recorded if each.match("fixtures/*/*")}
    used = config.stash[_USED]
    unused = sorted(path for path in found - used if ".".join(path.name.split(".")[:2]) not in used)
    terminalreporter.write_sep("-", f"unused ollama fixtures: {len(unused)}")
    for path in unused:
        terminalreporter.write_line(str(path))
