"""The sections of capkit.toml."""

from collections.abc import Iterable, Iterator, Mapping
from math import inf, isfinite
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from capkit.apis import LIVE_APIS
from capkit.errors import suggest
from capkit.findings import CODES

if TYPE_CHECKING:
    ApiName = str
else:
    ApiName = Literal[*LIVE_APIS]

DEFAULT_MAX_USD = 25.0
FOLLOW_UP_SHARE = 0.05  # of the cap; at the default, enough for a few routes on any but the most expensive models

EVERY_MODEL = "*"
RATE_NAMES = ("input", "output", "cache_read", "cache_write", "cache_write_1h")

Loss = Literal["cache", "reasoning"]

# Each kind of fault, and the switch for a harmless behaviour that resembles it. None where the look-alike is
# something that the client or the model does.
LOOK_ALIKES: dict[str, str | None] = {
    "marker-stripped": None,
    "marker-partial": None,
    "marker-moved": "marker-added",
    "ttl-downgraded": "default-ttl-spelt-out",
    "affinity-lost": "own-account",
    "prefix-volatile": "metadata-added",
    "prefix-reordered": "envelope-reordered",
    "system-hoisted": "system-converted",
    "cache-usage-hidden": "cache-usage-renamed",
    "usage-double-counted": "usage-exclusive",
    "usage-undercounted": "usage-exclusive",
    "stream-usage-lost": "stream-usage-late",
    "cost-mispriced": "cost-reported",
    "signature-dropped": "signature-wrapped",
    "reasoning-not-replayed": None,
    "reasoning-setting-lost": None,
    "schema-altered": "schema-tidied",
    "strict-dropped": "defaults-omitted",
    "param-dropped": "defaults-omitted",
    "default-injected": None,
    "beta-dropped": "beta-in-body",
    "content-dropped": None,
    "prompt-injected": "template-tokens",
    "citations-dropped": "citations-annotated",
    "stop-reason-collapsed": "stop-reason-renamed",
    "tool-calls-merged": "tool-ids-rewritten",
    "stream-failure-masked": "sentinel-omitted",
    "stream-buffered": "latency-added",
    "model-substituted": "model-resolved",
    "response-cached": None,
}
# Faults that are variants of those kinds, or fall under none of them.
_OTHER_FAULTS = (
    "unknown-fields-dropped",
    "thinking-retyped",
    "system-merged",
    "ttl-downgraded-on-messages",
    "cache-split-hidden",
)
SWITCHES = (*LOOK_ALIKES, *_OTHER_FAULTS, *filter(None, LOOK_ALIKES.values()))
DEMO_FAULTS = ("marker-stripped", "signature-dropped", "stop-reason-collapsed")


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """Read-only settings in which a misspelt key is an error. `__post_init__` may raise ValueError with a remedy."""


class Replay(Section, frozen=True):
    """How calls are sent."""

    concurrency: Annotated[int, Meta(ge=1, le=1024)] = 8
    max_usd: Annotated[float, Meta(ge=0)] | None = None  # None: DEFAULT_MAX_USD, of which simulated calls use none
    retries: Annotated[int, Meta(ge=0, le=20)] = 4
    patience_s: Annotated[float, Meta(ge=0)] = 600  # the longest that one call waits out a rate limit
    timeout_s: Annotated[float, Meta(gt=0)] = 600
    stall_s: Annotated[float, Meta(gt=0)] = 300  # the longest silence inside a stream
    stream: bool | None = None  # None: as each row was recorded
    output_limit: Annotated[int, Meta(ge=1)] = 4096  # only where a translation needs one that the row lacks
    repeat_share: Annotated[float, Meta(ge=0, le=1)] = 0.04
    seed: int = 0
    isolate_caches: bool = True
    allow_side_effects: bool = False
    same_account: bool = False  # every route reaches the provider under the account that the rows were logged with
    follow_ups: bool = True  # a few more calls, where a route missed the cache more than the baseline
    wait_for_expiry: bool = True  # among them, some after the short lifetime, where usage hides the lifetime

    def cap_usd(self, simulated: bool) -> float:
        """The most that a run may spend."""
        return self.max_usd if self.max_usd is not None else inf if simulated else DEFAULT_MAX_USD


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
    audio_input: float | None = None
    audio_output: float | None = None
    image_output: float | None = None
    tier_factors: dict[str, Annotated[float, Meta(gt=0, le=1000)]] | None = None  # multiples, by service tier
    search_usd: float | None = None
    request_usd: float | None = None
    fee_percent: Annotated[float, Meta(gt=-100, le=10_000)] | None = None  # below zero, a discount
    fixed_monthly_usd: float | None = None
    max_output_tokens: int | None = None
    long_context: LongContext | None = None

    def __post_init__(self) -> None:
        _check_amounts(self, (*RATE_NAMES, "audio_input", "audio_output", "image_output"))
        _check_amounts(self, ("search_usd", "request_usd", "fixed_monthly_usd"))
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
    keys = Price.__struct_fields__
    inner = {name: value for name, value in table.items() if isinstance(value, Mapping) and name not in keys}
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


