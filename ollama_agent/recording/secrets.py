"""Write markers such as `${API_KEY}` in place of secrets, and find what they stand for today.

A file may hold that very text already, as a configuration may. Its marker is then `${API_KEY#2}`.
The manifest lists each file's markers, so that only those are ever filled in.
"""

import itertools
import os
import re
from collections.abc import Container, Iterable

from .._util.secrets import Secrets, Source, is_secret_name, plain_name, secrets_in, spellings
from .._util.swap import Swap
from .manifest import Hidden

_TOKEN_DETAILS = (  # These parts of `logprobs` would spell a secret again.
    re.compile(rb'("bytes"\s*:\s*)\[[\d\s,]*\]'),
    re.compile(rb'("top_logprobs"\s*:\s*)\[(?:"(?:[^"\\]|\\.)*"|\[\]|[^]["])*+\]'),
)


class Hider:
    """Hides secrets for one recording, behind draft markers that no other text can equal."""

    def __init__(self, secrets: Secrets) -> None:
        self.secrets = secrets
        self._tag = os.urandom(4).hex()
        self._draft = re.compile(rb"\$\{([^${}]+)#%b\}" % self._tag.encode())

    def draft_marker(self, name: str) -> str:
        """Return what stands for a secret until its file is complete."""
        return f"${{{name}#{self._tag}}}"

    def hide(self, body: bytes, is_reply: bool = False) -> bytes:
        """Return a body with draft markers. A reply may spell a secret over several tokens."""
        swap = Swap({text: self.draft_marker(name) for text, name in self.secrets.names.items()})
        if not is_reply:
            return swap.body(body, joined=())
        if swap.body(body) == body:
            return body
        for details in _TOKEN_DETAILS:
            body = details.sub(rb"\1[]", body)
        return swap.body(body)

    def drafts_in(self, file: str, body: bytes) -> list[Hidden]:
        """List the draft markers in a body."""
        names = sorted({name.decode() for name in self._draft.findall(body)})
        return [Hidden(name=name, file=file, marker=self.draft_marker(name)) for name in names]

    def finish(self, file: str, body: bytes) -> tuple[bytes, list[Hidden]]:
        """Return a complete file with the plainest markers that it does not hold, and list them."""
        listed = self.drafts_in(file, body)
        for hidden in listed:
            numbered = (f"${{{hidden.name}#{number}}}" for number in itertools.count(2))
            markers = itertools.chain([f"${{{hidden.name}}}"], numbered)
            marker = next(each for each in markers if each.encode() not in body)
            body = body.replace(hidden.marker.encode(), marker.encode())
            hidden.marker = marker
        return body, listed


def value_today(name: str, secrets: Secrets) -> str | None:
    """Return the text that a fixture's name stands for today, if there is any."""
    if value := secrets.values.get(plain_name(name)):
        return spellings(plain_name(name), value).get(name)
    # Release 0.3.0 hid more variables and headers, and named a URL's password after its variable.
    whole = secrets.source_value(name) or ""
    password = dict(secrets_in(Source("", whole))).get(".password")
    was_hidden_whole = is_secret_name(name) or "dsn" in name.lower()
    return (whole if was_hidden_whole else password or whole).strip() or None


def values_to_names(listed: Iterable[Hidden], secrets: Secrets, filled: Container[str]) -> Swap:
    """Return the swap by which replay compares a fixture's secrets by name, and not by value.

    `filled` are the names whose markers have been replaced by today's values.
    """
    pairs: dict[str, str] = {}
    for hidden in listed:
        name = plain_name(hidden.name)
        # Only where the markers are gone is it certain that `${NAME}` is ordinary text.
        is_exact = bool(hidden.marker) and hidden.name in filled
        written = f"\0{name}\0" if is_exact else f"${{{name}}}"
        if hidden.marker and not is_exact:
            pairs[hidden.marker] = written
        for value in _values_named(name, secrets, with_parts=not hidden.marker):
            for text in spellings(name, value).values():
                pairs.setdefault(text, written)
    return Swap(pairs)


def _values_named(name: str, secrets: Secrets, with_parts: bool) -> list[str]:
    values = [value_today(name, secrets)]
    if with_parts:  # In release 0.3.0, a variable's parts and the ids in its URL had its name.
        whole = secrets.source_value(name) or ""
        values += [whole, *re.findall(r"(?<=[/=])[\w~+-]{16,}", whole)]
        values += [value for each, value in secrets.values.items() if each.startswith(f"{name}.")]
    return [value for value in values if value]
