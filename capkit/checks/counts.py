"""A route's token counts against the baseline's: doubled, short, lost in streams, or inflated by added text."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from capkit.apis.answers import read_answer
from capkit.apis.models import same_model
from capkit.apis.requests import stream_reports_usage
from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.calls import Call
from capkit.chance import severity_of
from capkit.checks.answers import reasoned
from capkit.findings import Finding, Severity, finding_of
from capkit.prices.rates import Amount
from capkit.runs import Run
from capkit.trace import Array

ADDED_TOKENS = 24  # fewer than this can be another chat template; more is text that the route adds
SAME_TOKENS = 3  # two counts of one prompt differ by this much through the routes' tags
MATCH_SHARE = 0.005  # a surplus this close to another count is that count, give or take a provider's rounding
DROPPED_SHARE = 0.3  # no other template or tokenizer makes a prompt this much shorter
OUTPUT_FACTOR = 1.8  # just under double: two texts in one language differ by far less in tokens a character
SHORTEST_ANSWER_CHARS = 40  # in a shorter one, the tokens that end it outweigh the text
COINCIDENCE_SHARE = 0.5  # of the counts that differ: fewer can match one kind of miscount by coincidence
ESTIMATED_SHARE = 0.5  # of the streams: an estimate is off in nearly all, where other causes touch a few
FEWEST_ESTIMATED = 2  # streams; one that differs is no pattern
IN_PREFIX_SHARE = 0.5  # of the added tokens: they lie all ahead of the marker or all behind, so the nearer case holds
_ANSWERS_READ = 100  # pairs whose text is measured against their output count

_MISCOUNTS: dict[str, tuple[Severity, str]] = {
    "missing": ("loss", "Token counts are missing or zero, although the baseline has them."),
    "twice": ("loss", "The same tokens are counted twice: input exceeds the baseline's by the cached count."),
    "doubled": ("loss", "The same tokens are counted twice: input is double the baseline's."),
    "short": ("loss", "Billable tokens are missing from usage: input is short of the baseline's by the cached count."),
    "estimated": ("loss", "Streamed usage is not the provider's: input differs from the baseline's only in streams."),
    "less": (
        "review",
        "It counts far less input than the baseline: either part of the request never reached the model, or the count "
        "is an estimate. The probe notebook shows what reaches the provider.",
    ),
}


class AddedInput(NamedTuple):
    """How a route's input counts follow from the baseline's."""

    factor: float = 1.0  # another tokenizer
    tokens: float = 0.0  # added text
    in_front: bool = False  # that text is cached with the prefix


class Counts(NamedTuple):
    """What a run's pairs show of its token counts."""

    miscounts: dict[int, tuple[str, int]]  # by a call's place in the run: how its input is wrong, and the baseline's
    added: dict[tuple[str, str, str], AddedInput]  # by route, model and workload
    findings: list[Finding]


