"""A real MCP server: stdio by default, or on the port and with the transport given."""

import os
import sys

from mcp.server import MCPServer

server = MCPServer("notes", log_level="ERROR")
notes = []


@server.tool()
def add_note(text: str) -> str:
    """Save a note."""
    if text == "crash":
        os._exit(1)
    notes.append(text)
    return "saved"


@server.tool()
def get_note(number: int) -> str:
    """Read a saved note by its number, from 1."""
    return "x" * -number if number < 0 else notes[number - 1]


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run([*sys.argv, "streamable-http"][2], host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
