"""How often chance alone gets a route blamed: both routes are faithful, and the provider evicts at random."""

from math import ceil
from typing import NamedTuple

import pytest
from simulated.provider import Provider
from simulated.requests import rows
from summaries import codes, gap, replay

RUNS = 60  # at each size; pinning a rate of 1% down takes thousands
EVICTION = 0.05


class Alarms(NamedTuple):
    blamed: bool  # a loss, or a gap other than zero
    reviewed: bool


def run_by_chance(row_count, seed):
    """One replay of identical routes. The same arguments give the same evictions."""
    summary = replay(rows(row_count, prefix=1500), provider=Provider(eviction=EVICTION, seed=seed))
    severities = {severity for _, severity in codes(summary)}
    return Alarms("loss" in severities or gap(summary) != 0, "review" in severities)


@pytest.mark.parametrize("row_count", [10, 30, 100])
def test_chance_is_blamed_in_one_run_of_100_and_reviewed_in_five_at_most(row_count):
    runs = [run_by_chance(row_count, seed) for seed in range(RUNS)]
    assert sum(run.blamed for run in runs) <= ceil(0.01 * RUNS)
    assert sum(run.reviewed for run in runs) <= ceil(0.05 * RUNS)
