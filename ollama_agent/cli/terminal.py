"""Everything the command line prints goes through here, and is made printable."""

import json
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from .._util import log
from .._util.text import printable


def out(text: str, color: str | None = None, nl: bool = True) -> None:
    """Print an answer or a report to stdout."""
    if sys.stdout.isatty():
        click.secho(printable(text), fg=color, nl=nl)
    else:  # Always UTF-8: the code page that Windows gives a pipe cannot hold every answer.
        click.echo(printable(text).encode(), nl=nl)


def note(text: str, color: str | None = None, nl: bool = True) -> None:
    """Print progress to stderr."""
    click.secho(printable(text), fg=color, dim=color is None, nl=nl, err=True)


def out_json(value: Any) -> None:
    """Print JSON, in ASCII where the reader may expect another encoding than UTF-8."""
    out(json.dumps(value, indent=2, ensure_ascii=sys.stdout.encoding.lower() != "utf-8"))


def out_bytes(data: bytes) -> None:
    """Print exact bytes to a pipe or a file. Only a terminal gets them escaped."""
    if sys.stdout.isatty():
        out(data.decode(errors="replace").rstrip("\n"))
    else:
        click.echo(data, nl=False)


@contextmanager
def show_log(level: str) -> Iterator[None]:
    """Print the package's log to stderr."""
    earlier = log.level
    log.setLevel(level)
    log.addHandler(_LOG_HANDLER)
    try:
        yield
    finally:
        log.removeHandler(_LOG_HANDLER)
        log.setLevel(earlier)


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _erase_line()  # A spinner may be on it.
        note(f"{record.levelname.lower()}: {self.format(record)}")


_LOG_HANDLER = _LogHandler()


def _erase_line() -> None:
    if sys.stderr.isatty():
        click.echo("\r\x1b[K", nl=False, err=True)


class Spinner:
    """Shows on a terminal that we are waiting, and for how long."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, label: str) -> None:
        self.stop()
        if sys.stderr.isatty():
            self._stopping.clear()
            self._thread = threading.Thread(target=self._spin, args=[label], daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if self._thread:
            self._stopping.set()
            self._thread.join()
            self._thread = None

    def _spin(self, label: str) -> None:
        started = time.monotonic()
        frame = 0
        while not self._stopping.wait(0.15):
            frame += 1
            click.echo("\r", nl=False, err=True)
            note(f"{'⠋⠙⠸⠴⠦⠇'[frame % 6]} {label} {time.monotonic() - started:.0f} s", nl=False)
        if frame:
            _erase_line()
