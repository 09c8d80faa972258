"""The proxy, which records and replays any client. It needs the extra `serve`."""
