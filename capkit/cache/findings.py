"""Put a fitted behaviour into words. The behaviour that wins is the finding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.apis.prompt import PLACES
from capkit.apis.usage import PROBLEMS, RECOVERABLE, TEMPLATE_TOKENS
from capkit.cache.evidence import Checked
from capkit.cache.judge import Judged, JudgedGroup
from capkit.cache.model import Behaviour, Unstable
from capkit.findings import CODES, MAX_EXAMPLES, Finding, Severity
from capkit.groups import grouped
from capkit.logs.names import shown_model
from capkit.text import listed
from capkit.trace import Array

if TYPE_CHECKING:
    import pandas as pd

FOLLOW_UP = "capkit's follow-ups"  # their workload

_UNSTABLE: dict[Unstable, str] = {
    "start": "something at the very start of the prompt changes from call to call",
    "tools": "the tools change from call to call, perhaps in their order",
    "system": "something ahead of the system prompt changes from call to call",
    "messages": "something between the system prompt and the messages changes from call to call",
    "later system": "later system messages are moved ahead of the history",
    "attribution": "the `x-anthropic-billing-header` block is no longer first and separate, so the provider keys on it",
    "last block": "only a request that is repeated byte for byte finds its entry",
}
_OPENINGS = {
    "cache_not_delivered": "The cache was not delivered: nothing was written or read.",
    "cache_never_read": "The cache was written and never read, which costs more than not caching at all.",
    "cache_partial": "Less was cached than {against}.",
    "cache_ttl_downgraded": "Entries expire sooner than {against}.",
    "cache_markers_changed": "More is cached, or for longer, than {against}.",
}
_PIN = "Pin each conversation or prefix to one upstream, and keep the order of tools and keys stable."
_NO_CONTROL = " Too little here shows that the route, and not the provider or the model, is the cause."


class Verdict(NamedTuple):
    """What is wrong with some calls of one route and model."""

    code: str
    severity: Severity
    message: str
    groups: Sequence[int]  # those that it harms
    calls: Array  # those that show it
    remedy: str | None = None


def describe(behaviour: Behaviour, usual: Behaviour) -> list[str]:
    """How a behaviour departs from the usual one, in clauses."""
    clauses = []
    for treatment, what in (
        ("dropped", "are dropped"),
        ("short", "get the shorter lifetime"),
        ("long", "get the longer one"),
    ):
        treatments = zip(PLACES, behaviour.markers, usual.markers, strict=True)
        if places := [place for place, own, other in treatments if own == treatment != other]:
            clauses.append(f"markers {'' if len(places) == len(PLACES) else f'on {listed(places)} '}{what}")
    clauses += [f"the route marks the {place} itself" for place in behaviour.added if place not in usual.added]
    clauses += [f"it does not mark the {place} as the baseline does" for place in {*usual.added} - {*behaviour.added}]
    departures = {
        "moved": "the markers give way to one at the end of the request",
        "unstable": behaviour.unstable and _UNSTABLE[behaviour.unstable],
        "ttl_s": behaviour.ttl_s and f"an idle entry lasts about {behaviour.ttl_s / 60:g} minutes",
        "caches": f"calls are scattered over about {behaviour.caches:g} separate caches",
        "read_share": f"{1 - behaviour.read_share:.0%} of the reads are missed for no cause that fits",
        "stored_share": f"{1 - behaviour.stored_share:.0%} of the prefix goes uncached for no cause that fits",
        "added_tokens": f"{behaviour.added_tokens:,.0f} tokens are added",
        "token_factor": f"input counts are {behaviour.token_factor:.2f} times the baseline's",
        "price_factor": f"charges are {behaviour.price_factor:.3g} times the prices",
    }
    differs = [
        name
        for name in departures
        if getattr(behaviour, name) not in (getattr(usual, name), getattr(Behaviour(), name))
    ]
    return clauses + [str(departures[name]) for name in differs]


def behaviours_frame(
    judged: Iterable[Judged], billed_as: Callable[[JudgedGroup, Behaviour], Behaviour] = lambda _, caching: caching
) -> "pd.DataFrame":
    """One row for each route, workload, model and way of streaming, with what the route does to its calls in words."""
    import pandas as pd  # `capkit audit` does without it

    lines = []
    for one in (one for each in judged for one in each.each_group() if one.group.workload != FOLLOW_UP):
        calls, asks = one.mask & one.judged.counted, one.judged.evidence.asked.stored > 0
        clauses = describe(
            billed_as(one, one.fit.behaviour if asks[calls].any() or one.fit.behaviour.added else Behaviour()),
            Behaviour(),
        )
        if one.at in one.judged.unknown:
            clauses = ["its caching is unknown"]
        words = "; ".join(clauses) or ("caches as asked" if asks[calls].any() else "nothing to cache")
        group = (one.judged.route, one.group.workload, shown_model(one.group.model), one.group.stream)
        lines.append((*group, int(calls.sum()), int(asks[calls].sum()), words))
    columns = ["route", "workload", "model", "stream", "calls", "cacheable", "behaviour"]
    return pd.DataFrame(lines, columns=columns).sort_values(
        ["workload", "model", "stream"], kind="stable", ignore_index=True
    )


def verdicts(judged: Judged, has_control: bool) -> list[Verdict]:
    """Everything that one route's counters show. `has_control`: other calls show that the provider does cache."""
    departures = [verdict for at in range(len(judged.groups)) for verdict in _departures(judged, at, has_control)]
    return [*departures, *_unknowns(judged), *_contradictions(judged), *_mispricing(judged)]


