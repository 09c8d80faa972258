"""A model's Markdown as HTML that loads nothing and runs nothing."""

import html
from typing import Any

from markdown_it import MarkdownIt

LONGEST = 100_000
"""A longer answer stays plain text, since rendering it would hold up the service."""


def rendered(text: str) -> str | None:
    """Return the HTML, unless the text is too long."""
    return str(_PARSER.render(text)).rstrip() if len(text) <= LONGEST else None


def _link_close(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """Put a link's address after it, unless its text is that address."""
    opening = next(tokens[each] for each in range(at, -1, -1) if tokens[each].type == "link_open")
    address = opening.attrs["href"]
    if opening is tokens[at - 2] and tokens[at - 1].content == address:
        return "</a>"
    return f'</a> <span class="address">({html.escape(address)})</span>'


def _link_open(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    address = html.escape(tokens[at].attrs["href"])
    return f'<a href="{address}" target="_blank" rel="noopener noreferrer">'


def _cell_open(renderer: Any, tokens: Any, at: int, options: Any, env: Any) -> str:
    """Align a cell by a class, since the page's policy allows no inline style."""
    side = tokens[at].attrs.get("style", "").removeprefix("text-align:")
    return f'<{tokens[at].tag} class="{side}">'


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_PARSER = _Parser("commonmark", {"html": False, "breaks": True})
_PARSER.enable(["table", "strikethrough"]).disable("image")
_PARSER.add_render_rule("link_open", _link_open)
_PARSER.add_render_rule("link_close", _link_close)
_PARSER.add_render_rule("th_open", _cell_open)
_PARSER.add_render_rule("td_open", _cell_open)
