"""Fit the behaviour of every route in a replay."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.models import Model, model_facts
from capkit.apis.prompt import PLACES, Request
from capkit.cache.evidence import Evidence
from capkit.cache.findings import FOLLOW_UP, Verdict, to_findings, verdicts
from capkit.cache.judge import Judged, JudgedGroup, judge
from capkit.cache.model import Behaviour
from capkit.cache.tokens import count_tokens, rule_for, rule_from
from capkit.calls import Call
from capkit.checks.counts import AddedInput, Counts, check_counts
from capkit.config.sections import Traffic
from capkit.findings import Finding
from capkit.groups import grouped
from capkit.logs.names import shown_model
from capkit.runs import Run
from capkit.trace import Array, Trace, most, trace_replay

UNTESTED = "capkit could not carry the cache markers into this route's API"
_UNTAGGED = (
    "These rows carry reasoning that the model binds to the prompt, so they went untagged, and this route may have "
    "read what the baseline wrote. Its caching of them is unverified."
)

Key = tuple[str, str]  # a route, and the model that the rows name


class Fitted(Struct, frozen=True):
    """How each route of a run behaves."""

    run: Run
    judged: dict[Key, Judged]
    rules: dict[Key, Model]
    sent_as: dict[Key, str]  # the model's name on that route
    counts: Counts
    tokens: Array  # in each prefix of `run.trace`
    findings: list[tuple[Finding, str | None]]  # not yet priced, each with the model that it is about

    def __repr__(self) -> str:
        return f"<Behaviours of {len(self.run.routes)} routes>"

    def billed_as(self, one: JudgedGroup, caching: Behaviour) -> Behaviour:
        """A group's way of caching, with what its route does to input counts and prices."""
        judged, group = one.judged, one.group
        added = self.counts.added.get((judged.route, shown_model(group.model), group.workload), AddedInput())
        return replace(
            caching,
            added_tokens=added.tokens,
            adds_in_front=added.in_front,
            token_factor=added.factor,
            price_factor=judged.charges.ratio if judged.charges.flat else 1.0,
        )


def fit_behaviours(run: Run, pairs: pd.DataFrame, traffic: Traffic) -> Fitted:
    """Play the calls that were sent under each candidate behaviour, and keep the simplest that gives their counters."""
    counts = check_counts(run, pairs)
    calls, trace, trusted = _answered(run, counts)
    models = [trace.groups[at].model for at in trace.calls["group"].tolist()]
    baseline_first = sorted(range(len(calls)), key=lambda at: calls[at].route != run.baseline)
    members = grouped(baseline_first, lambda at: (calls[at].route, models[at]))
    rules = _rules(run.baseline, calls, trace, members)
    parts = {}
    for (route, model), chosen in members.items():
        own = replace(trace, calls=trace.calls[chosen])
        own = own.of_groups([at for at, group in enumerate(trace.groups) if group.model == model])
        parts[route, model] = replace(own, rules=[rule_for(one, rules[route, model], traffic) for one in own.groups])
    tokens = count_tokens(list(parts.values()), run.trace)

    judged: dict[Key, Judged] = {}
    calls_of = {key: [calls[at] for at in chosen] for key, chosen in members.items()}
    for (route, model), own_calls in calls_of.items():
        twins = {(call.row.id, call.repeat): at for at, call in enumerate(calls_of.get((run.baseline, model), ()))}
        judged[route, model] = one = judge(
            route,
            _evidence(replace(parts[route, model], tokens=tokens), own_calls),
            ids=np.array([call.row.id for call in own_calls], object),
            counted=np.array([not call.repeat and call.row.workload != FOLLOW_UP for call in own_calls]),
            rates=[run.rates(own_calls[0])] * len(parts[route, model].groups),
            trusted=trusted[members[route, model]],
            baseline=judged.get((run.baseline, model)),
            twin=np.array([twins.get((call.row.id, call.repeat), -1) for call in own_calls]),
        )
        one.unknown.update(dict.fromkeys(_unmarked(run, one, own_calls, translated=True), UNTESTED))

    findings: list[tuple[Finding, str | None]] = [(finding, None) for finding in counts.findings]
    for (route, model), one in judged.items():
        # A route that caches as asked shows that another's failure is not the provider's.
        others = (fit for (_, its_model), other in judged.items() if its_model == model for fit in other.fits)
        has_control = any(fit.severity and fit.behaviour == Behaviour() for fit in others)
        of_route = _without_own_faults(run, one, calls_of[route, model], verdicts(one, has_control))
        findings += [(finding, model) for finding in to_findings(one, of_route, name_model=len(set(models)) > 1)]
    sent_as = {key: own_calls[0].model or "" for key, own_calls in calls_of.items()}
    return Fitted(run, judged, rules, sent_as, counts, tokens, findings)


