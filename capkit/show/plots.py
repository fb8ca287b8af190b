"""The plots of a replay or a log, drawn from their frames, and the look that every plot shares."""

from io import BytesIO
from itertools import cycle, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from capkit.cache.arrivals import cache_writes
from capkit.cache.expected import DAY_S
from capkit.prices.rates import MEDIA
from capkit.text import counted, usd

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("solid", "dashed", "dotted")  # once the colours run out
GREY = "#6b7280"
_LONGEST_LABEL = 40
_WIDTH_IN = 7.5
_DOTS_PER_INCH = 130
_MOST_BARS, _MOST_ROUTES, _MOST_MARKS = 24, 6, 50_000
_KINDS = {
    "uncached_usd": "uncached input",
    "write_usd": "writes",
    "read_usd": "reads",
    "long_write_usd": "long-lived writes",
    "output_usd": "output",
    "other_usd": "audio, images and fees",
}


class Plot(Figure):
    """A figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png", dpi=_DOTS_PER_INCH)
        return image.getvalue()

    def __repr__(self) -> str:
        return ", ".join(filter(None, (axes.get_title(loc="left") or axes.get_xlabel() for axes in self.axes)))


def figure(height_in: float) -> tuple[Figure, Any]:
    """A figure and its axes. End a cell with the figure to show it."""
    plot = Plot(figsize=(_WIDTH_IN, height_in), layout="constrained")
    axes = plot.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.set_axisbelow(True)
    return plot, axes


def title(text: str, simulated: bool) -> str:
    """A title that owns up to the sandbox."""
    return f"{text} (simulated)" if simulated else text


def label(text: object) -> str:
    """A user's text as a label: short, never parsed as maths, and never hidden from a legend."""
    shown = " ".join(str(text).split())
    shown = shown if len(shown) <= _LONGEST_LABEL else shown[: _LONGEST_LABEL - 1] + "…"
    return (" " if shown.startswith("_") else "") + shown.replace("$", r"\$")


def _finished(plot: Figure, axes: Any, text: str, simulated: bool, legend_columns: int) -> Figure:
    axes.set_title(title(text, simulated), loc="left", fontsize=11)
    entries = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    plot.legend(entries.values(), entries, loc="outside lower center", ncols=legend_columns, frameon=False, fontsize=9)
    return plot


