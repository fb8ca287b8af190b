import numpy as np
import pandas as pd
import pytest

from capkit import gap_interval, gap_intervals, rate_interval, rate_intervals
from capkit.errors import CapkitError
from capkit.intervals import shared_level, single_run_band, tasks_to_settle


@pytest.mark.parametrize(
    ("interval", "values", "expected"),
    [
        (rate_interval, [1] * 20, (0.8246, 1)),
        (rate_interval, [1] * 140 + [2 / 3] * 20 + [1 / 3] * 20 + [0] * 20, (0.7477, 0.8434)),
        (gap_interval, [0] * 50, (-0.0663, 0.0663)),
        (gap_interval, [0] * 46 + [-1] * 4, (-0.1745, 0.0236)),
        (gap_interval, [0] * 170 + [1 / 3] * 14 + [-1 / 3] * 16, (-0.0278, 0.0212)),
    ],
)
def test_worked_intervals(interval, values, expected):
    assert tuple(round(end, 4) for end in interval(values)) == expected


def test_the_common_recipes_band_is_about_six_points():
    assert round(100 * single_run_band(0.8, 200), 1) == 5.5


def test_each_group_gets_the_interval_of_its_known_values_if_it_has_two():
    values = pd.Series([1, 0.5, np.nan, 1, np.nan, np.nan], index=list("aaabbc")).groupby(level=0)
    nan = np.nan
    np.testing.assert_allclose(
        rate_intervals(values, 0.9), [[2, 0.75, *rate_interval([1, 0.5], 0.9)], [1, 1, nan, nan], [0, nan, nan, nan]]
    )
    np.testing.assert_allclose(
        gap_intervals(values), [[2, 0.75, *gap_interval([1, 0.5])], [1, nan, nan, nan], [0, nan, nan, nan]]
    )


def test_grouped_points_are_refused_and_rounding_is_not():
    assert gap_intervals(pd.Series([1 + 1e-12, -1]).groupby([0, 0]))["paired_tasks"][0] == 2
    with pytest.raises(CapkitError, match="shares, not points"):
        gap_intervals(pd.Series([1.001, 0]).groupby([0, 0]))


@pytest.mark.parametrize(("margin", "tasks"), [(0.10, 33), (0.05, 67), (0.02, 169)])
def test_tasks_that_identical_results_need(margin, tasks):
    assert tasks_to_settle([0] * 5, margin) == tasks
    assert gap_interval([0] * (tasks - 1))[0] <= -margin < gap_interval([0] * tasks)[0]


def test_a_gap_on_the_margin_never_settles():
    assert tasks_to_settle([0] * 19 + [-1], 0.05) is None


def test_several_intervals_are_each_wider():
    values = [0] * 46 + [-1] * 4
    assert gap_interval(values, shared_level(4))[0] < gap_interval(values, shared_level(1))[0]


@pytest.mark.parametrize("values", [[], [1], [0.5, np.nan], [80, 90], [-0.5, 1], [[0, 1], [1, 1]]])
def test_unusable_values_are_refused(values):
    with pytest.raises(CapkitError):
        rate_interval(values)
