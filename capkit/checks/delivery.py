"""Detectors of faults in delivery: buffered or cut streams, failed calls, stored answers and substituted models."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from statistics import median

from msgspec.structs import replace

from capkit.apis.answers import Answer, answer_id, read_answer
from capkit.apis.http import fell_back, is_stored_answer, refuses_model, served_model
from capkit.apis.models import are_siblings, is_other_model, known_model, name_words, same_model, snapshot_date
from capkit.apis.prompt import BYTES_PER_TOKEN
from capkit.calls import Call
from capkit.chance import severity_of
from capkit.checks.answers import Compared, Pair
from capkit.findings import Finding, Severity, finding_of
from capkit.groups import grouped
from capkit.runs import Run

SHORTEST_STREAM_S = 0.05  # a quicker stream can arrive in one read on any route, after one pause of a busy machine
FEWEST_EVENTS = 4  # with fewer, one chance pause can make up all the time between them
BURST_SHARE = 0.15  # of the direct stream's length: no host of the same model writes that much faster
LATE_SHARE = 0.3  # of that length: a held stream starts late, where one from a faster host does not
LONG_STREAM_S = 0.25  # a shorter stream also piles up behind a gateway that is merely busy...
BUSY_FACTOR = 4  # ...which shows as a delay of over this many times its length. Buffering adds about one length
BUFFERED_SHARE = 0.5  # of the long streams: buffering spares none, so up to this many held may be a busy spell
UNCOUNTED_SHARE = 0.5  # of streams: where more lack usage, that is how the route works and no sign of a failure
LONG_ANSWER_CHARS = 80  # shorter answers repeat by themselves
LONG_ID_CHARS = 16  # shorter tool-call ids may be counters
SHORTEST_MODEL_CALL_S = 0.2  # a quicker first call may be slower than its repeat only because the machine was busy
INSTANT_SHARE = 0.2  # of the first call's time: a prompt-cache hit alone does not save this much

_TEMPORARY_STATUSES = (401, 402, 408, 409, 429)  # about the account or the moment, and not the request
_MODEL_MESSAGES = {
    "other": "Another model answered: {now} in place of {was}. Quality and cost figures compare two models.",
    "unclear": "The route names {now} where the baseline has {was}. Check that it is the same model.",
    "fallback": "The gateway says that it fell back from its first choice, so another model or host may have answered.",
    "asked": "This route was asked for {now} and the baseline for {was}, so differences may be the model's own.",
    "alias": "The route reports its own alias and not the model, so a substitution would not show.",
}
_MODEL_SEVERITIES: dict[str, Severity] = {"other": "loss", "unclear": "review", "fallback": "review"}


def buffered_findings(compared: Compared) -> Iterator[Finding]:
    """Report streams whose content arrives late and all at once. Added latency alone shifts a stream intact."""
    streams = long_streams(compared)
    held = [pair for pair in streams if is_held(pair)]
    better = sum(is_held(Pair(pair.call, pair.base, pair.after, pair.before)) for pair in compared.pairs)
    if not (severity := severity_of(len(held), better, len(streams))):
        return
    message = (
        "Streams are held back and delivered in one burst, so the first word comes "
        f"{median(map(_delay_s, held)):.2f} s later than directly (median)."
    )
    finding = compared.from_pairs("stream_buffered", severity, message, held, streams)
    # Buffering delays a stream by about its own length.
    clear = sum(pair.base.spread_s >= min(LONG_STREAM_S, _delay_s(pair) / BUSY_FACTOR) for pair in held)
    if clear <= BUFFERED_SHARE * len(streams):
        message += " A gateway that is only busy does the same to short streams."
        remedy = "Repeat with longer answers, or with `concurrency = 1` under [replay]."
        finding = replace(finding, severity="review", message=message, remedy=remedy)
    yield finding


def long_streams(compared: Compared) -> list[Pair]:
    """The pairs whose direct stream lasted long enough to show buffering."""
    return [pair for pair in compared.pairs if _expected_s(pair)]


def is_held(pair: Pair) -> bool:
    """Say whether the route's stream began late and then took no time."""
    expected_s = _expected_s(pair)
    return (
        expected_s > 0 and _delay_s(pair) >= LATE_SHARE * expected_s and pair.call.spread_s < BURST_SHARE * expected_s
    )


