"""The shareable files of a run: summary.json and exported tables."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict

from capkit.config import Config
from capkit.config.sections import Traffic
from capkit.files import FORMAT, StrPath, write_json, write_text
from capkit.findings import Finding, rank
from capkit.runs.folder import SUMMARY, fingerprint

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
    write_json(path, summary_of(simulated, routes, findings, **more))
    return path


def summary_of(
    simulated: bool, routes: Mapping[str, Mapping[str, Any]], findings: Iterable[Finding], **more: Any
) -> dict[str, Any]:
    """What summary.json holds."""
    listed = [{key: value for key, value in asdict(one).items() if key != "rows"} for one in rank(findings)]
    summary = {"format": FORMAT, "simulated": simulated, "routes": routes, "findings": listed, **more}
    return msgspec.to_builtins(summary, enc_hook=lambda number: number.item(), str_keys=True)


def cost_terms(config: Config, routes: Iterable[str]) -> dict[str, str]:
    """A digest of each part of a config that money depends on, empty where it is not set. A decision checks them."""
    traffic, usual = asdict(config.traffic or Traffic()), asdict(Traffic())
    traffic["log"] = traffic["log"] and Path(traffic["log"]).name
    terms: dict[str, Any] = {
        "`[traffic]`": {key: value for key, value in traffic.items() if value != usual[key]},
        "`[prices]`": config.prices,
    }
    for name in routes:
        tables = config.routes[name].tables if name in config.routes else {}
        terms[f"`prices` for {name}"] = {pattern: own.prices for pattern, own in tables.items() if own.prices}
    return {name: fingerprint(value) if value else "" for name, value in terms.items()}


def route_stats(calls: "pd.DataFrame", routes: Iterable[str], *, stopped: bool = False) -> dict[str, dict[str, Any]]:
    """What summary.json says of each route's calls, given their frame."""
    from capkit.frames import call_stats  # The CI gate writes a summary too, and need not wait for pandas.

    stats = call_stats(calls, ["route"]).reindex(list(routes)).fillna({"calls": 0, "errors": 0})
    if stopped:  # A route that got a few rows further would otherwise seem to cache better.
        common = calls[calls.groupby("row")["route"].transform("nunique") == len(stats)]
        stats["cached_share"] = call_stats(common, ["route"])["cached_share"]
    stats = stats[["calls", "errors", "cached_share", "ttft_p50_s"]].astype({"calls": int, "errors": int})
    return stats.astype(object).where(stats.notna(), None).to_dict("index")  # type: ignore[return-value]


def write_csv(frame: "pd.DataFrame", path: StrPath) -> None:
    """Export a table in which no text turns into a spreadsheet formula."""

    def as_text(cell: Any) -> Any:
        cell = ", ".join(map(str, cell)) if isinstance(cell, tuple | list) else cell
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    write_text(path, "\ufeff" + frame.map(as_text).rename(columns=as_text).to_csv(index=False, lineterminator="\r\n"))
