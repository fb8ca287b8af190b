"""The calls that a month's cost is worked out over: production's trace, or else the sample standing in for it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.prompt import BYTES_PER_TOKEN
from capkit.cache.arrivals import Arrivals, arrivals_of
from capkit.cache.expected import DAY_S
from capkit.cost.production import Production
from capkit.logs.names import shown_model
from capkit.trace import Array, Trace


class Demand(Struct, frozen=True):
    """A trace that is ready to be played, in which each call weighs as many calls as it stands for in the period."""

    production: Production
    trace: Trace
    order: Array  # each call's place in the trace that it came from
    lines: pd.MultiIndex  # workload and model: what costs are given by
    line_of: Array  # by group
    is_played: bool  # whether the trace's own times decide what expires; if not, reuse is assumed
    period_s: Array  # by call: after how long its workload's calls start over,
    rounds: Array  # and how often a day they do
    turns: Arrivals | None  # whichever times show the pauses within conversations
    notes: tuple[str, ...]
    reused: bool = False  # prefixes that are seen in one conversation are taken to be shared all the same

    def by_line(self, values: Array) -> Array:
        """The period's sum of something that each call has, for each workload and model."""
        calls = self.trace.calls
        return np.bincount(self.line_of[calls["group"]], values * calls["weight"], len(self.lines))


def with_counts(trace: Trace, measured: Trace) -> tuple[Trace, Array]:
    """Give calls that lack counts the output, and the tokens a byte, of `measured` calls of their workload and model.

    Returns the trace, and each call's tokens a byte.
    """

    def frame(of: Trace) -> pd.DataFrame:
        lines = pd.DataFrame([(group.workload, group.model) for group in of.groups], columns=["workload", "model"])
        size = np.where(of.calls["end"] * (of.calls["server_work"] == 0), of.size_bytes[of.calls["end"]], np.nan)
        counts = pd.DataFrame(
            {"output": of.calls["output_tokens"], "density": of.calls["input_tokens"] / size.clip(min=1)}
        )
        return lines.join(counts.astype(float).groupby(of.calls["group"]).agg(["sum", "count"]).set_axis(_SUMS, axis=1))

    own = frame(trace)
    known = pd.concat([own, frame(measured)])
    means = pd.DataFrame(index=own.index, columns=["output", "density"], dtype=float)
    for keys in (["workload", "model"], ["model"]):
        sums = own[keys].join(known.groupby(keys)[_SUMS].sum(), on=keys)
        means = means.fillna(pd.DataFrame({name: sums[name] / sums[f"{name}_calls"] for name in means}))
    density = trace.per_call(means["density"].fillna(1 / BYTES_PER_TOKEN))
    calls = trace.calls
    if not (calls["input_tokens"] > 0).all() or np.isnan(calls["output_tokens"]).any():
        calls = calls.copy()
        calls["output_tokens"] = np.where(
            np.isnan(calls["output_tokens"]), trace.per_call(means["output"]), calls["output_tokens"]
        )
    return replace(trace, calls=calls), density


_SUMS = ["output", "output_calls", "density", "density_calls"]


