"""Rates, and the arithmetic that turns token counts into money."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

import msgspec

from capkit.apis.usage import Usage, premiums

DEAREST_WRITE_FACTOR = 2.5  # no provider charges more than this multiple of input for a cache write


class Tier(msgspec.Struct, frozen=True):
    """Multiples of the usual rates that apply to the whole of a request whose input is above a size."""

    above_tokens: int
    input_factor: float
    output_factor: float
    read_factor: float


class Rates(msgspec.Struct, frozen=True, kw_only=True):
    """One model's prices on one route, in USD per million tokens. A rate that is None is not known."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None  # the longer lifetime, whatever its length
    tiers: tuple[Tier, ...] = ()
    search_usd: float = 0.0  # for each web search
    request_usd: float = 0.0  # for each call
    fee_percent: float = 0.0  # the gateway's margin on all of the above
    premium_factors: dict[str, float] = {}  # by service level or region
    peak_factor: float = 1.0  # where some hours of the day are dearer
    max_output_tokens: int | None = None
    context_tokens: int | None = None
    priced_as: str = ""  # the provider and model whose prices these are
    source: str = "config"
    version: str = ""
    date: str = ""
    notes: tuple[str, ...] = ()

    @property
    def fee_factor(self) -> float:
        """What the gateway's margin multiplies a cost by."""
        return 1 + self.fee_percent / 100


class TokenPrices(msgspec.Struct, frozen=True):
    """USD for one token of each kind in one request, before the fee."""

    input: float
    output: float
    read: float | None
    write: float | None
    long_write: float | None


def token_prices(rates: Rates, input_tokens: float, named_premiums: Iterable[str] = ()) -> TokenPrices:
    """The prices that a request of this size and service level pays."""
    scale = prod([rates.premium_factors.get(name, 1.0) for name in named_premiums]) / 1e6
    to_input = to_output = to_read = scale
    for tier in rates.tiers:
        if input_tokens > tier.above_tokens:
            to_input, to_output = scale * tier.input_factor, scale * tier.output_factor
            to_read = scale * tier.read_factor
    return TokenPrices(
        rates.input * to_input,
        rates.output * to_output,
        None if rates.cache_read is None else rates.cache_read * to_read,
        None if rates.cache_write is None else rates.cache_write * to_input,
        None if rates.cache_write_1h is None else rates.cache_write_1h * to_input,
    )


def cost_usd(usage: Usage, rates: Rates | None) -> float | None:
    """What a call cost, fees included; None where a count or a rate that it needs is unknown.

    Input that no counter calls cached pays the input rate, and writes of unstated lifetime the usual write rate.
    """
    if rates is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    price = token_prices(rates, usage.input_tokens, usage.premiums)
    read, written, long = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0, usage.long_write_tokens or 0
    total = max(0, usage.input_tokens - read - written) * price.input + usage.output_tokens * price.output
    for tokens, each_usd in ((read, price.read), (written - long, price.write), (long, price.long_write)):
        if tokens:
            if each_usd is None:
                return None
            total += tokens * each_usd
    return _with_fees(total, usage.server_tool_uses, rates)


def worst_case_usd(
    input_tokens: float,
    output_tokens: float,
    server_tool_uses: int,
    rates: Rates,
    request: Mapping[str, Any] | None = None,
) -> float:
    """The most that a call within these bounds can cost: all input written at the dearest rate, tier and hour.

    Given the `request`, a dearer service level or region that it names is counted too.
    """
    dearer = [name for name in premiums(request or {}) if rates.premium_factors.get(name, 1.0) > 1]
    sizes = [0, *(tier.above_tokens + 1 for tier in rates.tiers if input_tokens > tier.above_tokens)]
    total = 0.0
    for size in sizes:
        price = token_prices(rates, size, dearer)
        long_write = price.input * DEAREST_WRITE_FACTOR if price.long_write is None else price.long_write
        each_usd = max(price.input, price.read or 0, price.write or 0, long_write)
        total = max(total, input_tokens * each_usd + output_tokens * price.output)
    return _with_fees(total * rates.peak_factor, server_tool_uses, rates)


def break_even_hit_rate(rates: Rates, *, long: bool = False) -> float | None:
    """The share of calls that must hit for caching to cost less than not caching."""
    write = rates.cache_write_1h if long else rates.cache_write
    if write is None or rates.cache_read is None or rates.cache_read >= rates.input:
        return None
    return (write - rates.input) / (write - rates.cache_read) if write > rates.input else 0.0


def _with_fees(tokens_usd: float, searches: int, rates: Rates) -> float:
    """Add what is charged by the call, then the gateway's margin."""
    return (tokens_usd + searches * rates.search_usd + rates.request_usd) * rates.fee_factor
