"""Evidence as tidy DataFrames. No frame holds prompt or answer text, and what was not reported is NA, never zero."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.errors import CapkitError, suggest
from capkit.logs.names import shown_model
from capkit.prices import cost_usd
from capkit.runs import Run
from capkit.trace import Array, Trace

TOKEN_COLUMNS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "long_write_tokens", "output_tokens")
_CALL_COLUMNS = {
    **dict.fromkeys(("row", "route", "workload", "conversation", "model", "api"), "str"),
    "stream": "bool",
    "repeat": "int64",
    "time_s": "float64",
    "error": "str",
    **dict.fromkeys(("attempts", "rate_limited"), "int64"),
    **dict.fromkeys(("ttft_s", "total_s"), "float64"),
    **dict.fromkeys((*TOKEN_COLUMNS, "reasoning_tokens"), "Int64"),
    "server_work": "bool",
    **dict.fromkeys(("cost_usd", "charged_usd"), "float64"),
}
_PAIRED_ON = ["row", "repeat"]


def calls_frame(run: Run) -> pd.DataFrame:
    """One row for each call of a run. Its index is the call's place in `run.calls`."""
    lines = [
        (
            call.row.id,
            call.route,
            call.row.workload,
            call.row.conversation,
            shown_model(call.row.request.get("model") or call.model),
            call.api,
            call.stream,
            call.repeat,
            call.started_s,
            call.error,
            call.attempts,
            call.rate_limited,
            call.ttft_s,
            call.total_s,
            call.usage.input_tokens,
            call.usage.cache_read_tokens,
            call.usage.cache_write_tokens,
            call.usage.long_write_tokens,
            call.usage.output_tokens,
            call.usage.reasoning_tokens,
            call.usage.server_work,
            cost_usd(call.usage, run.rates(call)),
            call.charged_usd,
        )
        for call in run.calls
    ]
    calls = pd.DataFrame(lines, columns=list(_CALL_COLUMNS)).astype(_CALL_COLUMNS)
    # Where a row is cached on some route, a call that reports no cache counters may have been cached too.
    cached = calls.loc[calls[["cache_read_tokens", "cache_write_tokens"]].sum(axis="columns") > TEMPLATE_TOKENS, "row"]
    calls.loc[calls["cache_read_tokens"].isna() & calls["row"].isin(cached), "cost_usd"] = np.nan
    calls.attrs["routes"] = list(run.routes)
    return sealed(calls)


def sealed(frame: pd.DataFrame) -> pd.DataFrame:
    """The frame, with a checksum by which `is_edited` can tell that rows or numbers were changed."""
    frame.attrs["checksum"] = _checksum(frame, [name for name in frame if is_numeric_dtype(frame[name])])
    return frame


def is_edited(frame: pd.DataFrame) -> bool:
    """Whether a sealed frame has lost, gained or changed a row. Sorting it or adding columns is no edit."""
    sums = frame.attrs.get("checksum", {})
    names = list(sums)[1:]
    return not (
        sums and set(names) <= set(frame) and np.allclose([*_checksum(frame, names).values()], [*sums.values()])
    )


def _checksum(frame: pd.DataFrame, names: list[Any]) -> dict[str, float]:
    return {"": len(frame)} | {name: float(frame[name].sum()) for name in names}


def logged_calls_frame(trace: Trace, ids: Array, cost_usd: Array) -> pd.DataFrame:
    """The same frame for a log's billed calls."""
    calls = trace.calls
    groups = pd.DataFrame(trace.groups).assign(model=[shown_model(group.model) for group in trace.groups])
    columns: dict[str, Any] = {name: calls[name] for name in _CALL_COLUMNS if name in (calls.dtype.names or ())}
    columns |= {name: groups[name].to_numpy()[calls["group"]] for name in _CALL_COLUMNS if name in groups}
    columns |= {
        "row": ids,
        "repeat": 0,
        "attempts": 1,
        "rate_limited": 0,
        "cost_usd": cost_usd,
        "output_tokens": np.rint(calls["output_tokens"]),
    }
    return pd.DataFrame(columns).reindex(columns=list(_CALL_COLUMNS)).astype(_CALL_COLUMNS)


def call_stats(calls: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Calls, errors, the share of input read from the cache, median times and mean tokens, for each group."""
    # A byte-for-byte repeat can hit a cache that no real follow-up would, so it would flatter the route.
    first = calls[calls["error"].isna() & (calls["repeat"] == 0)]
    # An unstreamed call's first token comes with its last, so it counts only where nothing was streamed.
    timed = first[first["stream"] | ~first.groupby(by)["stream"].transform("any")]
    counted = first.dropna(subset=["cache_read_tokens", "input_tokens"]).groupby(by)
    columns = {
        "calls": calls.groupby(by).size(),
        "errors": calls.groupby(by)["error"].count(),
        "cached_share": (counted["cache_read_tokens"].sum() / counted["input_tokens"].sum()).astype(float),
        "ttft_p50_s": timed.groupby(by)["ttft_s"].median(),
        "total_p50_s": first.groupby(by)["total_s"].median(),
        "input_tokens": first.groupby(by)["input_tokens"].mean().astype(float),
        "output_tokens": first.groupby(by)["output_tokens"].mean().astype(float),
    }
    return pd.DataFrame(columns)


def pairs_frame(calls: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Each call on a compared route, under its index in `calls`, beside the baseline's columns as `base_...`."""
    on_baseline = calls["route"] == baseline
    if baseline not in (routes := calls.attrs.get("routes", [baseline])):
        raise CapkitError(f"There is no route `{baseline}`. {suggest(baseline, routes)}")
    twins = calls[on_baseline].rename_axis("call").reset_index().set_index(_PAIRED_ON)
    twins = twins.drop(columns=["route", "workload", "conversation", "model"]).add_prefix("base_")
    return calls[~on_baseline].join(twins, on=_PAIRED_ON, how="inner").sort_index()
