"""Find the simplest behaviour that reproduces a route's counters, and keep the baseline's until a test rejects it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.prompt import PLACES
from capkit.cache.evidence import EDIT_PENALTY, RIVAL_MARGIN, USUAL_MISS_RATE, Chance, Checked, Evidence, explanations
from capkit.cache.model import Behaviour, Treatment, Unstable
from capkit.chance import severity_of
from capkit.findings import Severity
from capkit.groups import grouped
from capkit.trace import Array

BEST_EFFORT_MISS_RATE = 0.25  # with no baseline to compare with, this much may be the provider's own doing
BEST_EFFORT_TTLS_S = (300, 600, 1800, 3600, 4 * 3600, 24 * 3600)
_MOST_RIVALS = 4  # each is played over the whole trace

# A behaviour holds for all of a model's calls, unless some API, way of streaming or workload shows another.
_SCOPES = ((), ("api", "stream"), ("api", "stream", "workload"))


class Fit(Struct, frozen=True):
    """The behaviour of one group of calls, and what the evidence leaves open."""

    behaviour: Behaviour = Behaviour()
    rivals: tuple[Behaviour, ...] = ()  # others that still fit
    severity: Severity | None = None  # of its departure from the baseline, or from what was asked
    unclear: bool = False  # it or the baseline missed more than the other, and more calls could show why
    unverified: Behaviour | None = None  # a shorter lifetime that would look the same


class _Best(NamedTuple):
    """The outcome of the search in one scope."""

    scope: Any = None
    behaviour: Behaviour = Behaviour()
    chance: Chance = Chance()
    rivals: tuple[Behaviour, ...] = ()


def fit_alone(evidence: Evidence) -> list[Fit]:
    """Fit each group of one model's calls with nothing to compare them with: a baseline's, or a log's."""
    usual_rate = BEST_EFFORT_MISS_RATE if evidence.trace.rules[0].best_effort else USUAL_MISS_RATE
    best_fits = _search(evidence, usual_rate)
    behaviours = [best.behaviour for best in best_fits]
    fits = [Fit()] * len(best_fits)
    for best, groups in grouped(range(len(best_fits)), best_fits.__getitem__).items():
        fit = Fit(best.behaviour, best.rivals, None if best.behaviour == Behaviour() else "loss")
        checked, calls = evidence.check(behaviours), evidence.trace.is_of(groups)
        if best.chance.miss_rate > usual_rate or (checked.stores_less & calls).sum() > usual_rate * calls.sum():
            fit = _with_shares(fit, checked, calls, fit.severity or "review")
        for group in groups:
            fits[group] = fit
    return _with_unverified(evidence, fits)


def fit_beside(evidence: Evidence, baseline: Evidence, base_fits: Sequence[Fit], twin: Array) -> list[Fit]:
    """Fit each group of a route's calls of one model. `twin` is each call's place among the baseline's, or -1.

    The groups of both are the same. Hits that differ only by chance leave the route with the baseline's behaviour.
    """
    best_fits = _search(evidence, USUAL_MISS_RATE)
    theirs = [fit.behaviour for fit in base_fits]
    base = baseline.check(theirs)
    as_theirs, as_own = evidence.check(theirs), evidence.check([best.behaviour for best in best_fits])
    fits = [Fit(behaviour) for behaviour in theirs]
    for (best, other), groups in grouped(
        range(len(best_fits)), lambda group: (best_fits[group], theirs[group])
    ).items():
        paired = evidence.trace.is_of(groups) & (twin >= 0)
        fit, checked = Fit(other), as_theirs
        if best.behaviour != replace(other, read_share=1, stored_share=1):
            severity = _rejection(as_theirs, as_own, base, twin, paired)
            if severity == "loss":
                own = replace(best.behaviour, read_share=other.read_share)
                fit, checked = Fit(own, best.rivals, severity), as_own
            elif severity:
                fit = Fit(other, (best.behaviour,), severity)
        # The baseline's fault is not ruled out here, but these calls show no sign of it.
        may_be_healthy = best.behaviour == Behaviour() != other and not fit.severity
        fit = replace(fit, rivals=(Behaviour(),)) if may_be_healthy else fit
        fit = _with_both_lifetimes(fit, other, checked, paired & ~base.misstored[twin])

        # What is left over is a share of reads or writes that nothing explains.
        paired &= (checked.due & base.due[twin]) | (checked.stores_less ^ base.stores_less[twin])
        ours, base_too = (checked.short | checked.stores_less)[paired], (base.short | base.stores_less)[twin[paired]]
        worse, better = int((ours & ~base_too).sum()), int((base_too & ~ours).sum())
        scattered = fit.behaviour.caches != other.caches
        if not scattered or max(best.chance.miss_rate, best.chance.odd_rate) > USUAL_MISS_RATE:
            improved = (other.read_share, other.stored_share) != (1, 1) and better > worse
            severity = severity_of(*((better, worse) if improved else (worse, better)), len(ours))
            measured = _with_shares(fit, checked, evidence.trace.is_of(groups), fit.severity or severity)
            if severity == "loss":
                fit = replace(measured, severity=severity)
            elif severity and not fit.severity:
                fit = replace(fit, rivals=(measured.behaviour,), severity=severity)
        settled = scattered and all(rival.caches == fit.behaviour.caches for rival in fit.rivals)
        for group in groups:
            fits[group] = replace(fit, unclear=may_be_healthy or (worse > better and not settled))
    return _with_unverified(evidence, fits)


