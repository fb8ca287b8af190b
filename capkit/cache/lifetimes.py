"""Whether a route honours a request for the longer cache lifetime."""

from collections.abc import Iterator

from capkit.apis.caching import TEMPLATE_TOKENS
from capkit.cache.calls import Seen
from capkit.cache.outcomes import MISSED, READ, UNREPORTED, delivers
from capkit.cache.verdicts import Verdict
from capkit.groups import grouped

_REMEDY = "Check that the route forwards the marker's `ttl`, and any beta header that goes with it."


def lifetime_verdicts(calls: list[Seen]) -> Iterator[Verdict]:
    """Judge one route's calls of one model. A lifetime that usage cannot confirm is unverified, never fine."""
    asked = [call for call in calls if call.ask.long_size and not call.uncarried]
    confirmed = any(_shows_long_lifetime(call) for call in asked)
    for group in grouped(asked, lambda call: (call.workload, call.stream)).values():
        if not any(delivers(call) or call.outcome == UNREPORTED for call in group):
            continue  # nothing is cached at all, which has its own finding
        if any(_shows_long_lifetime(call) for call in group):
            continue
        short = [call for call in group if _written_short(call)]
        idle = [call for call in group if missed_after_a_pause(call)]
        # Misses after short pauses too would point at the route's hosts or prefix instead.
        prompt_hits = [call.outcome == READ for call in group if call.warm_size and call.idle_s < call.ask.rule.ttl_s]
        if short or (len(idle) >= 2 and prompt_hits and sum(prompt_hits) >= 0.9 * len(prompt_hits)):
            evidence = (
                " Its usage lists the writes under the shorter lifetime."
                if short
                else f" All {len(idle):,} calls that came after a longer pause than the usual lifetime missed."
            )
            yield Verdict(
                "cache_ttl_downgraded",
                "loss",
                "{count} calls asked for the longer cache lifetime and got the shorter one, so entries expire early.",
                _REMEDY,
                group,
                evidence,
            )
        elif not confirmed:
            yield Verdict(
                "cache_ttl_unverified",
                "review",
                "{count} calls asked for the longer cache lifetime, and it is unverified: no write came back with "
                "its lifetime, so a downgrade would look the same.",
                f"{_REMEDY} The probe notebook tests it.",
                group,
            )


def missed_after_a_pause(call: Seen) -> bool:
    """Whether a call missed an entry that only the longer lifetime would have kept."""
    return call.outcome == MISSED and call.idle_s >= call.ask.rule.ttl_s


def _shows_long_lifetime(call: Seen) -> bool:
    """The usage says so, or an entry that no other route could have refreshed outlived the usual lifetime."""
    outlived = call.idle_s > 2 * call.ask.rule.ttl_s and call.outcome == READ and not call.shares_cache
    return bool(call.usage.long_write_tokens) or outlived


def _written_short(call: Seen) -> bool:
    """Whether the part marked for the longer lifetime was among tokens that usage lists under the shorter."""
    if call.usage.long_write_tokens != 0 or call.written <= TEMPLATE_TOKENS:
        return False
    baseline = call.baseline
    if baseline and baseline.usage.long_write_tokens and call.read <= baseline.read + TEMPLATE_TOKENS:
        return True
    return call.ask.long_size == call.ask.size or call.read < call.tokens(call.ask.long_size) / 2
