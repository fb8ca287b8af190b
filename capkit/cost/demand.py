"""Production's traffic: how many calls each workload makes, and how often they find a prefix expired."""

from collections import defaultdict
from math import log
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from capkit.config import Config
from capkit.config.costs import Traffic
from capkit.cost.arrivals import Arrivals, read_arrivals
from capkit.cost.expected import daily_writes
from capkit.errors import CapkitError, suggest
from capkit.sample import Row
from capkit.text import counted, duration

Reuse = Literal["shared", "conversation", "one-off"]

_SHORTEST_SPAN_S = 600  # less than this shows a burst, not a rate
_SHARE_STEP = 1.1  # shares this close are simulated once


class Clock(NamedTuple):
    """What decides whether one layer of a prompt is still cached when the next call needs it."""

    kind: Reuse
    workload: str | None  # None: it is shared between workloads
    share: float  # of that workload's calls, or of all calls
    is_head: bool  # it is the prefix that an arrivals file names
    ttl_s: float
    usual_ttl_s: float
    long_ttl_s: float | None
    refresh: bool


class Demand(Struct, frozen=True):
    """The traffic that costs are worked out for."""

    traffic: Traffic
    calls_per_day: float | None  # None: unknown, so costs are per 1,000 calls
    shares: dict[str, float]  # of production, by workload
    arrivals: Arrivals | None  # production's real times
    turns: Arrivals | None  # whichever times show the pauses within conversations
    assumptions: tuple[str, ...]
    share_seen: float = 1.0  # of a day's calls, where the volume is stretched from a few hours of arrivals
    denser: float = 1.0  # than the arrivals, where `calls_per_day` says that they are only a part of production

    @property
    def names_prefixes(self) -> bool:
        """Whether the real arrivals say which prefix each call had."""
        return self.arrivals is not None and self.arrivals.has("prefix")

    @property
    def calls_per_month(self) -> float | None:
        """Calls in a month, if the volume is known."""
        return None if self.calls_per_day is None else self.calls_per_day * self.traffic.days_per_month


def read_demand(config: Config, rows: list[Row], sample_path: str | Path | None = None) -> Demand:
    """Read `[traffic]` and any arrivals file. Call it before sending, so that a mistake in them costs nothing."""
    traffic = config.traffic or Traffic()
    weights: dict[str, float] = defaultdict(float)
    for row in rows:
        weights[row.workload] += row.weight
    if unknown := traffic.workloads.keys() - weights.keys():
        raise CapkitError(
            f"[traffic] workloads names `{min(unknown)}`, which the sample lacks. {suggest(min(unknown), weights)}"
        )
    if traffic.workloads and (missing := weights.keys() - traffic.workloads.keys()):
        raise CapkitError(f"[traffic] workloads gives no share for `{min(missing)}`. Add it; 0 leaves it out.")
    if isinstance(traffic.caches, dict) and config.routes and (unknown := traffic.caches.keys() - config.routes.keys()):
        raise CapkitError(
            f"[traffic] caches names `{min(unknown)}`, which is no route. {suggest(min(unknown), config.routes)}"
        )

    beside = Path(sample_path).with_suffix(".arrivals.csv") if sample_path and traffic.calls_per_day is None else None
    path = Path(traffic.log) if traffic.log else beside if beside and beside.is_file() else None
    arrivals = read_arrivals(path) if path else None
    calls_per_day, notes = volume(traffic, arrivals)
    share_seen = denser = 1.0
    if arrivals and calls_per_day:
        logged_per_day = _logged_per_day(traffic, arrivals) or calls_per_day
        if traffic.calls_per_day is None and arrivals.days is None:
            share_seen = len(arrivals) / calls_per_day
        elif calls_per_day > 2 * logged_per_day:
            denser = calls_per_day / logged_per_day
            notes.append(f"That is {denser:,.0f} times the log's rate, so its pauses are shortened to match.")
    logged = {name: calls for name in weights if arrivals and (calls := arrivals.calls_of(name))}
    if arrivals and logged and not traffic.workloads and (kept := sum(logged.values()) / len(arrivals)) < 1:
        calls_per_day = calls_per_day and calls_per_day * kept
        notes.append(f"{1 - kept:.1%} of the logged calls are in workloads that the sample lacks, and are not priced.")
    amounts = traffic.workloads or logged or weights
    if absent := [name for name in weights if not amounts.get(name)]:
        notes.append(f"Production is taken to make no calls in {', '.join(f'`{name}`' for name in absent[:5])}.")
    if len(weights) > 1:
        source = (
            "`[traffic]`" if traffic.workloads else "the arrivals" if logged else "the weights of the sample's rows"
        )
        notes.append(f"Each workload's share of production comes from {source}.")

    turns = arrivals if arrivals and arrivals.has("conversation") else None
    timed = [row for row in rows if row.conversation and row.timestamp_s is not None]
    if turns is None and timed:
        columns = {
            name: np.array([getattr(row, name) for row in timed], object) for name in ("workload", "conversation")
        }
        turns = Arrivals("the sample", [row.timestamp_s for row in timed], columns)
    shares = {name: amounts.get(name, 0) / sum(amounts.values()) for name in weights}
    return Demand(traffic, calls_per_day, shares, arrivals, turns, tuple(notes), share_seen, denser)