def demand_of(production: Production, trace: Trace, is_logged: bool, share: float | None = None) -> Demand:
    """Weigh a trace's calls by production's volume and shares. A logged trace is made as dense as production is.

    `share` is the trace's part of all calls, where the rest is priced apart.
    """
    notes: tuple[str, ...] = ()
    traffic, arrivals, calls = production.traffic, production.arrivals, trace.calls.copy()
    unlogged = ~(calls["input_tokens"] > 0) & (calls["end"] > 0)
    calls["input_tokens"][unlogged] = trace.tokens[calls["end"][unlogged]]
    line_of, lines = pd.MultiIndex.from_tuples(
        [(one.workload, shown_model(one.model)) for one in trace.groups]
    ).factorize()
    workload_of, workloads = pd.factorize(np.array([group.workload for group in trace.groups], object))
    workload = workload_of[calls["group"]]
    # A call that has neither a prompt nor counts is taken to cost what its like do.
    weight = _passed_on(calls["weight"].astype(float), line_of[calls["group"]], calls["input_tokens"] > 0)
    own = np.bincount(workload, weight, len(workloads))

    logged = {name: arrivals.calls_of(name) for name in workloads} if arrivals and not is_logged else {}
    given: Mapping[str, float] = traffic.workloads or (logged if any(logged.values()) else {})
    amounts = np.array([given.get(name, 0) for name in workloads], float) if given else own
    shares = amounts / (amounts.sum() or 1)
    total = len(arrivals) if arrivals and given is logged else amounts.sum()
    if is_logged and not given and production.trace is not None:
        total = production.trace.calls["weight"].sum(dtype=float)
    if (kept := amounts.sum() / (total or 1)) < 1 - 1e-6 and share is None:
        notes += (f"{1 - kept:.1%} of the logged calls are in workloads that the sample lacks, and are not priced.",)
    if absent := [f"`{name}`" for name in workloads[amounts == 0]]:
        notes += (f"Production is taken to make no calls in {', '.join(absent[:5])}.",)
    if len(workloads) > 1 and not is_logged:
        source = "`[traffic]`" if traffic.workloads else "the arrivals" if given else "the weights of the sample's rows"
        notes += (f"Each workload's share of production comes from {source}.",)
    shares *= share or (kept if production.calls_per_day else 1)
    calls["weight"] = production.period_calls * weight * (shares / own.clip(min=1e-300))[workload]

    is_played = is_logged and trace.is_timed and traffic.writes_per_day is None
    period_s, rounds, order = np.ones(len(calls)), np.ones(len(calls)), np.arange(len(calls))
    if is_played and arrivals:
        # Each workload's rate in production, as a multiple of its rate in the log.
        logged_shares = np.bincount(workload, minlength=len(workloads)) / len(arrivals)
        denser = (production.denser * (shares / logged_shares if traffic.workloads else shares > -1))[workload]
        span_s = (arrivals.days or 0) * DAY_S or arrivals.span_s * (1 + 1 / len(arrivals)) or 1
        daily = calls["weight"] / traffic.days_per_month if production.calls_per_day else DAY_S / span_s
        period_s, rounds = span_s / denser.clip(min=1e-3), np.maximum(1, daily * np.ones(len(calls)))
        if not np.allclose(denser, 1):
            calls["time_s"] = _rescaled(calls, denser.clip(min=1e-3))
            order = np.argsort(calls["time_s"], kind="stable")
            calls, period_s, rounds = calls[order], period_s[order], rounds[order]
            notes += (
                f"That is {production.denser:,.3g} times the log's rate. Conversations start that much closer together, "
                "with the same pauses inside each and the same shared prefixes.",
            )
    trace = replace(trace, calls=calls)
    turns = arrivals if arrivals and arrivals.has("conversation") else arrivals_of(trace) if trace.is_timed else None
    lines = pd.MultiIndex.from_tuples(lines, names=["workload", "model"])
    return Demand(
        production, trace, order, lines, line_of, is_played, period_s, rounds, turns, production.notes + notes
    )


def _passed_on(weight: Array, line: Array, known: Array) -> Array:
    """Weights, with those of the calls that are not known passed to the known ones of their line, if it has any."""
    whole, kept = np.bincount(line, weight), np.bincount(line, weight * known)
    return np.where(kept[line] > 0, weight * known * (whole / kept.clip(min=1e-300))[line], weight)


def _rescaled(calls: Array, denser: Array) -> Array:
    """Times at which conversations start so many times closer together, and keep their own pauses."""
    _, first, conversation = np.unique(calls["conversation"], return_index=True, return_inverse=True)
    start_s = calls["time_s"][first][conversation] - calls["time_s"][0]
    return calls["time_s"] - start_s + start_s / denser[first][conversation]
