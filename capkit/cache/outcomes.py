"""What became of each call's caching: requested against delivered."""

from capkit.apis.caching import TEMPLATE_TOKENS
from capkit.cache.breaks import ACCIDENTS
from capkit.cache.calls import Seen
from capkit.groups import grouped

READ = "read"
COLD = "cold: first use"
EXPIRED = "cold: expired"
CHANGED = "cold: our prompt changed"
PARTLY = "partly delivered"
MISSED = "same prefix, still missed"
NOT_STORED = "never stored"
AS_BASELINE = "missed, as on the baseline"
UNREPORTED = "unreported"
TOO_SHORT = "too short to cache"
NEVER_ASKED = "never asked"
NO_PROMPT = "prompt not logged"
FAILURES = (PARTLY, MISSED, NOT_STORED)

_STEP_TOKENS = 128  # the step in which some providers cache
_ESTIMATE_ERROR = 0.3  # of a size worked out from bytes


def note_outcomes(calls: list[Seen]) -> None:
    """Judge one route's calls of one model: against the baseline where that caches, else against their requests."""
    counts_writes = not hides_writes(calls)
    for group in grouped(calls, lambda call: call.workload).values():
        paired = any(call.baseline and delivers(call.baseline) for call in group)
        for call in group:
            call.outcome = _outcome(call, call.baseline if paired else None, counts_writes)


def hides_writes(calls: list[Seen]) -> bool:
    """Whether a route reads the cache without ever reporting a write."""
    return any(call.read for call in calls) and not any(call.written for call in calls)


def delivers(call: Seen) -> bool:
    """Whether a call reports any real use of the cache."""
    return call.read + call.written > TEMPLATE_TOKENS


def is_best_effort(call: Seen) -> bool:
    """Whether its provider may miss now and then with nothing wrong."""
    return bool(call.ask.rule.automatic) or (call.usage.cache_write_tokens is None and call.ask.rule.automatic is None)


def slack_tokens(read: int, due: float) -> float:
    """The shortfall that rounding explains: a route may cache in whole blocks of up to 1,024 tokens."""
    return max(_STEP_TOKENS, 0.02 * due, min(read & -read, 1024))


def _outcome(call: Seen, baseline: Seen | None, counts_writes: bool) -> str:
    hit = call.read > TEMPLATE_TOKENS
    if not call.ask.size:
        return READ if hit else NO_PROMPT if not call.prompt.size else TOO_SHORT if call.ask.way else NEVER_ASKED
    if call.usage.cache_read_tokens is None:
        return UNREPORTED
    by_marker = counts_writes and call.usage.cache_write_tokens is not None and not call.ask.rule.automatic
    stored = call.read + call.written
    warm = call.tokens(call.warm_size)
    if baseline and baseline.usage.cache_read_tokens is not None:
        due, due_stored = _as_the_baseline(call, baseline)
        short, short_stored = (
            want - got > slack_tokens(got, want) for want, got in ((due, call.read), (due_stored, stored))
        )
    else:
        due, due_stored = warm, call.tokens(call.ask.size)
        short, short_stored = (
            got < want * (1 - _ESTIMATE_ERROR) - _STEP_TOKENS for want, got in ((due, call.read), (due_stored, stored))
        )
    call.stores_less = short_stored = short_stored and by_marker
    call.due_tokens = due
    call.lost_tokens = due - call.read if short else 0
    if short_stored and not stored:
        return NOT_STORED
    if short and call.read <= max(TEMPLATE_TOKENS, 0.02 * due):
        return MISSED
    if short or short_stored:
        return PARTLY
    if baseline and baseline.outcome in (MISSED, NOT_STORED) and not hit:
        return AS_BASELINE
    return CHANGED if _lost_to_a_change(call) else READ if hit else EXPIRED if call.expired else COLD


def _lost_to_a_change(call: Seen) -> bool:
    """Whether the request's own change left a prefix that no cache had seen, and that cost it much."""
    change = call.change
    if not change or call.expired or change.size >= call.ask.size or call.warm_size >= call.ask.size:
        return False
    # An automatic cache matches inside a block, so a change near its end costs next to nothing.
    costly = call.read < call.tokens(call.ask.size) * (1 - _ESTIMATE_ERROR)
    beyond_change = call.warm_size > change.size and not call.ask.rule.any_prefix
    return costly and not beyond_change and (change.kind in ACCIDENTS or call.read <= TEMPLATE_TOKENS)


def _as_the_baseline(call: Seen, baseline: Seen) -> tuple[float, float]:
    """The tokens that the call should have read and stored, had it done as well as the baseline with its chances."""
    mine, theirs = (one.prompt.size or 1 for one in (call, baseline))
    scale = 1.0
    if not call.miscounted and call.usage.input_tokens and baseline.usage.input_tokens:
        scale = min(1.0, call.usage.input_tokens / baseline.usage.input_tokens)
    due = float(baseline.read)
    warm = baseline.tokens(theirs * call.warm_size / mine)
    # The baseline may have been warmed by another route, an earlier run, or a call that failed on this route.
    colder = call.is_colder_than(baseline)
    uncertain = call.shares_cache or call.time_s is None
    if colder or due > warm * (1.05 if uncertain else 1.05 + _ESTIMATE_ERROR) + _STEP_TOKENS or not warm:
        due = min(due, warm * (1 - _ESTIMATE_ERROR))
    stored = baseline.read + baseline.written
    if baseline.usage.server_work or call.usage.server_work:  # tool results are cached too, and differ by chance
        due, stored = min(due, warm * (1 - _ESTIMATE_ERROR)), min(stored, int(call.tokens(call.ask.size) / 2))
    if call.ask.size / mine < baseline.ask.size / theirs - 0.05:  # its own request asks for less
        stored = min(stored, int(call.tokens(call.ask.size) * (1 - _ESTIMATE_ERROR)))
    return due * scale, stored * scale
