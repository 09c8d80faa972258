import random

from hypothesis import given
from hypothesis import strategies as st

from ollama_agent.diffing.align import MAX_EDITS, Item, align
from ollama_agent.diffing.jsondiff import Differ

ITEMS = st.lists(st.builds(Item, st.sampled_from("ua"), st.sampled_from("xyz")), max_size=14)


def edits(a, b):
    pairs = list(align(a, b))
    assert [i for i, _ in pairs if i is not None] == list(range(len(a)))
    assert [j for _, j in pairs if j is not None] == list(range(len(b)))
    return sum(i is None or j is None or a[i] != b[j] for i, j in pairs)


def fewest_edits(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, start=1):
        above, row = row, [i]
        for j, y in enumerate(b):
            replaced = 0 if x == y else 1 if x.kind == y.kind else 2
            row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + replaced))
    return row[-1]


@given(ITEMS, ITEMS)
def test_no_alignment_is_shorter(a, b):
    assert edits(a, b) == fewest_edits(a, b)


@given(st.integers(1, 4), st.sampled_from([100, 400]), st.integers())
def test_three_edits_to_a_repetitive_history_are_at_most_three_changes(period, length, seed):
    chance = random.Random(seed)
    roles = ["user", "assistant"]
    old = [{"role": roles[at % 2], "content": str(at % period)} for at in range(length)]
    new = list(old)
    for _ in range(3):
        at = chance.randrange(len(new))
        edited = new[at] | {"content": "edited"}
        new[at : at + 1] = chance.choice([[], [edited], [new[at], edited], [new[at], new[at]]])
    assert len(list(Differ().changes({"messages": old}, {"messages": new}))) <= 3


def test_a_tie_keeps_what_both_have():
    a, b, c = (Item("u", each) for each in "abc")
    assert list(align([a, b], [b, c])) == [(0, None), (1, 0), (None, 1)]


def test_past_the_limit_every_item_is_still_placed():
    old = [Item("u", at) for at in range(4 * MAX_EDITS)]
    assert edits(old, [item for item in old if item.content % 2]) == 2 * MAX_EDITS
    assert edits(old, random.Random(0).sample(old, len(old))) > MAX_EDITS


def test_messages_whose_content_is_ignored_stay_in_place():
    old, new = ([{"role": "user", "content": each} for each in text] for text in ("abc", "bcd"))
    assert not any(Differ("messages[*].content").changes({"messages": old}, {"messages": new}))
