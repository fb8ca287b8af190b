"""A plot shows every route and workload, or says what it leaves out."""

import pandas as pd
import pytest

from capkit.cost.model import USD_COLUMNS
from capkit.show import plots


def test_every_route_has_a_line_of_its_own():
    calls = pd.DataFrame({"route": [f"route {n}" for n in range(12)], "ttft_s": 0.5, "repeat": 0, "stream": True})
    lines, names = plots.first_token(calls).axes[0].get_legend_handles_labels()
    assert len(names) == len({(line.get_color(), line.get_linestyle()) for line in lines}) == 12


@pytest.mark.parametrize(("routes", "ending"), [(6, "and route"), (7, "the 3 most expensive of 4"), (30, "of 4")])
def test_the_title_says_when_workloads_are_left_out(routes, ending):
    lines = [(f"route {n}", workload) for n in range(routes) for workload in "abcd"]
    costs = pd.DataFrame(lines, columns=["route", "workload"]).assign(total_usd=1.0, **dict.fromkeys(USD_COLUMNS, 0.1))
    assert plots.costs(costs).axes[0].get_title("left").endswith(ending)
