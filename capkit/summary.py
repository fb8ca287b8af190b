"""The shareable files of a run: summary.json and exported tables."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict

from capkit.apis.usage import cached_share
from capkit.files import FORMAT, StrPath, write_json, write_text
from capkit.findings import Finding, rank
from capkit.groups import grouped, known
from capkit.runs import Call, Run
from capkit.runs.folder import SUMMARY

if TYPE_CHECKING:
    import pandas as pd


def write_summary(
    run_dir: StrPath | None,
    simulated: bool,
    routes: Mapping[str, Mapping[str, Any]],
    findings: Iterable[Finding],
    **more: Any,
) -> Path:
    """Write summary.json. Pass only counts, money, times and capkit's own words."""
    path = Path(run_dir or ".", SUMMARY)
    listed = [{key: value for key, value in asdict(one).items() if key != "rows"} for one in rank(findings)]
    summary = {"format": FORMAT, "simulated": simulated, "routes": routes, "findings": listed, **more}
    write_json(path, msgspec.to_builtins(summary, enc_hook=lambda number: number.item(), str_keys=True))
    return path


def call_stats(calls: list[Call]) -> dict[str, Any]:
    """Calls, errors, the share of input read from the cache, and the median time to first token."""
    # A byte-for-byte repeat can hit a cache that no real follow-up would, so it would flatter the route.
    done = [call for call in calls if not call.error and not call.repeat]
    # An unstreamed call's first token comes with its last, so it counts only where nothing was streamed.
    timed = [call for call in done if call.stream] or done
    return {
        "calls": len(calls),
        "errors": sum(bool(call.error) for call in calls),
        "cached_share": cached_share(call.usage for call in done),
        "ttft_p50_s": known(median, [call.ttft_s for call in timed]),
    }


def route_stats(run: Run) -> dict[str, dict[str, Any]]:
    """`call_stats` for each route."""
    by_route = grouped(run.calls, lambda call: call.route)
    stats = {route: call_stats(by_route.get(route, [])) for route in run.routes}
    if run.stopped:
        # A route that got a few rows further would otherwise seem to cache better.
        common = set.intersection(*({call.row.id for call in by_route.get(route, [])} for route in run.routes))
        for route, calls in by_route.items():
            stats[route]["cached_share"] = call_stats([call for call in calls if call.row.id in common])["cached_share"]
    return stats


def write_csv(frame: "pd.DataFrame", path: StrPath) -> None:
    """Export a table in which no text turns into a spreadsheet formula."""

    def as_text(cell: Any) -> Any:
        cell = ", ".join(map(str, cell)) if isinstance(cell, tuple | list) else cell
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    write_text(path, "\ufeff" + frame.map(as_text).rename(columns=as_text).to_csv(index=False, lineterminator="\r\n"))
