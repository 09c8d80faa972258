import ast
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]


def module_name(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(file): file for file in (ROOT / "ollama_agent").rglob("*.py")}


def imports(name):
    package = name if FILES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (
                full if (full := f"{base}.{alias.name}") in FILES else base for alias in node.names
            )


def layer(name):
    """The row of the documented table that names the module, or else its package."""
    rows = re.findall(r"^\| [\w ]+ \| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    path = name.removeprefix("ollama_agent.").replace(".", "/")
    return next(
        at
        for key in (path, path.split("/")[0] + "/")
        for at, row in enumerate(rows)
        if f"`{key}`" in row
    )


def test_imports_point_down_with_no_cycles():
    graph = {
        name: set(imports(name))
        for name in FILES.keys() - {"ollama_agent", "ollama_agent.__main__"}
    }
    graphlib.TopologicalSorter(graph).prepare()
    assert [
        (name, other) for name in graph for other in graph[name] if layer(other) < layer(name)
    ] == []


def test_the_loop_knows_no_recording_and_the_proxy_no_service():
    edges = {(name, other) for name in FILES for other in imports(name)}
    packages = {tuple(f"{each}.".split(".")[1] for each in edge) for edge in edges}
    assert ("backends", "recording") in packages
    assert not packages & {("loop", "recording"), ("proxy", "serve")}


def test_one_module_reads_a_manifests_runs():
    readers = {
        name
        for name, file in FILES.items()
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "runs"
    }
    assert readers == {"ollama_agent.recording.fixture"}
