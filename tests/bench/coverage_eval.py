"""Simulate the eval's intervals and rule: `python tests/bench/coverage_eval.py [REPETITIONS]`.

Exits with 1 if an interval covers less than 94% beyond simulation error, if a route that is 8 points worse is approved
more than 1% of the time, or if an equal route is accused more often than the levels allow.
"""

import sys
from itertools import product

import numpy as np
import pandas as pd

from capkit import chance
from capkit.evals.compare import WORSE_LEVEL, Consistency, Gap
from capkit.intervals import gap_interval, gap_intervals, rate_interval, single_run_band

SEED = 0
RUNS = 3
MARGIN = 0.05
TASKS = (20, 50, 200, 1000)
PASS_RATES = (0.5, 0.8, 0.95)
CORRELATIONS = (0, 0.25, 0.5, 0.75, 0.95)  # between two runs of one task
LOSSES = ((0, "even"), (0.02, "even"), (0.02, "broken"), (0.08, "even"), (0.08, "broken"))


def task_means(rng, repetitions, tasks, pass_rate, correlation, loss, shape):
    """Each repetition's task means on the baseline, and on the route."""
    size = (repetitions, tasks)
    ease = np.full(size, pass_rate)
    if correlation:
        weight = 1 / correlation - 1
        ease = rng.beta(pass_rate * weight, (1 - pass_rate) * weight, size)
    # The route either loses a little on every task, or always fails a few.
    kept = 1 - loss / pass_rate
    routed_ease = ease * (kept if shape == "even" else rng.random(size) < kept)
    return rng.binomial(RUNS, ease) / RUNS, rng.binomial(RUNS, routed_ease) / RUNS


def simulate(rng, repetitions, tasks, pass_rate, correlation, loss, shape):
    """How often the rate's and the gap's intervals and the common band cover the truth, and the rule approves."""
    direct, routed = task_means(rng, repetitions, tasks, pass_rate, correlation, loss, shape)
    hits = np.zeros(4)
    for means, gaps in zip(routed, routed - direct, strict=True):
        (rate_low, rate_high), (low, high), rate = rate_interval(means), gap_interval(gaps), means.mean()
        hits += (
            rate_low <= pass_rate - loss <= rate_high,
            low <= -loss <= high,
            abs(rate - (pass_rate - loss)) <= single_run_band(rate, tasks) / RUNS**0.5,
            Gap(tasks, gaps.mean(), low, high, low).outcome(MARGIN) == "met",
        )
    return hits / repetitions


def accusations(rng, repetitions, tasks, pass_rate, correlation):
    """How often an equal route's interval is below zero at each level, and how often it is called less consistent."""
    direct, routed = task_means(rng, repetitions, tasks, pass_rate, correlation, 0, "even")
    groups = pd.Series((routed - direct).ravel()).groupby(np.repeat(np.arange(repetitions), tasks))
    levels = (chance.REVIEW_LEVEL, WORSE_LEVEL, chance.LOSS_LEVEL)
    below_zero = [(gap_intervals(groups, 1 - level)["gap_high"] < 0).mean() for level in levels]
    flipping = zip(routed % 1 > 0, direct % 1 > 0, strict=True)
    tests = (Consistency(tasks, np.flatnonzero(own & ~base), np.flatnonzero(base & ~own)) for own, base in flipping)
    return *below_zero, np.mean([test.is_worse for test in tests])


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

    repetitions *= 5  # these are rare events
    equal = list(product(PASS_RATES, CORRELATIONS))
    print(f"An equal route, in the worst of {len(equal)} settings a row, {repetitions:,} repetitions each.")
    print("tasks  worse, at 95%  worse: loss  at the replay's level  less consistent")
    for tasks in TASKS:
        review, loss, looser, flips = np.max([accusations(rng, repetitions, tasks, *one) for one in equal], axis=0)
        print(f"{tasks:5}  {review:13.1%}  {loss:11.2%}  {looser:21.2%}  {flips:15.1%}", flush=True)
        passed &= max(review, flips) <= chance.REVIEW_LEVEL + 2 * error and loss <= 2 * WORSE_LEVEL
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
