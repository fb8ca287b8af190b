"""The calls that a month's cost is worked out over: production's trace, or else the sample standing in for it."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.prompt import BYTES_PER_TOKEN
from capkit.cache.arrivals import Arrivals, arrivals_of
from capkit.cache.expected import DAY_S
from capkit.cost.production import Production
from capkit.logs.names import shown_model
from capkit.trace import Array, Group, Trace, copy_of

if TYPE_CHECKING:  # `capkit audit` makes no frame, and need not wait for pandas
    import pandas as pd

_SPARSEST = 1e-3  # times the log's rate; nothing outlives such pauses, and a workload may be given no share at all


class Demand(Struct, frozen=True, dict=True):
    """A trace that is ready to be played, in which each call weighs as many calls as it stands for in the period."""

    production: Production
    trace: Trace
    names: list[tuple[str, str]]  # of the lines, workload and model, that costs are given for
    line_of: Array  # by group
    notes: tuple[str, ...]
    turns: Arrivals | None = None  # whichever times show the pauses within conversations
    reused: bool = False  # prefixes that are seen in one conversation are taken to be shared all the same

    # Where the trace's own times decide what expires. Otherwise reuse is assumed.
    is_played: bool = False
    order: Array | slice = slice(None)  # each call's place in the trace that it came from
    period_s: Array | None = None  # by call, if the trace is less than a day of production: when it starts over,
    rounds: Array | None = None  # and how often a day

    @cached_property
    def lines(self) -> "pd.MultiIndex":
        """The names as an index."""
        import pandas as pd

        return pd.MultiIndex.from_tuples(self.names, names=["workload", "model"])

    @cached_property
    def line(self) -> Array:
        """Each call's place among the lines."""
        return self.trace.per_call(self.line_of)

    @property
    def logged_s(self) -> float:
        """How long the log ran."""
        return self.production.arrivals.span_s if self.production.arrivals else 0.0

    def of_groups(self, chosen: list[int]) -> "Demand":
        """Only these groups, and their calls. The lines stay the same."""
        if len(chosen) == len(self.trace.groups):
            return self
        own = self.trace.is_of(chosen)
        period_s, rounds = (None if each is None else each[own] for each in (self.period_s, self.rounds))
        trace, order = self.trace.of_groups(chosen), np.arange(len(own))[self.order][own]
        return replace(self, trace=trace, line_of=self.line_of[chosen], order=order, period_s=period_s, rounds=rounds)

    def by_line(self, values: Array | float) -> Array:
        """The period's sum of something that each call has, for each workload and model."""
        weight = self.trace.calls["weight"].astype(float)
        weighed = values * weight if weight.all() else np.where(weight, values * weight, 0)
        return weighed.sum(keepdims=True) if len(self.names) == 1 else np.bincount(self.line, weighed, len(self.names))


def with_outputs(trace: Trace, measured: Trace) -> Trace:
    """Give calls that have no output count the mean of those like them, here or among the `measured` calls."""
    if not (unknown := np.isnan(trace.calls["output_tokens"])).any():
        return trace
    calls = copy_of(trace.calls)
    calls["output_tokens"][unknown] = _typical(trace, measured, lambda of: of.calls["output_tokens"])[unknown]
    return replace(trace, calls=calls)


def tokens_per_byte(trace: Trace, measured: Trace) -> Array:
    """For each call, the density of the counted prompts like it."""

    def density(of: Trace) -> Array:
        plain = (of.calls["end"] > 0) & (of.calls["server_work"] == 0)
        return np.where(plain, of.calls["input_tokens"] / of.size_bytes[of.calls["end"]].clip(min=1), np.nan)

    return np.nan_to_num(_typical(trace, measured, density), nan=1 / BYTES_PER_TOKEN)


def _typical(trace: Trace, measured: Trace, value: Callable[[Trace], Array]) -> Array:
    """For each call, the mean over both traces' calls of its workload and model, or failing that of its model."""
    keys: tuple[Callable[[Group], Hashable], ...] = (lambda one: (one.workload, one.model), lambda one: one.model)
    sums: dict[Hashable, Array] = {}
    for of in (trace, measured):
        values = value(of)
        totals = [np.bincount(of.calls["group"], each, len(of.groups)) for each in (np.nan_to_num(values), values >= 0)]
        for group, total in zip(of.groups, np.transpose(totals), strict=True):
            for key in keys if total[1] else ():
                sums[key(group)] = sums.get(key(group), 0) + total
    nearest_sums = (
        next((sums[key(group)] for key in keys if key(group) in sums), (np.nan, 1)) for group in trace.groups
    )
    return trace.per_call(total / count for total, count in nearest_sums)


