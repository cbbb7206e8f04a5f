"""The row that each column in a reward formula is read from."""

import re

import pandas as pd
import pytest

from ebpo import UserError, load_dataset

# The transitions start at rows 0, 1, 2 (terminal), 3 and 4.
FRAME = pd.DataFrame(
    {
        "position": [1, 2, 4, 8, 16, 32],
        "valve": [3, 5, 9, 10, 20, 40],
        "purity": [90, 91, 93, 96, 97, 99],
        "trip": [0, 0, 1, 0, 0, 0],
    }
)


def compute_rewards(formula, frame=FRAME, **overrides):
    columns = {"observations": "position", "actions": "valve", "terminal": "trip"}
    data = load_dataset(frame, {"data": {"columns": columns | {"reward": formula}} | overrides})
    return data.rewards.tolist()


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("-abs(valve - now(position))", [-2, -3, -5, -2, -4]),
        ("-abs(valve - next(position))", [-1, -1, -5, -6, -12]),
        ("valve - prev(valve)", [0, 2, 4, 0, 10]),
        ("next(purity) - now(purity)", [1, 2, 0, 1, 2]),
        ("next(purity - position)", [89, 89, 89, 81, 67]),
        ("abs(position - next(purity))", [89, 89, 89, 81, 67]),
        ("-(abs(position - 4) + 2 * valve**2) / 2", [-10, -25, -81, -106, -414]),
        ("where(trip, -100, position)", [2, 4, -100, 16, 32]),
        ("purity", [90, 91, 93, 96, 97]),
        ("-2 * purity", [-180, -182, -186, -192, -194]),
    ],
)
def test_formulas_read_the_expected_rows(formula, expected):
    assert compute_rewards(formula) == expected


def test_prev_does_not_read_across_a_dropped_row():
    frame = FRAME.assign(trip=0, valve=[3, 5, None, 10, 20, 40])
    assert compute_rewards("prev(valve)", frame, missing="cut") == [3, 10, 10]


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        ("-abs(valve - position)", "position"),
        ("-abs(now(valve) - position)", "position"),
        ("1 - 2 * valve * position", "position"),
        ("position - prev(position)", "position"),
        ("-abs(purity - 99)", "purity"),
        ("position - purity", "purity"),
    ],
)
def test_ambiguous_formula_error_suggests_row_functions(formula, name):
    suggestions = (re.escape(f"{function}({name})") for function in ("now", "next", "prev"))
    with pytest.raises(UserError, match="is ambiguous.*" + ".*".join(suggestions)):
        compute_rewards(formula)


def test_row_functions_cannot_be_nested():
    with pytest.raises(UserError, match="cannot be nested"):
        compute_rewards("prev(1 + prev(valve))")