def check_counts(run: Run, pairs: pd.DataFrame) -> Counts:
    """Compare each route's counts with the baseline's, model by model."""
    numbers = [name for name in pairs if str(name).endswith("_tokens")]
    pairs = pairs[pairs["error"].isna() & pairs["base_error"].isna()].astype(dict.fromkeys(numbers, float))
    pairs = pairs[pairs["base_input_tokens"] > 0]
    counts = Counts({}, {}, [])
    for (route, model), own in pairs.groupby(["route", "model"], sort=False):
        calls = [run.calls[at] for at in own.index]
        base_calls = [run.calls[at] for at in own["base_call"]]
        alike = np.array([_same_prompt(call, base) for call, base in zip(calls, base_calls, strict=True)])
        comparable = alike & _same_model(run, calls[0], base_calls[0])
        kinds = miscounts(own, comparable, _lacks_requested_usage(run, own, calls))
        for at, kind, base in zip(own.index, kinds, base_calls, strict=True):
            if kind:
                counts.miscounts[at] = (kind, base.usage.input_tokens or 0)
        for kind, (severity, message) in _MISCOUNTS.items():
            if wrong := [call for call, its in zip(calls, kinds, strict=True) if its == kind]:
                counts.findings.append(finding_of("usage_inconsistent", severity, message, wrong, calls))
        read = np.flatnonzero(comparable)[:: comparable.sum() // _ANSWERS_READ + 1]
        counts.findings.extend(_output_findings([(calls[at], base_calls[at]) for at in read]))

        counted = alike & (kinds == "") & (own["input_tokens"] > 0).to_numpy()
        added = added_input(own[counted])
        counts.added.update({(str(route), str(model), workload): one for workload, one in added.items()})
        inflated = {workload for workload, one in added.items() if one.tokens >= ADDED_TOKENS}
        if more := [call for call, fits in zip(calls, counted & comparable, strict=True) if fits]:
            counts.findings.extend(_inflation(more, inflated, added))
    return counts


def _same_prompt(call: Call, base: Call) -> bool:
    """Whether both routes were given one prompt, and the provider added nothing to it."""
    if call.usage.server_work or base.usage.server_work:
        return False
    sizes = {one.row.parsed(one.route).prefixes.sizes[-1] for one in (call, base)} if call.row.requests else {0}
    return len(sizes) == 1


def _same_model(run: Run, call: Call, base: Call) -> bool:
    """Whether one tokenizer counted both, as far as the price list knows the models."""
    names = [rates.priced_as.partition(" ")[2] for one in (call, base) if (rates := run.rates(one)) and rates.priced_as]
    return len(names) < 2 or same_model(*names)


def _lacks_requested_usage(run: Run, pairs: pd.DataFrame, calls: list[Call]) -> Array:
    """Which calls came without counts that they had asked for. One request of each workload is read back."""
    lacking = ~(pairs["input_tokens"] > 0) | (pairs["output_tokens"].isna() & (pairs["base_output_tokens"] > 0))
    missing, asked = lacking.to_numpy(copy=True), dict[str, bool]()
    for at in np.flatnonzero(lacking & pairs["stream"]):
        call = calls[at]
        if call.row.workload not in asked:
            unknown = run.plan.recorded and call.api != call.row.api and call.route not in call.row.requests
            asked[call.row.workload] = not unknown and stream_reports_usage(call.api, run.sent(call))
        missing[at] = asked[call.row.workload]
    return missing


def miscounts(pairs: pd.DataFrame, comparable: Array, missing: Array) -> Array:
    """For each pair of one route and model, the way in which its input count is wrong; "" if it is not."""
    base, stream = pairs["base_input_tokens"].to_numpy(), pairs["stream"].to_numpy()
    surplus = np.where(comparable & (pairs["input_tokens"] > 0), pairs["input_tokens"] - base, np.nan)

    def cached_count(amount: Array, side: str) -> Array:
        read, written = (pairs[f"{side}cache_{kind}_tokens"].fillna(0).to_numpy() for kind in ("read", "write"))
        sizes = np.stack([read, written, read + written])
        return ((sizes > TEMPLATE_TOKENS) & (np.abs(amount - sizes) <= SAME_TOKENS + MATCH_SHARE * sizes)).any(axis=0)

    kinds = np.where(missing, "missing", "").astype(object)
    matches = {
        "twice": cached_count(surplus, ""),
        "doubled": np.abs(surplus - base) <= MATCH_SHARE * base,
        "short": cached_count(-surplus, "") | cached_count(-surplus, "base_"),
    }
    for kind, match in matches.items():
        for mode in (stream, ~stream):
            unexplained = mode & (kinds == "")
            if (match & unexplained).sum() >= COINCIDENCE_SHARE * (
                unexplained & (np.abs(surplus) >= ADDED_TOKENS)
            ).sum():
                kinds[match & unexplained] = kind

    counted = (kinds == "") & ~np.isnan(surplus)
    differs = counted & (np.abs(surplus) > SAME_TOKENS)
    # Another workload may simply be translated differently, so only the same workload is a control.
    controlled = counted & stream & pairs["workload"].isin(pairs["workload"][counted & ~stream]).to_numpy()
    differing = (differs & controlled).sum()
    if (
        not (differs & ~stream).any()
        and differing >= FEWEST_ESTIMATED
        and differing > ESTIMATED_SHARE * controlled.sum()
    ):
        kinds[differs & stream] = "estimated"
    kinds[(kinds == "") & is_far_less(base + surplus, base)] = "less"
    return kinds


def is_far_less(tokens: Amount, base_tokens: Amount) -> Amount:
    """Whether an input count is too far below the baseline's for another template or tokenizer to explain it."""
    return base_tokens - tokens > np.maximum(TEMPLATE_TOKENS + ADDED_TOKENS, DROPPED_SHARE * base_tokens)


def added_input(pairs: pd.DataFrame) -> dict[str, AddedInput]:
    """By workload. A constant surplus is added text, and one that grows with the prompt is another tokenizer."""
    base = pairs["base_input_tokens"].to_numpy()
    surplus = pairs["input_tokens"].to_numpy() - base
    if not (np.abs(surplus) > SAME_TOKENS).any():
        return {}
    fitted = np.polyfit(base, surplus, 1)[0] if np.ptp(base) > base.min() else 0  # only sizes far apart show both
    slopes = (0.0, float(np.median(surplus / base)), float(fitted))
    slope = min(slopes, key=lambda slope: round(np.abs((rest := surplus - slope * base) - np.median(rest)).mean()))

    cached, base_cached = (
        pairs[f"{s}cache_read_tokens"] + pairs[f"{s}cache_write_tokens"].fillna(0) for s in ("", "base_")
    )
    lines = pd.DataFrame({"all": surplus - slope * base, "cached": cached - base_cached * (1 + slope)})
    lines.loc[~((cached > 0) & (base_cached > 0)), "cached"] = np.nan
    return {
        str(workload): AddedInput(
            1 + slope, tokens if tokens > SAME_TOKENS else 0.0, not in_prefix < IN_PREFIX_SHARE * tokens
        )
        for workload, tokens, in_prefix in lines.groupby(pairs["workload"]).median().itertuples()
    }


def _inflation(calls: list[Call], workloads: set[str], added: dict[str, AddedInput]) -> Iterator[Finding]:
    if more := [call for call in calls if call.row.workload in workloads]:
        # What only some workloads get may be how their tools or files are translated.
        everywhere = len(more) == len(calls) and len({call.row.id for call in more}) > 1
        message = (
            f"It bills about {median(added[name].tokens for name in workloads):,.0f} more input tokens than the "
            f"baseline for the same request: it {'adds' if everywhere else 'may add'} prompt text that you pay for."
        )
        yield finding_of("prompt_inflated", "loss" if everywhere else "review", message, more, calls)


def _output_findings(pairs: list[tuple[Call, Call]]) -> Iterator[Finding]:
    """Answers differ in length by chance, but the tokens that a character takes do not."""
    ratios: dict[bool, list[tuple[float, Call]]] = {True: [], False: []}
    for pair in pairs:
        answers = [read_answer(one.body) for one in pair]
        if any(answer.tool_calls or len(answer.text) < SHORTEST_ANSWER_CHARS for answer in answers):
            continue
        tokens, base_tokens = (one.usage.output_tokens for one in pair)
        reasoning = set(map(reasoned, answers, pair))
        if tokens is not None and base_tokens and len(reasoning) == 1:
            ratio = (tokens / len(answers[0].text)) / (base_tokens / len(answers[1].text))
            ratios[reasoning.pop()].append((ratio, pair[0]))
    for reasoned_too, measured in ratios.items():
        more = [call for ratio, call in measured if ratio >= OUTPUT_FACTOR]
        fewer = [call for ratio, call in measured if ratio <= 1 / OUTPUT_FACTOR]
        odd, opposite, what = (more, fewer, "more") if len(more) > len(fewer) else (fewer, more, "fewer")
        if severity_of(len(odd), len(opposite), len(measured), tests=1 + reasoned_too) == "loss":
            message = (
                f"For the same amount of text it counts far {what} output tokens than the baseline: typically "
                f"{median(ratio for ratio, _ in measured):.1f} times as many."
            ) + " It may instead reason at another level." * reasoned_too
            severity: Severity = "review" if reasoned_too else "loss"
            yield finding_of("usage_inconsistent", severity, message, odd, [call for _, call in measured])
