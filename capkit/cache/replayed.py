"""Fit the behaviour of every route in a replay."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.models import Model, model_facts
from capkit.apis.prompt import PLACES, Request
from capkit.cache.evidence import Evidence
from capkit.cache.findings import FOLLOW_UP, Verdict, describe, to_findings, verdicts
from capkit.cache.judge import Judged, judge
from capkit.cache.model import Behaviour
from capkit.cache.tokens import count_tokens, rule_for, rule_from
from capkit.calls import Call
from capkit.checks.counts import AddedInput, Counts, check_counts
from capkit.config import Config
from capkit.config.costs import Traffic
from capkit.findings import Finding
from capkit.frames import calls_frame, pairs_frame
from capkit.groups import grouped
from capkit.logs.names import shown_model
from capkit.runs import Run
from capkit.trace import Array, Trace, trace_replay

UNTESTED = "capkit could not carry the cache markers into this route's API"


class Fitted(Struct, frozen=True):
    """How each route of a run behaves."""

    run: Run
    pairs: pd.DataFrame
    judged: dict[tuple[str, str], Judged]  # by route, and by the model that the rows name
    rules: dict[tuple[str, str], Model]  # likewise
    counts: Counts
    tokens: Array  # in each prefix of `run.trace`
    findings: list[tuple[Finding, str | None]]  # not yet priced, each with the model that it is about

    def __repr__(self) -> str:
        return f"<Behaviours of {len(self.run.routes)} routes>"

    def billed_as(self, judged: Judged, group: int, behaviour: Behaviour) -> Behaviour:
        """A group's way of caching, with what the route does to its input counts and prices."""
        own = judged.groups[group]
        added = self.counts.added.get((judged.route, shown_model(own.model), own.workload), AddedInput())
        factor = judged.charges.ratio if judged.charges.flat else 1.0
        changes = {"added_tokens": added.tokens, "adds_in_front": added.in_front, "token_factor": added.factor}
        return replace(behaviour, price_factor=factor, **changes)

    @property
    def behaviours(self) -> pd.DataFrame:
        """One row for each route, model, workload and way of streaming that asks for caching, in words."""
        lines = []
        for judged in self.judged.values():
            asks = judged.counted & (judged.evidence.check(judged.behaviours).stored + judged.evidence.asked.stored > 0)
            for at, count in enumerate(np.bincount(judged.evidence.trace.calls["group"][asks]).tolist()):
                group, clauses = judged.groups[at], describe(self.billed_as(judged, at, judged.fits[at].behaviour))
                words = "unknown" if at in judged.unknown else "; ".join(clauses) or "caches as asked"
                lines += [(judged.route, group.workload, shown_model(group.model), group.stream, count, words)] * bool(
                    count
                )
        return pd.DataFrame(lines, columns=["route", "workload", "model", "stream", "calls", "behaviour"])

    @property
    def prefixes(self) -> pd.DataFrame:
        """One row for each call and each prefix that its request asks the provider to cache."""
        frames = []
        for judged in self.judged.values():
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
            }
            sizes = {"tokens": play.tokens(prefix, call), "marker": marked.any(axis=1), "ttl_s": play.ttl_s[kept]}
            frames.append(pd.DataFrame(columns | sizes))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def fit_behaviours(run: Run, config: Config | None = None, pairs: pd.DataFrame | None = None) -> Fitted:
    """Play the calls that were sent under each candidate behaviour, and keep the simplest that gives their counters."""
    traffic = (config and config.traffic) or Traffic()
    pairs = pairs_frame(calls_frame(run.calls, run.rates), run.baseline) if pairs is None else pairs
    counts = check_counts(run, pairs)
    calls, trace, trusted = _answered(run, counts)
    routes = np.array([call.route for call in calls], object)
    models = trace.per_call(group.model for group in trace.groups)
    members = {
        (name, model): np.flatnonzero((routes == name) & (models == model))
        for name in run.routes
        for model in dict.fromkeys(models.tolist())
    }
    members = {key: at for key, at in members.items() if len(at)}
    rules = _rules(run, calls, trace, members)

    def ruled(route: str) -> list[Model]:
        return [rule_for(group, rules.get((route, group.model), Model()), traffic) for group in trace.groups]

    by_route = [
        replace(trace, calls=trace.calls[routes == name], rules=ruled(name)) for name in run.routes if name in routes
    ]
    tokens = count_tokens(by_route, run.trace)

    judged: dict[tuple[str, str], Judged] = {}
    for (route, model), at in members.items():
        own, baseline = [calls[index] for index in at], judged.get((run.baseline, model))
        groups = [index for index, group in enumerate(trace.groups) if group.model == model]
        part = replace(trace, calls=trace.calls[at], rules=ruled(route), tokens=tokens).of_groups(groups)
        place = {calls[index].key[::2]: place for place, index in enumerate(members.get((run.baseline, model), ()))}
        twin = np.array([place.get(call.key[::2], -1) for call in own])
        # Without a tag a route shares the provider's cache, and after a resume that cache may be cold.
        tagged, resume = np.array([(call.tagged, call.resume) for call in own]).T
        surplus = np.nan_to_num(part.calls["input_tokens"] - tokens[part.calls["end"]]) * (
            part.calls["server_work"] == 0
        )
        evidence = Evidence(part, 2 * resume + tagged, np.nan_to_num(part.calls["ttft_s"]), surplus, tagged == 0)
        ids = np.array([call.row.id for call in own], object)
        counted = np.array([not call.repeat and call.row.workload != FOLLOW_UP for call in own])
        rates = [run.rates(own[0])] * len(groups)
        judged[route, model] = one = judge(route, evidence, ids, counted, rates, trusted[at], baseline, twin)
        one.unknown.update(dict.fromkeys(_unmarked(run, one, own, translated=True), UNTESTED))
    findings: list[tuple[Finding, str | None]] = [(finding, None) for finding in counts.findings]
    for (route, model), one in judged.items():
        found = _verdicts(run, one, [calls[index] for index in members[route, model]], judged)
        findings += [(finding, model) for finding in to_findings(one, found, name_model=len(set(models)) > 1)]
    return Fitted(run, pairs, judged, rules, counts, tokens, findings)


