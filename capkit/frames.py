"""Evidence as tidy DataFrames. No frame holds prompt or answer text, and what was not reported is NA, never zero."""

from collections.abc import Callable, Iterable

import pandas as pd

from capkit.calls import Call
from capkit.logs.names import shown_model
from capkit.prices import Rates, cost_usd

TOKEN_COLUMNS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "long_write_tokens", "output_tokens")
_CALL_COLUMNS = {
    **dict.fromkeys(("row", "route", "workload", "conversation", "model", "api"), "str"),
    "stream": "bool",
    "repeat": "int64",
    "time_s": "float64",
    "error": "str",
    "attempts": "int64",
    **dict.fromkeys(("ttft_s", "total_s"), "float64"),
    **dict.fromkeys((*TOKEN_COLUMNS, "reasoning_tokens"), "Int64"),
    "server_work": "bool",
    **dict.fromkeys(("cost_usd", "charged_usd"), "float64"),
}
_PAIRED_ON = ["row", "repeat"]


def calls_frame(calls: Iterable[Call], rates_of: Callable[[Call], Rates | None]) -> pd.DataFrame:
    """One row for each call, in their order."""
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
            call.ttft_s,
            call.total_s,
            call.usage.input_tokens,
            call.usage.cache_read_tokens,
            call.usage.cache_write_tokens,
            call.usage.long_write_tokens,
            call.usage.output_tokens,
            call.usage.reasoning_tokens,
            call.usage.server_work,
            cost_usd(call.usage, rates_of(call)),
            call.charged_usd,
        )
        for call in calls
    ]
    return pd.DataFrame(lines, columns=list(_CALL_COLUMNS)).astype(_CALL_COLUMNS)


def pairs_frame(calls: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Each call on a compared route, under its index in `calls`, with the baseline's columns beside it as `base_...`."""
    on_baseline = calls["route"] == baseline
    twins = calls[on_baseline].rename_axis("call").reset_index().set_index(_PAIRED_ON)
    twins = twins.drop(columns=["route", "workload", "conversation", "model"]).add_prefix("base_")
    return calls[~on_baseline].join(twins, on=_PAIRED_ON, how="inner").sort_index()
