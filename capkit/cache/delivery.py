"""Verdicts on whether a route delivers the caching that its calls asked for."""

from collections import Counter
from collections.abc import Iterator
from math import log
from statistics import mode

from scipy.special import bdtrc

from capkit.apis.caching import TEMPLATE_TOKENS
from capkit.cache.breaks import ACCIDENTS
from capkit.cache.calls import Seen, first_pass
from capkit.cache.outcomes import (
    CHANGED,
    COLD,
    EXPIRED,
    FAILURES,
    MISSED,
    NO_PROMPT,
    NOT_STORED,
    PARTLY,
    UNREPORTED,
    delivers,
    is_best_effort,
    slack_tokens,
)
from capkit.cache.signs import signs_of_caching
from capkit.cache.verdicts import Verdict
from capkit.findings import Severity
from capkit.groups import grouped

_SURE = 3  # calls that must all fail before a best-effort cache, or one with no clock, is said to fail
_ASKED = "{count} of the {of} calls that asked for caching on a long enough prompt"
_UNTAGGED = " Some of these calls went untagged, so the routes shared the provider's cache."
_KEEP_STABLE = "Keep the prompt the same between calls up to its last cache marker, and put what varies behind it."
_KEEP_DIRECT = "Keep these workloads on a route that caches until it is fixed."


def delivery_verdicts(calls: list[Seen], works_elsewhere: bool) -> Iterator[Verdict]:
    """Judge one route's calls of one model. Without `works_elsewhere`, a total failure may be the provider's."""
    for group in grouped(calls, lambda call: (call.workload, call.stream)).values():
        if uncarried := [call for call in group if call.uncarried and call.outcome in FAILURES]:
            yield Verdict(
                "cache_not_asked",
                "review",
                "capkit could not carry the cache markers of {count} calls into this route's API, so their caching "
                "is untested.",
                "Give the route its own body under `requests` in the sample, or use an API that takes the markers.",
                uncarried,
            )
        yield from _unasked_but_cached_on_the_baseline(group)
        asked = [call for call in group if call.ask.size and not (uncarried and call.uncarried)]
        for verdict in (*_unreported(asked), *_failures(asked, works_elsewhere)):
            shared = any(call.shares_cache and call.baseline and call.time_s for call in verdict.calls)
            yield verdict._replace(detail=verdict.detail + (_UNTAGGED if shared else ""))


def break_verdicts(calls: list[Seen]) -> Iterator[Verdict]:
    """Where the application's own prompts keep changing before the cache can match them."""
    for group in grouped(first_pass(calls), lambda call: call.workload).values():
        asked = sum(bool(call.ask.size) for call in group)
        changed = grouped(
            (call for call in group if call.outcome == CHANGED), lambda call: call.change and call.change[:2]
        )
        for place, broken in changed.items():
            kind = mode(call.change.kind for call in broken if call.change)
            # Different content is the normal state of a workload with many prompts, unless hardly any is reused.
            if place and len(broken) >= 2 and len(broken) >= asked * (0.05 if kind in ACCIDENTS else 0.6):
                yield Verdict(
                    "cache_prefix_changed",
                    "review",
                    f"Our own prompt changed on {_ASKED}: the first difference is {kind}, in the {place[0]} segment. "
                    "No route could cache past it.",
                    _KEEP_STABLE,
                    broken,
                    path=place[1],
                )


def wasted_write_verdicts(calls: list[Seen]) -> Iterator[Verdict]:
    """Workloads in production that only ever write, for reasons that are not the route's or are not known."""
    causes = {
        CHANGED: ("our own prompt changes on every call", _KEEP_STABLE),
        COLD: ("no prefix is ever sent twice", "Move the marker to the end of the part that calls share, or drop it."),
        EXPIRED: ("entries expire before the next call", "Ask for the longer lifetime, or drop the marker."),
        NO_PROMPT: ("the log holds no prompts that would say why", "Log whole requests for a while."),
    }
    for group in grouped(calls, lambda call: call.workload).values():
        writers = [call for call in group if call.written and call.outcome in causes]
        if len(writers) >= 5 and not any(call.read > TEMPLATE_TOKENS or call.outcome in FAILURES for call in group):
            cause, remedy = causes[mode(call.outcome for call in writers)]
            message = f"{{count}} calls wrote the cache and none read it, which costs more than not caching: {cause}."
            yield Verdict("cache_never_read", "review", message, remedy, writers)


