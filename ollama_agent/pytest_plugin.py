"""`@pytest.mark.ollama` and `ollama_host`: all that a test sends is replayed from its fixture.

pytest loads this for every suite, so it imports nothing of weight until a marked test runs, and
uses nothing that an old pytest lacks until it knows that it has a newer one.
"""

from __future__ import annotations

import inspect
import os.path
import re
import shlex
import sys
import zlib
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

if TYPE_CHECKING:
    from .results import RunTools
    from .testing.host import LoopbackServer
    from .testing.scope import FixtureScope

T = TypeVar("T")

_SHARED = "setup."
_MARKER_KEYS = {"path", "ignore", "substitute", "run_tools"}
_NO_EXCHANGE = (
    "This test sent nothing through its `ollama` fixture, so any request that it made went live. "
    "The marker covers only `Agent` and `Client`. For any other client, take the pytest fixture "
    "`ollama_host`, and give that URL to the client: one that was made at import has already read "
    "OLLAMA_HOST. If the test needs no model, remove the marker."
)
_RUN_TOOLS: dict[str, RunTools] = {"false": False, "true": True, "reads": "reads"}
_HAS_WRAPPERS = "wrapper" in inspect.signature(pytest.hookimpl).parameters
_wrapper = pytest.hookimpl(wrapper=True) if _HAS_WRAPPERS else pytest.hookimpl()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ollama", "recorded Ollama runs")
    group.addoption(
        "--ollama-record",
        choices=["none", "missing", "changed", "all"],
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
    # A suite that declares a marker of this name means something else by it, such as "is slow".
    owns_marker = not any(re.match(r"ollama\b", line) for line in config.getini("markers"))
    config.addinivalue_line(
        "markers",
        "ollama(path=None, ignore=(), substitute=None, run_tools=False): "
        "replay agents and clients from a fixture",
    )
    run_tools = str(config.getoption("ollama_run_tools") or config.getini("ollama_run_tools"))
    if run_tools.lower() not in _RUN_TOOLS:
        raise pytest.UsageError(
            f"ollama_run_tools must be true, false or reads, not {run_tools!r}."
        )
    if _HAS_WRAPPERS:
        config.pluginmanager.register(
            _Replaying(config, _RUN_TOOLS[run_tools.lower()], owns_marker)
        )
    if config.getoption("ollama_unused"):
        config.option.collectonly = True
        config.option.verbose = -2
        config.pluginmanager.register(_Unused())


def pytest_runtest_setup(item: pytest.Item) -> None:
    # Other suites have a marker of this name too, and never load our client.
    if (
        not _HAS_WRAPPERS
        and item.get_closest_marker("ollama")
        and f"{__package__}.streams" in sys.modules
    ):
        pytest.fail("The `ollama` marker needs pytest 8 or later. Upgrade pytest.", pytrace=False)


def fixture_path(item: pytest.Item) -> Path:
    """Return a test's fixture: the one that its marker names, or one named after the test."""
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


def _shared_path(item: pytest.Item, fixturedef: pytest.FixtureDef[Any], request: Any) -> Path:
    """Name a shared fixture for the class that defines it, its users and its parameters."""
    from .testing.scope import is_format_1

    file = Path(getattr(inspect.getmodule(fixturedef.func), "__file__", None) or item.path)
    folder = file.parent / "fixtures" / file.stem
    name = f"{_SHARED}{fixturedef.argname}"
    defined_in = fixturedef.baseid.split("::")[1:]
    labels = []
    if request.scope in ("module", "class") and item.path != file:
        labels.append(request.node.nodeid.partition("::")[0].removesuffix(".py"))
    if request.scope == "class" and (users := request.node.nodeid.split("::")[1:]) != defined_in:
        labels += users
    labels += _parameters(item, fixturedef.argname)
    suffix = ".".join(defined_in or "0") + (f"[{'-'.join(labels)}]" if labels else "")
    path = folder / _folder_name(f"{name}.{suffix}")
    in_0_1 = folder / f"{name}.{request.param_index}"
    is_recording = item.config.getoption("ollama_record") == "all"
    return in_0_1 if not (is_recording or path.exists()) and is_format_1(in_0_1) else path


def _parameters(item: Any, argname: str) -> list[str]:
    """Return the values that a fixture, and all that it depends on, are parametrized with."""
    if not hasattr(item, "callspec"):
        return []
    names = [argname]
    definitions = item._fixtureinfo.name2fixturedefs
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


def _folders(item: Any) -> dict[str, object]:
    """Name the project's root, and the root of temporary folders if the test uses any."""
    root = item.config.rootpath
    named: dict[str, object] = {"ROOT": root} if root != root.parent else {}
    if "tmp_path_factory" in getattr(item, "fixturenames", ()):
        named["TMP_ROOT"] = item.config._tmp_path_factory.getbasetemp()
    return named


def _forget_run(item: Any) -> None:
    """Drop a test's captured output, its properties and the instance of its class."""
    item.user_properties.clear()
    item._report_sections.clear()
    if vars(item).pop("_instance", None):
        item._obj = None


def _checked(scope: FixtureScope, must_be_used: bool = False) -> Generator[None, T, T]:
    """Fail on a miss even if the code under test caught it, with the diff and no stack of ours."""
    try:
        outcome = yield
        if must_be_used and not scope.is_used:
            scope.fail(_NO_EXCHANGE)
        scope.check()
        if not scope.misses:
            return outcome
    except Exception:
        if not scope.misses:
            raise
    pytest.fail(str(scope.misses[0]), pytrace=False)


class _Replaying:
    """Opens a scope for each marked test, and for each pytest fixture that such tests share."""

    def __init__(self, config: pytest.Config, run_tools: RunTools, owns_marker: bool) -> None:
        self._owns_marker = owns_marker
        self._server: LoopbackServer | None = None
        self._record = config.getoption("ollama_record")
        self._run_tools = run_tools
        self._current: tuple[pytest.Item, FixtureScope] | None = None
        self._scopes: list[FixtureScope] = []
        """Those that the current test has opened."""
        self._shared: list[FixtureScope] = []
        self._senders: set[str] = set()
        """The names of the shared pytest fixtures that have sent a request."""
        self._is_due: dict[Path, bool] = {}
        """The fixtures whose replays have differed, and whether each is yet to be recorded."""

    def _open(self, item: pytest.Item, path: Path) -> FixtureScope:
        from .testing.scope import FixtureScope, Marked

        # A module's marker and a test's own add up.
        options = [marker.kwargs for marker in item.iter_markers("ollama")]
        chosen = (each["run_tools"] for each in options if "run_tools" in each)
        marked = Marked([], _folders(item), next(chosen, self._run_tools))
        for each in reversed(options):
            rules = each.get("ignore", ())
            marked.ignore.extend([rules] if isinstance(rules, str | re.Pattern) else rules)
            marked.substitute.update(each.get("substitute") or {})
        test = shlex.quote(f"{os.path.relpath(item.path)}::{str(item.nodeid).partition('::')[2]}")
        record = self._record
        if self._is_due.get(path):
            record = "all"
            self._is_due[path] = False
        self._scopes.append(FixtureScope(path, record, f"pytest {test} --ollama-record=", marked))
        return self._scopes[-1]

    @pytest.fixture
    def ollama_substitute(self) -> dict[str, object]:
        """The values that differ between runs of an `ollama` test. Add yours before any request."""
        return self._current[1].marked.substitute if self._current else {}

    @pytest.fixture
    def ollama_host(self, request: pytest.FixtureRequest) -> Generator[str, None, None]:
        """The URL of a server that replays or records this test's fixture. It sets OLLAMA_HOST."""
        if self._current is None:
            pytest.fail("Mark this test with `@pytest.mark.ollama`.", pytrace=False)
        scope = self._current[1]
        server = self._loopback_server(request.config)
        real_host = os.environ.get("OLLAMA_HOST") or "127.0.0.1"
        for url in (server.url, server.url.replace("127.0.0.1", "localhost")):
            scope.real_hosts[url] = real_host
        # Many clients send even loopback requests to HTTP_PROXY.
        unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
        # Not the test's own `monkeypatch`, whose `undo` would send the rest of the test live.
        with pytest.MonkeyPatch.context() as environment, server.serving(scope, real_host):
            environment.setenv("OLLAMA_HOST", server.url)
            if unproxied != "*":
                environment.setenv("NO_PROXY", f"{unproxied},127.0.0.1")
                environment.setenv("no_proxy", f"{unproxied},127.0.0.1")
            yield server.url

    def _loopback_server(self, config: pytest.Config) -> LoopbackServer:
        if self._server is None:
            from ._util import extras

            extras.require("serve")
            from .testing.host import LoopbackServer

            self._server = LoopbackServer()
            config.add_cleanup(self._server.close)
        return self._server

    @pytest.hookimpl(tryfirst=True)
    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if "ollama_host" in getattr(item, "fixturenames", ()) and not item.get_closest_marker(
            "ollama"
        ):
            item.add_marker("ollama")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: Any, nextitem: pytest.Item | None) -> bool | None:
        """Under `changed`, run a test again if its replay differs, and report only that run."""
        if self._record != "changed" or not item.get_closest_marker("ollama"):
            return None
        from _pytest.runner import call_and_report

        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        while True:
            getattr(item, "_initrequest", bool)()
            reports = [call_and_report(item, "setup", log=False)]
            if reports[0].passed and not item.config.getoption("setuponly", False):
                reports.append(call_and_report(item, "call", log=False))
            due = {scope.path for scope in self._scopes if scope.differs} - self._is_due.keys()
            # What tests share stays set up, unless its own recording is due.
            is_alone = due == {fixture_path(item)}
            to_repeat = self._scopes[:1] if is_alone else [*self._scopes[:1], *self._shared]
            if any(scope.has_written for scope in to_repeat):
                due = set()
            self._is_due |= dict.fromkeys(due, True)
            kept = nextitem
            if due:
                kept = item.parent if is_alone else None
            reports.append(call_and_report(item, "teardown", log=False, nextitem=kept))
            if not due:
                break
            _forget_run(item)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @_wrapper
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self._scopes = []
        if item.get_closest_marker("ollama"):
            self._current = item, self._open(item, fixture_path(item))
            # It must have its name before another pytest fixture sends a request.
            getattr(item, "fixturenames", []).sort(key=lambda name: name != "tmp_path")
        try:
            return (yield)
        except Exception:
            if not (self._current and self._current[1].misses):
                raise
        pytest.fail(str(self._current[1].misses[0]), pytrace=False)

    @_wrapper
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if self._current and not report.passed:
            self._current[1].has_failed = True
        return report

    @_wrapper
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: Any
    ) -> Generator[None, Any, Any]:
        """Name `tmp_path`, and give a shared pytest fixture a recording of its own."""
        current = self._current
        if current and request.scope != "function":
            path = _shared_path(current[0], fixturedef, request)
            with closing(self._open(current[0], path)) as scope:
                self._shared.append(scope)
                shared: Any = yield from _checked(scope)
                if scope.is_used:
                    self._senders.add(fixturedef.argname)
                return shared
        value = yield
        if current and fixturedef.argname == "tmp_path":
            current[1].marked.substitute["TMP_PATH"] = value
        return value

    @_wrapper
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if self._current:
            yield from _checked(self._current[1], self._expects_exchange(item))
        else:
            yield

    def _expects_exchange(self, item: Any) -> bool:
        """Whether a test itself asks for a fixture. A module's marker may cover any test."""
        function = getattr(item, "function", None)
        if function and "ollama_host" in inspect.signature(function).parameters:
            return True
        if not self._senders.isdisjoint(getattr(item, "fixturenames", ())):
            return False
        own = (each for each in getattr(function, "pytestmark", ()) if each.name == "ollama")
        return self._owns_marker and any(marker.kwargs.keys() <= _MARKER_KEYS for marker in own)

    @_wrapper
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        if (current := self._current) is None:
            return (yield)
        self._current = None
        with closing(current[1]) as scope:
            scope.is_tearing_down = True  # The check for unused exchanges has been made.
            had_failed = scope.has_failed
            missed = len(scope.misses)
            scope.has_failed = True
            yield
            scope.has_failed = had_failed
        if caught := scope.misses[missed:]:
            pytest.fail(str(caught[0]), pytrace=False)
        return None


class _Unused:
    """Lists the fixtures that no collected test uses."""

    def __init__(self) -> None:
        self._used: set[Path | str] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.get_closest_marker("ollama"):
            shared = (_SHARED + name for name in getattr(item, "fixturenames", ()))
            self._used |= {fixture_path(item).resolve(), *shared}

    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter, config: pytest.Config
    ) -> None:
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
        unused = [
            p for p in found - self._used if ".".join(p.name.split(".")[:2]) not in self._used
        ]
        terminalreporter.write_sep("-", f"unused ollama fixtures: {len(unused)}")
        for path in sorted(unused):
            terminalreporter.write_line(str(path))
