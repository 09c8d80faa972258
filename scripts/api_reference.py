"""Write docs/api.md from the docstrings and signatures of the public names."""

import ast
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typing_extensions import is_typeddict

PAGE = Path(__file__).parents[1] / "docs/api.md"
MODULES = ["", ".events", ".testing", ".evals", ".mcp", ".tracing"]
INTRODUCTION = """# API reference

Every public name. `scripts/api_reference.py` writes this page from the source.
"""
# Recorder and Player have methods for the proxy and the backends, which programs do not need.
ONLY = {
    "Recorder": {"close"},
    "Player": {"check_all_used"},
    "Reply": {"body", "text", "thinking", "usage", "is_cut_off", "merged"},
}


def page() -> str:
    parts = [INTRODUCTION]
    for suffix in MODULES:
        module = importlib.import_module(f"ollama_agent{suffix}")
        parts.append(f"## `{module.__name__}`\n\n{inspect.getdoc(module)}\n")
        own = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            parts.append(f"### `{name}`\n\n" + "\n".join(describe(name, getattr(module, name))))
    return "\n".join(parts)


def describe(name: str, value: Any) -> Iterator[str]:
    if inspect.isfunction(value):
        yield from function(value, name)
    elif inspect.isclass(value):
        yield from describe_class(name, value)
    else:  # An annotation, which is documented where it is defined.
        yield attributes(tree(importlib.import_module("ollama_agent.tools.functions")))[name] + "\n"


def describe_class(name: str, cls: type) -> Iterator[str]:
    bases = [base.__name__ for base in cls.__bases__ if issubclass(base, BaseException)]
    init = vars(cls).get("__init__")
    if inspect.isfunction(init) and has_source(init) and not bases and "Stream" not in name:
        yield f"```text\n{signature(init, name).removesuffix(' -> None')}\n```\n"
    yield prose(cls.__doc__ or "") + (f" A kind of `{'` and `'.join(bases)}`.\n" if bases else "\n")
    ours = [each for each in lineage(cls) if each.__module__.startswith("ollama_agent")]
    fields = [
        line
        for each in ours
        for line in field_lines(tree(each))
        if "Args:" not in (cls.__doc__ or "")
    ]
    if fields and name not in ONLY:
        yield "\n".join(dict.fromkeys(fields)) + "\n"
    members = {key: member for each in ours for key, member in vars(each).items() if key[0] != "_"}
    for key, member in members.items():
        member = getattr(member, "__func__", member)
        if key not in ONLY.get(name, members):
            continue
        if isinstance(member, property):
            yield f"**`{name}.{key}`** {prose(member.__doc__ or '')}\n"
        elif inspect.isfunction(member) and member.__module__.startswith("ollama_agent"):
            yield from function(member, f"{name}.{key}")


def lineage(cls: type) -> list[type]:
    """Return a class after its ancestors. A `TypedDict` has none of those in its `__mro__`."""
    if not is_typeddict(cls):
        return list(reversed(cls.__mro__))
    parents = filter(is_typeddict, getattr(cls, "__orig_bases__", ()))
    return list(dict.fromkeys([*(each for parent in parents for each in lineage(parent)), cls]))


def function(value: Any, name: str) -> Iterator[str]:
    yield f"```text\n{signature(value, name)}\n```\n"
    yield prose(value.__doc__) + "\n"


def signature(value: Any, name: str) -> str:
    """As it is written, so that it is the same under every version of Python."""
    node = tree(value)
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    prefix = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
    text = f"{prefix}{name}({arguments}) -> {ast.unparse(node.returns) if node.returns else None}"
    return textwrap.fill(text, 100, subsequent_indent="    ")


def field_lines(node: ast.ClassDef) -> Iterator[str]:
    notes = attributes(node)
    for each in node.body:
        if isinstance(each, ast.AnnAssign) and (name := ast.unparse(each.target))[0] != "_":
            is_internal = "repr=False" in ast.unparse(each) and name not in notes
            hint = ast.unparse(each.annotation).strip("'")
            if not is_internal:
                yield f"- `{name}: {hint}` {notes.get(name, '')}".rstrip()


def attributes(node: Any) -> dict[str, str]:
    """The strings that follow assignments."""
    notes = {}
    for before, after in zip(node.body, node.body[1:], strict=False):
        target = getattr(before, "target", None) or getattr(before, "targets", [None])[0]
        if target and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant):
            notes[ast.unparse(target)] = " ".join(after.value.value.split())
    return notes


def prose(docstring: str) -> str:
    text, _, arguments = inspect.cleandoc(docstring).partition("Args:\n")
    return text + re.sub(r"^ {4}([\w, ]+):", r"- `\1`:", arguments, flags=re.M)


def has_source(value: Any) -> bool:
    return value.__code__.co_filename.endswith(".py") and value.__module__.startswith(
        "ollama_agent"
    )


def tree(value: Any) -> Any:
    parsed = ast.parse(textwrap.dedent(inspect.getsource(value)))
    return parsed if inspect.ismodule(value) else parsed.body[0]


if __name__ == "__main__":
    PAGE.write_text(page())
