"""The cache notebook's own sections."""

import pandas as pd

from capkit.cost.audit import Audit, lifetime_choice
from capkit.files import StrPath, file_sha256, now_text
from capkit.findings import Finding
from capkit.logs import log_files
from capkit.show import costs, page
from capkit.text import counted, usd


def answer(found: Audit) -> None:
    """The first screen: whether caching is delivered, what the log's traffic costs, and what to do."""
    losses = [finding for finding in found.findings if finding.severity == "loss"]
    calls = sum(map(len, found.calls.values()))
    asked = sum(route["asked"] for route in found.routes.values())
    if losses:
        routes = len({finding.route for finding in losses})
        headline = (
            f"Caching or money is being lost on {routes:,} of {counted(len(found.routes), 'route')}{_cost(losses)}."
        )
    elif any(finding.severity == "review" for finding in found.findings):
        headline = "No route is shown to lose caching, but some of it is wasted or cannot be checked."
    elif any(call.ask.size for route in found.calls.values() for call in route):
        headline = "The caching that these calls ask for is delivered."
    else:
        headline = "No logged prompt both asks for caching and is long enough for it."
    known = all(route["usd_per_1000_calls"] is not None for route in found.routes.values())
    total = sum(float(table["least"].sum()) * _filled(table) for table in found.costs.values()) if known else None
    figures = {f"spent {_period(found)}": usd(total), f"of {calls:,} calls asked for caching": f"{asked:,}"}
    steps = [finding.remedy for finding in page.most_important(found.findings) if finding.remedy]
    if found.calls_per_day is None:
        steps.append("For monthly figures, use a log of a whole day, or set `calls_per_day` under `[traffic]`.")
    page.answer(headline, figures, found.findings, list(dict.fromkeys(steps)), found.simulated)


def working(found: Audit) -> None:
    """What the logged calls cost, bucket by bucket, and what they would cost under other caching."""
    rows, what_ifs = [], []
    for route, calls in found.calls.items():
        table, figures = found.costs[route], found.routes[route]
        usages = [call.usage for call in calls if call.usage.input_tokens is not None]
        means = pd.DataFrame(
            [(u.input_tokens, u.cache_read_tokens, u.cache_write_tokens, u.output_tokens) for u in usages],
            columns=["input tokens", "of which read", "of which written", "output tokens"],
            dtype=float,
        ).mean()
        sums = table.sum(min_count=1) * _filled(table)
        each = figures["usd_per_1000_calls"]
        rows.append(
            {
                "route": route,
                **means,
                "per 1,000 calls": each,
                "calls": table["calls"].sum(),
                "cost": each and sums["least"],
            }
        )
        billed = (
            usd(sums["least"])
            if each is not None or pd.isna(sums["most"])
            else f"{usd(sums['least'])} to {usd(sums['most'])}"
        )
        what_ifs.append(
            {
                "route": route,
                "as billed": billed,
                "if delivered, reads restart the lifetime": sums["refresh"],
                "if delivered, lifetime runs from the write": sums["fixed"],
                "with no cache": sums["uncached"],
            }
        )
    page.say(f"{found.assumptions[0]} Tokens are averages for one call. The last two columns are {_period(found)}.")
    page.table(pd.DataFrame(rows), {"per 1,000 calls": usd, "cost": usd, "calls": ",.0f"})
    page.say(
        f"The cost {_period(found)} of the same calls at the same times, had all the caching that they asked for been "
        "delivered, or none. Most providers restart a cache entry's lifetime on each read; the other rule is shown too."
    )
    frame = pd.DataFrame(what_ifs)
    page.table(frame, dict.fromkeys(frame.columns[2:], usd))


def lifetimes(found: Audit) -> None:
    """Five minutes or one hour, at the log's real times."""
    frame = lifetime_choice(found)
    costs.choice(frame.drop(columns="route") if len(found.routes) == 1 and not frame.empty else frame, _period(found))


def provenance(found: Audit, log: StrPath | list[StrPath]) -> None:
    """What the figures assume, what was left out, the prices and the log."""
    left_out = "; ".join(f"{reason}, {count:,}" for reason, count in found.left_out.most_common() if count)
    page.say(
        " ".join([*found.assumptions, *costs.cache_assumptions(found.calls)]),
        "A cost as billed is the logged tokens times the prices below, not an invoice. The what-if costs are "
        "estimates: they split a prompt's tokens by the length of its text.",
        left_out and f"Entries left out: {left_out}.",
    )
    costs.prices(found.calls)
    files = log_files(log)
    names = "; ".join(f"{file.name}, SHA-256 `{file_sha256(file)}`" for file in files[:3])
    more = f"; and {len(files) - 3:,} more" if len(files) > 3 else ""
    calls = sum(map(len, found.calls.values()))
    page.provenance({"Log": names + more, "Calls": f"{calls:,}", "Analysed": now_text()})


def _period(found: Audit) -> str:
    return "per 1,000 logged calls" if found.calls_per_day is None else "per month"


def _filled(table: pd.DataFrame) -> float:
    """The factor that lets the priced calls stand in for the few without counts."""
    return float(table["calls"].sum() / (table["calls"][table["actual"].notna()].sum() or 1))


def _cost(findings: list[Finding]) -> str:
    total = sum(finding.monthly_usd or 0 for finding in findings)
    return f", at {usd(total)} a month" if total > 0 else ""
