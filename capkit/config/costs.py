"""The `[traffic]` and `[prices]` sections, and a route's own `prices`."""

from collections.abc import Iterator, Mapping
from math import isfinite
from typing import Any, Literal

import msgspec

from capkit.config.section import Section

EVERY_MODEL = "*"
RATE_NAMES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")


class Traffic(Section, frozen=True):
    """How many calls production makes, and when. With nothing set, no monthly figure is given."""

    calls_per_day: float | None = None
    hours_per_day: float = 24.0
    """The hours of a day in which the calls arrive."""
    bursts: int = 1
    """How many separate stretches those hours fall into."""
    arrivals: Literal["random", "even"] = "random"
    log: str | None = None
    """A CSV file of real arrival times, which then replace the three keys above."""
    days_per_month: float = 30.0
    workloads: dict[str, float] = {}
    """Each workload's share of production, in any unit, where the sample's own weights are not it."""
    caches: int | dict[str, int] = 1
    """How many separate upstream caches the calls are spread over, for all routes or by route."""
    ttl_s: float | None = None
    """The usual lifetime of a cache entry, in place of the provider's documented one."""
    refresh: bool | None = None
    """Whether a read restarts that lifetime, in place of the provider's documented rule."""
    writes_per_day: float | None = None
    """A known number of writes a day for each shared prefix, in place of the modelled one."""
    min_cache_tokens: int | None = None
    """The shortest prefix that the provider caches, in place of the documented one."""

    def __post_init__(self) -> None:
        _check_amounts(self, ("calls_per_day", "hours_per_day", "bursts", "days_per_month", "ttl_s"), above_zero=True)
        _check_amounts(self, ("min_cache_tokens", "writes_per_day"))
        if self.hours_per_day > 24 or self.days_per_month > 31:
            raise ValueError("hours_per_day can be at most 24, and days_per_month at most 31")
        if self.bursts > 1 and self.hours_per_day == 24:
            raise ValueError("bursts needs hours_per_day under 24: the hours that all the bursts last together")
        shares = self.workloads.values()
        if shares and not (all(isfinite(share) and share >= 0 for share in shares) and any(shares)):
            raise ValueError("workloads must give each workload a share of zero or more, and one of them above zero")
        counts = self.caches.values() if isinstance(self.caches, dict) else [self.caches]
        if not all(1 <= count <= 10_000 for count in counts):
            raise ValueError("caches must be from 1 to 10,000")

    def caches_on(self, route: str) -> int:
        """The number of upstream caches behind a route."""
        return self.caches.get(route, 1) if isinstance(self.caches, dict) else self.caches


class LongContext(Section, frozen=True):
    """Multiples of the rates for a request with more input than `above_tokens`."""

    above_tokens: int
    input_factor: float
    output_factor: float = 1.0

    def __post_init__(self) -> None:
        _check_amounts(self, self.__struct_fields__, above_zero=True)


class Price(Section, frozen=True):
    """Rates in USD per million tokens, and fees. Whatever is left out is looked up."""

    input: float | None = None
    output: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    search_usd: float | None = None
    request_usd: float | None = None
    fee_percent: float | None = None
    max_output_tokens: int | None = None
    long_context: LongContext | None = None

    def __post_init__(self) -> None:
        _check_amounts(self, (*RATE_NAMES, "search_usd", "request_usd", "fee_percent"))
        _check_amounts(self, ("max_output_tokens",), above_zero=True)
        # Prices per token would make every cost a millionth of the truth, and the spending cap useless.
        if any(0 < (rate or 0) < 0.001 for rate in (self.input, self.output)):
            raise ValueError("rates are USD per million tokens: write 3.0, not 0.000003")


Prices = dict[str, Price]
"""By model; the entry under EVERY_MODEL holds what was written outside any model's table."""


def check_prices(table: Mapping[str, Any]) -> Prices:
    """Read `[prices]` or a route's `prices`: keys for every model, tables for single models, or both."""
    try:
        return {model or EVERY_MODEL: msgspec.convert(fields, Price) for model, fields in _price_tables(table, "")}
    except msgspec.ValidationError as error:
        problem, _, key = str(error).partition(" - at `$.")
        raise ValueError(f"{problem}{key and ' for `' + key} in prices") from None


def _price_tables(table: Mapping[str, Any], model: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each table with its model's name. Unquoted, `[prices.gpt-5.6]` is a table `6` inside a table `gpt-5`."""
    inner = {name: value for name, value in table.items() if isinstance(value, Mapping) and name != "long_context"}
    if own := {name: value for name, value in table.items() if name not in inner}:
        yield model, own
    for name, value in inner.items():
        yield from _price_tables(value, f"{model}.{name}" if model else name)


def _check_amounts(section: Section, names: tuple[str, ...], *, above_zero: bool = False) -> None:
    """Refuse a negative or endless number."""
    for name in names:
        value = getattr(section, name)
        if value is not None and not (isfinite(value) and (value > 0 if above_zero else value >= 0)):
            raise ValueError(f"{name} must be a finite number, {'above zero' if above_zero else 'zero or more'}")
