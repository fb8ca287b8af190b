"""What a route says its calls cost, against their usage times the frozen prices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.cache.evidence import Checked
from capkit.groups import grouped
from capkit.prices import Bill, Rates, price
from capkit.prices.rates import MEDIA_TOKENS, by_kind
from capkit.trace import Array, Trace, places

TOLERANCE = 0.01  # of a charge; gateways round rates and counts
_FEWEST_CHARGES = 3  # one or two fit some wrong rate, or some factor, by chance
_ROUNDING_USD = 0.00006  # some routes round to four places


class MixUp(NamedTuple):
    """Rates, the one that a route may apply in their place, and how to say so."""

    names: tuple[str, ...]
    applied: str
    words: str

    def of(self, rates: Rates | None) -> Rates | None:
        """Rates with this mistake in them."""
        return rates and replace(rates, **dict.fromkeys(self.names, getattr(rates, self.applied)))


_MIX_UPS = (
    MixUp(("cache_read",), "input", "cache reads at the uncached rate"),
    MixUp(("cache_write_1h",), "cache_write", "long-lived writes at the usual write rate"),
    MixUp(("cache_write",), "cache_write_1h", "usual writes at the long-lived rate"),
    MixUp(("cache_write",), "input", "cache writes at the uncached rate"),
    MixUp(("cache_read",), "cache_write", "cache reads at the write rate"),
    MixUp(("cache_read", "cache_write", "cache_write_1h"), "input", "every cached token at the uncached rate"),
)


class Charges(NamedTuple):
    """How the charges of one route and model depart from their usage."""

    wrong: Array  # the calls whose charge does not fit
    ratio: float = 1.0  # of those charges to capkit's figure
    flat: bool = False  # every charge differs by that one factor
    mix_up: MixUp | None = None  # if one explains them


def bill_of(calls: Array, read: Array, written: Array, long: Array, input_tokens: Array | None = None) -> Bill:
    """The calls' tokens by kind, given those that were cached."""
    total = calls["input_tokens"].astype(float) if input_tokens is None else input_tokens
    others = (calls[name].astype(float) for name in ("output_tokens", *MEDIA_TOKENS, "searches"))
    return by_kind(total, read, written, long, *others)


def priced(trace: Trace, tokens: Bill, rates: Sequence[Rates | None]) -> Bill:
    """USD for each call and kind of token, at the rates of its group. NaN where there are none."""
    usd = Bill(*np.full((len(tokens), len(trace.calls)), np.nan))
    # Groups mostly differ in workload and not in price, and those that cost the same are priced together.
    alike = grouped(range(len(rates)), lambda at: (id(rates[at]), trace.groups[at].premiums))
    for (_, premiums), groups in alike.items():
        if own := rates[groups[0]]:
            at = places(trace.is_of(groups))
            for column, amount in zip(usd, price(Bill(*(each[at] for each in tokens)), own, premiums), strict=True):
                column[at] = amount
    return usd


def total_usd(trace: Trace, tokens: Bill, rates: Sequence[Rates | None]) -> Array:
    """USD for each call."""
    return np.sum(priced(trace, tokens, rates), axis=0)


def reported_bill(checked: Checked, *, completed: bool) -> Bill:
    """The calls' tokens as usage gives them. If `completed`, the model adds hidden writes and lifetimes."""
    calls = checked.evidence.trace.calls
    read, written, long = (
        calls[f"{kind}_tokens"].astype(float) for kind in ("cache_read", "cache_write", "long_write")
    )
    if completed:
        pays_to_write = checked.play.by_rule(lambda rule: rule.caches != "any prefix")
        hidden = np.isnan(checked.evidence.stored) & (calls["end"] > 0) & ~(written > 0)
        written = np.where(hidden, np.maximum(checked.stored - read, 0) * pays_to_write, written)
        long = np.where(np.isnan(long), np.minimum(checked.long, written), long)
    return bill_of(calls, *map(np.nan_to_num, (read, written, long)))


def check_charges(checked: Checked, rates: Sequence[Rates | None], trusted: Array) -> Charges:
    """Judge the calls that carry a charge and whose counts are `trusted`."""
    trace = checked.evidence.trace
    charged, own = trace.calls["charged_usd"], next(filter(None, rates), None)
    if own is None or not (charged > 0).any():
        return Charges(np.zeros(len(charged), bool))
    bills = [reported_bill(checked, completed=completed) for completed in (False, True)]
    ours = np.stack([total_usd(trace, bill, rates) for bill in bills])
    judged = trusted & (charged > 0) & (ours > 0).all(axis=0) & (trace.calls["server_work"] == 0)

    def fits(low: Array, high: Array) -> Array:
        return (charged >= low * (1 - TOLERANCE) - _ROUNDING_USD) & (charged <= high * (1 + TOLERANCE) + _ROUNDING_USD)

    # A fee may be billed apart, and some hours cost more.
    low, high = ours.min(axis=0), ours.max(axis=0)
    wrong = judged & ~np.any([fits(low * by, high * by) for by in (1, 1 / own.fee_factor, own.peak_factor)], axis=0)
    if not wrong.any():
        return Charges(wrong)
    ratio = float(charged[wrong].sum() / ours[1, wrong].sum())
    for mix_up in _MIX_UPS if wrong.sum() >= _FEWEST_CHARGES else ():
        usd = total_usd(trace, bills[1], [mix_up.of(one) for one in rates])
        if fits(usd, usd)[wrong].all():
            return Charges(wrong, ratio, mix_up=mix_up)
    for usd in ours if judged.sum() >= _FEWEST_CHARGES else ():
        factor = float(np.median(charged[judged] / usd[judged]))
        if fits(low * factor, high * factor)[judged].all():
            return Charges(wrong, round(factor, 4), flat=True)
    return Charges(wrong, ratio)


def charged_as_cached(checked: Checked, rates: Sequence[Rates | None], calls: Array) -> bool:
    """Whether those of these calls that should have hit are charged more nearly as hits than as uncached."""
    trace, nothing = checked.evidence.trace, np.zeros(len(calls))
    charged = trace.calls["charged_usd"]
    if not (calls & (charged > 0) & (checked.read > 0)).any():
        return False
    as_asked = bill_of(trace.calls, checked.read, checked.stored - checked.read, nothing)
    cached, uncached = (total_usd(trace, bill, rates) for bill in (as_asked, bill_of(trace.calls, *[nothing] * 3)))
    known = calls & (charged > 0) & (cached > 0)
    warm, cold = known & (checked.read > 0), known & (checked.read == 0)
    # Cold calls show any flat discount, which is no sign of caching.
    factor = np.median(charged[cold] / cached[cold]) if cold.any() else 1
    return bool(warm.any() and np.median((charged / factor / np.sqrt(cached * uncached))[warm]) < 1)
