"""`/api/chat` and nothing else: the address, the connection, messages and replies."""
