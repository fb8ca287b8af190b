"""What latency and reported charges suggest about a cache whose counters are absent or all zero."""

from statistics import median

from msgspec.structs import replace

from capkit.cache.calls import Seen
from capkit.prices import cost_usd

_CLEAR_SLOWDOWN_S = 0.25  # less than this between cold and warm calls may be a new connection's handshake


def signs_of_caching(calls: list[Seen]) -> tuple[bool, str]:
    """Whether other evidence clearly says that these calls were cached, and a sentence or two on that evidence."""
    if any(call.miscounted and call.usage.input_tokens for call in calls if _counts_only_the_tail(call)):
        return True, " Its input counts hold only the uncached part, which suggests that caching works."
    signs = [sign for sign in (_charges(calls), _latency(calls)) if sign]
    return any(cached for cached, _ in signs), "".join(f" {sentence}" for _, sentence in signs)


def _counts_only_the_tail(call: Seen) -> bool:
    baseline = call.baseline
    return bool(baseline and (call.usage.input_tokens or 0) < (baseline.usage.input_tokens or 0))


def _charges(calls: list[Seen]) -> tuple[bool, str] | None:
    """Compare what warm calls were charged for input with the uncached price."""
    shares: dict[bool, list[float]] = {True: [], False: []}
    for call in calls:
        plain = call.usage.uncached()
        whole, rest = cost_usd(plain, call.rates), cost_usd(replace(plain, input_tokens=0), call.rates)
        if call.charged_usd and whole and rest is not None and whole > rest:
            shares[call.warm_size > call.prompt.size / 2].append((call.charged_usd - rest) / (whole - rest))
    if not shares[True]:
        return None
    warm = median(shares[True])
    # Cold calls show any flat discount, which is no sign of caching.
    cached = warm < (0.7 * min(1.0, median(shares[False])) if shares[False] else 0.55)
    verdict = "caching works" if cached else "nothing is read"
    return (
        cached,
        f"It charges warm calls {max(warm, 0):.0%} of the uncached input price, which suggests that {verdict}.",
    )


def _latency(calls: list[Seen]) -> tuple[bool, str] | None:
    """Place the route's warm calls between the baseline's warm and cold times to first token."""
    mine = _cold_and_warm_s(calls)
    theirs = _cold_and_warm_s([call.baseline for call in calls if call.baseline]) or mine
    if not mine or not theirs or theirs[0] < 1.5 * theirs[1] or theirs[0] - theirs[1] < 0.03:
        return None
    slowdown_s = theirs[0] - theirs[1]
    fast = mine[1] < theirs[1] + slowdown_s / 4 and mine[0] - mine[1] > slowdown_s / 2
    clear = slowdown_s >= max(_CLEAR_SLOWDOWN_S, 2 * theirs[1])
    if not fast and mine[1] < theirs[1] + slowdown_s / 2:
        return None
    times = f"Its warm calls start in {mine[1]:.2f} s; a hit takes {theirs[1]:.2f} s and a cold call {theirs[0]:.2f} s"
    if fast and not clear:
        return False, f"{times}, which hints at caching but is too small a difference to rely on."
    return fast, f"{times}, which suggests that {'caching works' if fast else 'nothing is read'}."


def _cold_and_warm_s(calls: list[Seen]) -> tuple[float, float] | None:
    cold = [call.ttft_s for call in calls if call.ttft_s and not call.warm_size]
    warm = [call.ttft_s for call in calls if call.ttft_s and call.warm_size]
    return (median(cold), median(warm)) if cold and warm else None