def _with_both_lifetimes(fit: Fit, usual: Behaviour, checked: Checked, calls: Array) -> Fit:
    """Where usage shows the longer lifetime on some writes and the shorter on others, keep the other as a rival."""
    if fit.severity == "loss" and (calls & checked.lengthened).any():
        return replace(fit, rivals=(replace(fit.behaviour, markers=usual.markers), *fit.rivals))
    if (calls & checked.shortened & ~checked.stores_less).any():
        shorter = with_treatment(fit.behaviour, "short", range(len(PLACES)))
        return replace(fit, rivals=(shorter, *fit.rivals), severity=fit.severity or "review")
    return fit


def _rejection(as_theirs: Checked, as_own: Checked, base: Checked, twin: Array, paired: Array) -> Severity | None:
    """Whether a route's calls rule out the baseline's behaviour in favour of their own."""
    if (paired & as_theirs.misstored & ~as_own.misstored & ~base.misstored[twin]).any():
        return "loss"
    telling = paired & (as_theirs.read != as_own.read)
    if telling.any():
        ours, theirs = (as_theirs.short | as_theirs.over)[telling], (base.short | base.over)[twin[telling]]
    else:  # they differ only in the number of caches
        telling = paired & as_theirs.due & base.due[twin]
        ours, theirs = as_theirs.short[telling], base.short[twin[telling]]
    better, worse = sorted((int((ours & ~theirs).sum()), int((theirs & ~ours).sum())))
    return severity_of(worse, better, len(ours))


def _search(evidence: Evidence, usual_miss_rate: float) -> list[_Best]:
    """Each group's best behaviour: that of the widest scope which its own calls do not contradict."""
    groups = evidence.trace.groups
    best_fits, searched = [_Best()] * len(groups), set()
    for names in _SCOPES:
        scopes = [tuple(getattr(group, name) for name in names) for group in groups]
        for scope, members in grouped(range(len(groups)), scopes.__getitem__).items():
            if tuple(members) in searched:
                continue
            searched.add(tuple(members))
            calls, behaviours = evidence.trace.is_of(members), [best.behaviour for best in best_fits]
            inherited = best_fits[members[0]].chance.misfit(evidence.check(behaviours), calls) if names else np.inf
            if inherited > EDIT_PENALTY:
                best, misfit = _descend(evidence, behaviours, members, usual_miss_rate)
                if misfit + EDIT_PENALTY * (best.behaviour == Behaviour()) < inherited:
                    best_fits = [
                        best._replace(scope=scope) if at in members else old for at, old in enumerate(best_fits)
                    ]
    return best_fits


def _descend(
    evidence: Evidence, others: list[Behaviour], members: list[int], usual_miss_rate: float
) -> tuple[_Best, float]:
    """A greedy search: from caching as asked, add one edit at a time while it gains more than its penalty."""
    calls = evidence.trace.is_of(members)
    tried: dict[Behaviour, tuple[float, Chance]] = {}

    def try_out(behaviour: Behaviour, edits: int) -> None:
        checked = evidence.check([behaviour if at in members else other for at, other in enumerate(others)])
        for chance, misfit in explanations(checked, calls, usual_miss_rate).items():
            tried[replace(behaviour, caches=chance.caches)] = (misfit + EDIT_PENALTY * edits, chance)

    def ranked() -> list[Behaviour]:
        return sorted(tried, key=lambda behaviour: round(tried[behaviour][0], 6))

    start, edits = Behaviour(), 0
    try_out(start, edits)
    while tried[ranked()[0]][0] + RIVAL_MARGIN > EDIT_PENALTY * (edits := edits + 1):
        for behaviour in _edits(start, evidence, calls):
            if behaviour not in tried:
                try_out(behaviour, edits)
        if start == (start := replace(ranked()[0], caches=1)):
            break
    best, *rest = ranked()
    misfit, chance = tried[best]
    # A rival that needs a rate of its own says only that the edit might be missing, and prices the same.
    close = [
        one for one in rest if tried[one][0] < misfit + RIVAL_MARGIN and tried[one][1].miss_rate <= usual_miss_rate
    ]
    by_caches = sorted((one for one in close if replace(one, caches=best.caches) == best), key=lambda one: one.caches)
    edited = [one for one in close if one not in by_caches]
    rivals = dict.fromkeys([*by_caches[:1], *by_caches[-1:], *edited])
    return _Best(None, best, chance, tuple(rivals)[:_MOST_RIVALS]), misfit


