"""A run's config is parsed by libyaml, with the values and the errors of any other config."""

import pytest

from ebpo.config.read import parse_yaml
from ebpo.errors import UserError


def test_generated_scalars_stay_strings():
    text = "a: no\nb: [010, 'x: y', \"\\u00e9\"]\nc:\n  d: null\n"
    expected = {"a": "no", "b": ["010", "x: y", "é"], "c": {"d": "null"}}
    assert parse_yaml(text, "file", is_generated=True) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", "duplicate key 'a'"),
        ("a: !custom 1", "unsupported tag"),
        ("a: [1", "expected ',' or ']', but got '<stream end>'"),
        pytest.param("[" * 100_000, "recursion", id="nested"),
    ],
)
def test_invalid_generated_text_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        parse_yaml(text, "file", is_generated=True)
