"""The expected tokens and cost of each row in production, from a route's profile and the traffic."""

from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.apis.caching import LONG_TTL_S
from capkit.cost.demand import Clock, Demand, miss_rate
from capkit.cost.layers import Layers
from capkit.cost.profiles import Floats, Profile

BUCKETS = ("input", "cache_read", "cache_write", "cache_write_1h", "output")
INPUT, READ, WRITE, LONG_WRITE, OUTPUT = range(len(BUCKETS))  # their columns
PARTS = ("cache delivery", "cache lifetime", "extra input", "rates and fees")


class Scenario(NamedTuple):
    """What to assume in place of the headline's assumptions."""

    refresh: bool | None = None  # None: each provider's own rule
    lifetime: Literal["short", "long"] | None = None  # None: as the requests ask
    reused: bool = False  # prefixes whose timing the sample cannot show are as warm as their whole workload


class Expected(NamedTuple):
    """Means for one call of each row."""

    tokens: Floats  # rows by BUCKETS
    usd: Floats  # rows by BUCKETS
    total_usd: Floats
    missed: Floats  # the readable tokens that had expired


class CostModel:
    """The layers of a sample under one traffic. Miss rates are worked out once, and shared by all routes."""

    def __init__(self, layers: Layers, demand: Demand) -> None:
        self.layers, self.demand = layers, demand
        self.miss_rate = cache(partial(miss_rate, demand))

    def expected(self, profile: Profile, scenario: Scenario = Scenario()) -> Expected:  # noqa: B008
        """Each row's tokens and cost: a layer that is still cached is read, and one that is not is written."""
        layers = self.layers
        ends = np.minimum(layers.sizes * profile.per_byte[:, None], profile.readable[:, None])
        ends[:, -1] = profile.readable  # sizes are estimates, so the innermost layer takes what was really read
        tokens = np.diff(ends, prepend=0)
        asked = [self._changed(clock, scenario) for clock in layers.clocks]
        long = np.array([clock.ttl_s > clock.usual_ttl_s and clock.ttl_s >= LONG_TTL_S for clock in asked] or [False])
        long = long[layers.clock_of] & profile.honours_long[:, None]
        miss = self._miss(asked, profile.caches)
        if not profile.honours_long.all():
            short = self._miss([clock._replace(ttl_s=clock.usual_ttl_s) for clock in asked], profile.caches)
            miss = np.where(profile.honours_long[:, None], miss, short)
        if self.demand.arrivals is None:
            # A live inner entry holds the outer layers too. Real arrivals already count that.
            miss = np.minimum.accumulate(miss[:, ::-1], axis=1)[:, ::-1]

        missed = (tokens * miss).sum(axis=1)
        anew_long = profile.honours_long * (
            profile.anew_long if scenario.lifetime is None else scenario.lifetime == "long"
        )
        long_writes = (tokens * miss * long).sum(axis=1) * profile.pays_to_write + profile.anew * anew_long
        writes = missed * profile.pays_to_write + profile.anew
        reads = profile.readable - missed
        buckets = np.column_stack(
            [profile.input - reads - writes, reads, writes - long_writes, long_writes, profile.output]
        )
        # A rate that is not needed may be unknown.
        usd = np.where(np.abs(buckets) < 1e-6, 0.0, buckets * profile.prices)
        return Expected(buckets, usd, usd.sum(axis=1) + profile.per_call_usd, missed)

    def gap_parts(self, baseline: Profile, route: Profile) -> dict[str, Floats]:
        """Each row's gap, split by turning the baseline into the route one difference at a time."""
        surplus = route.input - baseline.input
        in_reads = np.clip(route.readable - baseline.readable, np.minimum(surplus, 0), np.maximum(surplus, 0))
        left = surplus - in_reads
        in_writes = np.clip(route.anew - baseline.anew, np.minimum(left, 0), np.maximum(left, 0))
        same_prices = replace(route, prices=baseline.prices, per_call_usd=baseline.per_call_usd)
        same_input = replace(
            same_prices, input=baseline.input, readable=route.readable - in_reads, anew=route.anew - in_writes
        )
        steps = (baseline, replace(same_input, honours_long=baseline.honours_long), same_input, same_prices, route)
        return dict(zip(PARTS, np.diff([self.expected(step).total_usd for step in steps], axis=0), strict=True))

    def _miss(self, clocks: list[Clock], caches: int) -> Floats:
        return np.array([self.miss_rate(clock, caches) for clock in clocks] or [0.0])[self.layers.clock_of]

    def _changed(self, clock: Clock, scenario: Scenario) -> Clock:
        if scenario.refresh is not None:
            clock = clock._replace(refresh=scenario.refresh)
        if scenario.lifetime:
            long = scenario.lifetime == "long" and clock.long_ttl_s
            clock = clock._replace(ttl_s=long or clock.usual_ttl_s)
        timed = clock.is_head and (clock.kind == "shared" or self.demand.names_prefixes)
        if scenario.reused and clock.kind != "conversation" and not timed:
            return clock._replace(kind="shared", share=1.0, is_head=False)
        return clock


def uncached(profile: Profile, rows: np.ndarray) -> Profile:
    """The same profile with nothing cached on these rows."""
    return replace(profile, readable=np.where(rows, 0.0, profile.readable), anew=np.where(rows, 0.0, profile.anew))
