"""What is known of production: its trace or arrival times, and how many calls it makes."""

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from capkit.cache.expected import daily_writes
from capkit.config import Config
from capkit.config.sections import Traffic
from capkit.errors import CapkitError, suggest
from capkit.sample import Sample
from capkit.text import counted, duration, listed

if TYPE_CHECKING:
    from capkit.cache.arrivals import Arrivals
    from capkit.trace import Trace

_SHORTEST_SPAN_S = 600  # less than this shows a burst, not a rate


class Production(Struct, frozen=True):
    """The traffic that costs are worked out for."""

    traffic: Traffic
    trace: "Trace | None"  # every logged call with its prefixes
    arrivals: "Arrivals | None"  # real times, from the trace or from a file of their own
    calls_per_day: float | None  # None: unknown, so costs are per 1,000 calls
    notes: tuple[str, ...]  # where volume and timing come from

    @property
    def logged_per_day(self) -> float | None:
        """Calls a day by the arrivals alone. Under a day of them is stretched to the active hours."""
        arrivals = self.arrivals
        if arrivals is None or (not arrivals.days and arrivals.span_s < _SHORTEST_SPAN_S):
            return None
        return len(arrivals) / (arrivals.days or min(1.0, arrivals.span_s / 3600 / self.traffic.hours_per_day))

    @property
    def period_calls(self) -> float:
        """The calls that costs are given for: a month's, or 1,000."""
        return 1000 if self.calls_per_day is None else self.calls_per_day * self.traffic.days_per_month

    @property
    def share_seen(self) -> float:
        """Of a day's calls, those that were logged, where the volume is stretched from a few hours of them."""
        if self.traffic.calls_per_day or not (self.calls_per_day and self.arrivals) or self.arrivals.days:
            return 1.0
        return len(self.arrivals) / self.calls_per_day

    @property
    def unused_keys(self) -> set[str]:
        """The keys of `[traffic]` that say when calls come, where real times say so instead."""
        if (arrivals := self.arrivals) is None:
            return set()
        fills_hours = arrivals.days or (
            self.traffic.calls_per_day and arrivals.span_s >= 3600 * self.traffic.hours_per_day
        )
        return {"bursts", "arrivals", *["hours_per_day"] * bool(fills_hours)}

    def write_chance(self, workload: str | None, share: float, ttl_s: float, refresh: bool, caches: float = 1) -> float:
        """The chance that a call finds a shared prefix gone, given the share of all calls that use that prefix."""
        arrivals, traffic = self.arrivals, self.traffic
        if arrivals and traffic.writes_per_day is None:
            of_own = share * len(arrivals) / (arrivals.calls_of(workload) or len(arrivals))
            missed = arrivals.miss_rate(workload, None, ttl_s * self.denser, refresh, min(1.0, of_own) / caches)
            return 1.0 if missed is None else missed
        calls = (self.calls_per_day or 0) * share
        return daily_writes(calls, traffic, ttl_s, refresh, caches) / calls if calls else 0.0

    @property
    def denser(self) -> float:
        """How many times the log's rate production runs at. A part of a day may be its busiest, so never less then."""
        if not (self.calls_per_day and self.logged_per_day and self.arrivals):
            return 1.0
        times = self.calls_per_day / self.logged_per_day
        return times if self.arrivals.days else max(1.0, times)


def read_production(traffic: Traffic, sample: Path | None = None, kept_trace: Path | None = None) -> Production:
    """Read `[traffic] log`, or else the trace that a run kept, or else what `capkit sample` wrote beside the sample."""
    if not (traffic.log or sample):
        return production_of(traffic, None, None)
    from capkit.cache.arrivals import read_arrivals  # The CI gate need not wait for pandas unless a log is named.
    from capkit.logs.tracing import is_log, trace_logs
    from capkit.trace import read_trace, trace_beside

    if traffic.log:
        path = Path(traffic.log)
        if path.suffix == ".npz":
            return production_of(traffic, read_trace(path), None)
        if is_log(path):
            traced = trace_logs(path)
            logged = production_of(traffic, traced.trace, None)
            return replace(logged, notes=(*logged.notes, *traced.unread))
        return production_of(traffic, None, read_arrivals(path))
    for path in filter(None, (kept_trace, sample and trace_beside(sample))):
        if path.is_file():
            return production_of(traffic, read_trace(path), None)
    beside = Path(sample or "").with_suffix(".arrivals.csv")
    return production_of(traffic, None, read_arrivals(beside) if beside.is_file() else None)


