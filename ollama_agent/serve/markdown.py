"""A model's Markdown as HTML that loads nothing and runs nothing."""

import html
from typing import Any

from markdown_it import MarkdownIt

LONGEST = 50_000
_MOST_CELLS = 20_000
_DEEPEST = 40


def rendered(text: str) -> str | None:
    """Return the HTML, unless rendering would hold up the service or lose a part of the text."""
    lines = text.splitlines()
    # A table's short rows are filled up to its widest.
    cells = len(lines) * max((line.count("|") for line in lines), default=0)
    if len(text) > LONGEST or cells > _MOST_CELLS:
        return None
    tokens = _PARSER.parse(text)
    if any(token.level >= _DEEPEST - 1 for token in tokens):
        return None
    return str(_PARSER.renderer.render(tokens, _PARSER.options, {})).rstrip()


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


_PARSER = _Parser("commonmark", {"html": False, "breaks": True, "maxNesting": _DEEPEST})
# One long reference could be used thousands of times.
_PARSER.enable(["table", "strikethrough"]).disable(["image", "reference"])
_PARSER.add_render_rule("link_open", _link_open)
_PARSER.add_render_rule("link_close", _link_close)
_PARSER.add_render_rule("th_open", _cell_open)
_PARSER.add_render_rule("td_open", _cell_open)
