"""Did the answer arrive: whole, as it was written, and as often as it does directly?"""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import median

from capkit.apis.answers import read_answer
from capkit.apis.http import refuses_model
from capkit.apis.prompt import BYTES_PER_TOKEN
from capkit.checks.evidence import Compared, Pair, from_calls, loss_if
from capkit.diff.chance import UNLIKELY, chance
from capkit.findings import Finding, Severity
from capkit.runs import Call, Run

_MIN_SPREAD_S = 0.03  # a quicker stream can arrive in one read on any route
_MIN_EVENTS = 4
_LONG_SPREAD_S = 0.25  # a shorter stream also piles up behind a gateway that is merely busy
_BURST = 0.15  # of the time over which the other side's content arrived


def buffered_findings(compared: Compared) -> Iterator[Finding]:
    """Report streams whose content arrives late and all at once. Added latency alone shifts a stream intact."""
    timed = [pair for pair in compared.pairs if compared.stream and pair.base.stream and pair.call.ttft_s is not None]
    expected = [(pair, spread_s) for pair in timed if (spread_s := _expected_s(pair.base, pair.call, _shown(pair)))]
    could = [pair for pair, _ in expected]
    held = [pair for pair, spread_s in expected if _is_held(pair.base, pair.call, spread_s)]
    against = sum(_is_held(pair.call, pair.base, _expected_s(pair.call, pair.base, 1)) for pair in timed)
    nearly_all = len(held) >= 0.8 * len(could) and len(held) > 3 * against
    steady = chance(len(held), against) < UNLIKELY and len(held) >= 0.2 * len(could)
    if held and (nearly_all or steady):
        delay_s = median(map(_delay_s, held))
        message = (
            f"Streams are held back and delivered in one burst, so the first word comes {delay_s:.2f} s later "
            "than directly (median)."
        )
        # Buffering delays a stream by about its own length, and spares none.
        clear = sum(pair.base.spread_s >= min(_LONG_SPREAD_S, _delay_s(pair) / 4) for pair in held)
        proven = len(held) > 2 and ((nearly_all and clear > 0) or 2 * clear > len(could))
        remedy = (
            "Turn off response buffering, compression and output guardrails at the gateway and any proxy before it."
        )
        if not proven:
            message += " A gateway that is only busy does the same to short streams."
            remedy = "Repeat with longer answers, or with `concurrency = 1` under [replay]."
        yield compared.from_pairs("stream_buffered", loss_if(proven), message, held, len(could), remedy=remedy)


def _delay_s(pair: Pair) -> float:
    """Return how much later the route's first content came."""
    return (pair.call.ttft_s or 0) - (pair.base.ttft_s or 0)


def _shown(pair: Pair) -> float:
    """Return the share of the baseline's stream that the route must stream too; it may keep thinking to itself."""
    if pair.after.shows_reasoning or not pair.before.shows_reasoning:
        return 1.0
    return min(1.0, len(pair.after.text) / BYTES_PER_TOKEN / (pair.base.usage.output_tokens or math.inf))


def _expected_s(flowing: Call, other: Call, share: float) -> float:
    """Return how long the other stream should have lasted, or 0 where either is too short to tell."""
    ours, theirs = flowing.usage.output_tokens, other.usage.output_tokens
    spread_s = flowing.spread_s * min(share, theirs / ours if ours and theirs else 1)
    return spread_s if flowing.content_events >= _MIN_EVENTS and spread_s >= _MIN_SPREAD_S else 0.0


def _is_held(flowing: Call, other: Call, expected_s: float) -> bool:
    """Say whether the other stream began late and then took no time; a faster host would not begin late."""
    late = (other.ttft_s or 0) >= (flowing.ttft_s or 0) + 0.3 * expected_s
    return late and other.spread_s < _BURST * expected_s


def _side_by_side(run: Run, route: str) -> list[tuple[Call, Call]]:
    """Return the baseline's and the route's call for each row and repeat, failed or not."""
    base = {(call.row.id, call.repeat): call for call in run.calls if call.route == run.baseline}
    routed = (call for call in run.calls if call.route == route)
    return [(twin, call) for call in routed if (twin := base.get((call.row.id, call.repeat)))]


def _rate_severity(worse: int, better: int, of: int) -> Severity | None:
    """Judge failures on the route alone against those on the baseline alone."""
    if chance(worse, better) < UNLIKELY or (worse > 1 and not better and 2 * worse >= of):
        return "loss"
    return "review" if worse > better and (not better or chance(worse, better) < 0.1) else None


def truncated_findings(run: Run, route: str) -> list[Finding]:
    """Report streams that stop before their ending, or seem to have been given one afterwards."""
    streams = [(base, call) for base, call in _side_by_side(run, route) if call.stream]
    cut = [call for base, call in streams if call.error == "stream_truncated" != base.error]
    better = sum(base.error == "stream_truncated" != call.error for base, call in streams)
    remedy = "Raise the idle and total timeouts at the gateway and any proxy before it, and read its error log."
    if severity := _rate_severity(len(cut), better, len(streams)):
        message = "Streams stop without their ending, so a client that does not check takes part of an answer for all."
        return [from_calls("stream_truncated", severity, message, cut, len(streams), remedy=remedy, stream=True)]
    done = [(base, call) for base, call in streams if not call.error and not base.error]
    uncounted = [(base, call) for base, call in done if call.usage.output_tokens is None and base.usage.output_tokens]
    if 2 * len(uncounted) > len(done):
        return []  # this route never counts a stream, which says nothing about any one of them
    short = [call for base, call in uncounted if len(read_answer(call.body).text) < len(read_answer(base.body).text)]
    if not short:
        return []
    message = "Some streams end normally but are short and lack usage, as when a failure is passed off as success."
    return [from_calls("stream_truncated", "review", message, short, len(done), remedy=remedy, stream=True)]


def error_findings(run: Run, route: str) -> list[Finding]:
    """Report calls that fail on the route and not directly, or succeed only when sent again."""
    both = _side_by_side(run, route)
    failed = [call for base, call in both if call.error not in (None, "stream_truncated") and not base.error]
    better = sum(bool(base.error) and not call.error for base, call in both)
    if severity := _rate_severity(len(failed), better, len(both)):
        kinds = ", ".join(f"`{kind}`" for kind, _ in Counter(call.error for call in failed).most_common(3))
        message = f"Calls that succeed directly fail on this route ({kinds}). They count in no other comparison."
        remedy = "Read the route's own error text for an example row in the run folder's calls.jsonl."
        served = {call.model for _, call in both if not call.error}
        unserved = all(call.status in (400, 404) and call.model not in served for call in failed)
        if unserved and all(refuses_model(run.raw(call)) for call in {call.model: call for call in failed}.values()):
            severity, message = "review", "The route has no model of the name that it was sent, so those calls fail."
            remedy = "Map the name with `models` on the route, or add the model at the gateway."
        return [from_calls("errors_higher", severity, message, failed, len(both), remedy=remedy)]
    retried = [call for base, call in both if call.attempts > base.attempts]
    if chance(len(retried), sum(base.attempts > call.attempts for base, call in both)) < UNLIKELY:
        message = "More calls succeed only after a retry than directly, which adds to their latency."
        return [from_calls("errors_higher", "review", message, retried, len(both), remedy="Check its rate limits.")]
    return []
