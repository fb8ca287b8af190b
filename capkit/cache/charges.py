"""Compare what a route says its calls cost with their usage times the frozen prices."""

from collections.abc import Iterator
from statistics import median

from msgspec.structs import replace

from capkit.apis.usage import Usage
from capkit.cache.calls import Seen
from capkit.cache.outcomes import UNREPORTED
from capkit.cache.verdicts import Verdict
from capkit.prices import Rates, cost_usd

_TOLERANCE = 0.01
_ROUNDING_USD = 0.00006  # some routes round to four places
# Each is a rate, the rate that a route may apply in its place, and how to say so.
_MIX_UPS = (
    ("cache_read", "input", "cache reads at the uncached rate"),
    ("cache_write_1h", "cache_write", "long-lived writes at the usual write rate"),
    ("cache_write", "cache_write_1h", "usual writes at the long-lived rate"),
    ("cache_write", "input", "cache writes at the uncached rate"),
    ("cache_read", "cache_write", "cache reads at the write rate"),
)


def charge_verdicts(calls: list[Seen]) -> Iterator[Verdict]:
    """Judge the charges of one route's calls of one model, where it reports any and its counts can be trusted."""
    checked = [
        (call, call.charged_usd, ours)
        for call in calls
        if call.charged_usd and not (call.miscounted or call.usage.server_work)
        if call.outcome != UNREPORTED and (call.usage.cache_read_tokens is not None or call.prompt.size)
        if (ours := cost_usd(call.usage, call.rates))
    ]
    wrong = [(call, theirs, ours) for call, theirs, ours in checked if not _is_explained(call, theirs, ours)]
    if not wrong:
        return
    ratio = sum(theirs for _, theirs, _ in wrong) / sum(ours for _, _, ours in wrong)
    odd = [call for call, _, _ in wrong]
    amount = f" Their charges come to {ratio:.2f} times our figure."
    for rate, used, words in _MIX_UPS:
        matches = sum(_near(theirs, _mixed_up_usd(call, rate, used)) for call, theirs, _ in wrong[:200])
        if matches >= 0.8 * len(wrong[:200]):
            yield Verdict(
                "cost_mispriced",
                "loss" if ratio > 1 else "review",
                f"The charge does not fit the token counts on {{count}} of {{of}} calls: it prices {words}.",
                "Correct the model's rates in the gateway, and check what it has billed so far.",
                odd,
                amount,
                mix_up=(rate, used),
            )
            return
    usual = median(theirs / ours for _, theirs, ours in checked)
    if all(_near(theirs, ours * usual) for _, theirs, ours in checked):
        yield Verdict(
            "price_differs",
            "review" if usual > 1 else "info",
            f"It charges a flat {abs(usual - 1):.1%} {'more' if usual > 1 else 'less'} than the prices used here, "
            "on {count} of {of} calls. The figures here leave that out.",
            "If that is its fee or your discount, set `fee_percent` or the rates in the route's `prices`.",
            odd,
        )
    else:
        yield Verdict(
            "cost_mispriced",
            "review",
            "Its reported cost disagrees with usage times the prices used here on {count} of {of} calls.",
            "Compare the gateway's rates for this model with the price table; either may be out of date.",
            odd,
            amount + _reasoning_on_top(wrong),
        )


def _is_explained(call: Seen, theirs: float, ours: float) -> bool:
    """Whether a charge is right, allowing for a fee billed apart and for what usage leaves unsaid."""
    rates = call.rates
    if _near(theirs, ours) or rates is None:
        return True
    usages: list[Usage] = [call.usage]
    if call.usage.cache_write_tokens is None and call.ask.size:
        unread = (call.usage.input_tokens or 0) - call.read
        usages.append(
            replace(call.usage, cache_write_tokens=unread, long_write_tokens=unread * bool(call.ask.long_size))
        )
    elif call.usage.long_write_tokens is None and (
        call.ask.long_size or (call.baseline and call.baseline.usage.long_write_tokens)
    ):
        usages.append(replace(call.usage, long_write_tokens=call.written))
    costs = [cost_usd(usage, rates) or ours for usage in usages]
    for factor in (1, 1 / rates.fee_factor, rates.peak_factor):
        low, high = min(costs) * factor, max(costs) * factor
        if low <= theirs <= high or _near(theirs, low) or _near(theirs, high):
            return True
    return False


def _reasoning_on_top(wrong: list[tuple[Seen, float, float]]) -> str:
    for call, theirs, _ in wrong[:200]:
        output = (call.usage.output_tokens or 0) + (call.usage.reasoning_tokens or 0)
        if not _near(theirs, cost_usd(replace(call.usage, output_tokens=output), call.rates)):
            return ""
    return " The excess is the reasoning tokens: they are either charged twice or missing from the output count."


def _mixed_up_usd(call: Seen, rate: str, used: str) -> float | None:
    rates: Rates | None = call.rates
    return cost_usd(call.usage, replace(rates, **{rate: getattr(rates, used)})) if rates else None


def _near(theirs: float, ours: float | None) -> bool:
    return ours is not None and abs(theirs - ours) <= _TOLERANCE * ours + _ROUNDING_USD
