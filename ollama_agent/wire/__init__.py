"""The server's address, the HTTP connection, and the messages and replies of `/api/chat`."""