def _answered(run: Run, counts: Counts) -> tuple[list[Call], Trace, Array]:
    """The calls that reached a model, in order of time; their trace, with miscounts put right; and which had none."""
    stages = (run, *run.follow_ups)
    miscounts = {run.calls[at].key: kind for at, kind in counts.miscounts.dropna().to_dict().items()}
    # A response cache answers a repeat with a copy of the first call's usage.
    copies = {
        again.key
        for route in run.routes
        for first, again in run.repeats(route)
        if again.usage.input_tokens == 0 or (again.body == first.body and not again.usage.cache_read_tokens)
    }
    calls = [call for stage in stages for call in stage.calls if not (call.error or call.key in copies)]
    calls.sort(key=lambda call: call.started_s or 0)
    inputs = {
        call.row.id: call.usage.input_tokens for call in run.calls if call.route == run.baseline and not call.error
    }
    corrected = [
        _corrected(call, miscounts[call.key], inputs[call.row.id]) if call.key in miscounts else call for call in calls
    ]
    place = {row.id: at for at, row in enumerate(row for stage in stages for row in stage.rows)}
    trace = trace_replay(run.trace, corrected, [place[call.row.id] for call in calls])
    return calls, trace, np.array([call.key not in miscounts for call in calls], bool)


def _corrected(call: Call, miscount: str, input_tokens: int | None) -> Call:
    """A miscounted call with the baseline's input, and cache counters that are the provider's or else unknown."""
    names = ("cache_read_tokens", "cache_write_tokens", "long_write_tokens")
    cached = {name: getattr(call.usage, name) for name in names}
    if miscount == "doubled":
        cached = {name: count and count // 2 for name, count in cached.items()}
    elif miscount != "twice" and not any(cached.values()):
        cached = dict.fromkeys(names)
    return replace(call, usage=replace(call.usage, input_tokens=input_tokens, **cached))


def _rules(
    run: Run, calls: list[Call], trace: Trace, members: dict[tuple[str, str], Array]
) -> dict[tuple[str, str], Model]:
    """Each route's rule for each model. An alias says nothing of the model behind it, but the answer may."""
    rules = {}
    for (route, model), at in members.items():
        first, usual = calls[at[0]], rules.get((run.baseline, model))
        names = [first.model] if usual else [first.model, model, first.answered_by]
        known = next((name for name in names if model_facts(name).caches), None)
        if usual and model_facts(known) in (Model(), model_facts(calls[members[run.baseline, model][0]].model)):
            rules[route, model] = usual
        else:
            everywhere = np.concatenate([others for (_, named), others in members.items() if named == model])
            rules[route, model] = rule_from(known, trace.calls[at if known else everywhere])
    return rules


def _unmarked(run: Run, judged: Judged, calls: list[Call], *, translated: bool) -> Iterator[int]:
    """The groups whose markers were not sent, because capkit's translation or else the row's own body lacks them."""
    records = judged.evidence.trace.calls
    marked = np.flatnonzero(records["markers"].any(axis=1))
    for group, first in zip(*np.unique(records["group"][marked], return_index=True), strict=True):
        call = calls[marked[first]]
        has_own = call.route in call.row.requests
        differs = (not has_own and call.api != call.row.api and not run.plan.recorded) if translated else has_own
        if differs and not judged.evidence.trace.rules[group].automatic and call.row.workload != FOLLOW_UP:
            if not Request(call.api, run.sent(call)).prefixes.marked:
                yield int(group)


def _verdicts(run: Run, judged: Judged, calls: list[Call], others: dict[tuple[str, str], Judged]) -> list[Verdict]:
    """A route's verdicts, with what is capkit's or the sample's doing kept from being blamed on the route."""
    alike = (one for one in others.values() if one.groups == judged.groups)
    witnessed = any(fit.severity and fit.behaviour == Behaviour() for one in alike for fit in one.fits)
    own_bodies = set(_unmarked(run, judged, calls, translated=False))
    found = []
    for verdict in verdicts(judged, witnessed):
        if verdict.code == "cache_unreported" and judged.unknown[verdict.groups[0]] == UNTESTED:
            remedy = "Give the route its own body under `requests` in the sample, or use an API that takes the markers."
            verdict = verdict._replace(code="cache_not_asked", remedy=remedy)
        elif verdict.code == "cache_not_delivered" and own_bodies.issuperset(verdict.groups):
            message = "This route's own requests ask for no caching, where the baseline's do."
            remedy = "Mark them as the baseline's are, under `requests`."
            verdict = Verdict("cache_not_asked", "review", message, verdict.groups, verdict.calls, remedy)
        found.append(verdict)
    if judged.baseline and run.plan.settings.get("tag") and run.plan.settings.get("isolate_caches"):
        exposed = np.asarray(judged.evidence.exposed) & (judged.evidence.asked.stored > 0)
        message = (
            "These rows carry reasoning that the model binds to the prompt, so they went untagged, and this route may "
            "have read what the baseline wrote. Its caching of them is unverified."
        )
        for group, at in grouped(np.flatnonzero(exposed), lambda at: judged.evidence.trace.calls["group"][at]).items():
            if not judged.fits[group].severity and len(at) > judged.calls_of([group]).sum() / 2:
                found.append(
                    Verdict("cache_unverified", "review", message, [group], exposed & judged.calls_of([group]))
                )
    return found
