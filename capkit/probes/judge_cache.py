"""Judges of prompt caching, from token counts: the provider's own in the wire test, and else the route's."""

from itertools import pairwise
from math import comb

from capkit.apis.models import USUAL_TTL_S, model_facts
from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.probes.records import Seen, Verdict, lost, unverified

EXPIRY_WAIT_S = USUAL_TTL_S + 60
_HIT_SHARE = 0.8  # of the previous prompt; the rest allows for an unmarked tail and for block rounding
_CHANCE = 0.05
_GONE_COLD = unverified("The run was interrupted for long enough that the entry may have expired.")
_NO_COUNTERS = Verdict("not_verified", "The route reports no cache counters.", "review", "cache_unreported")

Pair = tuple[Seen, Seen]


def reads_prefix(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Each step should read most of the one before it from the cache."""
    pairs = list(pairwise(seen))
    if verdict := _unjudgeable(pairs):
        return verdict
    hits = _hits(pairs)
    last = seen[-1].billed
    counts = f"The last read {last.cache_read_tokens or 0:,} of {last.input_tokens or 0:,} tokens."
    evidence = f"{hits} of {len(pairs)} later calls read the prefix from the cache. {counts}"
    if hits:
        return Verdict("honoured", evidence)
    if not base or _hits(list(pairwise(base))) < len(pairs):
        return unverified(f"{evidence} The baseline missed too.")
    verdict = _missed(seen, evidence)
    # Automatic caching is best effort, so a few misses prove less.
    return verdict._replace(severity="review") if model_facts(base[0].sent.model).automatic else verdict


def survives_reminders(seen: list[Seen], base: list[Seen]) -> Verdict:
    """The first two steps have no later system message, and show whether the history is cached at all."""
    if verdict := _unjudgeable([(seen[0], seen[1])]):
        return verdict._replace(severity=None)
    if not _hits([(seen[0], seen[1])]):
        return unverified("The history is not read from the cache even without a later system message.")
    return reads_prefix(seen[1:], base[1:])._replace(code=None)


def finds_entries(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Pairs of a write and a read. Misses count only beyond what the baseline's own rate would explain."""
    pairs, base_pairs = _in_twos(seen), _in_twos(base)
    if verdict := _unjudgeable(pairs):
        return verdict
    misses, base_misses = len(pairs) - _hits(pairs), len(base_pairs) - _hits(base_pairs)
    evidence = f"{misses} of {len(pairs)} repeats missed the cache, against {base_misses} on the baseline."
    if misses == len(pairs) and not any(step.billed.cache_write_tokens for step in seen):
        return unverified("Nothing was cached, so there was no entry to find.")
    if not misses:
        return Verdict("honoured", evidence)
    exact = seen[0].upstream and not base_misses  # the recording upstream never misses by chance
    if base_pairs and (exact or _chance(misses, base_misses, len(pairs)) < _CHANCE):
        return lost(evidence, "cache_never_read" if misses == len(pairs) else None, "round_tripped")
    return Verdict("round_tripped", f"{evidence} That may be chance.")


def lives_an_hour(seen: list[Seen], base: list[Seen]) -> Verdict:
    """Two entries, each written and read, and perhaps read again after the usual lifetime has passed."""
    written = [step.billed for step in seen[:4] if step.billed.cache_write_tokens]
    splits = [usage.long_write_tokens for usage in written if usage.long_write_tokens is not None]
    idle = list(zip(seen[1:4:2], seen[4:], strict=False))
    waited = idle and all(EXPIRY_WAIT_S <= _idle_s(early, late) < 3300 for early, late in idle)
    if waited and _hits(idle):
        return Verdict("honoured", "The entry was still read after six idle minutes.")
    if waited and _hits(_in_twos(seen[:4])) == len(idle):
        return lost("Both entries were read at once, and both were gone after six idle minutes.")
    if any(splits):
        return Verdict("honoured", f"{max(splits):,} tokens were written at the one-hour lifetime.")
    if splits:
        return lost("The entry was written at the five-minute lifetime.")
    if not written and not _hits(_in_twos(seen[:4])):
        return unverified("Nothing was cached, at any lifetime.")
    return Verdict("accepted", "Usage does not split writes by lifetime. Set `wait_for_expiry` to test it by waiting.")


def _unjudgeable(pairs: list[Pair]) -> Verdict | None:
    for earlier, later in pairs:
        if later.call.resume != earlier.call.resume or _idle_s(earlier, later) > 0.9 * USUAL_TTL_S:
            return _GONE_COLD
    return _NO_COUNTERS if all(later.billed.cache_read_tokens is None for _, later in pairs) else None


def _idle_s(earlier: Seen, later: Seen) -> float:
    return (later.call.started_s or 0) - (earlier.call.started_s or 0)


def _missed(seen: list[Seen], evidence: str) -> Verdict:
    later = [step.billed for step in seen[1:]]
    if any((usage.cache_read_tokens or 0) > TEMPLATE_TOKENS for usage in later):
        return lost(evidence, "cache_partial", "round_tripped")
    if all(usage.cache_write_tokens for usage in later):
        return lost(f"{evidence} Each wrote it again.", "cache_never_read", "round_tripped")
    return lost(evidence, "cache_not_delivered")


def _in_twos(seen: list[Seen]) -> list[Pair]:
    return list(zip(seen[::2], seen[1::2], strict=False))


def _hits(pairs: list[Pair]) -> int:
    return sum(
        (later.billed.cache_read_tokens or 0) >= _HIT_SHARE * (earlier.billed.input_tokens or float("inf"))
        for earlier, later in pairs
    )


def _chance(misses: int, base_misses: int, calls: int) -> float:
    """Fisher's exact test, one-sided: how often equal routes would share out their misses this unevenly."""
    total = misses + base_misses
    return sum(comb(calls, k) * comb(calls, total - k) for k in range(misses, total + 1)) / comb(2 * calls, total)