def scattered_over(calls: list[Seen]) -> int:
    """How many separate caches would explain misses that die out as each host warms up; else 1."""
    warm = [call for call in calls if call.due_tokens > TEMPLATE_TOKENS]
    missed = [call for call in warm if call.outcome == MISSED]
    if not missed or all(call.outcome == MISSED for call in first_pass(warm)):
        return 1
    prefixes = [[call.outcome == MISSED for call in g] for g in grouped(warm, lambda c: c.prompt.head_key).values()]
    fewest = 1 + max(map(sum, prefixes))
    hosts = max(
        range(fewest, 3 * fewest, fewest // 8 + 1), key=lambda count: _log_chance_of_warming_up(prefixes, count)
    )
    rate = len(missed) / len(warm)
    at_a_steady_rate = len(missed) * log(rate) + (len(warm) - len(missed)) * log(1 - rate)
    if _first_visits(calls, missed):
        return max(fewest, len({call.upstream for call in calls}))
    return hosts if _log_chance_of_warming_up(prefixes, hosts) > at_a_steady_rate else 1


def _log_chance_of_warming_up(prefixes: list[list[bool]], hosts: int) -> float:
    """How likely each prefix's misses are if its calls go at random to this many hosts, and miss once on each."""
    total = 0.0
    for misses in prefixes:
        warmed = 1
        for miss in misses:
            total += log((hosts - warmed if miss else warmed) / hosts)
            warmed += miss
    return total


def _unasked_but_cached_on_the_baseline(group: list[Seen]) -> Iterator[Verdict]:
    """The baseline may add markers itself, or the route's own requests may lack them."""
    unasked = [call for call in first_pass(group) if not call.ask.size and call.usage.cache_read_tokens is not None]
    pairs = [(c, c.baseline) for c in unasked if c.baseline and c.baseline.read >= c.ask.rule.min_tokens]
    short = [call for call, baseline in pairs if call.read + call.written < baseline.read / 2]
    if not short or len(short) < 0.8 * len(pairs):
        return
    if any(baseline.ask.size for _, baseline in pairs):
        message = "This route's own requests ask for no caching on {count} calls that the baseline read from its cache."
        yield Verdict("cache_not_asked", "review", message, "Mark them as the baseline's are, under `requests`.", short)
    else:
        message = "The baseline caches {count} calls that carry no marker, and this route caches far less of them."
        remedy = "Put cache markers in the requests, or have this route add them as the baseline does."
        yield Verdict("cache_partial", "loss" if len(short) >= _SURE else "review", message, remedy, short)


def _unreported(asked: list[Seen]) -> Iterator[Verdict]:
    silent = [call for call in asked if call.outcome == UNREPORTED]
    # Some servers leave the counters out only when they are zero.
    if silent and (len(silent) == len(asked) or any(call.warm_size for call in silent)):
        yield Verdict(
            "cache_unreported",
            "review",
            f"No cache counters came back on {_ASKED}, so delivery is unknown.",
            "Have the route pass the provider's usage on, or compare the provider's own bill for the same calls.",
            silent,
            signs_of_caching(silent)[1],
        )


def _failures(asked: list[Seen], works_elsewhere: bool) -> Iterator[Verdict]:
    counted = [call for call in asked if call.outcome != UNREPORTED]
    failed = [call for call in counted if call.outcome in FAILURES]
    if not failed:
        return
    paired = any(call.baseline and delivers(call.baseline) for call in counted)
    best_effort = is_best_effort(failed[0])
    # With no baseline and no clock, any miss may be an expiry.
    blameless = not paired and failed[0].time_s is None and not works_elsewhere
    enough = len(failed) >= (_SURE if best_effort or failed[0].time_s is None else 2)
    if best_effort and not paired and not enough:
        return
    warm = [call for call in first_pass(counted) if call.due_tokens > TEMPLATE_TOKENS]
    missed = [call for call in warm if call.outcome in (MISSED, NOT_STORED)]

    if not any(call.read or call.written for call in counted):
        proven = enough or any(call.outcome == NOT_STORED for call in failed)
        yield _never_delivered(counted, proven and (paired or works_elsewhere))
    elif missed and len(missed) >= 0.9 * len(warm) and all(call.written for call in missed):
        yield _never_read(counted, "loss" if enough and not blameless else "review")
    elif paired or not best_effort:
        yield from _partial(counted, failed, paired, sure=not blameless)


def _never_delivered(counted: list[Seen], sure: bool) -> Verdict:
    cached, signs = signs_of_caching(counted)
    if cached:
        return Verdict(
            "cache_unreported",
            "review",
            f"The cache counters are zero on {_ASKED}, but other evidence contradicts them, so delivery is unknown.",
            "Compare the provider's own bill for the same calls.",
            counted,
            signs,
        )
    doubt = "" if sure else " Too little here shows that the route, and not the provider or the model, is the cause."
    return Verdict(
        "cache_not_delivered",
        "loss" if sure else "review",
        f"The cache was not delivered: nothing was written or read on {_ASKED}.",
        f"Check that the route forwards cache markers and keys on this API. {_KEEP_DIRECT}",
        counted,
        signs + doubt,
    )


def _never_read(counted: list[Seen], severity: Severity) -> Verdict:
    return Verdict(
        "cache_never_read",
        severity,
        f"The cache was written and never read on {_ASKED}, although our prefix stayed the same. "
        "That costs more than not caching at all.",
        f"Look for text that the route adds, moves or reorders ahead of the marker. {_KEEP_DIRECT}",
        [call for call in counted if call.written and call.read <= TEMPLATE_TOKENS],
        _repeats_hit(counted),
    )


def _partial(counted: list[Seen], failed: list[Seen], paired: bool, *, sure: bool) -> Iterator[Verdict]:
    """Some caching arrives, but less than is due. A best-effort cache misses by chance too, on the baseline as well."""
    chances = [call for call in counted if call.due_tokens > TEMPLATE_TOKENS or call.outcome in FAILURES]
    if not any(call.repeat and call.outcome == MISSED for call in failed):  # a repeat, too, can meet a cold host
        chances, failed = first_pass(chances), first_pass(failed)
    due, lost = sum(call.due_tokens for call in chances), sum(call.lost_tokens for call in failed)
    wins = sum(_beats_baseline(call) for call in counted)
    by_chance = bdtrc(len(failed) - 1, len(failed) + wins, 0.5)
    evicts = is_best_effort(failed[0]) or any(call.baseline and call.baseline.outcome == MISSED for call in counted)
    beyond_chance = by_chance < (0.01 if evicts else 0.05)
    always = len(failed) >= len(chances) and not wins
    share = lost / due if due else 1.0
    missed = [call for call in failed if call.outcome == MISSED]
    if is_best_effort(failed[0]):
        clear = beyond_chance or (always and len(failed) >= _SURE)
        if not clear and (len(failed) < 2 or (not always and by_chance > 0.15)):
            return
    else:
        stores_less = any(call.stores_less for call in failed)  # markers decide that, so it is no matter of chance
        plateau = len(failed) - len(missed) >= _SURE  # eviction loses whole entries, not the same tail again
        warming_up = paired and not evicts and by_chance * _chance_so_early(chances) < 0.005
        # Below a third, a few evictions that happen to spare the baseline would do in a small sample.
        often = share >= 0.35 and len(failed) >= _SURE and not evicts
        clear = always or warming_up or _first_visits(counted, missed) or (beyond_chance and (paired or share >= 0.2))
        clear = clear or (not wins and (stores_less or plateau or often))
        if not clear and (len(failed) < 2 or wins):
            return
    if not paired and share < 0.05 and not _first_visits(counted, missed):
        return  # with nothing to compare, occasional eviction explains this much
    against = "on the baseline" if paired else "its prompts allow"
    hosts = len({call.upstream for call in counted})
    if (missed and hosts > 1) or (len(missed) > len(failed) / 2 and len(failed) < len(chances)):
        message = f"Hits are scattered: the same prefix still missed on {_ASKED}, so the cause is the route."
        remedy = "Pin each conversation or prefix to one upstream, and keep the order of tools and keys stable."
        detail = f" It used {hosts} upstream hosts, each with its own cache." if hosts > 1 else ""
    else:
        message = f"Less was cached than {against} on {_ASKED}."
        remedy = f"Check which markers the route forwards, and whether it moves system messages. {_KEEP_DIRECT}"
        detail = _survivor(failed) + _repeats_hit(counted)
    material = share >= 0.02 or not lost or bool(missed)
    yield Verdict("cache_partial", "loss" if clear and sure and material else "review", message, remedy, failed, detail)


def _beats_baseline(call: Seen) -> bool:
    baseline = call.baseline
    if baseline is None or not baseline.warm_size or call.shares_cache:
        return False
    return baseline.outcome in FAILURES and call.read - baseline.read > slack_tokens(baseline.read, call.read)


def _chance_so_early(chances: list[Seen]) -> float:
    """The chance that random misses, if several, all come this early. Misses on hosts that are warming up do."""
    places = [place for place, call in enumerate(chances, 1) if call.outcome == MISSED]
    return (places[-1] / len(chances)) ** len(places) if len(places) > 1 else 1.0


def _first_visits(calls: list[Seen], missed: list[Seen]) -> bool:
    """Whether every miss was its prefix's first call on a host, by the gateway's own labels."""
    firsts = {id(group[0]) for group in grouped(calls, lambda call: (call.upstream, call.prompt.head_key)).values()}
    return bool(missed) and all(call.upstream and id(call) in firsts for call in missed)


def _survivor(failed: list[Seen]) -> str:
    """Which breakpoint the cached part ends at, judging by sizes."""
    places: Counter[str | None] = Counter()
    for call in failed[:200]:
        points = call.prompt.points
        marked = [size for size, ttl_s in zip(points[1::3], points[2::3], strict=True) if ttl_s > 0]
        stored = call.read + call.written
        if call.outcome == PARTLY and len(marked) == len(call.prompt.marked_paths) > 1:
            nearest = min(range(len(marked)), key=lambda at: abs(call.tokens(marked[at]) - stored))
            places[call.prompt.marked_paths[nearest] if nearest < len(marked) - 1 else None] += 1
    if places and (path := places.most_common(1)[0][0]):
        return f" The last breakpoint that survives is the one at {path}."
    return ""


def _repeats_hit(counted: list[Seen]) -> str:
    failed = {call.row for call in counted if call.outcome in FAILURES and not call.repeat}
    repeats = [call for call in counted if call.repeat and call.row in failed and call.due_tokens > TEMPLATE_TOKENS]
    if repeats and not any(call.outcome in FAILURES for call in repeats):
        return " Byte-identical repeats do hit, so the route moves the part that changes, or the breakpoints."
    return ""
