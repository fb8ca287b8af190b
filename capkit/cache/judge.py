"""The verdicts that a replay and a log have in common, in the order in which they depend on one another."""

from capkit.cache.accounting import contradiction_verdicts
from capkit.cache.calls import Seen
from capkit.cache.charges import charge_verdicts
from capkit.cache.delivery import delivery_verdicts
from capkit.cache.lifetimes import lifetime_verdicts, missed_after_a_pause
from capkit.cache.outcomes import EXPIRED, UNREPORTED, note_outcomes
from capkit.cache.verdicts import Verdict, calls_with


def judge(calls: list[Seen], works_elsewhere: bool) -> list[Verdict]:
    """Judge one route's calls of one model, after the baseline's, and leave each call with its final outcome."""
    note_outcomes(calls)
    verdicts = list(lifetime_verdicts(calls))
    for call in calls_with("cache_ttl_downgraded", verdicts):
        if missed_after_a_pause(call):  # the shorter lifetime explains it, so it is not a second fault
            call.outcome, call.expired, call.warm_size = EXPIRED, True, 0
            call.due_tokens = call.lost_tokens = 0
    verdicts += delivery_verdicts(calls, works_elsewhere)
    for call in calls_with("cache_unreported", verdicts):
        call.outcome = UNREPORTED  # also where the counters are zeros that other evidence contradicts
    return [*verdicts, *contradiction_verdicts(calls), *charge_verdicts(calls)]