def volume(traffic: Traffic, arrivals: Arrivals | None) -> tuple[float | None, list[str]]:
    """Calls a day, if anything says, and sentences on where volume and timing come from."""
    calls_per_day = traffic.calls_per_day
    if arrivals is None and calls_per_day is None:
        return None, [
            "No traffic is given, so costs are per 1,000 calls, with calls close enough together that a shared "
            "prefix never expires. Set `calls_per_day` under `[traffic]` for monthly figures."
        ]
    month = f"A month is {traffic.days_per_month:g} days."
    if arrivals is None:
        spread = "evenly" if traffic.arrivals == "even" else "at random"
        bursts = f", in {traffic.bursts} bursts" if traffic.bursts > 1 else ""
        return calls_per_day, [
            f"{calls_per_day:,.0f} calls a day arrive {spread} over {traffic.hours_per_day:g} hours{bursts}. {month}"
        ]
    timing = f"Timing comes from the {counted(len(arrivals), 'call')} in {arrivals.name}"
    if calls_per_day is not None:
        return calls_per_day, [f"{timing}, and the volume, {calls_per_day:,.0f} calls a day, from `[traffic]`. {month}"]
    calls_per_day = _logged_per_day(traffic, arrivals)
    if arrivals.days:
        return calls_per_day, [f"{timing}: {calls_per_day:,.0f} a day over {arrivals.days * 24:,.0f} hours. {month}"]
    timing += f", which span only {duration(arrivals.span_s)}"
    if calls_per_day is None or (traffic.log is None and traffic.hours_per_day == 24):
        return None, [
            f"{timing}. That shows no daily volume, so costs are per 1,000 calls. For monthly figures, set "
            "`calls_per_day` under `[traffic]`, or `hours_per_day` for the hours a day that this rate holds."
        ]
    return calls_per_day, [
        f"{timing}. That rate is assumed to hold for {traffic.hours_per_day:g} hours a day (`hours_per_day`), which "
        f"makes {calls_per_day:,.0f} calls a day. {month}"
    ]


def _logged_per_day(traffic: Traffic, arrivals: Arrivals) -> float | None:
    """Calls a day by the arrivals alone. Under a day of them is stretched to the active hours."""
    if arrivals.days:
        return len(arrivals) / arrivals.days
    if arrivals.span_s < _SHORTEST_SPAN_S:
        return None
    return len(arrivals) * max(1.0, traffic.hours_per_day * 3600 / arrivals.span_s)


def miss_rate(demand: Demand, clock: Clock, caches: int = 1) -> float:
    """The share of production's calls that find this layer gone and write it again."""
    arrivals, traffic = demand.arrivals, demand.traffic
    if clock.kind == "conversation":
        # Each turn makes a new entry, so only the pause since the last turn counts, whichever the rule.
        expired = demand.turns and demand.turns.miss_rate(clock.workload, "conversation", clock.ttl_s, True)
        return 1 - (1 - (expired or 0.0)) / caches
    if arrivals and clock.is_head and demand.names_prefixes and traffic.writes_per_day is None:
        missed = arrivals.miss_rate(clock.workload, "prefix", clock.ttl_s * demand.denser, clock.refresh, 1 / caches)
        if missed is not None:
            return missed
    if clock.kind == "one-off":
        return 1.0
    of_all = clock.share * (demand.shares[clock.workload] if clock.workload else 1.0)
    if arrivals and traffic.writes_per_day is None:
        share = clock.share if arrivals.calls_of(clock.workload) else of_all
        share = _SHARE_STEP ** round(log(max(share, 1e-9), _SHARE_STEP)) / caches
        missed = arrivals.miss_rate(clock.workload, None, clock.ttl_s * demand.denser, clock.refresh, share)
        return 1.0 if missed is None else missed
    calls = (demand.calls_per_day or 0) * of_all
    return daily_writes(calls, traffic, clock.ttl_s, clock.refresh, caches) / calls if calls else 0.0
