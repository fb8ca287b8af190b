"""What the replay says a route can do with each row when its cache is warm. Timing comes from production."""

from itertools import takewhile
from math import inf, nan

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from capkit.apis.caching import TEMPLATE_TOKENS
from capkit.apis.usage import Usage
from capkit.cache.calls import Seen, first_pass
from capkit.cache.outcomes import AS_BASELINE, FAILURES, MISSED, PARTLY, UNREPORTED, delivers, hides_writes
from capkit.cost.layers import Layers
from capkit.groups import grouped
from capkit.prices import Rates, token_prices

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_MISSES = (MISSED, AS_BASELINE)
_ESTIMATE_MARGIN = 1.35  # a read this far beyond what production could reuse came from another route or run


class Profile(Struct, frozen=True):
    """One route's tokens and prices for each row. A row that cannot be priced holds NaN."""

    input: Floats
    output: Floats  # the baseline's, so that answers of different lengths do not move the gap
    readable: Floats  # read when every layer is warm
    anew: Floats  # written on every call, warm or not
    anew_long: Floats  # the share of those that asked for the longer lifetime
    per_byte: Floats
    pays_to_write: Flags  # a miss is billed as a write, rather than as plain input
    honours_long: Flags
    unreported: Flags  # nothing says what was cached, so the row is priced as the baseline's
    prices: Floats  # rows by (input, read, write, long write, output), in USD a token with the fee
    per_call_usd: Floats
    caches: int = 1


def route_profile(
    calls: list[Seen], layers: Layers, baseline: Profile | None, *, downgraded: set[int], caches: int
) -> Profile:
    """Profile one route. `downgraded` are the rows whose longer lifetime it shortens."""
    rows = len(layers.weights)
    table, prices, per_call_usd = np.full((rows, 9), nan), np.full((rows, 5), nan), np.full(rows, nan)
    reusable = layers.sizes[:, -1].tolist()
    for by_model in grouped(calls, lambda call: call.model).values():
        hidden = hides_writes(by_model)
        for group in grouped(by_model, lambda call: call.workload).values():
            hit_rate, yield_rate = _warm_rates(group, caches > 1)
            pays = group[0].ask.rule.automatic is not None or any(call.written for call in group)
            reports = hit_rate == 1 and any(call.read > TEMPLATE_TOKENS for call in group)
            ceiling = _most_cached(group) if hidden else inf
            left_out = set() if baseline else _cold_starts(group)
            for call in group:
                reference = call.baseline or call
                if call.repeat or (baseline and not call.baseline) or call.row in left_out:
                    continue
                if not _is_counted(reference) or not call.rates:
                    continue
                total, read, written = _counts(call, hidden)
                # A miss among several caches met a host that had not seen the prefix, which the model accounts for.
                call_warm = 0 if caches > 1 and call.outcome in _MISSES else (call.priced_like or call).warm_size
                read, written = _when_warm(
                    call, total, read, written, call_warm, reusable[call.row], hit_rate, yield_rate
                )
                read = min(read, max(ceiling, call.read))
                written = min(written, max(0.0, ceiling - read))
                prices[call.row], per_call_usd[call.row] = _prices(call.rates, total, reference.usage)
                table[call.row] = (
                    total,
                    reference.usage.output_tokens,
                    read,
                    written,
                    _long_share(call, reusable[call.row]),
                    reference.tokens(1),
                    pays,
                    _is_unreported(call),
                    # Some routes leave out a cold call's counters; its warm calls speak for it.
                    not call.warm_size and reports,
                )
    total, output, readable, anew, anew_long, per_byte, pays_to_write, unknown, vouched = table.T
    unreported = unknown == 1
    honours_long = np.ones(rows, dtype=bool)
    honours_long[list(downgraded)] = False
    if baseline:
        readable = np.where(unreported, np.minimum(baseline.readable, total), readable)
        anew = np.where(unreported, baseline.anew, anew)
    else:
        readable = np.where(unreported, np.minimum(layers.sizes[:, -1] * per_byte, total), readable)
    anew = np.minimum(anew, total - readable)
    return Profile(
        input=total,
        output=output,
        readable=readable,
        anew=anew,
        anew_long=anew_long,
        per_byte=per_byte,
        pays_to_write=pays_to_write == 1,
        honours_long=honours_long,
        unreported=unreported & (vouched != 1),
        prices=prices,
        per_call_usd=per_call_usd,
        caches=caches,
    )


def cancel_luck(by_route: dict[str, list[Seen]], faulted: set[tuple[str, str, str]]) -> None:
    """Keep luck out of the gap, except in the `faulted` (route, model, workload) groups, which have a finding."""
    calls = [call for found in by_route.values() for call in found if _group_of(call) not in faulted]
    firsts = [call for call in calls if not call.repeat]
    _level_shared_caches(firsts)
    _level_stray_misses(firsts, faulted)
    _level_resumes(calls)


def _group_of(call: Seen) -> tuple[str, str, str]:
    return call.route, call.model, call.workload


def _level_shared_caches(calls: list[Seen]) -> None:
    """Where untagged routes shared one cache, the later one read what the earlier wrote."""
    for same_row in grouped((call for call in calls if call.shares_cache), lambda call: call.row).values():
        fine = [call for call in same_row if delivers(call) and call.outcome not in FAILURES and not call.miscounted]
        if len(fine) > 1 and fine[0].baseline is None and len({call.usage.input_tokens for call in fine}) == 1:
            coldest = min(fine, key=lambda call: call.read)
            for call in fine:
                call.priced_like = coldest


