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


def test_what_would_be_slow_or_lose_text_stays_plain():
    assert rendered("|a" * 300 + "\n" + "|-" * 300 + "\n" + "a\n" * 300) is None
    assert len(rendered(f"[a]: https://a.example/{'a' * 9000}\n\n" + "[a] " * 5000)) < 50_000
    for depth in range(1, 40):
        html = rendered("".join(f"{'  ' * at}- {at}\n" for at in range(depth)) + "\nThe end.")
        assert (html is None and depth > 15) or ("The end." in html and f">{depth - 1}" in html)