def unweighed(production: Production, trace: Trace) -> Demand:
    """A trace as it stands: each call at its own weight and time."""
    names = [(group.workload, shown_model(group.model)) for group in trace.groups]
    lines = sorted(set(names))
    line_of = np.array([lines.index(name) for name in names])
    return Demand(production, trace, lines, line_of, production.notes, is_played=trace.is_timed)


def demand_of(production: Production, trace: Trace, *, is_logged: bool) -> Demand:
    """Weigh calls by production's volume and shares. They are the sample's rows, or all or part of the logged calls."""
    calls = copy_of(trace.calls)
    demand = unweighed(production, replace(trace, calls=calls))
    uncounted = ~(calls["input_tokens"] > 0) & (calls["end"] > 0)
    calls["input_tokens"][uncounted] = trace.tokens[calls["end"][uncounted]]
    # A call that has neither a prompt nor counts is taken to cost what the others of its workload do.
    line, known = demand.line, calls["input_tokens"] > 0
    whole, kept = demand.by_line(1.0), demand.by_line(known)
    weight = np.where(kept[line], known * (whole / np.where(kept, kept, 1))[line], 1) * calls["weight"]

    workloads, of_line = np.unique(np.array([name for name, _ in demand.names], object), return_inverse=True)
    workload = of_line[line]
    own = np.bincount(workload, weight, len(workloads))
    shares, notes = _shares(production, workloads, own, is_logged=is_logged)
    calls["weight"] = production.period_calls * weight * (shares / own)[workload]
    demand = replace(demand, notes=demand.notes + notes, is_played=False)
    arrivals = production.arrivals
    if is_logged and arrivals and trace.is_timed and production.traffic.writes_per_day is None:
        reweighed = (
            shares * len(arrivals) / np.bincount(workload) if production.traffic.workloads else np.ones(len(own))
        )
        return _as_dense_as_production(demand, arrivals, (production.denser * reweighed).clip(min=_SPARSEST)[workload])
    has_turns = arrivals and arrivals.has("conversation")
    return replace(demand, turns=arrivals if has_turns else arrivals_of(trace) if trace.is_timed else None)


def _shares(production: Production, workloads: Array, own: Array, *, is_logged: bool) -> tuple[Array, tuple[str, ...]]:
    """Each workload's share of production, given its `own` weight in the trace, and sentences on where that is from."""
    arrivals, given = production.arrivals, production.traffic.workloads
    logged = np.array([arrivals.calls_of(name) if arrivals else 0 for name in workloads], float)
    if given:
        amounts, source = np.array([given.get(name, 0) for name in workloads], float), "`[traffic]`"
        total = sum(given.values())
    elif is_logged and production.trace is not None:
        amounts, total, source = own, production.trace.calls["weight"].sum(dtype=float), None
    elif arrivals and logged.any():
        amounts, total, source = logged, len(arrivals), "the arrivals"
    else:
        amounts, total, source = own, own.sum(), "the weights of the sample's rows"
    notes = [f"Each workload's share of production comes from {source}."] if source and len(own) > 1 else []
    if round(left_out := 1 - amounts.sum() / total, 4):
        notes.append(f"{left_out:.1%} of the logged calls are in workloads that the sample lacks, and are not priced.")
    if absent := [f"`{name}`" for name in workloads[amounts == 0]]:
        notes.append(f"Production is taken to make no calls in {', '.join(absent[:5])}.")
    return amounts / total, tuple(notes)


def _as_dense_as_production(demand: Demand, arrivals: Arrivals, denser: Array) -> Demand:
    """Start each call's conversation so many times closer to the others, with its own pauses and shared prefixes."""
    production, calls = demand.production, demand.trace.calls
    span_s = (arrivals.days or 0) * DAY_S or arrivals.span_s * (1 + 1 / len(arrivals)) or 1
    rounds = calls["weight"] / production.traffic.days_per_month if production.calls_per_day else DAY_S / span_s
    order: Array | slice = slice(None)
    notes = demand.notes
    if not np.allclose(denser, 1):
        _, first, conversation = np.unique(calls["conversation"], return_index=True, return_inverse=True)
        start_s = calls["time_s"][first][conversation] - calls["time_s"][0]
        calls["time_s"] += start_s / denser[first][conversation] - start_s
        order = np.argsort(calls["time_s"], kind="stable")
        notes += (
            f"That is {float(f'{production.denser:.3g}'):,g} times the log's rate. Conversations start that much "
            "closer together, with the same pauses inside each and the same shared prefixes.",
        )
    demand = replace(
        demand,
        trace=replace(demand.trace, calls=calls if isinstance(order, slice) else copy_of(calls, order)),
        notes=notes,
        is_played=True,
        order=order,
    )
    if np.max(rounds) < 1.001:  # weights are single precision
        return demand
    rounds = np.maximum(rounds, np.ones(len(calls)))
    return replace(demand, period_s=(span_s / denser)[order], rounds=rounds[order])
