"""A scripted Ollama on a real loopback socket."""

import json
import re
import socket
import threading
import time
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CAPTURES = Path(__file__).parents[1] / "captures"

ENGINES = ("0.24", "0.33-go", "0.33-jinja")
"""What the server can act as: Ollama's own runner, or llama-server by either of its chat paths."""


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


@dataclass
class Overflow:
    """The refusal of a prompt of this size, by default one token too many."""

    tokens: int | None = None


def call(name, /, **arguments):
    return Say(calls=[(name, arguments)])


def together(*replies):
    return Say(calls=[each for reply in replies for each in reply.calls])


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
    follows_result = messages[-1]["role"] != "user"
    system = "\n\n".join(m["content"] for m in messages if m["role"] == "system") or "Be helpful."
    if "no system" in faults or ("forgets system" in faults and follows_result):
        system = ""
    is_shown = tools and "missing" not in faults and not ("forgetful" in faults and follows_result)
    listing = f"\nTools: {' '.join(printed(tool, faults) for tool in tools)}\n" if is_shown else ""
    place = next((each for each in ("in user turn", "tools first") if each in faults), None)
    prompt, late = listing if place == "tools first" else "", ""
    prompt += f"<system>{system}{'' if place else listing}</system>"
    for message in messages:
        role, content, calls = message["role"], message["content"], message.get("tool_calls")
        if message is messages[-1] and place == "in user turn":
            content = listing + content
        if calls and content and "text last" in faults:  # As gemma4.
            content, late = "", content
        if calls and "no calls" not in faults and not (content and "hiding" in faults):
            content += json.dumps([each["function"] for each in calls])
        if role != "system" and not (f"no {role}" in faults and follows_result):
            prompt += f"<{role}>{content}</>"
    return prompt + late


def printed(tool, faults):
    function = {"description": ""} | tool["function"]
    if "garbled" in faults:
        description = "" if "no descriptions" in faults else function["description"]
        return f"{{{function['name']} {description} {{object <nil> <nil>}}}}"
    if "signatures" in faults:  # As gpt-oss, which also renames tools and indexes their types.
        properties = function.get("parameters", {}).get("properties", {})
        types = ", ".join(f"{name}: {each['type']}" for name, each in properties.items())
        return f"{re.sub('[-. ]', '_', function['name'])}({types}) // {function['description']}"
    return json.dumps(tool)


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
            "capabilities": ["completion", "tools", "vision"],
            "modelfile": "FROM /home/someone/blobs/sha256-1",
            "model_info": {"general.architecture": "llama", "llama.context_length": 16384},
        }
        self.bodies, self.lookups, self.headers = [], [], []
        self.refused = set()
        self.engine, self.loads, self._loaded = "0.24", 0, None
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()

    def act_as(self, engine):
        self.engine = engine
        if engine != "0.24":
            self.version = "0.33.0-rc2"
            is_jinja = engine == "0.33-jinja"
            self.shown["template"] = "{% if tools %}{% endif %}" if is_jinja else "{{ .Tools }}"

    def load(self, request):
        """Load the model if the request needs other settings, and return its window."""
        window = request.get("options", {}).get("num_ctx", self.window)
        settings = window, self.engine != "0.24" and request.get("shift", True)
        self.loads += settings != self._loaded
        self._loaded = settings
        return window

    @property
    def loaded_window(self):
        return self._loaded[0] if self._loaded else self.window

    def answer(self, request):
        """The scripted reply, as the engine would send it."""
        window = self.load(request)
        if self.engine == "0.33-jinja" and request.get("logprobs") and request.get("tools"):
            return capture("jinja_call_logprobs")
        reply = self.respond(request)
        if isinstance(reply, Overflow):
            return self._overflow(reply.tokens or window + 1, window)
        if not isinstance(reply, Say):
            return reply
        if self.engine != "0.24" and reply.end.get("done_reason") == "length":
            count = reply.end.get("prompt_eval_count", 20) + reply.end.get("eval_count", 0)
            if count >= window and request.get("shift", True):  # It forgets the start, and goes on.
                end = {"done_reason": "stop", "eval_count": reply.end["eval_count"] + 9}
                reply = replace(reply, end=reply.end | end)
            elif reply.calls and self.engine == "0.33-jinja":
                return capture("jinja_cut_in_call")
        chunks = reply.chunks(request)
        if self.engine == "0.33-jinja" and len(chunks) > 1 and reply.calls:
            *chunks, last = chunks
            calls = [each for chunk in chunks for each in chunk["message"].get("tool_calls", ())]
            last["message"]["tool_calls"] = calls
            chunks = [*chunks[: -len(calls)], last]
        return Raw(list(map(line, chunks)))

    def _overflow(self, tokens, window):
        if self.engine == "0.24":
            return capture("overflow_truncate_false")
        (body,) = capture("go_overflow_truncate_false").parts
        sizes = {b"3364": b"%d" % tokens, b"1024": b"%d" % window}
        return Raw([re.sub(b"3364|1024", lambda size: sizes[size[0]], body)], 400)

    def script(self, *replies):
        self.replies += [Say(reply) if isinstance(reply, str) else reply for reply in replies]

    @property
    def requests(self):
        return [json.loads(body) for body in self.bodies]

    @property
    def windows(self):
        return [request.get("options", {}).get("num_ctx") for request in self.requests]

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
        return self.send(server.answer(request))

    do_GET = do_POST

    def look_up(self, request):
        server = self.server
        if self.path == "/api/chat":
            server.load(request)
        if self.path in server.refused:
            return Raw([b"404 page not found"], 404)
        answer = server.version and {
            "/api/version": lambda: {"version": server.version},
            "/api/show": lambda: server.shown,
            "/api/tags": lambda: {"models": []},
            "/api/ps": lambda: {
                "models": [{"name": "m:latest", "context_length": server.loaded_window}]
            },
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
