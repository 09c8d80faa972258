"""Where replies and tool results come from: the live server, a recording, or both."""
