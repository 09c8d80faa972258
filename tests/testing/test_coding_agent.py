"""A coding agent that was recorded from granite-tools, in another folder and on another day.

To record it: DAYS_BACK=30 pytest THIS_FILE --ollama-record=all --basetemp=/tmp/recorded
"""

import os
from datetime import date, timedelta
from pathlib import Path

import pytest

from ollama_agent import Agent, tool

# The day of the recording is moved back, so that no replay falls on it.
TODAY = date.today() - timedelta(days=int(os.environ.get("DAYS_BACK", "0")))


def read_file(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


@pytest.mark.ollama(run_tools=True, substitute={"TODAY": TODAY})
def test_it_patches_a_file_in_todays_folder(tmp_path):
    @tool(writes=True)
    def patch_file(path: str, old: str, new: str) -> str:
        """Replace the text `old` by `new` in a file."""
        Path(path).write_text(read_file(path).replace(old, new))
        return f"Patched {path}."

    (file := tmp_path / "version.py").write_text("# Last changed: never\n")
    agent = Agent(
        "granite-tools",
        [read_file, patch_file],
        system=f"You are a coding assistant. Today is {TODAY}.",
        calling="json",
        approve=lambda call: Path(call.arguments["path"]) == file,
        options={"temperature": 0},
    )
    with agent.stream(f"Read {file}. Then replace the word never in it by today's date.") as events:
        result = events.finish()
    assert [each.name for each in result.calls] == ["read_file", "patch_file"]
    assert file.read_text() == f"# Last changed: {TODAY}\n"
