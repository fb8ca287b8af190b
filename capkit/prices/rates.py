"""Rates, and the arithmetic that turns token counts into money."""

from collections.abc import Iterable
from math import isnan, nan, prod
from typing import Any, NamedTuple

import msgspec

from capkit.apis.usage import Usage

Amount = Any  # a number, or an array with one for each call

HIGHEST_WRITE_FACTOR = 2.5  # no provider charges more than this multiple of input for a cache write
HIGHEST_TIER_FACTOR = 6.0  # nor more than this multiple of the list for a service tier
MEDIA = ("audio_input", "audio_output", "image_output")  # kinds of token that only some models have a rate for
MEDIA_TOKENS = tuple(f"{kind}_tokens" for kind in MEDIA)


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
    audio_input: float | None = None
    audio_output: float | None = None
    image_output: float | None = None
    tiers: tuple[Tier, ...] = ()
    search_usd: float = 0.0  # for each web search
    request_usd: float = 0.0  # for each call
    fee_percent: float = 0.0  # the gateway's margin on all of the above; below zero, a discount
    fixed_monthly_usd: float = 0.0  # of the route as a whole, whatever it serves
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

    def factor(self, premium: str) -> float:
        """What a service tier or region multiplies a cost by; NaN if that is not known."""
        return self.premium_factors.get(premium, nan if self.input or self.output else 1.0)


class Bill(NamedTuple):
    """Tokens of each kind, or their cost. `fees` are web searches, or what is charged by the search and the call."""

    uncached: Amount
    read: Amount
    write: Amount
    long_write: Amount
    output: Amount
    audio_input: Amount = 0
    audio_output: Amount = 0
    image_output: Amount = 0
    fees: Amount = 0


def by_kind(
    all_input: Amount,
    read: Amount,
    written: Amount,
    long: Amount,
    all_output: Amount,
    audio_input: Amount,
    audio_output: Amount,
    image_output: Amount,
    searches: Amount,
) -> Bill:
    """Counts that include one another, as kinds that do not. Audio is taken to be the last input to be cached."""
    uncached = _above_zero(all_input - read - written)
    text_input, text_output = _above_zero(uncached - audio_input), _above_zero(all_output - audio_output - image_output)
    media = (uncached - text_input, audio_output, image_output)
    return Bill(text_input, read, written - long, long, text_output, *media, searches)


def _above_zero(amount: Amount) -> Amount:
    return (amount + abs(amount)) / 2


def price(tokens: Bill, rates: Rates, named_premiums: Iterable[str] = ()) -> Bill:
    """The one price function: USD for each kind of token, with the gateway's margin. NaN where a rate is not known."""
    input_tokens = tokens.uncached + tokens.read + tokens.write + tokens.long_write + tokens.audio_input
    to_input = to_output = to_read = scale = prod(map(rates.factor, named_premiums)) * rates.fee_factor / 1e6
    for tier in rates.tiers:
        reached = input_tokens > tier.above_tokens
        to_input = to_input + reached * (scale * tier.input_factor - to_input)
        to_output = to_output + reached * (scale * tier.output_factor - to_output)
        to_read = to_read + reached * (scale * tier.read_factor - to_read)
    return Bill(
        tokens.uncached * rates.input * to_input,
        _at_rate(tokens.read, rates.cache_read) * to_read,
        _at_rate(tokens.write, rates.cache_write) * to_input,
        _at_rate(tokens.long_write, rates.cache_write_1h) * to_input,
        tokens.output * rates.output * to_output,
        _at_rate(tokens.audio_input, rates.audio_input) * to_input,
        _at_rate(tokens.audio_output, rates.audio_output) * to_output,
        _at_rate(tokens.image_output, rates.image_output) * to_output,
        (tokens.fees * rates.search_usd + rates.request_usd) * rates.fee_factor,
    )


def _at_rate(tokens: Amount, rate: float | None) -> Amount:
    if rate is not None:
        return tokens * rate
    if isinstance(tokens, int | float):
        return nan if tokens else 0.0
    unknown = tokens * 0.0
    unknown[tokens > 0] = nan
    return unknown


def cost_usd(usage: Usage, rates: Rates | None) -> float | None:
    """What a call cost, fees included; None where a count or a rate that it needs is unknown.

    Input that no counter calls cached pays the input rate, and writes of unstated lifetime the usual write rate.
    """
    if rates is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    read, written, long = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0, usage.long_write_tokens or 0
    media = (usage.audio_input_tokens, usage.audio_output_tokens, usage.image_output_tokens)
    tokens = by_kind(usage.input_tokens, read, written, long, usage.output_tokens, *media, usage.server_tool_uses)
    total = sum(price(tokens, rates, usage.premiums))
    return None if isnan(total) else total


def worst_case_usd(
    input_tokens: float,
    output_tokens: float,
    server_tool_uses: int,
    rates: Rates,
    named_premiums: Iterable[str] = (),
) -> float:
    """The most that a call within these bounds can cost: every token at the highest rate, tier and hour."""
    long_write = rates.input * HIGHEST_WRITE_FACTOR if rates.cache_write_1h is None else rates.cache_write_1h
    input_rate = max(rates.input, rates.cache_read or 0, rates.cache_write or 0, long_write, rates.audio_input or 0)
    output_rate = max(rates.output, rates.audio_output or 0, rates.image_output or 0)
    tiers = [Tier(0, 1, 1, 1), *(tier for tier in rates.tiers if input_tokens > tier.above_tokens)]
    total = max(
        input_tokens * input_rate * tier.input_factor + output_tokens * output_rate * tier.output_factor
        for tier in tiers
    )
    total *= prod(max(1.0, rates.premium_factors.get(name, HIGHEST_TIER_FACTOR)) for name in named_premiums) / 1e6
    return (total * rates.peak_factor + server_tool_uses * rates.search_usd + rates.request_usd) * rates.fee_factor


def break_even_hit_rate(rates: Rates, *, long: bool = False) -> float | None:
    """The share of calls that must hit for caching to cost less than not caching."""
    write = rates.cache_write_1h if long else rates.cache_write
    if write is None or rates.cache_read is None or rates.cache_read >= rates.input:
        return None
    return (write - rates.input) / (write - rates.cache_read) if write > rates.input else 0.0
