"""The cache notebook's own sentences and tables."""

import pandas as pd

from capkit.cost.audit import Audit
from capkit.files import file_sha256, now_text
from capkit.logs import skipped_lines
from capkit.show import costs, page
from capkit.text import counted, usd


def verdict(found: Audit) -> None:
    """The first screen: whether caching is delivered, what the log's traffic costs, and what to do."""
    losses = [finding for finding in found.findings if finding.severity == "loss"]
    if losses:
        routes, total = len({finding.route for finding in losses}), sum(finding.monthly_usd or 0 for finding in losses)
        cost = f", at {usd(total)} a month" * (total > 0)
        headline = f"Caching or money is being lost on {routes:,} of {counted(len(found.routes), 'route')}{cost}."
    elif any(finding.severity == "review" for finding in found.findings):
        headline = "No route is shown to lose caching, but some of it is wasted or cannot be checked."
    elif found.behaviours["cacheable"].any():
        headline = "The caching that these calls ask for is delivered."
    else:
        headline = "No logged prompt both asks for caching and is long enough for it."
    asked = sum(route["asked"] for route in found.routes.values())
    figures = {
        f"spent {found.models[0].period}": usd(_totals(found)["billed_usd"].sum(skipna=False)),
        f"of {_calls(found):,} calls asked for caching": f"{asked:,}",
    }
    steps = [finding.remedy for finding in page.most_important(found.findings) if finding.remedy]
    if found.production.calls_per_day is None:
        steps.append("For monthly figures, use a log of a whole day, or set `calls_per_day` under `[traffic]`.")
    steps += skipped_lines(found.files.skipped)
    page.answer(headline, figures, found.findings, list(dict.fromkeys(steps)), found.simulated)


def bills(found: Audit) -> None:
    """Each route's bill, beside what the model makes of it, and what full delivery or no caching would cost."""
    page.say(
        f"The cost {found.models[0].period}. Billed is the logged tokens times their prices. Modelled is the same "
        "calls played through the cache model under the route's fitted behaviour: the closer the two, the more the "
        "other columns can be trusted."
    )
    page.table(_totals(found))


def _totals(found: Audit) -> pd.DataFrame:
    lines = {}
    for name, served in found.served.items():
        figures, thousands = found.routes[name], served.demand.by_line(1.0).sum() / 1000
        each = {"billed_usd": figures["usd_per_1000_calls"], "modelled_usd": figures["usd_per_1000_calls_modelled"]}
        lines[name] = {column: amount and amount * thousands for column, amount in each.items()} | {
            "as_asked_usd": served.usd(served.as_asked).sum() if each["modelled_usd"] else None,
            "no_cache_usd": served.usd(served.model.behaving(read_share=0, stored_share=0)).sum(),
        }
    return pd.DataFrame.from_dict(lines, "index", dtype=float).rename_axis("route")


def provenance(found: Audit) -> None:
    """What the figures assume, what was left out, the prices and the log."""
    left_out = "; ".join(f"{reason}, {count:,}" for reason, count in found.left_out.most_common())
    untimed = "The log lacks times, so an expired entry cannot be told from a miss. " * (not found.production.arrivals)
    page.say(untimed + " ".join(found.production.notes), left_out and f"Entries left out: {left_out}.")
    costs.assumptions(found.models)
    names = "; ".join(f"{file.name}, SHA-256 `{file_sha256(file)}`" for file in found.files[:3])
    more = f"; and {len(found.files) - 3:,} more" * (len(found.files) > 3)
    page.provenance({"Log": names + more, "Calls": f"{_calls(found):,}", "Analysed": now_text()})


def _calls(found: Audit) -> int:
    return sum(route["calls"] - route["errors"] for route in found.routes.values())
