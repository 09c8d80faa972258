"""What the benchmarks share."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

OPTIONS = {"temperature": 0, "num_predict": 400}


@contextmanager
def scripted_server() -> Iterator[str]:
    script = Path(__file__).with_name("scripted_server.py")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print()
