"""Embeddings, images and transcriptions. Vectors and pictures are read as a size and a digest."""

import base64
from array import array

from ..._util.text import plural
from ...results import Json
from . import bodies, shapes


def request(payload: Json) -> Json:
    rest = dict(payload)
    given = rest.pop("file" if "file" in rest else "input" if "input" in rest else "prompt")
    inputs = given if isinstance(given, list) else [given]
    return rest | {"messages": [shapes.message("input", each) for each in inputs]}


def embeddings_reply(chunks: list[Json]) -> Json:
    (body,) = chunks
    if "data" in body:
        vectors = [item["embedding"] for item in body["data"] or ()]
    else:
        vectors = [body["embedding"]] if "embedding" in body else body["embeddings"]
    # As 32-bit floats, a vector is the same whether it came as numbers or as base64.
    packed = [array("f", base64.b64decode(v) if isinstance(v, str) else v or ()) for v in vectors]
    size = f" of {plural(len(packed[0]), 'dimension')}" if packed else ""
    return _reply(
        body, f"{plural(len(packed), 'embedding')}{size} ({bodies.digest(b''.join(packed))})"
    )


def images_reply(chunks: list[Json]) -> Json:
    images = chunks[-1]["data"] or []
    digest = bodies.digest(shapes.joined(images, "b64_json").encode())
    return _reply(chunks[-1], f"{plural(len(images), 'image')} ({digest})")


def transcription_reply(chunks: list[Json]) -> Json:
    return _reply(chunks[-1], chunks[-1]["text"])


def _reply(body: Json, text: str) -> Json:
    usage = body.get("usage") or {"prompt_tokens": body.get("prompt_eval_count")}
    return shapes.reply(body.get("model"), shapes.message("assistant", text), "stop", usage)
