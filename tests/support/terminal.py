"""The command line on a pseudo-terminal."""

import os
import pty
import select
import subprocess
import sys

_START = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY); import ollama_agent.__main__"
READY = "\x1b[?2004h"
"""Turns on bracketed paste, as each prompt does."""


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Terminal:
    def __init__(self, *args):
        self.fd, other_end = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *args],
            **dict.fromkeys(("stdin", "stdout", "stderr"), other_end),
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
            start_new_session=True,
        )
        os.close(other_end)
        self.unread = b""

    def expect(self, text, then=""):
        """Wait for `text`, type `then`, and return what came before it."""
        while text.encode() not in self.unread:
            assert select.select([self.fd], [], [], 60)[0], self.unread
            self.unread += os.read(self.fd, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        os.write(self.fd, then.encode())
        return before.decode()

    def enter(self, keys):
        """Type at the next prompt."""
        return self.expect(READY, keys)

    def end(self):
        self.enter("\x04")
        return self.process.wait(60)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)
