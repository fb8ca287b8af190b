"""Rates, and the arithmetic that turns token counts into money."""

from collections.abc import Iterable, Mapping
from math import isnan, nan, prod
from typing import Any, NamedTuple

import msgspec

from capkit.apis.usage import Usage, premiums

Amount = Any  # a number, or an array with one for each call

HIGHEST_WRITE_FACTOR = 2.5  # no provider charges more than this multiple of input for a cache write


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
    peak_factor: float = 1.0  # where some hours of the day cost more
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


class TokenPrices(NamedTuple):
    """USD for one token of each kind in one request, before the fee."""

    input: Amount
    output: Amount
    read: Amount | None
    write: Amount | None
    long_write: Amount | None


def token_prices(rates: Rates, input_tokens: Amount, named_premiums: Iterable[str] = ()) -> TokenPrices:
    """The prices that a request of this size and service level pays."""
    scale = prod([rates.premium_factors.get(name, 1.0) for name in named_premiums]) / 1e6
    to_input = to_output = to_read = scale
    for tier in rates.tiers:
        reached = input_tokens > tier.above_tokens
        to_input = to_input + reached * (scale * tier.input_factor - to_input)
        to_output = to_output + reached * (scale * tier.output_factor - to_output)
        to_read = to_read + reached * (scale * tier.read_factor - to_read)
    return TokenPrices(
        rates.input * to_input,
        rates.output * to_output,
        None if rates.cache_read is None else rates.cache_read * to_read,
        None if rates.cache_write is None else rates.cache_write * to_input,
        None if rates.cache_write_1h is None else rates.cache_write_1h * to_input,
    )


class Bill(NamedTuple):
    """Tokens of each kind, or their cost. `fees` are web searches, or what is charged by the search and the call."""

    uncached: Amount
    read: Amount
    write: Amount
    long_write: Amount
    output: Amount
    fees: Amount


def price(tokens: Bill, rates: Rates, named_premiums: Iterable[str] = ()) -> Bill:
    """The one price function: USD for each kind of token, with the gateway's margin. NaN where a rate is not known."""
    each = token_prices(rates, tokens.uncached + tokens.read + tokens.write + tokens.long_write, named_premiums)
    fee = rates.fee_factor
    return Bill(
        tokens.uncached * each.input * fee,
        _at_rate(tokens.read, each.read) * fee,
        _at_rate(tokens.write, each.write) * fee,
        _at_rate(tokens.long_write, each.long_write) * fee,
        tokens.output * each.output * fee,
        (tokens.fees * rates.search_usd + rates.request_usd) * fee,
    )


def _at_rate(tokens: Amount, each_usd: Amount | None) -> Amount:
    if each_usd is not None:
        return tokens * each_usd
    return tokens * (nan if (tokens.any() if hasattr(tokens, "any") else tokens) else 0)


def cost_usd(usage: Usage, rates: Rates | None) -> float | None:
    """What a call cost, fees included; None where a count or a rate that it needs is unknown.

    Input that no counter calls cached pays the input rate, and writes of unstated lifetime the usual write rate.
    """
    if rates is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    read, written, long = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0, usage.long_write_tokens or 0
    uncached = max(0, usage.input_tokens - read - written)
    tokens = Bill(uncached, read, written - long, long, usage.output_tokens, usage.server_tool_uses)
    total = sum(price(tokens, rates, usage.premiums))
    return None if isnan(total) else total


def worst_case_usd(
    input_tokens: float,
    output_tokens: float,
    server_tool_uses: int,
    rates: Rates,
    request: Mapping[str, Any] | None = None,
) -> float:
    """The most that a call within these bounds can cost: all input written at the highest rate, tier and hour.

    Given the `request`, a more expensive service level or region that it names is counted too.
    """
    surcharges = [name for name in premiums(request or {}) if rates.premium_factors.get(name, 1.0) > 1]
    sizes = [0, *(tier.above_tokens + 1 for tier in rates.tiers if input_tokens > tier.above_tokens)]
    total = 0.0
    for size in sizes:
        each = token_prices(rates, size, surcharges)
        long_write = each.input * HIGHEST_WRITE_FACTOR if each.long_write is None else each.long_write
        each_usd = max(each.input, each.read or 0, each.write or 0, long_write)
        total = max(total, input_tokens * each_usd + output_tokens * each.output)
    return total * rates.peak_factor * rates.fee_factor + price(Bill(0, 0, 0, 0, 0, server_tool_uses), rates).fees


def break_even_hit_rate(rates: Rates, *, long: bool = False) -> float | None:
    """The share of calls that must hit for caching to cost less than not caching."""
    write = rates.cache_write_1h if long else rates.cache_write
    if write is None or rates.cache_read is None or rates.cache_read >= rates.input:
        return None
    return (write - rates.input) / (write - rates.cache_read) if write > rates.input else 0.0
