"""What stands between a client and a server: a real nginx, and a link that can be cut."""

import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

from tests.support.fake import wait_for_port


@contextmanager
def nginx(folder, site, port):
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    head = "daemon off; master_process off; pid pid; events {}"
    (config := folder / "nginx.conf").write_text(
        f"{head} http {{ access_log off; {temporary} {site} }}"
    )
    with subprocess.Popen(["nginx", "-p", folder, "-e", "stderr", "-c", config]) as process:
        try:
            wait_for_port(port)
            yield
        finally:
            process.terminate()


class Link:
    """Relays connections to `target`, a URL on loopback, unless it is cut."""

    def __init__(self, target):
        self.target, self.is_cut, self._open = target, False, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_cut = True
        while self._open:
            with suppress(OSError), self._open.pop() as each:
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._open.append(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if self.is_cut:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", int(self.target.rpartition(":")[2])))
                self._open += near, far
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    @staticmethod
    def _pump(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