def costs(costs: pd.DataFrame, period: str = "a month", simulated: bool = False) -> Figure | None:
    """Each workload's cost on each route, split by kind of token. None if nothing has a price."""
    others = [f"{kind}_usd" for kind in (*MEDIA, "fees")]
    priced = costs.dropna(subset="total_usd").assign(other_usd=lambda frame: frame[others].sum(axis="columns"))
    by_workload = priced.groupby("workload")["total_usd"].max()
    most_expensive = by_workload.nlargest(max(1, _MOST_BARS // max(1, priced["route"].nunique())))
    if most_expensive.empty:
        return None
    sums = priced.groupby(["workload", "route"], sort=False)[list(_KINDS)].sum().loc[most_expensive.index]
    plot, axes = figure(height_in=1.4 + 0.3 * len(sums))
    places = np.arange(len(sums)) + 0.5 * pd.factorize(sums.index.get_level_values("workload"))[0]
    left = np.zeros(len(sums))
    for colour, (column, name) in zip(COLOURS, _KINDS.items(), strict=False):
        if sums[column].any():
            bars = axes.barh(places, sums[column], left=left, color=colour, label=name)
            left = left + sums[column].to_numpy()
    if left.any():
        axes.bar_label(bars, [usd(total).removeprefix("USD ") for total in left], padding=3, fontsize=9)
    axes.set_yticks(places, [f"{label(workload)}, {label(route)}" for workload, route in sums.index])
    axes.set(xlabel=f"USD {period}", xlim=(0, 1.1 * left.max() or 1))
    axes.invert_yaxis()
    text = "Cost by workload and route"
    if len(most_expensive) < len(by_workload):
        text += f": the {len(most_expensive)} most expensive of {len(by_workload)}"
    return _finished(plot, axes, text, simulated, len(_KINDS))


def first_token(calls: pd.DataFrame, simulated: bool = False) -> Figure | None:
    """The distribution of time to first token on each route, with its 95th percentile. None if nothing was timed."""
    timed = calls[calls["ttft_s"].notna() & (calls["repeat"] == 0)]
    if timed.empty:
        return None
    is_streamed = timed["stream"].any()
    routes = timed[timed["stream"] == is_streamed].groupby("route", sort=False)["ttft_s"]
    plot, axes = figure(height_in=3.1 + 0.07 * routes.ngroups)
    for (dashes, colour), (route, times_s) in zip(cycle(product(_DASHES, COLOURS)), routes):
        p95_s = times_s.quantile(0.95)
        axes.ecdf(times_s, color=colour, linestyle=dashes, label=f"{label(route)}: p95 {p95_s:.3g} s")
        axes.plot(p95_s, 0.95, "o", color=colour)
    axes.axhline(0.95, color=GREY, linewidth=0.8, linestyle=":")
    axes.set(xlabel="seconds", ylabel="calls this quick", xlim=(0, None), ylim=(0, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    text = "Time to first token, streamed calls" if is_streamed else "Time to the whole answer: no call was streamed"
    return _finished(plot, axes, text, simulated, 3)


def prefix_day(windows: pd.DataFrame, days: float | None = 30, simulated: bool = False) -> Figure | None:
    """The writes and reads of the prefix with most at stake along one day, with its TTL windows, on each route.

    Without real times, calls are drawn at random, given the `days` that `windows` covers. None if those are unknown.
    """
    read = (windows["tokens"] * windows["calls"] * (1 - windows["write_chance"])).groupby(windows["prefix"]).sum()
    is_drawn = windows["time_s"].isna().any()
    if not read.any() or (is_drawn and not days):
        return None
    uses = windows[windows["prefix"] == read.idxmax()]
    routes = list(windows["route"].cat.categories[:_MOST_ROUTES])
    plot, axes = figure(height_in=1.5 + 0.55 * len(routes))
    names, last_h = [], 0.0
    for place, route in enumerate(routes):
        own = uses[uses["route"] == route]
        times_s, writes = _drawn_day(own, days or 1) if is_drawn else _logged_day(own)
        names.append(f"{label(route)}\n" + (f"{counted(int(writes.sum()), 'write')}" if len(own) else "never cached"))
        if len(times_s):
            ends_s = times_s + own["ttl_s"].iloc[0]
            last_h = max(last_h, ends_s.max() / 3600)
            opens = np.flatnonzero(np.append(True, times_s[1:] >= ends_s[:-1]))
            spans = np.column_stack([times_s[opens], np.maximum.reduceat(ends_s, opens) - times_s[opens]]) / 3600
            axes.broken_barh(spans, (place - 0.3, 0.6), color=COLOURS[5], alpha=0.35, linewidth=0, label="TTL window")
            reads_h, writes_h = times_s[~writes] / 3600, times_s[writes] / 3600
            axes.plot(reads_h, 0 * reads_h + place + 0.12, "|", color=COLOURS[2], alpha=0.5, label="read")
            axes.plot(writes_h, 0 * writes_h + place - 0.14, "v", color=COLOURS[1], markersize=5, label="write")
    axes.set_yticks(range(len(routes)), names)
    axes.set(xlim=(-last_h / 100, min(24, 1.01 * last_h)), ylim=(len(routes) - 0.5, -0.5))
    axes.set_xlabel("hours of a day on which calls arrive at random" if is_drawn else "hours from the start of the log")
    text = f"A prefix that adds {uses['tokens'].max():,.0f} tokens, in {label(uses['workload'].iloc[0])}"
    text += f", on the first {len(routes)} routes" * (len(routes) < len(windows["route"].cat.categories))
    return _finished(plot, axes, text, simulated, 3)


def _logged_day(uses: pd.DataFrame) -> tuple[Any, Any]:
    day = uses[uses["time_s"] < uses["time_s"].min() // DAY_S * DAY_S + DAY_S].head(_MOST_MARKS)
    return day["time_s"].to_numpy(float) % DAY_S, np.random.default_rng(0).random(len(day)) < day[
        "write_chance"
    ].to_numpy()


def _drawn_day(uses: pd.DataFrame, days: float) -> tuple[Any, Any]:
    """Calls at random times. Those after an idle lifetime write, and enough others to make up the model's chance."""
    random = np.random.default_rng(0)
    times_s = np.sort(random.uniform(0, DAY_S, min(_MOST_MARKS, round(uses["calls"].sum() / days))))
    if not len(times_s):
        return times_s, np.zeros(0, bool)
    expired = cache_writes(times_s, uses["ttl_s"].iloc[0])
    further = (np.average(uses["write_chance"], weights=uses["calls"]) - expired.mean()) / max(1e-9, 1 - expired.mean())
    return times_s, expired | (random.random(len(times_s)) < further)