def _edits(start: Behaviour, evidence: Evidence, chosen: Array) -> Iterator[Behaviour]:
    """The behaviours one step away, that these calls could show. Of those that fit alike, the first is kept."""
    calls, rule = evidence.trace.calls[chosen], evidence.trace.rules[0]
    places = np.unique(calls["places"][calls["markers"] > 0]).tolist()
    if not rule.automatic or rule.long_ttl_s:
        treatments: tuple[Treatment, ...] = ("dropped", "short", "long")
        for affected in (range(len(PLACES)), *([place] for place in places)):
            for treatment in treatments:
                yield with_treatment(start, treatment, affected)
        yield replace(start, added=(*start.added, "system"))
        yield replace(start, added=(*start.added, "last block"))
        yield replace(start, moved=True)
    needs = {"tools": "tools", "system": "tools", "later system": "later_system", "attribution": "attribution"}
    for kind in sorted(get_args(Unstable), key=lambda kind: kind not in ("attribution", "later system")):
        if kind not in needs or calls[needs[kind]].any():
            yield replace(start, unstable=kind, moved=start.moved or kind == "last block")
    if rule.best_effort and evidence.trace.is_timed:
        yield from (replace(start, ttl_s=ttl_s) for ttl_s in BEST_EFFORT_TTLS_S)


def with_treatment(behaviour: Behaviour, treatment: Treatment, places: Sequence[int]) -> Behaviour:
    """A behaviour under which the markers in these places, if they arrive at all, get this treatment."""
    treatments = [treatment if at in places and old != "dropped" else old for at, old in enumerate(behaviour.markers)]
    return replace(behaviour, markers=tuple(treatments))


def _with_shares(fit: Fit, checked: Checked, calls: Array, severity: Severity | None) -> Fit:
    """Add the shares of reads and writes that were measured, with rivals at the ends of their intervals."""
    evidence, due = checked.evidence, calls & checked.due
    storing = calls & (checked.stored > 0) & ~np.isnan(evidence.stored)
    stored = np.where(checked.stores_less, evidence.stored / checked.stored.clip(min=1), 1)[storing]
    read = np.where(checked.short, evidence.read / checked.read.clip(min=1), 1)[due]
    if fit.behaviour.caches > 1:
        chance, hits, misses = checked.hit_chances(calls, np.array([fit.behaviour.caches]))
        read = ~checked.short[due] * (hits + misses).sum() / (chance @ (hits + misses)).clip(min=1e-9)
    shares = zip(_interval(read), _interval(stored), strict=True)
    best, *ends = (replace(fit.behaviour, read_share=read, stored_share=stored) for read, stored in shares)
    return Fit(best, (*ends, *(replace(one, read_share=best.read_share) for one in fit.rivals)), severity)


def _interval(kept: Array) -> list[float]:
    """The mean of each call's kept share, and its 95% interval. An unexplained partial loss may be total."""
    if (kept == 1).all():
        return [1.0] * 3
    mean, margin = float(kept.mean()), 2 * float(np.append(kept, [0, 1]).std() / np.sqrt(len(kept)))
    at_worst = float((kept >= 1).mean())
    return [min(1.0, max(0.0, share)) for share in (mean, min(mean - margin, at_worst), mean + margin * bool(mean))]


def _with_unverified(evidence: Evidence, fits: list[Fit]) -> list[Fit]:
    """Mark the groups that ask for the longer lifetime where the shorter, from some place on, would fit as well."""
    behaviours, calls = [fit.behaviour for fit in fits], evidence.trace.calls
    checked = evidence.check(behaviours)
    if not checked.play.long.any():
        return fits

    def misfit(of: Checked) -> float:
        return min(explanations(of, np.ones(len(calls), bool), USUAL_MISS_RATE).values())

    long, own_misfit = checked.play.longest(checked.play.long), misfit(checked)
    for place in sorted({0, *calls["places"][calls["long"]].tolist()}, reverse=True):
        shorter = [with_treatment(one, "short", range(place, len(PLACES))) for one in behaviours]
        rival = evidence.check(shorter)
        if not (rival.lengthened & ~checked.lengthened).any() and misfit(rival) < own_misfit + RIVAL_MARGIN:
            for group in np.unique(calls["group"][rival.play.longest(rival.play.long) != long]).tolist():
                fits[group] = replace(fits[group], unverified=shorter[group])
    return fits
