"""The one test that tells a route's fault from what two equal routes would show anyway."""

from capkit.findings import Severity

LOSS_LEVEL = 0.01  # the most often that equal routes may be accused of a loss
REVIEW_LEVEL = 0.05  # and that a person may be sent to look for nothing
# Of two equal routes that each fail up to a quarter of their calls, one given route fails alone less often than this.
_ALONE = 0.2


def p_value(worse: int, better: int, pairs: int) -> float:
    """How often equal routes would look this bad, given the pairs in which only the route, or only the baseline, fails.

    This is the one-sided sign test. It ignores pairs that agree, so their absence is counted as evidence of its own.
    That suits failures. For something that goes either way evenly, such as a number that rises, pass `pairs=0`.
    """
    if not worse:
        return 1.0
    from scipy.special import bdtrc  # slow to import, and healthy routes never get here

    return _ALONE**worse if worse == pairs else float(bdtrc(worse - 1, worse + better, 0.5))


def severity_of(worse: int, better: int, pairs: int, tests: int = 1) -> Severity | None:
    """`loss` if chance is ruled out, `review` if it is unlikely, or None. `tests` counts those made side by side."""
    chance = p_value(worse, better, pairs) * tests
    return "loss" if chance < LOSS_LEVEL else "review" if chance < REVIEW_LEVEL else None