def _delay_s(pair: Pair) -> float:
    return (pair.call.ttft_s or 0) - (pair.base.ttft_s or 0)


def _expected_s(pair: Pair) -> float:
    """How long the route's stream should have lasted, or 0 where that is too short to tell."""
    base, call = pair.base, pair.call
    if not (base.stream and call.stream) or call.ttft_s is None or base.content_events < FEWEST_EVENTS:
        return 0.0
    base_tokens, tokens = base.usage.output_tokens, call.usage.output_tokens
    share = min(1.0, tokens / base_tokens) if tokens and base_tokens else 1.0
    if pair.before.shows_reasoning and not pair.after.shows_reasoning:  # the route keeps the thinking to itself
        share = min(share, len(pair.after.text) / BYTES_PER_TOKEN / (base_tokens or math.inf))
    return share * base.spread_s if share * base.spread_s >= SHORTEST_STREAM_S else 0.0


def _all_pairs(compared: Compared) -> list[tuple[Call, Call]]:
    """The baseline's and the route's call for each row and repeat, failed or not."""
    run, route = compared.run, compared.route
    base = {(call.row.id, call.repeat): call for call in run.calls if call.route == run.baseline}
    routed = (call for call in run.calls if call.route == route)
    return [(twin, call) for call in routed if (twin := base.get((call.row.id, call.repeat)))]


def truncated_findings(compared: Compared) -> Iterator[Finding]:
    """Report streams that stop before their ending, or seem to have been given one afterwards."""
    streams = [(base, call) for base, call in _all_pairs(compared) if call.stream]
    among = [call for _, call in streams]
    cut = [call for base, call in streams if call.error == "stream_truncated" != base.error]
    better = sum(base.error == "stream_truncated" != call.error for base, call in streams)
    if severity := severity_of(len(cut), better, len(streams)):
        message = "Streams stop without their ending, so a client that does not check takes part of an answer for all."
        yield finding_of("stream_truncated", severity, message, cut, among, stream=True)
        return
    done = [(base, call) for base, call in streams if not call.error and not base.error]
    uncounted = [(base, call) for base, call in done if call.usage.output_tokens is None and base.usage.output_tokens]
    if len(uncounted) > UNCOUNTED_SHARE * len(done):
        return
    if short := [
        call for base, call in uncounted if len(read_answer(call.body).text) < len(read_answer(base.body).text)
    ]:
        message = "Some streams end normally but are short and lack usage, as when a failure is passed off as success."
        yield finding_of("stream_truncated", "review", message, short, among, stream=True)


def is_refused(call: Call) -> bool:
    """Say whether the request itself was turned down, so that sending it again would not help."""
    status = call.status or 0
    return status == 501 or (400 <= status < 500 and status not in _TEMPORARY_STATUSES)


