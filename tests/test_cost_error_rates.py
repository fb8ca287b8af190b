"""How often chance alone gets a route blamed: both routes are faithful, and the provider evicts at random.

The test makes a few seeded runs. To measure the rates, run this file with the number of runs at each size.
"""

import sys
from math import ceil
from typing import NamedTuple

import pytest
from simulated.provider import Provider
from simulated.requests import rows
from summaries import codes, gap, replay

RUNS = {10: 16, 30: 8, 100: 3}  # by the number of rows
EVICTION = 0.05


class Alarms(NamedTuple):
    blamed: int  # runs with a loss, or a gap other than zero
    reviewed: int


def alarms_by_chance(row_count, runs):
    """Replay identical routes. The same arguments give the same evictions."""
    blamed = reviewed = 0
    for seed in range(runs):
        summary = replay(rows(row_count, prefix=1500), provider=Provider(eviction=EVICTION, seed=seed))
        severities = {severity for _, severity in codes(summary)}
        blamed += "loss" in severities or gap(summary) != 0
        reviewed += "review" in severities
    return Alarms(blamed, reviewed)


@pytest.mark.parametrize(("row_count", "runs"), RUNS.items())
@pytest.mark.slow
def test_chance_is_blamed_in_one_run_of_100_and_reviewed_in_five_at_most(row_count, runs):
    blamed, reviewed = alarms_by_chance(row_count, runs)
    assert blamed <= ceil(0.01 * runs) and reviewed <= ceil(0.05 * runs)


if __name__ == "__main__":
    for row_count in RUNS:
        print(f"{row_count} rows, {sys.argv[1]} runs: {alarms_by_chance(row_count, int(sys.argv[1]))}", flush=True)
