"""A local stand-in for Open Library's search API, with invented titles."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

TITLES = [
    "The Tin Goblet",
    "A Goblet of Rain",
    "Goblet Street",
    "The Last Goblet",
    "Goblet and Key",
    "The Goblet Maker",
    "Goblet Seven",
    "Teacups",
]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        found = [{"title": title} for title in TITLES if query["q"][0].lower() in title.lower()]
        self.send_response(200 if url.path == "/search.json" else 404)
        self.end_headers()
        self.wfile.write(
            json.dumps({"numFound": len(found), "docs": found[: int(query["limit"][0])]}).encode()
        )

    def log_message(self, *args):
        pass


@contextmanager
def serving():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