def _level_stray_misses(calls: list[Seen], faulted: set[tuple[str, str, str]]) -> None:
    """A stray miss on either route is too little for a finding, and so too little to multiply by a month."""
    for group in grouped(calls, _group_of).values():
        pairs = [(call, call.baseline) for call in group if call.baseline and call.outcome != UNREPORTED]
        missed = [(call, base) for call, base in pairs if call.outcome == MISSED]
        spared = [(call, base) for call, base in pairs if base.outcome == MISSED and call.read > TEMPLATE_TOKENS]
        # Under this bound, two standard deviations of the difference, the route is no better than the baseline.
        if len(spared) - len(missed) < 2 * (len(spared) + len(missed)) ** 0.5:
            for call, base in missed + spared:
                if _group_of(base) not in faulted:
                    call.priced_like = base


def _level_resumes(calls: list[Seen]) -> None:
    """A resume can fall between the two calls of a pair, and leave one of them warm and the other cold."""
    for call in calls:
        base = call.baseline
        if not base or call.ask is not base.ask or call.outcome == UNREPORTED:
            continue
        if (call.sitting or base.sitting) and (call.is_colder_than(base) or base.is_colder_than(call)):
            call.priced_like = base


def _prices(rates: Rates, input_tokens: int, usage: Usage) -> tuple[list[float], float]:
    """A row's `prices` and `per_call_usd`."""
    price, fee = token_prices(rates, input_tokens, usage.premiums), rates.fee_factor
    per_token = (price.input, price.read, price.write, price.long_write, price.output)
    per_call_usd = rates.request_usd + rates.search_usd * usage.server_tool_uses
    return [nan if each is None else each * fee for each in per_token], per_call_usd * fee


def _cold_starts(group: list[Seen]) -> set[int]:
    """Where most calls read although no prompt explains it, the first rows that did not: the replay had just begun."""
    calls = [call for call in first_pass(group) if not call.warm_size and not (call.shares_cache and call.time_s)]
    if sum(call.read > call.tokens(call.prompt.size) / 2 for call in calls) <= len(group) / 3:
        return set()
    # Live calls overlap, so any of them may have been first. In a recording, a later miss is production's own.
    leading = calls if calls[0].time_s else takewhile(lambda call: call.read <= TEMPLATE_TOKENS, calls)
    return {call.row for call in leading if call.read <= TEMPLATE_TOKENS and (call.written or call.ask.size)}


def _most_cached(group: list[Seen]) -> float:
    """The most that a route reads, where even its byte-for-byte repeats all stop short."""
    repeats = [call for call in group if call.repeat]
    return max(call.read for call in repeats) if repeats and all(c.outcome == PARTLY for c in repeats) else inf


def _is_counted(call: Seen) -> bool:
    return bool(call.usage.input_tokens) and call.usage.output_tokens is not None


def _is_unreported(call: Seen) -> bool:
    """Whether caching is at stake and nothing says what became of it."""
    if call.uncarried and call.outcome in FAILURES:
        return True
    silent = call.usage.cache_read_tokens is None or call.outcome == UNREPORTED
    return silent and bool(call.ask.size or (call.baseline and delivers(call.baseline)))


def _counts(call: Seen, writes_hidden: bool) -> tuple[int, float, float]:
    """Input, reads and writes, with the baseline's standing in for any that are missing or known to be wrong."""
    like = call.priced_like or call
    total, read, written = call.usage.input_tokens or 0, float(like.read), float(like.written)
    if baseline := call.baseline:
        if call.miscounted or not total or call.usage.server_work or baseline.usage.server_work:
            total = baseline.usage.input_tokens or 0
            if call.outcome not in FAILURES and delivers(call) and read + written > total:
                read, written = read / 2, written / 2  # summed twice along with the input
        if writes_hidden and not written:
            written = max(0, min(baseline.read + baseline.written - read, baseline.written))
    read = min(read, total)
    return total, read, min(written, total - read)


def _warm_rates(group: list[Seen], scattered: bool) -> tuple[float, float]:
    """Of the calls that could read: the share that did, and the tokens read for each token expected."""
    warm = first_pass([c for c in group if (c.priced_like or c).warm_size and c.outcome != UNREPORTED])
    warm = [call.priced_like or call for call in warm if not (scattered and call.outcome in _MISSES)]
    if not warm:
        return 1.0, float(any((call.priced_like or call).read > TEMPLATE_TOKENS for call in group))
    hits = sum(call.read > TEMPLATE_TOKENS for call in warm)
    expected = sum(call.tokens(call.warm_size) for call in warm)
    return hits / len(warm), min(_ESTIMATE_MARGIN, sum(call.read for call in warm) / expected)


def _when_warm(
    call: Seen,
    total: int,
    read: float,
    written: float,
    warm_size: int,
    reusable: float,
    hit_rate: float,
    yield_rate: float,
) -> tuple[float, float]:
    """The reads and writes that the call would have had, had the replay been as warm as production can be."""
    if reusable > warm_size:
        wanted = max(0.0, call.tokens(reusable) - read if warm_size == 0 else call.tokens(reusable - warm_size))
        if written:
            gained = hit_rate * (written if reusable >= call.ask.size else min(written, wanted))
            return read + gained, written - gained
        if call.ask.rule.any_prefix or call.usage.cache_write_tokens is None:
            return min(total, read + wanted * yield_rate), 0.0
    by_marker = call.ask.way == "marker" and call.usage.cache_write_tokens is not None
    own = call.tokens(reusable)
    if by_marker and call.shares_cache and call.time_s and read > own * _ESTIMATE_MARGIN + TEMPLATE_TOKENS:
        return own, written + read - own
    return read, written


def _long_share(call: Seen, reusable: float) -> float:
    """The share of what a call writes beyond its reusable layers that asked for the longer lifetime."""
    ask = call.ask
    if ask.size > reusable:
        return max(0.0, ask.long_size - reusable) / (ask.size - reusable)
    return float(ask.long_size >= ask.size > 0)
