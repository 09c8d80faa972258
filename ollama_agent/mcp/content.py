"""Turn an MCP result into what the model reads."""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._util import jsonio
from ..errors import NotApplied
from ..images import Image
from ..results import Json
from ..tools.calls import as_text

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp")
_TEXT_TYPE = re.compile(r"^text/|json|xml|yaml|toml|script|sql")


class McpToolError(NotApplied):
    """The server says that the tool failed."""


def output(result: Json) -> Any:
    """Return a result as text, with its structured content once. If that is all, it stays JSON."""
    parts = _parts(result)
    texts = [_text(part) for part in parts]
    data = result.get("structuredContent")
    images = {text for part, text in zip(parts, texts, strict=True) if _image(part)}
    if not texts:
        return data
    if data in (None, {}) or _says_the_same(data, parts, texts):
        return "\n".join(text for text in texts if text not in images)
    marks = {
        binary: text for part, text in zip(parts, texts, strict=True) if (binary := _binary(part))
    }
    shown = as_text(map_strings(data, lambda text: marks.get(text, text)))
    unsaid = [text for text in texts if jsonio.compact(text) not in shown and text not in images]
    return "\n".join([*unsaid, shown])


def with_images(output: Any, result: Json) -> Any:
    """Return a result's `output` beside its images, which `output` itself leaves out."""
    images = [Image(data) for part in _parts(result) if (data := _image(part))]
    if not images:
        return output
    if output not in ("", None):
        return [output, *images]
    return images if len(images) > 1 else images[0]


def _parts(result: Json) -> list[Any]:
    content = result.get("content") or []
    return content if isinstance(content, list) else [content]


def _image(part: Any) -> bytes | None:
    """Return the bytes of a part that is an image of a type that Ollama decodes."""
    holder = jsonio.fields(jsonio.fields(part).get("resource") or part)
    with suppress(ValueError):
        if str(holder.get("mimeType")) in _IMAGE_TYPES:
            return base64.b64decode(_binary(part) or "")
    return None


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Copy a JSON value with `change` applied to its strings, keys included."""
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _text(part: Any) -> str:
    if image := _image(part):
        return repr(Image(image))
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "resource_link", "uri": uri}:
            details = [part.get(key) for key in ("name", "title", "description", "mimeType")]
            return f"[link: {uri}] {'; '.join(map(str, filter(None, details)))}".rstrip()
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return f"[resource: {resource.get('uri', '')}]\n{text}"
        case {"type": "resource", "resource": {"blob": str(blob)} as resource}:
            label = f"resource: {resource.get('uri', '')}"
            if _TEXT_TYPE.search(str(resource.get("mimeType"))):
                with suppress(ValueError):
                    return f"[{label}]\n{base64.b64decode(blob).decode()}"
            return _mark(label, resource.get("mimeType"), blob)
        case {"type": kind, "data": str(data)}:
            return _mark(kind, part.get("mimeType"), data)
    return as_text(part)


def _mark(label: str, mime_type: str | None, encoded: str) -> str:
    size = len(encoded.rstrip("=")) * 3 // 4
    return f"[{label} ({mime_type or 'binary'}, {size:,} bytes) left out: it is not text]"


def _binary(part: Any) -> str | None:
    match part:
        case {"data": str(encoded)} | {"resource": {"blob": str(encoded)}}:
            return encoded
    return None


def _says_the_same(data: Any, parts: list[Any], texts: list[str]) -> bool:
    """Whether the text repeats the data, which an SDK may have wrapped as in {"result": 7}."""
    forms = [data]
    if isinstance(data, dict) and data.keys() in ({"result"}, {"content"}):
        forms += data.values()
    values = [_parsed(text) for text in texts]
    said = [parts, texts, values, "\n".join(texts), *texts, *values]
    is_quoted = "".join(jsonio.compact(data).split()) in "".join("".join(texts).split())
    return is_quoted or any(form in said for form in forms)


def _parsed(text: str) -> Any:
    try:
        return jsonio.decode(text)
    except ValueError:
        return text
