"""An audit in a few sentences, for the notebook's first screen and for the terminal."""

import textwrap
from collections import Counter
from collections.abc import Iterator
from math import nan
from typing import NamedTuple

import numpy as np

from capkit.cost.audit import Audit
from capkit.cost.inferred import CAUSES
from capkit.cost.logged import MATERIAL
from capkit.findings import Finding
from capkit.groups import grouped
from capkit.text import counted, listed, percent, usd

_WIDTH = 100
_MOST_FIXES, _MOST_FINDINGS = 10, 5
# Findings that are left out of the answer when a listed fix has the same cause.
_OWN_WASTE = ("cache_prefix_changed", "cache_never_read", "cache_not_asked")
_EXPLAINS = {"stop_rebuilds": (*_OWN_WASTE, "cache_partial")}
_CAUSES = dict(zip(CAUSES, ("first uses", "expiries", "rebuilt prefixes"), strict=True))


class Answer(NamedTuple):
    """What to tell the owner of a log."""

    headline: str
    figures: dict[str, str]  # by what they count
    fixes: list[tuple[str, str]]  # a saving, and what to do for it
    findings: list[Finding]  # those that no fix stands for
    notes: list[str]

    def lines(self) -> Iterator[str]:
        """The answer as plain text."""
        yield from textwrap.wrap(self.headline, _WIDTH)
        yield from (f"  {value} {name}" for name, value in self.figures.items())
        flagged = [(one.severity, _in_full(one)) for one in self.findings if one.severity != "info"]
        for items, most in ((self.fixes, _MOST_FIXES), (flagged, _MOST_FINDINGS)):
            yield from [""] * bool(items)
            width = max((len(label) for label, _ in items), default=0) + 2
            for label, text in items[:most]:
                yield from textwrap.wrap(text, _WIDTH, initial_indent=label.ljust(width), subsequent_indent=" " * width)
            yield from [f"And {len(items) - most:,} more, which --json lists."] * (len(items) > most)
        yield from [""] * bool(self.notes)
        for note in self.notes:
            yield from textwrap.wrap(note, _WIDTH)


def answer_of(audit: Audit) -> Answer:
    """Put an audit into words."""
    period, calls = period_of(audit), billed_calls(audit)
    spent = route_costs(audit, "usd_per_1000_calls")
    known = sum(amount for amount in spent.values() if amount is not None)
    left_out = [name for name, amount in spent.items() if amount is None]
    prompted = sum(route["calls_with_prompts"] for route in audit.routes.values())
    figures = {
        f"spent {period}": "at least " * bool(left_out) + usd(known) if known or not left_out else "unknown",
        f"of the input of {counted(calls, 'call')} was read from the cache": percent(_cached_share(audit), 0),
    }
    if prompted == calls:
        figures["of them asked for caching"] = f"{sum(route['asked'] for route in audit.routes.values()):,}"

    routes = Counter(workload for served in audit.served.values() for workload, _ in served.demand.names)
    fixes = [
        (
            usd(_in_period(audit, fix.monthly_usd, fix.usd_per_1000_calls)),
            fix.workload + f" on {fix.route}" * (routes[fix.workload] > 1) + f": {fix.message}",
        )
        for fix in audit.advice
    ]
    advised = {(fix.route, fix.workload, code) for fix in audit.advice for code in _EXPLAINS.get(fix.fix, _OWN_WASTE)}
    findings = [
        one for one in audit.findings if one.severity == "loss" or (one.route, *one.workloads, one.code) not in advised
    ]
    return Answer(_headline(audit, known), figures, fixes, findings, list(_notes(audit, left_out, calls - prompted)))


def period_of(audit: Audit) -> str:
    """What the costs are for."""
    return "a month" if audit.production.calls_per_day else "per 1,000 calls"


def billed_calls(audit: Audit) -> int:
    """How many calls the figures come from."""
    return sum(route["calls"] - route["errors"] for route in audit.routes.values())


def route_costs(audit: Audit, key: str) -> dict[str, float | None]:
    """Each route's cost in the period, from one of its figures per 1,000 calls."""
    return {
        name: (each := audit.routes[name][key]) and each * float(served.demand.by_line(1.0).sum()) / 1000
        for name, served in audit.served.items()
    }