class Probe(Section, frozen=True):
    """What to probe, and how."""

    upstream_port: Annotated[int, Meta(ge=1, le=65535)] | None = None  # set: the wire test, in place of live probes
    upstream_host: str = "127.0.0.1"
    models: tuple[str, ...] = ()  # by the baseline's names; empty: the sample's commonest, or the baseline's own
    capabilities: tuple[str, ...] = ()  # empty: all
    wait_for_expiry: bool = False  # live: idle six minutes to see whether a one-hour entry survives
    live: bool = False  # with no routes: rehearse the live probes on the sandbox

    def __post_init__(self) -> None:
        if self.live and self.upstream_port:
            raise ValueError("give either `upstream_port`, for the wire test, or `live`")
        if not self.upstream_host.strip():
            raise ValueError("`upstream_host` must be an address, such as 127.0.0.1")


class Rule(Section, frozen=True):
    """What a route must show before traffic moves to it."""

    margin_points: float = 5.0
    """How far the route's pass rate may fall below the baseline's, in points of 100."""
    max_monthly_usd: float | None = None
    """How much more than the baseline the migrated traffic may cost a month."""
    decline_on: tuple[Loss, ...] | None = None
    """The only kinds of loss that keep a workload direct; naming any demands a replay. Unset: every loss."""
    accept: tuple[str, ...] = ()
    """Finding codes that keep no workload direct."""

    def __post_init__(self) -> None:
        if not 0 <= self.margin_points < 100:
            raise ValueError("margin_points must be from 0 to under 100: 5 lets the route be five points worse")
        if self.max_monthly_usd is not None and not abs(self.max_monthly_usd) < float("inf"):
            raise ValueError("max_monthly_usd must be a finite number; leave it out for no limit")
        if unknown := next((code for code in self.accept if code not in CODES), None):
            raise ValueError(f"`accept` takes finding codes, and `{unknown}` is none. {suggest(unknown, CODES)}")


class Eval(Section, frozen=True):
    """How answers are graded, and which score is read from a log that holds several."""

    graders: dict[str, str] = {}
    """The user's own graders: the name that tasks use, and its `module:function`."""
    score: str | tuple[str, ...] = ()
    """The Inspect scorer or lm-evaluation-harness metric; of several, the first that a file has."""
    filter: str | tuple[str, ...] = ()
    """The lm-evaluation-harness filter; of several, the first that a file has."""


def check_faults(names: Iterable[str]) -> None:
    """Refuse a name that switches nothing."""
    for name in names:
        if name not in SWITCHES:
            raise ValueError(f"unknown fault `{name}`. {suggest(name, set(SWITCHES))}")


class Sandbox(Section, frozen=True):
    """The stand-in that answers when no routes are configured."""

    faults: tuple[str, ...] = DEMO_FAULTS
    api: ApiName | None = None  # the gateway's; by default the direct route's
    direct_api: ApiName | None = None  # by default the sample's
    pace: Annotated[float, Meta(ge=0, le=1000)] = 1.0  # scales every simulated delay

    def __post_init__(self) -> None:
        check_faults(self.faults)

    def apis_for(self, sample_api: str | None) -> tuple[ApiName, ApiName]:
        """The APIs of the direct route and of the gateway."""
        direct = self.direct_api or (sample_api if sample_api in LIVE_APIS else "messages")
        return direct, self.api or direct
