"""Images: as users give them, as messages hold them, and as people are told of them."""

import base64
import hashlib
import os
from pathlib import Path
from typing import Any

from .errors import DefinitionError

ImageSource = bytes | str | os.PathLike[str]


class Image:
    """An image from bytes or a path. A tool may return it, alone or within a list or a dict."""

    def __init__(self, source: "ImageSource | Image") -> None:
        given = source.data if isinstance(source, Image) else source
        try:
            is_data = isinstance(given, bytes | bytearray | memoryview)
            self.data: bytes = bytes(given) if is_data else Path(given).read_bytes()  # type: ignore[arg-type]
        except (OSError, TypeError) as error:
            cause = getattr(error, "strerror", f"it is a {type(given).__name__}")
            raise DefinitionError(
                f"Cannot read the image {str(given)[:200]}: {cause}. Pass a path or bytes."
            ) from None

    @property
    def encoded(self) -> str:
        """The bytes in base64, as a message has them."""
        return base64.b64encode(self.data).decode()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def __repr__(self) -> str:
        return f"[image, {len(self.data):,} bytes, {short_digest(self.data)}]"


def short_digest(data: bytes) -> str:
    """Return a label by which people can tell whether two pieces of data are the same."""
    return f"sha256 {hashlib.sha256(data).hexdigest()[:16]}"


def label(encoded: Any) -> str:
    """Return the size and digest of a message's image. What is not base64 stands for itself."""
    try:
        return repr(Image(base64.b64decode(encoded, validate=True)))
    except (ValueError, TypeError):
        return str(encoded)


def labelled(value: Any, is_image: bool = False) -> Any:
    """Copy a JSON value, with a label for each item of any `images` in it."""
    if isinstance(value, dict):
        return {key: labelled(item, key == "images") for key, item in value.items()}
    if isinstance(value, list):
        return [labelled(item, is_image) for item in value]
    return label(value) if is_image and isinstance(value, str) else value