def _departures(judged: Judged, group: int, has_control: bool) -> Iterator[Verdict]:
    """How one group's behaviour departs from the baseline's, or where it does not, from what was asked."""
    fit, baseline, evidence = judged.fits[group], judged.baseline, judged.evidence
    severity, against, doubt = fit.severity, "on the baseline", ""
    if baseline and severity:
        usual = baseline.behaviours
    elif baseline and Behaviour() in fit.rivals:  # its own calls show nothing of the baseline's fault
        return
    else:
        usual = [Behaviour(ttl_s=one.ttl_s) for one in judged.behaviours]  # a best-effort lifetime is nobody's fault
        severity, against = (baseline.fits[group].severity if baseline else severity), "its requests ask for"
        if severity == "loss" and not has_control:
            severity, doubt = "review", _NO_CONTROL
    if severity is None or group in judged.unknown:
        return
    # A departure that is only for review is the fit's first rival; the costs still use the baseline's behaviour.
    own = [one.rivals[0] if baseline and one.severity == "review" else one.behaviour for one in judged.fits]
    calls, steps = judged.calls_of([group]), [other.steps_to(one) for other, one in zip(usual, own, strict=True)]
    expected, delivered, final = (evidence.check(one) for one in (usual, [s["cache delivery"] for s in steps], own))

    def verdict(code: str, showing: Array, one: Behaviour, other: Behaviour, **more: Any) -> Verdict:
        cause = f" The counters fit this: {'; '.join(clauses)}." if (clauses := describe(one, other)) else ""
        message = _OPENINGS[code].format(against=against) + cause + doubt
        return Verdict(code, severity, message, [group], showing)._replace(**more)

    delivery, other = steps[group]["cache delivery"], usual[group]
    by_chance = delivery.caches > other.caches or delivery.read_share < other.read_share
    by_chance |= delivery.stored_share < other.stored_share
    lost = calls & (
        (delivered.read < expected.read) | (delivered.stored < expected.stored) | _cut_off(delivered, expected)
    )
    if lost.any() or (by_chance and (calls & (expected.stored > 0)).any()):
        code = _delivery_code(judged, calls, delivery, delivered)
        showing = calls & ((expected.short | expected.stores_less) if code == "cache_partial" else expected.stored > 0)
        yield verdict(code, showing, delivery, other, remedy=_PIN if delivery.caches > other.caches else None)
    if (sooner := calls & (_lifetime_s(final) < _lifetime_s(delivered))).any():
        yield verdict("cache_ttl_downgraded", sooner, own[group], delivery)
    more = (delivered.stored > expected.stored) | (delivered.read > expected.read)
    gained = calls & (more | (_lifetime_s(final) > _lifetime_s(delivered)))
    if gained.any() and not lost.any() and baseline and fit.severity and not baseline.fits[group].severity:
        yield verdict("cache_markers_changed", gained, own[group], other, severity="info")


def _cut_off(delivered: Checked, expected: Checked) -> Array:
    """Calls that store a prefix which others could have read, had the route left it stable or marked."""
    play = delivered.play
    return (play.variant > 0) & (play.longest() > play.stable) & (expected.play.variant == 0)


def _lifetime_s(checked: Checked) -> Array:
    """The lifetimes of each call's breakpoints, added up."""
    play = checked.play
    return np.bincount(play.call, play.ttl_s * play.stores, len(checked.read))


def _delivery_code(judged: Judged, calls: Array, behaviour: Behaviour, delivered: Checked) -> str:
    counters = judged.evidence.trace.calls[calls]
    if not (counters["cache_read_tokens"] + np.nan_to_num(counters["cache_write_tokens"])).any():
        return "cache_not_delivered" if judged.evidence.asked.stored[calls].any() else "cache_partial"
    # Scattered calls are read now and then, even if none of these was.
    reads = (delivered.read[calls & judged.counted].any() and behaviour.read_share) or behaviour.caches > 1
    return (
        "cache_partial" if reads or not (counters["cache_write_tokens"] > TEMPLATE_TOKENS).any() else "cache_never_read"
    )


