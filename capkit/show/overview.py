"""The first screen's table of workloads by routes, and the table of who received which rows."""

from collections.abc import Iterable, Sequence
from html import escape
from math import floor
from typing import Any, Literal, NamedTuple

import pandas as pd

from capkit.evals.decision import Objection
from capkit.evals.evidence import code_of
from capkit.findings import Finding
from capkit.groups import grouped
from capkit.probes.matrix import CAPABILITIES, capability_of
from capkit.show import page
from capkit.text import counted, percent

Status = Literal["move", "no loss", "stay", "unknown"]
TOTAL = "all traffic"
_MOST_WORKLOADS = 12
_MOST_REASONS = 2
_MOST_COLUMNS = 6  # beyond this, a laptop shows the table as a phone does
_TAGS: dict[Status, str] = {"move": "good", "no loss": "good", "stay": "loss", "unknown": "review"}


class Verdict(NamedTuple):
    """One workload on one route, or all of them."""

    workload: str
    route: str
    status: Status | None
    gap: str
    reasons: Sequence[str] = ()
    share: float | None = None  # of production's calls


def loss_text(objection: Objection, findings: Iterable[Finding] = ()) -> str:
    """A loss that a finding shows or leaves open, in a few words. A workload's `findings` may say which fields."""
    code = code_of(objection.code or "")
    named = {capability_of(one) for one in findings if one.code == objection.code == "field_lost"}
    titles = [capability.title.lower() for name, capability in CAPABILITIES.items() if name in named]
    text = code.loses + f" ({', '.join(titles)})" * bool(titles)
    return text if objection.proven or code.hides else f"unconfirmed: {text}"


def uncompared_text(share: float) -> str:
    """Why a replay rules no loss out for a workload, given the share of it that was compared."""
    return f"only {floor(100 * share)}% of its rows were compared" if share else "no request succeeded on both routes"


def overview(verdicts: Iterable[Verdict], caption: str) -> page.Markup:
    """The table, whose rows are whichever of the workloads and the routes are more."""
    by_workload = grouped(verdicts, lambda one: one.workload)
    total = {TOTAL: by_workload.pop(TOTAL)} if TOTAL in by_workload else {}
    largest = sorted(by_workload, key=lambda name: -(by_workload[name][0].share or 0))[:_MOST_WORKLOADS]
    shown = {name: by_workload[name] for name in largest} | total
    cells = pd.DataFrame(
        {_heading(own[0]): {one.route: _cell(one) for one in own} for own in shown.values()}, dtype=object
    )
    is_by_route = len(cells) > max(len(cells.columns), 2)
    cells = cells.rename_axis("route") if is_by_route else cells.T.rename_axis("workload")
    rest = len(by_workload) - len(largest)
    caption += f" The {counted(rest, 'workload')} with the fewest calls are in summary.json." * bool(rest)
    table = page.table_markup(cells, missing="not measured", stacked=len(cells.columns) > _MOST_COLUMNS)
    return page.Markup(f'<div class="overview">{table}</div><p class="aside">{escape(caption)}</p>')


def _heading(verdict: Verdict) -> str:
    is_shown = verdict.share is not None and verdict.workload != TOTAL
    return f"{verdict.workload} ({percent(verdict.share, 0)} of calls)" if is_shown else verdict.workload


def _cell(verdict: Verdict) -> page.Markup:
    reasons = list(dict.fromkeys(verdict.reasons))
    if len(reasons) > _MOST_REASONS + 1:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} more"]
    tag = f'<span class="tag {_TAGS[verdict.status]}">{verdict.status}</span> ' if verdict.status else ""
    return page.Markup(f'{tag}<b>{escape(verdict.gap)}</b> <span class="aside">{escape("; ".join(reasons))}</span>')


def recipients(sent_to: dict[str, list[dict[str, Any]]]) -> None:
    """Each host with the rows that it was sent, given `Run.sent_to` for each kind of run."""
    lines = [
        (
            kind,
            route,
            host,
            ", ".join(f"{one['workload']} ({one['rows']:,})" for one in own),
            sum(one["rows"] for one in own),
        )
        for kind, sent in sent_to.items()
        for (route, host), own in grouped(sent, lambda one: (one["route"], one["host"])).items()
    ]
    table = pd.DataFrame(lines, columns=["run", "route", "host", "workloads", "rows"])
    page.table(table if len(sent_to) > 1 else table.drop(columns="run"))
    page.say("A gateway passes rows on to hosts that capkit cannot see." if lines else "Nothing was sent.")
