"""Simulate the eval's intervals and rule: `python tests/bench/coverage_eval.py [REPETITIONS]`.

Exits with 1 if an interval covers less than 94% beyond simulation error, or if a route that is 8 points worse is
approved more than 1% of the time.
"""

import sys
from itertools import product

import numpy as np

from capkit.evals.compare import Gap
from capkit.evals.decision import outcome
from capkit.intervals import gap_interval, rate_interval, single_run_band

SEED = 0
RUNS = 3
MARGIN = 0.05
TASKS = (20, 50, 200, 1000)
PASS_RATES = (0.5, 0.8, 0.95)
CORRELATIONS = (0, 0.25, 0.5, 0.75, 0.95)  # between two runs of one task
LOSSES = ((0, "even"), (0.02, "even"), (0.02, "broken"), (0.08, "even"), (0.08, "broken"))


def simulate(rng, repetitions, tasks, pass_rate, correlation, loss, shape):
    """How often the rate's and the gap's intervals and the common band cover the truth, and the rule approves."""
    size = (repetitions, tasks)
    ease = np.full(size, pass_rate)
    if correlation:
        weight = 1 / correlation - 1
        ease = rng.beta(pass_rate * weight, (1 - pass_rate) * weight, size)
    # The route either loses a little on every task, or always fails a few.
    kept = 1 - loss / pass_rate
    routed_ease = ease * (kept if shape == "even" else rng.random(size) < kept)
    direct, routed = rng.binomial(RUNS, ease) / RUNS, rng.binomial(RUNS, routed_ease) / RUNS
    hits = np.zeros(4)
    for means, gaps in zip(routed, routed - direct, strict=True):
        (rate_low, rate_high), (low, high), rate = rate_interval(means), gap_interval(gaps), means.mean()
        hits += (
            rate_low <= pass_rate - loss <= rate_high,
            low <= -loss <= high,
            abs(rate - (pass_rate - loss)) <= single_run_band(rate, tasks) / RUNS**0.5,
            outcome(Gap(tasks, gaps.mean(), low, high, low), MARGIN) == "met",
        )
    return hits / repetitions


def main(repetitions=4000):
    rng = np.random.default_rng(SEED)
    settings = list(product(PASS_RATES, CORRELATIONS, LOSSES))
    eight_worse = [loss == 0.08 for *_, (loss, _) in settings]
    error = (0.94 * 0.06 / repetitions) ** 0.5
    print(f"Worst of {len(settings)} settings a row, {repetitions:,} repetitions each; standard error {error:.2%}.")
    print("tasks  rate covered  gap covered  common band covered  8 points worse approved")
    passed = True
    for tasks in TASKS:
        shares = np.array([simulate(rng, repetitions, tasks, rate, rho, *loss) for rate, rho, loss in settings])
        (rate, gap, band), approved = shares[:, :3].min(axis=0), shares[eight_worse, 3].max()
        print(f"{tasks:5}  {rate:12.1%}  {gap:11.1%}  {band:19.1%}  {approved:23.2%}", flush=True)
        passed &= min(rate, gap) >= 0.94 - 2 * error and approved <= 0.01
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
