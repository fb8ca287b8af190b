"""How many cache writes to expect from a volume of traffic, in closed form. Light enough for the CI gate."""

from math import ceil, exp, lgamma, log, sqrt

from capkit.config.sections import Traffic

DAY_S = 86_400


def expected_writes(calls: float, active_s: float, ttl_s: float, refresh: bool = True, caches: float = 1) -> float:
    """Expected writes of one prefix when `calls` arrive at random over `active_s` seconds, starting cold."""
    if calls <= 0:
        return 0.0
    lifetimes = max(1.0, active_s / ttl_s)
    per_lifetime = calls / caches / lifetimes
    if refresh:
        quiet = exp(-per_lifetime)
        return calls * quiet + caches * max(0.0, 1 - (1 + per_lifetime) * quiet)
    if lifetimes > (1 + per_lifetime) ** 2:  # by now the cycles are out of step with the start
        return calls / (1 + per_lifetime) + caches * (per_lifetime / (1 + per_lifetime)) ** 2 / 2
    # Write j + 1 happens if more than j calls fall in the time that the first j lifetimes leave over.
    return caches * sum(_more_than(j, per_lifetime * (lifetimes - j)) for j in range(ceil(lifetimes)))


def daily_writes(
    calls_per_day: float, traffic: Traffic, ttl_s: float, refresh: bool = True, caches: float = 1
) -> float:
    """Writes a day for a prefix that gets this many calls, arriving as `[traffic]` says."""
    if traffic.writes_per_day is not None:
        return min(traffic.writes_per_day, calls_per_day)
    active_s = traffic.hours_per_day * 3600
    bursts = traffic.bursts
    if bursts > 1 and (DAY_S - active_s) / bursts < ttl_s:  # an entry outlives the pauses
        bursts, active_s = 1, DAY_S
    calls, active_s = calls_per_day / bursts, active_s / bursts
    if traffic.arrivals == "random":
        return bursts * expected_writes(calls, active_s, ttl_s, refresh, caches)
    calls_per_write = ceil(ttl_s * calls / caches / active_s)
    if calls_per_write <= 1:
        return calls_per_day
    return min(calls_per_day, bursts * caches * (1 if refresh else ceil(calls / caches / calls_per_write)))


def _more_than(count: int, mean: float) -> float:
    """The chance that a Poisson variable of this mean exceeds `count`."""
    reach = 8 * sqrt(mean) + 10  # nothing measurable lies further from the mean
    if abs(count - mean) > reach:
        return float(count < mean)
    terms = range(max(0, int(mean - reach)), count + 1)
    return max(0.0, 1 - sum(exp(k * log(mean) - mean - lgamma(k + 1)) for k in terms))
