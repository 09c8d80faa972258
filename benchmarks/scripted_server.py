"""An Ollama that answers at once. The prompt, such as "calls 9" or "chunks 5000", is the script."""

import functools
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HEAD = {"model": "m", "created_at": "2027-01-01T00:00:00.000000000Z"}
END = {
    "done": True,
    "done_reason": "stop",
    "total_duration": 10**9,
    "prompt_eval_count": 200,
    "eval_count": 20,
}
LOOKUPS = {
    "/api/version": {"version": "0.24.0"},
    "/api/show": {
        "capabilities": ["completion", "tools"],
        "model_info": {"general.architecture": "llama", "llama.context_length": 8192},
        "tensors": [
            {"name": f"blk.{n}.weight", "type": "Q8_0", "shape": [2048, 2048]} for n in range(218)
        ],
    },
}


def line(value):
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def logprobs(text):
    tokens = [text[at : at + 3] for at in range(0, len(text), 3)]
    return {
        "logprobs": [
            {"token": t, "logprob": -0.0012345678, "bytes": list(t.encode())} for t in tokens
        ]
    }


@functools.cache
def stream(count, with_logprobs):
    chunk = {**HEAD, "message": {"role": "assistant", "content": " ab"}, "done": False}
    last = {**HEAD, "message": {"role": "assistant", "content": ""}, **END}
    return [line(chunk | (logprobs(" ab") if with_logprobs else {}))] * count + [line(last)]


def respond(request):
    """The HTTP chunks of the reply."""
    if request.get("_debug_render_only"):
        return [line({"done": False, "_debug_info": {"rendered_template": json.dumps(request)}})]
    kind, count, *flags = request["messages"][0]["content"].split()
    with_logprobs = "logprobs" in flags and request.get("logprobs", False)
    if kind == "chunks":
        lines = stream(int(count), with_logprobs)
        return lines if "framed" in flags else [b"".join(lines)]
    made = sum(message["role"] == "tool" for message in request["messages"])
    message, raw = {"role": "assistant", "content": "Done."}, "Done."
    if made < int(count):
        call = {"name": "get_price", "arguments": {"item": f"item {made}"}}
        message = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": f"call_{made}", "function": call}],
        }
        raw = f"<tool_call>{json.dumps(call)}</tool_call>"
    tokens = logprobs(raw) | {"eval_count": len(logprobs(raw)["logprobs"]) + 1}
    return [line({**HEAD, "message": message, **END, **(tokens if with_logprobs else {})})]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = [line(LOOKUPS[self.path])] if self.path in LOOKUPS else respond(json.loads(body))
        head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
        self.wfile.write(head + b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in [*chunks, b""]))

    do_GET = do_POST


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
