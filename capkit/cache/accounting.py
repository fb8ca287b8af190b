"""Verdicts on a route's token counts: doubled, undercounted, lost in streams, or swollen by added text."""

from collections.abc import Iterator
from statistics import median

from msgspec.structs import replace

from capkit.apis.answers import read_answer
from capkit.apis.caching import TEMPLATE_TOKENS
from capkit.apis.models import same_model
from capkit.apis.usage import RECOVERABLE, stream_reports_usage
from capkit.cache.calls import Seen
from capkit.cache.replayed import Sources
from capkit.cache.verdicts import Verdict
from capkit.findings import Severity
from capkit.groups import grouped
from capkit.runs import Run

_TEMPLATE_SURPLUS = 24  # tokens that another chat template can add
_ANSWERS_READ = 100  # pairs whose text is measured against their output count
_DISTRUST = "Do not bill or budget from this route's counts until they are fixed."


def contradiction_verdicts(calls: list[Seen]) -> Iterator[Verdict]:
    """Counters that contradict one another within one response."""
    for problem, wrong in grouped(calls, lambda call: call.usage.problem).items():
        if problem:
            own = any(call.baseline and not call.baseline.usage.problem for call in wrong)
            yield Verdict(
                "usage_inconsistent",
                "loss" if own and problem not in RECOVERABLE else "review",
                f"On {{count}} of {{of}} calls {problem}. capkit corrects for it; tools that take the counts as "
                "they stand will be wrong.",
                _DISTRUST,
                wrong,
            )


def count_verdicts(calls: list[Seen], run: Run, sources: Sources) -> list[Verdict]:
    """Compare one route's counts for one model with the baseline's, and mark the calls whose input is miscounted."""
    verdicts = []
    pairs = [call for call in calls if call.baseline and call.baseline.usage.input_tokens]
    lacking = [call for call in pairs if not call.usage.input_tokens or _lacks_output(call)]
    owed = grouped(lacking, lambda call: (call.workload, call.stream)).values()
    if lost := [call for group in owed if _owes_usage(group[0], run, sources) for call in group]:
        message = "Token counts are missing or zero on {count} of {of} calls for which the baseline has them."
        verdicts.append(Verdict("usage_inconsistent", "loss", message, _DISTRUST, lost))

    comparable = [call for call in pairs if call.usage.input_tokens and _is_comparable(call)]
    modes = grouped(comparable, lambda call: call.stream)
    for group in modes.values():
        verdicts += _miscounts(group)
        verdicts += _output_verdicts(group, sources)
    counted = {stream: [call for call in group if not call.miscounted] for stream, group in modes.items()}
    streamed, whole = counted.get(True, []), counted.get(False, [])
    off = [call for call in streamed if abs(_surplus(call)) > max(3, 0.01 * _base_input(call))]
    if len(off) > max(1, len(streamed) / 2) and whole and all(abs(_surplus(call)) <= 3 for call in whole):
        # Another workload may simply be translated differently, so only the same workload is proof.
        alike = {call.workload for call in whole} & {call.workload for call in off}
        for call in off:
            call.miscounted = True
        message = "Streamed usage is not the provider's: input differs from the baseline's on {count} of {of} calls."
        verdicts.append(Verdict("usage_inconsistent", "loss" if alike else "review", message, _DISTRUST, off))
        streamed = []
    return verdicts + list(_input_verdicts(streamed + whole))


def _base_input(call: Seen) -> int:
    return (call.baseline and call.baseline.usage.input_tokens) or 0


def _surplus(call: Seen) -> int:
    return (call.usage.input_tokens or 0) - _base_input(call)


def _lacks_output(call: Seen) -> bool:
    return call.usage.output_tokens is None and bool(call.baseline and call.baseline.usage.output_tokens)


def _owes_usage(call: Seen, run: Run, sources: Sources) -> bool:
    source = sources[id(call)]
    if run.plan.recorded and source.api != source.row.api and call.route not in source.row.requests:
        return not call.stream  # what that route was sent is not known
    return not call.stream or stream_reports_usage(source.api, run.sent(source))


def _is_comparable(call: Seen) -> bool:
    """Whether both routes were given the same prompt, by one model's count, and the provider added nothing to it."""
    baseline = call.baseline
    if (
        baseline is None
        or call.usage.server_work
        or baseline.usage.server_work
        or call.prompt.size != baseline.prompt.size
    ):
        return False
    if call.rates and baseline.rates and call.rates.priced_as and baseline.rates.priced_as:
        return same_model(*(rates.priced_as.partition(" ")[2] for rates in (call.rates, baseline.rates)))
    return True