def checked_production(sample: Sample, config: Config, kept_trace: Path | None = None) -> Production:
    """The traffic that a sample stands for, once the config has been found fit for a replay of it."""
    if len(config.routes) == 1 and not all(row.responses for row in sample.rows):
        raise CapkitError(f"{config.path}: a replay compares routes, and there is one. Add a second [routes.NAME].")
    traffic = config.traffic or Traffic()
    check_names(traffic, {row.workload for row in sample.rows}, list(config.routes))
    return read_production(traffic, sample.path, kept_trace)


def production_of(traffic: Traffic, trace: "Trace | None", arrivals: "Arrivals | None") -> Production:
    """Work out the volume from `[traffic]` and whatever was logged."""
    if trace is not None and trace.is_timed:
        from capkit.cache.arrivals import arrivals_of

        arrivals = arrivals_of(trace)
    calls_per_day, month = traffic.calls_per_day, f"A month is {traffic.days_per_month:g} days."
    if arrivals is None and calls_per_day is None:
        note = (
            "No traffic is given, so costs are per 1,000 calls, with calls close enough together that a shared "
            "prefix never expires. Set `calls_per_day` under `[traffic]` for monthly figures."
        )
    elif arrivals is None:
        spread = "evenly" if traffic.arrivals == "even" else "at random"
        bursts = f", in {traffic.bursts} bursts" if traffic.bursts > 1 else ""
        note = f"{calls_per_day:,.0f} calls a day arrive {spread} over {traffic.hours_per_day:g} hours{bursts}. {month}"
    else:
        note = f"Timing comes from the {counted(len(arrivals), 'call')} in {arrivals.name}"
        logged = Production(traffic, trace, arrivals, None, ()).logged_per_day
        if logged and trace is not None:  # a log that is itself a sample
            logged *= float(trace.calls["weight"].mean(dtype=float))
        if calls_per_day is not None:
            note += f", and the volume, {calls_per_day:,.0f} calls a day, from `[traffic]`. {month}"
        elif arrivals.days:
            calls_per_day = logged
            note += f": {logged:,.0f} a day over {arrivals.days * 24:,.0f} hours. {month}"
        elif logged is None or (traffic.log is None and traffic.hours_per_day == 24):
            note += (
                f", which span only {duration(arrivals.span_s)}. That shows no daily volume, so costs are per 1,000 "
                "calls. For monthly figures, set `calls_per_day` under `[traffic]`, or `hours_per_day`, below 24, for "
                "the hours a day that this rate holds."
            )
        else:
            calls_per_day = logged
            note += (
                f", which span only {duration(arrivals.span_s)}. That rate is assumed to hold for "
                f"{traffic.hours_per_day:g} hours a day (`hours_per_day`), which makes {logged:,.0f} calls a day. "
                f"{month}"
            )
    production, usual = Production(traffic, trace, arrivals, calls_per_day, (note,)), Traffic()
    unused = [f"`{key}`" for key in sorted(production.unused_keys) if getattr(traffic, key) != getattr(usual, key)]
    return replace(production, notes=(note + f" Those times replace {listed(unused)}.",)) if unused else production


def check_names(traffic: Traffic, workloads: set[str], routes: list[str]) -> None:
    """Refuse names under `[traffic]` that are no workload or route. Call it before anything is sent."""
    if unknown := traffic.workloads.keys() - workloads:
        name = min(unknown)
        raise CapkitError(f"[traffic] workloads names `{name}`, which the sample lacks. {suggest(name, workloads)}")
    if traffic.workloads and (missing := workloads - traffic.workloads.keys()):
        raise CapkitError(f"[traffic] workloads gives no share for `{min(missing)}`. Add it; 0 leaves it out.")
    if isinstance(traffic.caches, dict) and routes and (unknown := traffic.caches.keys() - set(routes)):
        name = min(unknown)
        raise CapkitError(f"[traffic] caches names `{name}`, which is no route. {suggest(name, routes)}")