def _in_period(audit: Audit, monthly_usd: float | None, usd_per_1000_calls: float | None) -> float:
    amount = monthly_usd if audit.production.calls_per_day else usd_per_1000_calls
    return nan if amount is None else amount


def _cached_share(audit: Audit) -> float | None:
    read = inputs = 0.0
    for calls in (served.judged.evidence.trace.calls for served in audit.served.values()):
        read += np.nansum(calls["cache_read_tokens"], dtype=float)
        inputs += np.nansum(calls["input_tokens"][calls["cache_read_tokens"] >= 0], dtype=float)
    return read / inputs if inputs else None


def _in_full(finding: Finding) -> str:
    cost = f" {usd(finding.monthly_usd)} a month." * bool(finding.monthly_usd)
    return f"{finding.route}, {listed(finding.workloads[:3])}: {finding.message}{cost} {finding.remedy or ''}"


def _headline(audit: Audit, spent_usd: float) -> str:
    sentences = []
    if losses := [finding for finding in audit.findings if finding.severity == "loss"]:
        routes, total = len({finding.route for finding in losses}), sum(finding.monthly_usd or 0 for finding in losses)
        cost = f", at {usd(total)} a month" * (total > 0)
        sentences.append(
            f"Caching or money is being lost on {routes:,} of {counted(len(audit.routes), 'route')}{cost}."
        )
    if count := len(audit.advice):
        total = sum(_in_period(audit, fix.monthly_usd, fix.usd_per_1000_calls) for fix in audit.advice)
        fixes = "One fix" if count == 1 else f"{count:,} fixes"
        share = f", {total / spent_usd:.0%} of the bill" if total < spent_usd else ""
        sentences.append(f"{fixes} would save {'a further ' * bool(losses)}{usd(total)} {period_of(audit)}{share}.")
    if sentences:
        return " ".join(sentences)
    if count := sum(finding.severity == "review" for finding in audit.findings):
        needs = "one finding needs" if count == 1 else f"{count:,} findings need"
        return f"No loss is proven and no fix is found, but {needs} a review."
    if any(served.unprompted.any() for served in audit.served.values()):
        return "Usage alone shows no fix, but only the prompts could show that these calls are cached well."
    if any(served.judged.evidence.asked.stored.any() for served in audit.served.values()):
        return "The caching that these calls ask for is delivered."
    return "No logged prompt both asks for caching and is long enough for it."


def _notes(audit: Audit, unpriced: list[str], unprompted: int) -> Iterator[str]:
    if any(served.unprompted.any() for served in audit.served.values()):
        yield (
            f"{counted(unprompted, 'call')} had no prompt in the log. Usage alone cannot show whether a route delivers "
            "what is asked, why a prefix changed, or where a marker belongs. `capkit record` logs whole requests."
        )
    causes = []
    for cause, own in grouped((miss for miss in audit.causes if miss.calls), lambda miss: miss.cause).items():
        amount = sum(_in_period(audit, miss.monthly_usd, miss.usd_per_1000_calls) for miss in own)
        causes.append(f"{usd(amount)} for {_CAUSES[cause]} ({counted(sum(miss.calls for miss in own), 'call')})")
    if causes:
        yield f"What their misses cost {period_of(audit)}, beyond the price of a read: {listed(causes)}."
    unfitted = {
        name
        for served in audit.served.values()
        for name in served.workloads(~served.fits_its_bill() & (served.billed > MATERIAL * np.nansum(served.billed)))
    }
    if unfitted:
        yield f"No fix was sought for {listed(sorted(unfitted)[:5])}: the cache model cannot reproduce the logged bill."
    if unpriced:
        yield (
            f"The cost of {listed(unpriced[:3])}{' and others' * (len(unpriced) > 3)} is unknown, for want of a price "
            "(`[prices]` in capkit.toml) or of token counts."
        )
    if audit.production.calls_per_day is None:
        yield "For monthly figures, use a log of a whole day, or set `calls_per_day` under `[traffic]`."
    yield from audit.unread