def _unknowns(judged: Judged) -> Iterator[Verdict]:
    asked = judged.evidence.asked
    for group, why in judged.unknown.items():
        calls = judged.calls_of([group]) & (asked.stored > 0)
        yield Verdict("cache_unreported", "review", f"{why}, so delivery is unknown.", [group], calls)
    if groups := [at for at, fit in enumerate(judged.fits) if fit.unverified and at not in judged.unknown]:
        message = (
            "The longer cache lifetime was asked for, and it is unverified: no write came back with its lifetime, so "
            "a downgrade would look the same."
        )
        calls = judged.calls_of(groups) & (asked.play.longest(asked.play.long) > 0)
        yield Verdict("cache_ttl_unverified", "review", message, groups, calls)


def _contradictions(judged: Judged) -> Iterator[Verdict]:
    """Counters that contradict one another within one response."""
    calls = judged.evidence.trace.calls
    for problem in np.unique(calls["problem"][calls["problem"] >= 0]).tolist():
        wrong, own = calls["problem"] == problem, False
        if judged.baseline and judged.twin is not None:
            twins = judged.twin[wrong & (judged.twin >= 0)]
            own = bool((judged.baseline.evidence.trace.calls["problem"][twins] < 0).any())
        message = (
            f"In its usage, {PROBLEMS[problem]}. capkit corrects for it; tools that take the counts as they stand "
            "will be wrong."
        )
        severity: Severity = "loss" if own and PROBLEMS[problem] not in RECOVERABLE else "review"
        yield Verdict("usage_inconsistent", severity, message, np.unique(calls["group"][wrong]).tolist(), wrong)


def _mispricing(judged: Judged) -> Iterator[Verdict]:
    wrong, ratio, flat, mix_up = judged.charges
    groups = np.unique(judged.evidence.trace.calls["group"][wrong]).tolist()
    amount = f"Their charges come to {ratio:.2f} times capkit's figure."
    if flat:
        message = f"It charges a flat {abs(ratio - 1):.1%} {'more' if ratio > 1 else 'less'} than the prices used here."
        yield Verdict(
            "price_differs", "review" if ratio > 1 else "info", f"{message} The costs include that.", groups, wrong
        )
    elif mix_up:
        message = f"Charges do not fit the token counts: the route prices {mix_up.words}. {amount}"
        yield Verdict("cost_mispriced", "loss" if ratio > 1 else "review", message, groups, wrong)
    elif groups:
        message = f"Reported costs disagree with usage times the prices used here. {amount}"
        remedy = "Compare the gateway's rates for this model with the price table; either may be out of date."
        yield Verdict("cost_mispriced", "review", message, groups, wrong, remedy)


def to_findings(judged: Judged, verdicts: Iterable[Verdict], *, name_model: bool) -> list[Finding]:
    """One finding for the verdicts that read alike."""
    findings = []
    trace, asks = judged.evidence.trace, judged.evidence.asked.stored > 0
    for (code, severity, message), alike in grouped(verdicts, lambda verdict: verdict[:3]).items():
        harmed = [trace.groups[at] for verdict in alike for at in verdict.groups]
        if not (harmed := [group for group in harmed if group.workload != FOLLOW_UP]):
            continue
        calls = np.any([verdict.calls for verdict in alike], axis=0)
        among = asks | calls if code.startswith("cache") else np.ones_like(calls)
        if (calls & judged.counted).sum() > 1 or not (calls & ~judged.counted).any():
            calls, among = calls & judged.counted, among & judged.counted
        workloads, modes = {group.workload for group in harmed}, {group.stream for group in harmed}
        # Streaming is named as the cause only where the same workloads also ran the other way.
        other_way = trace.per_call(group.stream not in modes and group.workload in workloads for group in trace.groups)
        stream = modes.pop() if (among & other_way).any() else None
        among &= trace.per_call(stream in (None, group.stream) for group in trace.groups)
        rows = tuple(dict.fromkeys(judged.ids[calls & judged.counted].tolist()))
        finding = Finding(code, judged.route, severity, message, int(calls.sum()), int(among.sum()), rows=rows)
        findings.append(
            replace(
                finding,
                message=f"{shown_model(harmed[0].model)}: {message}" if name_model else message,
                remedy=alike[0].remedy or CODES[code].remedy,
                examples=rows[:MAX_EXAMPLES],
                workloads=tuple(sorted(workloads)),
                stream=stream,
            )
        )
    return findings