def error_findings(compared: Compared) -> Iterator[Finding]:
    """Report calls that fail on the route and not directly, or succeed only when sent again."""
    both = _all_pairs(compared)
    among = [call for _, call in both]
    failures = [(base, call) for base, call in both if call.error not in (None, "stream_truncated") and not base.error]
    failed, better = [call for _, call in failures], [base for base, call in both if base.error and not call.error]
    severity = severity_of(len(failed), len(better), len(both))
    # A refusal needs no statistics, unless the baseline also refuses what the route takes.
    if any(map(is_refused, failed)) and not any(map(is_refused, better)):
        same_request = any(is_refused(call) and call.api == base.api for base, call in failures)
        severity = "loss" if same_request else severity or "review"
    if severity is None:
        retried = [call for base, call in both if call.attempts > base.attempts]
        if severity_of(len(retried), sum(base.attempts > call.attempts for base, call in both), len(both)) == "loss":
            message = "More calls succeed only after a retry than directly, which adds to their latency."
            yield finding_of("errors_higher", "review", message, retried, among, remedy="Look for errors in its logs.")
        return
    kinds = ", ".join(f"`{kind}`" for kind, _ in Counter(call.error for call in failed).most_common(3))
    message = f"Calls that succeed directly fail on this route ({kinds}). They count in no other comparison."
    finding = finding_of("errors_higher", severity, message, failed, among)
    served = {call.model for call in among if not call.error}
    unserved = all(call.status in (400, 404) and call.model not in served for call in failed)
    one_a_model = {call.model: call for call in failed}.values()
    if unserved and all(refuses_model(compared.run.raw(call)) for call in one_a_model):
        message = "The route has no model of the name that it was sent, so those calls fail."
        remedy = "Map the name with `models` on the route, or add the model at the gateway."
        finding = replace(finding, severity="review", message=message, remedy=remedy)
    elif all(is_refused(call) and call.api != base.api for base, call in failures):
        message += " They were written for another API, so the fault may be in that translation."
        finding = replace(finding, severity="review", message=message)
    yield finding


def stored_answer_findings(compared: Compared) -> Iterator[Finding]:
    """Report a route, which may be the baseline, that hands back a stored answer in place of a new one."""
    run, route = compared.run, compared.route
    base_calls, calls = (
        [call for call in run.calls if call.route == name and not call.error] for name in (run.baseline, route)
    )
    # A mock server's fixed id shows up in other rows' answers too, and then ids prove nothing.
    ids_are_fixed = any(not call.repeat for call in _copies(base_calls))
    proven = [call for call in calls if call.headers and is_stored_answer(call.headers)]
    proven += [] if ids_are_fixed else _copies(calls)
    rows = []
    if route != run.baseline:
        base_repeats = _repeats(run, run.baseline)
        rows = [(base_repeats[row], repeats) for row, repeats in _repeats(run, route).items() if row in base_repeats]
    if stored := _weigh_repeats(proven, rows):
        severity, evidence, shown = stored
        message = (
            f"{evidence}. Stored answers are not fresh samples, and they flatter its latency, cost and steadiness."
        )
        # Here the repeats are the evidence, so they are what is counted.
        keys, repeated = {call.key for call in shown}, {call.key for call in calls if call.repeat}
        finding = finding_of("response_cached", severity, message, shown, shown)
        yield replace(finding, count=len(keys), of=len(keys | repeated))


def _repeats(run: Run, route: str) -> dict[str, list[Pair]]:
    """By row: a pair for each repeat on a route, whose `base` is the row's first call there."""
    return grouped((Pair.of(*calls) for calls in run.repeats(route)), lambda pair: pair.call.row.id)


def _weigh_repeats(
    proven: list[Call], rows: list[tuple[list[Pair], list[Pair]]]
) -> tuple[Severity, str, list[Call]] | None:
    """Weigh what repeats on the route alone, given each row's repeats on the baseline and on the route."""

    def on_route_only(
        sign: Callable[[Pair], bool], quantifier: Callable[..., bool] = any
    ) -> tuple[Severity | None, list[Call]]:
        shows = [[quantifier(_is_same(pair) and sign(pair) for pair in side) for side in row] for row in rows]
        worse = [own for (_, own), (directly, routed) in zip(rows, shows, strict=True) if routed and not directly]
        better = sum(directly and not routed for directly, routed in shows)
        severity = severity_of(len(worse), better, len(rows), tests=3)  # the signs that are tested below
        return severity, [pair.call for own in worse for pair in own if _is_same(pair)]

    proven = proven + on_route_only(_has_same_tool_ids)[1]
    word_for_word, long = on_route_only(lambda pair: len(pair.after.text) >= LONG_ANSWER_CHARS)
    at_once, instant = on_route_only(_is_instant)
    # Short answers repeat by themselves, but not on one route alone, row after row.
    never_varies, steady = on_route_only(lambda pair: bool(pair.after.text), all)
    if proven or word_for_word == at_once == "loss":
        return "loss", "The route hands back stored answers", proven + long
    if word_for_word:
        return "review", "Long answers repeat word for word on this route alone", long
    if at_once:
        return "review", "Repeated requests get the same answer at once", instant
    return ("review", "Answers that vary directly never do on this route", steady) if never_varies else None


