"""Time `diff`, `show` and `textconv` as whole processes, on small, usual and large inputs.

A tree holds copies of the shoes recording, each with its own question. In the second tree the
tool's docstring has changed, and the token counts with it.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import print_table

from ollama_agent import examples
from ollama_agent.formats.curl import as_command

SHOES = examples.FIXTURES / "shoes"
FIXTURE_COUNTS = (10, 1_000, 10_000)
MESSAGE_COUNTS = (10, 1_000, 10_000)


def measure(folder: Path, *arguments: str) -> str:
    """CPU time, git's included, then wall time and lines printed.

    Times are the median of three runs, or of one that takes over ten seconds.
    """
    cpu, wall = [], []
    while len(wall) < 3 and sum(wall[:1]) < 10:
        before, started = children_cpu(), time.perf_counter()
        command = [sys.executable, "-m", "ollama_agent", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True)
        if done.returncode > 1 or not done.stdout:
            sys.exit(done.stderr.decode())
        cpu.append(children_cpu() - before)
        wall.append(time.perf_counter() - started)
    lines = done.stdout.count(b"\n")
    return f"{statistics.median(cpu):.2f} s ({statistics.median(wall):.2f} s), {lines:,} lines"


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def write_tree(root: Path, count: int, is_changed: bool) -> None:
    files = {file.name: file.read_bytes() for file in SHOES.iterdir()}
    for number in range(count):
        (folder := root / f"test_{number // 50}" / f"case_{number}").mkdir(
            parents=True, exist_ok=True
        )
        for name, data in files.items():
            data = data.replace(b"the shoes?", b"the shoes in aisle %d?" % number)
            if is_changed:
                data = data.replace(b"Get the price", b"Look up the price")
                data = data.replace(b'"prompt_eval_count":', b'"prompt_eval_count":1')
            (folder / name).write_bytes(data)


def tree_row(folder: Path, count: int) -> list[str]:
    write_tree(folder / "old", count, is_changed=False)
    write_tree(folder / "new", count, is_changed=False)
    git = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0"]
    for arguments in (["init", "-q"], ["add", "new"], ["commit", "-qm", "Record"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True)
    write_tree(folder / "new", 10, is_changed=True)
    of_ten = measure(folder, "diff", "--git", "HEAD", "new")
    write_tree(folder / "new", count, is_changed=True)
    return [
        f"{count:,}",
        measure(folder, "diff", "old", "new"),
        measure(folder, "diff", "--git", "HEAD", "new", "--markdown"),
        of_ten,
    ]


def payload_row(folder: Path, count: int) -> list[str]:
    turns = [("user", "What's next?"), ("assistant", 'Say "go".')] * (count // 2)
    messages = [{"role": role, "content": content} for role, content in turns]
    request = {"model": "m", "messages": messages}
    body = json.dumps(request)
    (folder / "a.json").write_text(body)
    (folder / "a.sh").write_text(as_command("http://localhost:11434/api/chat", body.encode()))
    (folder / "a.log").write_text(f"level=DEBUG body={json.dumps(body)}")
    for at in (1, count // 2, count - 1):
        messages.insert(at, {"role": "user", "content": "Edited."})
    (folder / "b.txt").write_text(repr(request))
    return [
        f"{count:,}",
        measure(folder, "diff", "a.sh", "b.txt"),
        measure(folder, "show", "a.log"),
        measure(folder, "show", "a.json", "--curl"),
        measure(folder, "textconv", "a.json"),
    ]


def main() -> None:
    tables = (
        (
            ["Fixtures", "Two trees", "`--git`, as Markdown", "`--git`, ten changed"],
            tree_row,
            FIXTURE_COUNTS,
        ),
        (
            ["Messages", "`diff` of curl and dict", "`show` of a log", "`--curl`", "`textconv`"],
            payload_row,
            MESSAGE_COUNTS,
        ),
    )
    for header, row, counts in tables:
        rows = []
        for count in counts:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(row(Path(folder), count))
        print_table(header, rows)


if __name__ == "__main__":
    main()