def _miscounts(group: list[Seen]) -> Iterator[Verdict]:
    """Input that is off by exactly a cached count, or by exactly itself."""

    def off_by(call: Seen, sign: int, counts: Seen | None) -> bool:
        sizes = (counts.read, counts.written, counts.read + counts.written) if counts else ()
        return any(size > TEMPLATE_TOKENS and abs(sign * _surplus(call) - size) <= 2 + size / 500 for size in sizes)

    doubled = [
        call
        for call in group
        if _surplus(call) > 0 and abs(_surplus(call) - _base_input(call)) <= _base_input(call) / 200
    ]
    twice = [call for call in group if _surplus(call) > 0 and off_by(call, 1, call)]
    short = [
        call for call in group if _surplus(call) < 0 and (off_by(call, -1, call.baseline) or off_by(call, -1, call))
    ]
    for wrong, what in (
        (twice, "The same tokens are counted twice: input exceeds the baseline's by the cached count"),
        (doubled, "The same tokens are counted twice: input is double the baseline's"),
        (short, "Billable tokens are missing from usage: input falls short of the baseline's by the cached count"),
    ):
        differing = sum(abs(_surplus(call)) > _TEMPLATE_SURPLUS and not call.miscounted for call in group)
        wrong = [call for call in wrong if not call.miscounted]
        if not wrong or len(wrong) < differing / 2:  # among many other differences, a match is a coincidence
            continue
        for call in wrong:
            call.miscounted = True
            if _surplus(call) < 0 and not call.read + call.written:  # the zeros are not the provider's
                call.usage = replace(call.usage, cache_read_tokens=None, cache_write_tokens=None)
        yield Verdict("usage_inconsistent", "loss", what + " on {count} of {of} calls.", _DISTRUST, wrong)


def _output_verdicts(group: list[Seen], sources: Sources) -> Iterator[Verdict]:
    """Answers differ in length by chance, but the tokens that a character takes do not."""
    ratios: dict[bool, list[tuple[float, Seen]]] = {True: [], False: []}
    for call in group[:: len(group) // _ANSWERS_READ + 1]:
        both = [one for one in (call, call.baseline) if one and one.usage.output_tokens is not None]
        answers = [read_answer(sources[id(one)].body or {}) for one in both]
        if len(both) < 2 or any(answer.tool_calls or len(answer.text) < 40 for answer in answers):
            continue
        mine, theirs = ((one.usage.output_tokens or 0) / len(a.text) for one, a in zip(both, answers, strict=True))
        reasoned = [bool(a.has_reasoning or one.usage.reasoning_tokens) for one, a in zip(both, answers, strict=True)]
        if theirs and reasoned[0] == reasoned[1]:
            ratios[reasoned[0]].append((mine / theirs, call))
    for thought, found in ratios.items():
        for odd, what in (
            ([call for ratio, call in found if ratio >= 1.8], "more output tokens"),
            ([call for ratio, call in found if ratio <= 0.55], "fewer output tokens"),
        ):
            if len(odd) >= (8 if thought else 3) and len(odd) >= 0.85 * len(found):
                yield Verdict(
                    "usage_inconsistent",
                    "review" if thought else "loss",
                    f"For the same amount of text it counts far {what} than the baseline, on {{count}} calls checked.",
                    _DISTRUST,
                    odd,
                    f" The typical ratio is {median(ratio for ratio, _ in found):.1f}."
                    + (" It may instead reason at another level." if thought else ""),
                )


def _input_verdicts(calls: list[Seen]) -> Iterator[Verdict]:
    """A constant surplus is added text. One that grows in step with the prompt is another tokenizer."""
    more = [call for call in calls if _surplus(call) >= _TEMPLATE_SURPLUS]
    if more and len(more) >= min(2, len(calls)) and (added := _constant_part(more, calls)) >= _TEMPLATE_SURPLUS:
        everywhere = len(more) >= 0.8 * len(calls) and len({call.id for call in more}) > 1
        severity: Severity = "loss" if everywhere else "review"
        yield Verdict(
            "prompt_inflated",
            severity,
            f"It bills about {added:,.0f} more input tokens than the baseline for the same request, on {{count}} of "
            f"{{of}} calls: it {'adds' if everywhere else 'may add'} prompt text that you pay for.",
            "Switch off the route's own system prompts, guardrail text or added tools.",
            more,
        )
    less = [call for call in calls if -_surplus(call) > max(4 * _TEMPLATE_SURPLUS, 0.3 * _base_input(call))]
    for call in less:
        call.miscounted = True  # dropped content is no saving
    if less:
        yield Verdict(
            "usage_inconsistent",
            "review",
            "It counts far less input than the baseline on {count} of {of} calls: either part of the request never "
            "reached the model, or the count is an estimate.",
            "Run the probe notebook to see what reaches the provider.",
            less,
        )


def _constant_part(more: list[Seen], calls: list[Seen]) -> float:
    """The surplus that an empty request would still have, from a line through the shortest and the longest."""
    # Where only long prompts pass the threshold, the short ones show whether the surplus shrinks with them.
    shortest = min(map(_base_input, more))
    ordered = sorted(
        [call for call in calls if _base_input(call) < shortest and _surplus(call) > 3] + more, key=_base_input
    )
    ends = (ordered[: len(ordered) // 4 + 1], ordered[-(len(ordered) // 4 + 1) :])
    (small, small_surplus), (large, large_surplus) = (
        (median(map(_base_input, e)), median(map(_surplus, e))) for e in ends
    )
    if large == small:
        return small_surplus
    constant = small_surplus - small * (large_surplus - small_surplus) / (large - small)
    return min(constant, small_surplus) if constant >= small_surplus / 2 else 0.0
