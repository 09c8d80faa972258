"""A model's Markdown loads nothing and runs nothing."""

from html.parser import HTMLParser

from hypothesis import given, settings
from hypothesis import strategies as st

from ollama_agent.serve.markdown import LONGEST, rendered

PIECES = [
    *("[a]", "![a]", "(", ")", "<", ">", '"', " ", "\n", "\n\n", "`", "```", "|", "-|:-\n", "*"),
    *("[a]: ", "javascript:x", "data:image/png;base64,a", "https://a.example/", "//b.example"),
    *("<script>", "<img src=x>", " onclick=x", "&#106;", "\\", "\u202e", "# ", "1. "),
]
TAGS = "p a span br hr em strong s code pre ol ul li blockquote table thead tbody tr th td h1 h2"


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        assert tag in TAGS.split() and given.keys() <= {"href", "target", "rel", "class", "start"}
        assert given.get("href", "https://").startswith("https://")


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=14))
def test_any_text_gives_only_harmless_tags(pieces):
    Checker().feed(rendered("".join(pieces)))


def test_a_link_shows_where_it_leads():
    assert "(https://evil.example/%E2%80%AE)" in rendered(
        "[https://bank.example](https://evil.example/\u202e)"
    )
    assert rendered("<https://a.example>").count("https://a.example") == 2
    assert "<a" not in rendered("[a](javascript:alert(1)) [b](/api/stop)")


def test_a_very_long_answer_stays_plain():
    assert rendered("a" * (LONGEST + 1)) is None
