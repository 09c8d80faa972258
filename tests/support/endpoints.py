"""Recordings of the endpoints other than /api/chat, and a scripted server for them."""

import json

from ollama_agent import Player
from ollama_agent.formats import endpoints
from ollama_agent.recording.manifest import Entry
from ollama_agent.recording.recorder import Recorder
from ollama_agent.recording.store import load
from tests.support.fake import CAPTURES, Handler, Raw

RECORDINGS = CAPTURES / "endpoints"


def recorded(name):
    return load(RECORDINGS / name).steps


def as_reply(exchange):
    """For `server.script`. It comes in pieces that end anywhere."""
    _, body, content_type, _ = Player.play(exchange)
    pieces = [body[at : at + 97] for at in range(0, len(body), 97)]
    return Raw(pieces, exchange.entry.status, {"content-type": content_type})


def events(*chunks):
    return b"".join(b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks)


def delta(finish_reason=None, **fields):
    return {"model": "m", "choices": [{"delta": fields, "finish_reason": finish_reason}]}


def completion(stream, text="", **calls):
    """A reply of /v1/chat/completions for `server.script`. Each keyword is a call."""
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls.items()]
    made = [
        {"id": f"call_{at}", "index": at, "type": "function", "function": function}
        for at, function in enumerate(functions)
    ]
    message = {"role": "assistant", "content": text} | ({"tool_calls": made} if made else {})
    choice = {"index": 0, "finish_reason": "tool_calls" if made else "stop"}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m"}
    if not stream:
        return Raw([json.dumps(body | {"choices": [choice | {"message": message}]}).encode()])
    body |= {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
    return Raw([events(body), b"data: [DONE]\n\n"], headers={"content-type": "text/event-stream"})


def write_fixture(folder, *exchanges):
    """Each exchange is an endpoint, a payload and the bytes of a response."""
    with Recorder(folder) as recorder:
        for path, payload, body in exchanges:
            number = recorder.add_request(json.dumps(payload).encode(), Entry(path=path))
            streamed = endpoints.is_streamed(path, payload)
            recorder.add_response(number, endpoints.read_reply(path, body, 200, streamed))
    return folder


def serve_all_endpoints(server):
    """Have a `FakeOllama` answer every model endpoint with the `Raw` replies of its script."""
    server.RequestHandlerClass = _AnyEndpoint
    return server


class _AnyEndpoint(Handler):
    def do_POST(self):
        if self.path.partition("?")[0] not in endpoints.PATHS[1:]:
            return super().do_POST()
        self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
        return self.send(self.server.replies.pop(0))

    def do_GET(self):
        if self.path != "/v1/models":
            return super().do_GET()
        return self.send(Raw([b'{"object":"list","data":[{"id":"listed","object":"model"}]}']))
