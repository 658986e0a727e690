import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_launch.config.rewrite import rewrite


@pytest.mark.parametrize(
    ("before", "values", "after"),
    [
        ("# top\na:  1e-6  # why\n\nb: 'x'\n", {"a": "1e-6", "b": "x"}, "# top\na:  1e-6  # why\n\nb: 'x'\n"),
        ("a:   1  # why\nb: 2\n", {"b": 2, "a": 3}, "a:   3  # why\nb: 2\n"),
        ("a: 8.0\nb: no\nc: 2024-01-01\n", {"a": 8, "b": "no", "c": "2024-01-01"}, "a: 8\nb: 'no'\nc: '2024-01-01'\n"),
        ("a: 1 # one\r\nb: 2", {"a": 1, "b": 3, "c": 4}, "a: 1 # one\r\nb: 3\r\nc: 4\r\n"),
        ("a: 1\nb: 2 # two\nc: 3\n", {"a": 1}, "a: 1\n# two\n"),
        ("a: 1 # first\na: 2\n", {"a": 2}, "# first\na: 2\n"),
        ("a:\n    b: 1\n# next\nc: 1\n", {"a": {"b": 1, "d": 2}, "c": 1}, "a:\n    b: 1\n    d: 2\n# next\nc: 1\n"),
        ("a:\n  b: 1\n", {"a": {"b": 1, "c": 2}, "d": 3}, "a:\n  b: 1\n  c: 2\nd: 3\n"),
        ("a: {b: 1} # c\n", {"a": {"b": 1, "c": 2}}, "a: {b: 1, c: 2} # c\n"),
        ("a: # empty\nz: 1\n", {"a": {"b": 1}, "z": 1}, "# empty\na:\n  b: 1\nz: 1\n"),
        ("a:\n- x # ex\n- y\n# next\nb: 1\n", {"a": ["x"], "b": 1}, "# ex\na:\n- x\n# next\nb: 1\n"),
        ("a: | # c\n  # text\n", {"a": "# text\n", "b": 1}, "a: | # c\n  # text\nb: 1\n"),
        ("a: | # c\n  # text\nb: 1\n", {"a": "x\ny", "b": 1}, '# c\na: "x\\ny"\nb: 1\n'),
        ("a: &n 4\nb: *n\nc: 1\n", {"a": 4, "b": 4, "c": 2}, "a: &n 4\nb: *n\nc: 2\n"),
        ("a: &n 4 # c\nb: *n\n", {"a": 2, "b": 4}, "a: 2 # c\nb: 4\n"),
        ("<<: {a: 1, b: 2}\nc: 1 # c\n", {"a": 1, "b": 3, "c": 1}, "<<: {a: 1, b: 2}\nc: 1 # c\nb: 3\n"),
        ("<<: {a: 1, b: 2}\nc: 1 # c\n", {"a": 1, "c": 1}, "c: 1 # c\na: 1\n"),
        ("\ufeffa:\t1\t# c\n---\n", {"a": 1}, "a: 1 # c\n\n"),
        ("---\na: 1\n...\n", {"a": 1, "b": 2}, "---\na: 1\nb: 2\n...\n"),
        ('# json\n{"a": 1}\n', {"a": 2}, "# json\na: 2\n"),
        ("", {"a": {"b": [1]}}, "a:\n  b:\n  - 1\n"),
    ],
)
def test_only_what_differs_is_edited(before, values, after):
    assert rewrite(before, values) == after


def test_a_renamed_key_stays_in_its_place():
    assert rewrite("old: x # c\nz: 1\n", {"z": 1, "new": "x"}, {"old": "new"}) == "new: x # c\nz: 1\n"


def test_only_comments_are_censored():
    assert rewrite("# a\nb: '# c' # d\n", {"b": "# c"}, censor=str.upper) == "# A\nb: '# c' # D\n"


NAMES = st.sampled_from(["a", "b", "c", "no", "x y"])
SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text("a #:\n'é😀", max_size=6)
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner), max_leaves=4)
RECIPES = st.dictionaries(NAMES, VALUES, min_size=1)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(RECIPES, RECIPES, st.sampled_from([False, True, None]), st.sampled_from([None, "|", '"']))
def test_any_text_comes_to_hold_any_values_and_keeps_its_comments(before, changes, flow, style):
    text = yaml.safe_dump(before, default_flow_style=flow, default_style=style, allow_unicode=True)
    values = {**dict(list(before.items())[1:]), **changes}
    result = rewrite(f"# first\n{text}# last\n", values)
    assert yaml.safe_load(result) == values
    assert "# first\n" in result
    assert "# last\n" in result
