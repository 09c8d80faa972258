"""A scripted Ollama on a real loopback socket."""

import json
import re
import socket
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CAPTURES = Path(__file__).parents[1] / "captures"


@dataclass
class Say:
    """A reply, sent whole or in chunks as the request asks.

    Its logprobs spell `raw`, by default the reply as a model writes it, less the tokens in `gaps`.
    """

    text: str = ""
    calls: list = field(default_factory=list)
    thinking: str = ""
    raw: str | None = None
    gaps: tuple = ()
    has_logprobs: bool = True
    end: dict = field(default_factory=dict)

    def chunks(self, request):
        def chunk(**message):
            return {
                "model": request["model"],
                "message": {"role": "assistant", "content": "", **message},
                "done": False,
            }

        calls = [
            {"id": f"id{index}", "function": {"index": index, "name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(self.calls)
        ]
        thought, said = pieces(self.thinking), pieces(self.text)
        written = self.raw if self.raw is not None else self.text + tagged_calls(self.calls)
        tokens = pieces(written) if self.raw is not None else thought + pieces(written)
        # As in Ollama, the count includes the end token and the thinking tags, which have no entry.
        count = len(tokens) + 1 + (2 if self.thinking and self.raw is None else 0)
        metrics = {"prompt_eval_count": 20, "eval_count": count, "total_duration": 10**9}
        last = chunk() | {"done": True, "done_reason": "stop", **metrics}
        last |= {"eval_duration": 10**8, **self.end}
        if request.get("logprobs") and self.has_logprobs:
            kept = (token for at, token in enumerate(tokens) if at not in self.gaps)
            last["logprobs"] = [{"token": token, "logprob": -0.001} for token in kept]
        if request.get("stream") is False:
            extras = {"thinking": self.thinking, "tool_calls": calls}
            whole = chunk(content=self.text, **{k: v for k, v in extras.items() if v})
            return [last | {"message": whole["message"]}]
        return [
            *(chunk(thinking=piece) for piece in thought),
            *(chunk(content=piece) for piece in said),
            *(chunk(tool_calls=[call]) for call in calls),
            last,
        ]


def tagged(name, /, **arguments):
    return tagged_calls([(name, arguments)])


def tagged_calls(calls):
    objects = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls)
    return "".join(f"<tool_call>{each}</tool_call>" for each in objects)


@dataclass
class Raw:
    """Parts are bytes to send, or functions to call between them. `drop` ends the connection."""

    parts: list
    status: int = 200
    headers: dict = field(default_factory=dict)
    drop: bool = False


DROP = Raw([], status=0, drop=True)


def call(name, /, **arguments):
    return Say(calls=[(name, arguments)])


def error(status, message, **headers):
    return Raw([json.dumps({"error": message}).encode()], status, headers)


def capture(name):
    (file,) = CAPTURES.glob(f"{name}.*")
    return Raw([file.read_bytes()], int(file.suffix[1:]))


def line(value):
    return json.dumps(value, ensure_ascii=False).encode() + b"\n"


def text_line(text, done=False):
    return line({"message": {"role": "assistant", "content": text}, "done": done})


def pieces(text):
    return re.findall(r".{1,3}", text, re.S)


def render(request, faults):
    """A small chat template, with the faults that real ones have."""
    messages, tools = request["messages"], request.get("tools", [])
    system = "\n\n".join(m["content"] for m in messages if m["role"] == "system") or "Be helpful."
    printed = [
        "{{{name} {description} {{object <nil> <nil>}}}}".format(**tool["function"])
        if "garbled" in faults
        else json.dumps(tool)
        for tool in tools
    ]
    is_shown = tools and not ("forgetful" in faults and messages[-1]["role"] != "user")
    listing = f"\nTools: {' '.join(printed)}\n" if is_shown and "missing" not in faults else ""
    prompt = f"<system>{system}{'' if 'in user turn' in faults else listing}</system>"
    for message in messages:
        content, calls = message["content"], message.get("tool_calls")
        if message is messages[-1] and "in user turn" in faults:
            content = listing + content
        if calls and not (content and "hiding" in faults):
            content += json.dumps([each["function"] for each in calls])
        if message["role"] != "system":
            prompt += f"<{message['role']}>{content}</>"
    return prompt


class FakeOllama(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = []
        self.respond = lambda request: (
            self.replies.pop(0) if self.replies else error(418, "the script ran out")
        )
        self.version, self.faults, self.window = "0.24.0", set(), 4096
        self.shown = {
            "capabilities": ["completion", "tools"],
            "modelfile": "FROM /home/someone/blobs/sha256-1",
            "model_info": {"general.architecture": "llama", "llama.context_length": 16384},
        }
        self.bodies, self.lookups, self.headers = [], [], []
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def script(self, *replies):
        self.replies += [Say(reply) if isinstance(reply, str) else reply for reply in replies]

    @property
    def requests(self):
        return [json.loads(body) for body in self.bodies]

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        self.hung_up.set()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        request = json.loads(body or "{}")
        server.headers.append(self.headers)
        if self.path != "/api/chat" or request.get("_debug_render_only"):
            server.lookups.append(self.path)
            return self.send(self.look_up(request))
        server.bodies.append(body)
        reply = server.respond(request)
        return self.send(
            Raw(list(map(line, reply.chunks(request)))) if isinstance(reply, Say) else reply
        )

    do_GET = do_POST

    def look_up(self, request):
        server = self.server
        answer = server.version and {
            "/api/version": lambda: {"version": server.version},
            "/api/show": lambda: server.shown,
            "/api/tags": lambda: {"models": []},
            "/api/ps": lambda: {"models": [{"name": "m:latest", "context_length": server.window}]},
            "/api/chat": lambda: {
                "done": False,
                "_debug_info": {"rendered_template": render(request, server.faults)},
            },
        }.get(self.path)
        return Raw([line(answer())]) if answer else Raw([b"404 page not found"], 404)

    def send(self, raw):
        self.close_connection = raw.drop
        if not raw.status:
            return
        self.send_response(raw.status)
        for name, value in {
            "transfer-encoding": "chunked",
            "content-type": "application/json",
            **raw.headers,
        }.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        for part in raw.parts:
            if callable(part):
                part(self.connection)
            elif part:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
        if not raw.drop:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *args):
        pass


def until_hang_up(server):
    """A part that waits for the client to close the connection."""

    def wait(connection):
        connection.settimeout(20)
        if connection.recv(1) == b"":
            server.hung_up.set()

    return wait


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(port):
    for _ in range(1200):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens on {port}")
