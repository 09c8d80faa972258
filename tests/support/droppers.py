"""Just enough of PostgreSQL and Redis for their real drivers to send a write and meet trouble."""

import socket
import struct
import threading
from contextlib import suppress


class Dropper:
    """Keeps each write in `writes`, and then does what `trouble` says.

    That is "dropped", "dropped and gone", "refused", "dropped and then refused", or None.
    """

    def __init__(self, trouble=None):
        self.trouble, self.writes = trouble, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection):
        with suppress(OSError), connection, connection.makefile("rb") as incoming:
            for reply in self.replies(incoming):
                connection.sendall(reply)

    def accepts(self, write):
        self.writes.append(write)
        if self.trouble == "dropped and gone":
            self.stop()
            self._accepting.join(20)
        if self.trouble == "dropped and then refused":
            self.trouble = "refused"
            raise ConnectionAbortedError
        if self.trouble in ("dropped", "dropped and gone"):
            raise ConnectionAbortedError
        return self.trouble != "refused"


class Redis(Dropper):
    def replies(self, incoming):
        while header := incoming.readline():
            sizes = (int(incoming.readline()[1:]) for _ in range(int(header[1:])))
            command = [incoming.read(size + 2)[:-2] for size in sizes]
            if command[0] == b"HELLO":
                yield b"%1\r\n+proto\r\n:3\r\n"
            elif not command[0].startswith(b"INCR"):
                yield b"+OK\r\n"
            elif self.accepts(command):
                yield b":1\r\n"
            else:
                yield b"-WRONGTYPE Operation against a key holding the wrong kind of value\r\n"


def message(kind, body=b""):
    return kind + struct.pack("!i", len(body) + 4) + body


class Postgres(Dropper):
    """Its write is the INSERT, or with `at="COMMIT"` the end of the INSERT's transaction."""

    def __init__(self, trouble=None, at="INSERT"):
        self.at = at.encode()
        super().__init__(trouble)

    def replies(self, incoming):
        def body():
            return incoming.read(int.from_bytes(incoming.read(4)) - 4)

        body()
        settings = b"server_version\x0015.0\0", b"client_encoding\0UTF8\0"
        yield message(b"R", bytes(4)) + b"".join(message(b"S", each) for each in settings)
        yield message(b"Z", state := b"I")
        while (kind := incoming.read(1)) not in (b"", b"X"):
            parts = body().split(b"\0")
            if kind in b"PQ":
                sql = parts[kind == b"P"]
                state = {b"BEGIN": b"T", b"COMMIT": b"I", b"ROLLBACK": b"I"}.get(sql, state)
            if kind in b"PB":
                yield message(b"1" if kind == b"P" else b"2")
            if kind in b"EQ":
                yield self._result(sql)
            if kind in b"SQ":
                yield message(b"Z", state)

    def _result(self, sql):
        if sql.startswith(self.at) and not self.accepts(sql):
            return message(b"E", b"SERROR\0C23505\0Mduplicate key value\0\0")
        if not sql.lower().startswith((b"select", b"show")):
            return message(b"C", b"INSERT 0 1\0" if sql.startswith(b"INSERT") else sql + b"\0")
        # SQLAlchemy asks about the server when it first connects, and minds only the version.
        value, text_column = b"PostgreSQL 15.0", struct.pack("!ihihih", 0, 0, 25, -1, -1, 0)
        return (
            message(b"T", b"\0\1value\0" + text_column)
            + message(b"D", struct.pack("!hi", 1, len(value)) + value)
            + message(b"C", b"SELECT 1\0")
        )