def prefixes_frame(fitted: Fitted) -> pd.DataFrame:
    """One row for each call and each prefix that its request asks the provider to cache."""
    frames = []
    for judged in fitted.judged.values():
        play, calls = judged.evidence.asked.play, judged.evidence.trace.calls
        kept = play.stores & judged.counted[play.call]
        call, prefix = play.call[kept], play.prefix[kept]
        marked = calls["markers"][call] == prefix[:, None]
        segment = (prefix > calls["tools"][call]).astype(int) + (prefix > calls["head"][call])
        place = np.where(marked.any(axis=1), calls["places"][call, marked.argmax(axis=1)], segment)
        columns = {
            "row": judged.ids[call],
            "route": judged.route,
            "prefix": prefix,
            "place": np.take(PLACES, place),
            "tokens": play.tokens(prefix, call),
            "marker": marked.any(axis=1),
            "ttl_s": play.ttl_s[kept],
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _answered(run: Run, counts: Counts) -> tuple[list[Call], Trace, Array]:
    """The calls that reached a model, in order of time; their trace, with miscounts put right; and which had none."""
    stages = (run, *run.follow_ups)
    # A response cache answers a repeat with a copy of the first call's usage.
    copies = {
        again.key
        for route in run.routes
        for first, again in run.repeats(route)
        if again.usage.input_tokens == 0 or (again.body == first.body and not again.usage.cache_read_tokens)
    }
    calls = [call for stage in stages for call in stage.calls if not (call.error or call.key in copies)]
    calls.sort(key=lambda call: call.started_s or 0)
    corrected = {run.calls[at].key: _corrected(run.calls[at], *how) for at, how in counts.miscounts.items()}
    place = {row.id: at for at, row in enumerate(row for stage in stages for row in stage.rows)}
    rows = [place[call.row.id] for call in calls]
    trace = trace_replay(run.trace, [corrected.get(call.key, call) for call in calls], rows)
    return calls, trace, np.array([call.key not in corrected for call in calls], bool)


def _corrected(call: Call, miscount: str, input_tokens: int) -> Call:
    """A miscounted call with the baseline's input, and cache counters that are the provider's or else unknown."""
    names = ("cache_read_tokens", "cache_write_tokens", "long_write_tokens")
    cached = {name: getattr(call.usage, name) for name in names}
    if miscount == "doubled":
        cached = {name: count and count // 2 for name, count in cached.items()}
    elif miscount != "twice" and not any(cached.values()):
        cached = dict.fromkeys(names)
    return replace(call, usage=replace(call.usage, input_tokens=input_tokens, **cached))


def _rules(baseline: str, calls: list[Call], trace: Trace, members: dict[Key, list[int]]) -> dict[Key, Model]:
    """Each route's rule for each model. An alias says nothing of the model behind it, but the answer may."""
    rules: dict[Key, Model] = {}
    documented: dict[str, Model] = {}
    for (route, model), chosen in members.items():
        first = calls[chosen[0]]
        names = [first.model] if (baseline, model) in rules else [first.model, model, first.answered_by]
        known = next((name for name in names if model_facts(name).caches), None)
        if (baseline, model) in rules and model_facts(known) in (Model(), documented[model]):
            rules[route, model] = rules[baseline, model]
        else:
            everywhere = [at for (_, its_model), others in members.items() if its_model == model for at in others]
            rules[route, model] = rule_from(known, trace.calls[chosen if known else everywhere])
            documented.setdefault(model, model_facts(known))
    return rules


def _evidence(trace: Trace, calls: list[Call]) -> Evidence:
    records = trace.calls
    surplus = np.nan_to_num(records["input_tokens"] - trace.tokens[records["end"]]) * (records["server_work"] == 0)
    # Without a tag a route shares the provider's cache, and after a resume that cache may be cold.
    tagged, resume = np.array([(call.tagged, call.resume) for call in calls], int).T
    return Evidence(trace, 2 * resume + tagged, np.nan_to_num(records["ttft_s"]), surplus, exposed=tagged == 0)


def _unmarked(run: Run, judged: Judged, calls: list[Call], *, translated: bool) -> Iterator[int]:
    """The groups whose markers were not sent, because capkit's translation or else the row's own body lacks them."""
    for one in judged.each_group():
        marked = np.flatnonzero(one.mask & judged.counted & judged.evidence.trace.calls["markers"].any(axis=1))
        if one.rule.automatic or not len(marked):
            continue
        call = calls[marked[0]]
        has_own = call.route in call.row.requests
        differs = (not has_own and call.api != call.row.api and not run.plan.recorded) if translated else has_own
        if differs and not Request(call.api, run.sent(call)).prefixes.marked:
            yield one.at


def _without_own_faults(run: Run, judged: Judged, calls: list[Call], of_route: list[Verdict]) -> Iterator[Verdict]:
    """A route's verdicts, downgraded where capkit's translation or the sample itself caused them."""
    own_bodies = set(_unmarked(run, judged, calls, translated=False))
    for verdict in of_route:
        if verdict.code == "cache_unreported" and judged.unknown[verdict.groups[0]] == UNTESTED:
            remedy = "Give the route its own body under `requests` in the sample, or use an API that takes the markers."
            yield verdict._replace(code="cache_not_asked", remedy=remedy)
        elif verdict.code == "cache_not_delivered" and own_bodies.issuperset(verdict.groups):
            message = "This route's own requests ask for no caching, where the baseline's do."
            remedy = "Mark them as the baseline's are, under `requests`."
            yield Verdict("cache_not_asked", "review", message, verdict.groups, verdict.calls, remedy)
        else:
            yield verdict
    if judged.baseline and run.plan.settings.get("tag") and run.plan.settings.get("isolate_caches"):
        exposed = np.asarray(judged.evidence.exposed) & (judged.evidence.asked.stored > 0)
        for one in judged.each_group():
            if not one.fit.severity and most(exposed[one.mask]):
                yield Verdict("cache_unverified", "review", _UNTAGGED, [one.at], exposed & one.mask)