def _is_same(repeat: Pair) -> bool:
    return _content(repeat.before) == _content(repeat.after)


def _is_instant(repeat: Pair) -> bool:
    first_s, again_s = repeat.base.total_s or 0, repeat.call.total_s
    return again_s is not None and first_s >= SHORTEST_MODEL_CALL_S and again_s < INSTANT_SHARE * first_s


def _has_same_tool_ids(repeat: Pair) -> bool:
    calls = repeat.after.tool_calls
    return calls == repeat.before.tool_calls and any(len(call.id or "") >= LONG_ID_CHARS for call in calls)


def _content(answer: Answer) -> tuple[str, list[tuple[str | None, object]]]:
    """Return what an answer says, without its ids."""
    return answer.text, [(call.name, call.arguments) for call in answer.tool_calls]


def _copies(calls: list[Call]) -> list[Call]:
    """Return the calls whose answer has the id and content of an earlier one. An id that is fixed shows nothing."""
    by_id = grouped(calls, lambda call: answer_id(call.body))
    copies = []
    for identifier, same in by_id.items():
        if identifier and len(same) > 1:
            contents = [_content(read_answer(call.body)) for call in same]
            copies += same[1:] if contents.count(contents[0]) == len(same) else []
    return copies


def model_findings(compared: Compared) -> Iterator[Finding]:
    """Report calls that another model answered, going by the body and the gateway's headers."""
    cases: dict[tuple[str, str], list[Pair]] = defaultdict(list)
    for pair in compared.pairs:
        names = (pair.base.model, served_model(pair.base.headers) or pair.before.model, pair.call.model)
        case = _model_case(*names, pair.after.model, served_model(pair.call.headers), fell_back(pair.call.headers))
        if case:
            cases[case].append(pair)
    for (kind, message), pairs in cases.items():
        severity = _MODEL_SEVERITIES.get(kind, "info")
        yield compared.from_pairs("model_changed", severity, message, pairs, compared.pairs)


@lru_cache(maxsize=1024)
def _model_case(
    base_sent: str | None, base_said: str | None, sent: str | None, said: str | None, header: str | None, fallback: bool
) -> tuple[str, str] | None:
    """Return the kind of difference between the two models and its message, or None if there is none."""
    was = base_said or base_sent
    # A gateway may write the requested name into the body, whichever model it called.
    now = header if header and (not said or said == sent or not known_model(said)) else said
    if header and was and is_other_model(was, header) and is_other_model(base_sent or was, header):
        now = header
    if not was or not now:
        kind = None
    elif same_model(now, was):
        kind = "unclear" if len({date for name in (now, was) if (date := snapshot_date(name))}) > 1 else None
    elif base_sent and same_model(now, base_sent):
        kind = None
    elif sent and same_model(now, sent) and not (base_sent and same_model(sent, base_sent)):
        kind = "asked" if is_other_model(was, now) else "alias" if now == said else "unclear"
    elif set(name_words(now)) < set(name_words(was)) and not re.search(r"\d", now):
        kind = "alias"
    else:
        kind = "other" if is_other_model(was, now) or are_siblings(was, now) else "unclear"
    kind = "fallback" if fallback and kind != "other" else kind
    was, now = (f"`{name}`" if (name := known_model(model or "")) else "an unlisted name" for model in (was, now))
    return (kind, _MODEL_MESSAGES[kind].format(was=was, now=now)) if kind else None
