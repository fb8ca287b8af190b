"""One successful call as the cache analysis sees it: what it asked for, could have read, and did read."""

from collections.abc import Hashable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.caching import BYTES_PER_TOKEN, LONG_TTL_S, TEMPLATE_TOKENS, CacheRule, cache_rule
from capkit.apis.usage import Usage
from capkit.cache.breaks import Break
from capkit.cache.prefixes import PrefixCache
from capkit.cache.prompts import Prompt
from capkit.config.costs import Traffic
from capkit.prices import Rates

_SURELY_ENOUGH = 1.15  # times the minimum: sizes are estimates, and a prefix just too short must not raise an alarm
_CLOCK_MARGIN = 0.95  # of a lifetime: a miss just before expiry is not held against a route
_USUAL_WAIT_S = 10.0  # until a write can be read, where a log has no time to first token


class Ask(Struct, frozen=True, gc=False):
    """What a request asks a cache to store."""

    way: str | None  # None: it does not ask
    rule: CacheRule
    keys: list[int]
    sizes: list[int]
    ttls_s: list[float]  # zero where a prefix is looked up but not stored
    size: int = 0  # of the longest prefix stored; zero if too short to cache
    long_size: int = 0  # of the longest prefix stored for the longer lifetime


class Seen(Struct, kw_only=True, gc=False):
    """A call, and what the analysis has worked out about it so far."""

    id: str
    row: int
    route: str
    model: str
    workload: str
    stream: bool
    usage: Usage
    prompt: Prompt
    ask: Ask
    rates: Rates | None = None
    charged_usd: float | None = None
    time_s: float | None = None
    ttft_s: float | None = None
    sitting: int = 0
    repeat: bool = False
    shares_cache: bool = False  # with the other routes, for want of a tag
    upstream: str | None = None  # the gateway's label for the host; never shown
    change: Break | None = None
    baseline: "Seen | None" = None  # the same row and repeat on the baseline
    priced_like: "Seen | None" = None  # the call whose reads and writes stand in for its own, to cancel luck
    uncarried: bool = False  # capkit's own translation dropped its markers
    miscounted: bool = False  # its input count is demonstrably wrong
    warm_size: int = 0  # the prefix that earlier calls on its route left readable
    expired: bool = False  # a longer one had been written, too long ago
    idle_s: float = 0.0
    due_tokens: float = 0.0  # what it should have read
    lost_tokens: float = 0.0  # of those
    stores_less: bool = False  # its reads and writes together fall short
    outcome: str = ""

    @property
    def read(self) -> int:
        """Tokens read, for sums in which unknown has been ruled out or does no harm."""
        return self.usage.cache_read_tokens or 0

    @property
    def written(self) -> int:
        """Tokens written, likewise."""
        return self.usage.cache_write_tokens or 0

    def is_colder_than(self, other: "Seen") -> bool:
        """Whether earlier calls left clearly less of its prompt readable than of the other's."""
        return self.warm_size / (self.prompt.size or 1) < other.warm_size / (other.prompt.size or 1) - 0.01

    @property
    def shared_size(self) -> int:
        """The part of its cached prefix that other conversations could share, were it stable."""
        return min(self.ask.size, self.prompt.head_size or self.ask.size)

    def tokens(self, size: float) -> float:
        """About how many tokens a prefix of this size holds."""
        return size * tokens_per_byte(
            self.prompt, self.baseline.usage if self.miscounted and self.baseline else self.usage
        )


def tokens_per_byte(prompt: Prompt, usage: Usage) -> float:
    """From the call's own count, unless that is absent or includes what server tools added."""
    if usage.input_tokens and prompt.size and not usage.server_work:
        return usage.input_tokens / prompt.size
    return 1 / BYTES_PER_TOKEN


def rule_for(model: str | None, evidence: Iterable[tuple[Prompt, Usage]], traffic: Traffic) -> CacheRule:
    """A model's documented rule, or for an unknown model what its calls show, with `[traffic]` laid over it."""
    rule = cache_rule(model)
    if rule.automatic is None:
        read = unasked = written = False
        for prompt, usage in evidence:
            hit = (usage.cache_read_tokens or 0) > TEMPLATE_TOKENS
            read, unasked = read or hit, unasked or (hit and prompt.way is None)
            written = written or bool(usage.cache_write_tokens)
        if unasked or (read and not written):
            rule = replace(rule, automatic=True, any_prefix=not written, min_tokens=2 * TEMPLATE_TOKENS)
    given = {"ttl_s": traffic.ttl_s, "refresh": traffic.refresh, "min_tokens": traffic.min_cache_tokens}
    return replace(rule, **{name: value for name, value in given.items() if value is not None})


def read_ask(prompt: Prompt, rule: CacheRule, usage: Usage) -> Ask:
    """Which prefixes of a prompt its provider should store, and for how long. `usage` gives the scale."""
    points = prompt.points.tolist()
    keys, sizes, marks = points[0::3], points[1::3], points[2::3]
    automatic = bool(rule.automatic) and not prompt.explicit
    way = prompt.way if prompt.way == "marker" or rule.automatic is not False else None
    way = way or ("automatic" if automatic and keys else None)
    if way is None:
        return Ask(None, rule, keys, sizes, [0] * len(keys))

    per_byte = tokens_per_byte(prompt, usage)
    cached = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0) > TEMPLATE_TOKENS
    least = rule.min_tokens * (1 if cached else _SURELY_ENOUGH) / per_byte
    if automatic or way != "marker":
        stored = [rule.any_prefix or mark > 0 or at == len(marks) for at, mark in enumerate(marks, 1)]
    else:
        stored = [mark > 0 for mark in marks]
    if cached:  # the provider's word outranks the estimate
        least = min(least, max((size for size, store in zip(sizes, stored, strict=True) if store), default=0))
    ttls_s: list[float] = []
    size = long_size = 0
    for end, mark, store in zip(sizes, marks, stored, strict=True):
        asked_s = max(mark, prompt.ttl_s or 0)
        long = asked_s >= LONG_TTL_S and not rule.any_prefix
        ttls_s.append(0 if not store or end < least else asked_s if long else max(rule.ttl_s, prompt.ttl_s or 0))
        if ttls_s[-1]:
            size, long_size = end, end if long else long_size
    return Ask(way, rule, keys, sizes, ttls_s, size, long_size)


def note_warmth(calls: list[Seen]) -> None:
    """Work out, for one route's calls in order of time, what earlier calls had left in the cache."""
    caches: dict[Hashable, PrefixCache] = {}
    for place, call in enumerate(calls):
        ask = call.ask
        if not ask.size:
            continue
        # A resumed run starts cold as far as blame goes, and an untagged turn cannot read what a tagged one wrote.
        key = (call.model, call.sitting, call.shares_cache)
        cache = caches.get(key) or caches.setdefault(key, PrefixCache(ask.rule.refresh))
        if call.time_s is None:
            now, wait_s = place * 1e-9, 0.0
        else:
            now, wait_s = call.time_s, _USUAL_WAIT_S if call.ttft_s is None else call.ttft_s
        live, known, call.idle_s = cache.visit(now, ask.keys, [ttl * _CLOCK_MARGIN for ttl in ask.ttls_s], wait_s)
        call.warm_size = min(ask.sizes[live - 1], ask.size) if live else 0
        call.expired = known > live


def first_pass(calls: list[Seen]) -> list[Seen]:
    """The calls that stand for production: not the byte-for-byte repeats, unless there is nothing else."""
    return [call for call in calls if not call.repeat] or calls
