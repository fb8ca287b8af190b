"""The eval notebook's verdict in words: the answer on top, and the rule and its exceptions at the end."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain
from math import isnan

import pandas as pd

from capkit.config.sections import Rule
from capkit.evals.compare import Gap
from capkit.evals.decision import UNMEASURED, Cause, Decision, Exclusion, Objection
from capkit.evals.evaluation import Comparison, Evaluation
from capkit.evals.evidence import NOT_MEASURED, UNMEASURED_LOSSES, RouteEvidence, code_of, met_by
from capkit.files import parse_time
from capkit.findings import Finding
from capkit.groups import grouped
from capkit.notebook import rerun_advice, setting_advice
from capkit.probes.matrix import CAPABILITIES, capability_of
from capkit.runs.load import STOPS
from capkit.show import page
from capkit.show.overview import TOTAL, Status, Verdict, loss_text, overview, recipients, uncompared_text
from capkit.text import counted, is_nothing, listed, percent, usd, usd_range

_MOST_NAMES = 6
_ROUTES_NAMED = 3
_ROUTES_WITH_STEPS = 2

# Each cause as proven, and as open.
_CAUSES: dict[Cause, tuple[str, str]] = {
    "answers": ("answers are worse by more than the margin", "answers are not shown to be within the margin"),
    "missing_answers": ("", "too many calls have no usable answer"),
    "no_tasks": ("", "the eval has no tasks for it"),
    "no_passes": ("", "no task passes on either route, so a loss could not show"),
    "cache": ("prompt caching is lost", "a loss of prompt caching is not ruled out"),
    "reasoning": ("reasoning is lost between turns", "a loss of reasoning is not ruled out"),
    "loss": ("", "a loss is not ruled out"),
    "unprobed": ("", "the probes did not cover this route"),
    "cost": ("the extra cost is over the limit", "the monthly cost is not known"),
    "cost_range": ("", "the monthly cost could lie on either side of the limit"),
}
_TIMINGS = {
    "before": " The rule was fixed before the data.",
    "after": " The rule was not fixed before the data.",
    "changed": " The rule has changed since the data began.",
    "none": "",
}


def points(share: float) -> str:
    """A gap in points, with its sign."""
    return f"{100 * share:+.1f}".replace("-0.0", "0.0").replace("+0.0", "0.0")


def gap_text(gap: Gap | None) -> str:
    """A gap and its interval."""
    if gap is None or isnan(gap.mean):
        return "unknown"
    return f"{points(gap.mean)} points ({points(gap.low)} to {points(gap.high)})"


def moment(epoch_s: float) -> str:
    """A time as people read it."""
    return datetime.fromtimestamp(epoch_s, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def verdict(evaluation: Evaluation) -> None:
    """The first screen: whether to migrate, the figures behind that, and what to do next."""
    comparisons, scores = evaluation.comparisons, evaluation.scores
    headline = " ".join(_headline(route, each, evaluation.baseline) for route, each in comparisons.items())
    if len(comparisons) > 1:
        headline = _headline_of_many(comparisons, evaluation.baseline)
    by_file_date = scores.rule_status.timing == "before" and not scores.dated
    headline += " The rule is older than the files." if by_file_date else _TIMINGS[scores.rule_status.timing]
    if not comparisons:
        headline = f"These scores are all from one route, {evaluation.baseline}, so nothing is compared."
    kept, made = len(evaluation.trials), len(scores.trials)
    filtered = f"This covers {kept:,} of {made:,} trials: the notebook left the rest out." * (kept < made)
    headline = " ".join(filter(None, [scores.run.shortfall if scores.run else None, filtered, headline]))
    losses = [finding for each in comparisons.values() if each.replayed for finding in each.replayed.losses]
    findings = evaluation.findings + losses
    verdicts = [one for route, each in comparisons.items() for one in _verdicts(route, each)]
    caption = (
        f"What each route costs a month beyond {evaluation.baseline}, with any range, and what holds a workload back."
    )
    caption += _bill(evaluation)
    table, steps = overview(verdicts, caption) if verdicts else None, _next_steps(evaluation)
    sent = [*(scores.run.sent_to if scores.run else ()), *chain(*scores.others.sent_to.values())]
    hosts = counted(len({line["host"] for line in sent}), "host")
    origin = scores.origin + f' Over all runs, rows went to {hosts}: see "Who received which requests?"' * bool(sent)
    page.answer(headline, _figures(evaluation), findings, steps, scores.simulated, origin, table)


def _headline_of_many(comparisons: dict[str, Comparison], baseline: str) -> str:
    outcomes = {
        "migrate": "All traffic may move to {}.",
        "migrate_subset": "Some may move to {}.",
        "inconclusive": "None is cleared yet for {}.",
        "decline": "None may move to {}.",
    }
    routes = grouped(comparisons, lambda route: (decided := comparisons[route].decision) and decided.verdict)
    said = [
        text.format(_names(routes[verdict], _ROUTES_NAMED)) for verdict, text in outcomes.items() if verdict in routes
    ]
    return (
        " ".join(said) or f"{len(comparisons)} routes are compared with {baseline}. There is no rule, so no decision."
    )


def _bill(evaluation: Evaluation) -> str:
    """The volume and the baseline's bill, which give the gaps their scale."""
    priced = evaluation.scores.others.priced
    own = next(iter(priced.routes.values()), None)
    if not own or own.monthly_usd is None or not priced.calls_per_day:
        return ""
    part = f", for {percent(own.priced_share, 0)} of them" * (round(own.priced_share, 2) < 1)
    bill = f"{evaluation.baseline} costs {usd(own.monthly_usd)} a month"
    return f" At {priced.calls_per_day:,.0f} calls a day, {bill}{part}."


def _verdicts(route: str, each: Comparison) -> Iterator[Verdict]:
    decided, evidence = each.decision, each.replayed or NOT_MEASURED
    known = {one.name.casefold(): one for one in evidence.workloads}
    held = {one.workload: one for one in decided.exceptions} if decided else {}
    names = [*decided.workloads, *held] if decided else list(each.workloads)
    for name in names:
        own = known.get(name.casefold(), evidence.whole if len(names) == 1 else NOT_MEASURED.whole)
        status: Status = (
            "unknown" if not decided else "move" if name not in held else "stay" if held[name].declined else "unknown"
        )
        reasons = _reason_list(held[name], evidence) if name in held else [] if decided else ["there is no rule"]
        yield Verdict(name, route, status, usd_range(own.monthly_gap_usd, own.range_usd), reasons, own.share or None)
    if each.replayed:
        notes = [f"covers {percent(evidence.priced_share, 0)} of calls"] * bool(evidence.priced_share)
        notes += [f"with {usd(evidence.fixed_monthly_usd)} fixed"] * bool(evidence.fixed_monthly_usd)
        yield Verdict(TOTAL, route, None, usd_range(*evidence.priced_part), notes)


def _figures(evaluation: Evaluation) -> dict[str, str]:
    if len(evaluation.comparisons) > 1:
        return {}
    figures = {f"pass rate on {route}": percent(rate) for route, rate in evaluation.rates["pass_rate"].items()}
    if not evaluation.comparisons:
        return figures
    (only,) = evaluation.comparisons.values()
    if not isnan(only.gap.mean):
        figures[f"gap (95%: {points(only.gap.low)} to {points(only.gap.high)})"] = f"{points(only.gap.mean)} points"
    return figures


def details(evaluation: Evaluation) -> None:
    """The rule, when it was fixed, and for each route the verdict and its exceptions."""
    rule = evaluation.scores.rule
    page.say(f"The rule: {_rule_text(rule, evaluation)}" if rule else "There is no rule, so there is no decision.")
    page.say(*_timing(evaluation))
    for route, each in evaluation.comparisons.items():
        if each.decision is None:
            continue
        page.say(f"For {route}, the rule gives {_verdict(each.decision)}. {_moved(each.decision)}")
        if each.first_decision:
            page.say(f"The earlier rule gives {_verdict(each.first_decision)}.")
        if each.decision.exceptions:
            page.say(f"These should stay on {evaluation.baseline}:")
            table = pd.DataFrame([_exception(one, each.replayed) for one in each.decision.exceptions]).dropna(
                axis=1, how="all"
            )
            page.table(table, {"extra a month": usd}, missing="–")
        if behind := _behind(each):
            page.say("These findings of the other runs hold them back:")
            page.findings_table(behind)
        if unmet := list(dict.fromkeys(filter(None, map(capability_of, each.replayed.unmet if each.replayed else ())))):
            page.say(
                f"The probes found more losses on {route}, which no row of the sample is known to meet, and which "
                f"hold nothing back: {'; '.join(CAPABILITIES[name].title.lower() for name in unmet)}."
            )


def _behind(each: Comparison) -> list[Finding]:
    codes = {code for one in each.decision.exceptions for code in one.codes} if each.decision else set()
    return (
        [one for one in each.replayed.findings if one.code in codes and one.severity != "info"] if each.replayed else []
    )


def data_sent(evaluation: Evaluation) -> None:
    """Which hosts received which workloads in each run, and what had been redacted."""
    scores = evaluation.scores
    recipients({"eval": scores.run.sent_to if scores.run else []} | scores.others.sent_to)
    redaction = (plan.redaction or "It does not record what was redacted.") if (plan := scores.others.plan) else None
    page.say("Tasks are sent as they are written." if scores.run else None, redaction and f"The replay: {redaction}")


def _names(names: list[str], most: int = _MOST_NAMES) -> str:
    return listed(names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1:,} more"])


def _verdict(decided: Decision) -> str:
    return f"`{decided.verdict}`" + (f" ({_names(decided.workloads)})" if decided.verdict == "migrate_subset" else "")


def _reason_list(held: Exclusion, evidence: RouteEvidence | None) -> list[str]:
    """Each distinct objection to a workload in words: the proven ones first, then in the order of the causes."""
    evidence = evidence or NOT_MEASURED
    own = next((one for one in evidence.workloads if one.name.casefold() == held.workload.casefold()), evidence.whole)

    def reason(one: Objection) -> str:
        if one.code:
            return loss_text(one, met_by(own.name, evidence.findings))
        is_partial = one.cause in UNMEASURED_LOSSES and 0 < own.compared_share < 1
        return uncompared_text(own.compared_share) if is_partial else _CAUSES[one.cause][not one.proven]

    ordered = sorted(held.objections, key=lambda each: (not each.proven, list(_CAUSES).index(each.cause)))
    return list(dict.fromkeys(map(reason, ordered)))


def _reasons(objections: list[Objection]) -> str:
    """The causes behind many objections. A proven loss that is of no kind is named by its code."""
    named = dict.fromkeys(loss_text(one) for one in objections if one.cause == "loss" and one.proven and one.code)
    causes = {(one.cause, one.proven) for one in objections}
    texts = {**_CAUSES, "loss": (f"it {_names(list(named) or ['has losses'], _ROUTES_NAMED)}", _CAUSES["loss"][1])}
    return "; ".join(
        own[not proven] for proven in (True, False) for cause, own in texts.items() if (cause, proven) in causes
    )


def _headline(route: str, each: Comparison, baseline: str) -> str:
    decided = each.decision
    if decided is None:
        return f"No rule, so no decision: the gap of {route} to {baseline} is {gap_text(each.gap)}."
    if decided.verdict == "migrate":
        return f"Migrate to {route}: it meets the rule."
    if decided.verdict == "migrate_subset":
        staying = _names([one.workload for one in decided.exceptions])
        return f"Migrate only {_names(decided.workloads)} to {route}. Keep {staying} on {baseline}."
    if decided.verdict == "decline":
        worse = [Objection("answers", True)] if decided.answers == "failed" else []
        proven = [objection for one in decided.exceptions for objection in one.objections if objection.proven]
        return f"Do not migrate to {route}: {_reasons(worse + proven)}."
    doubts = [objection for one in decided.exceptions if not one.declined for objection in one.objections]
    declined = [one.workload for one in decided.exceptions if one.declined]
    anyway = f" Keep {_names(declined)} on {baseline} in any case." if declined else ""
    return f"Inconclusive for {route}: {_reasons(doubts)}.{anyway}"


def _moved(decided: Decision) -> str:
    if not decided.workloads:
        return ""
    return f"What moves has a gap of {gap_text(decided.gap)}.{_cost(decided)}"


def _cost(decided: Decision) -> str:
    gap, ends = decided.monthly_gap_usd, decided.monthly_gap_usd_range
    if gap is None or ends is None:
        return " Its cost was not measured."
    if is_nothing(*ends):
        return " That costs the same."
    if ends[1] < 0:
        return f" That saves {usd_range(-gap, [-ends[1], -ends[0]])} a month."
    return f" That adds {usd_range(gap, ends)} a month."


def _exception(one: Exclusion, evidence: RouteEvidence | None) -> dict[str, object]:
    return {
        "workload": one.workload,
        "status": "declined" if one.declined else "open",
        "why": "; ".join(_reason_list(one, evidence)),
        "codes": one.codes or None,
        "gap (interval)": gap_text(one.gap) if one.gap else None,
        "extra a month": one.monthly_gap_usd,
        "tasks to settle it": one.tasks_to_settle,
    }


def _rule_text(rule: Rule, evaluation: Evaluation) -> str:
    conditions = [f"the whole 95% interval of the gap lies above -{rule.margin_points:g} points"]
    if rule.max_monthly_usd is not None:
        conditions.append(f"the whole range of its extra cost is at most {usd(rule.max_monthly_usd)} a month")
    but = f", except {listed([f'`{code}`' for code in rule.accept])}" if rule.accept else ""
    if rule.decline_on:
        conditions.append(f"no {' or '.join(rule.decline_on)} loss is found{but}")
    elif rule.decline_on is None and evaluation.scores.others:
        conditions.append(f"its requests meet no loss{but}")
    return f"traffic moves only if {', and '.join(conditions)}."


def _timing(evaluation: Evaluation) -> list[str]:
    """When the rule was fixed, and how that is known."""
    status, scores = evaluation.scores.rule_status, evaluation.scores
    began = f"The {'eval began' if scores.dated else 'results were last saved'} on {moment(scores.began_s)}."
    sentences = []
    if status.in_force:
        fixed = moment(parse_time(status.in_force.registered_at))
        if status.timing == "changed":
            earlier = _rule_text(status.in_force.rule, evaluation)
            what = "The choice of score or filter" if status.in_force.rule == scores.rule else "The rule"
            sentences.append(f"{what} has changed since the data began. As fixed on {fixed}, the rule was: {earlier}")
        elif scores.run and scores.dated:
            sentences.append(f"It was fixed before the data, in the run's plan on {fixed}, and has not changed.")
        elif scores.dated:
            sentences.append(f"It was fixed before the data, on {fixed}, and has not changed. {began}")
        else:
            sentences.append(
                f"It was fixed on {fixed}: before the data, going by the file's date. {began} "
                "They state no time of their own, and copying a file or saving it again makes it look newer."
            )
    elif status.timing == "after":
        sentences.append(f"It counts as written after the data: no rule was on record by then. {began}")
    if scores.replay_came_first and status.timing == "before":
        sentences.append("The replay is older than the rule's record, so its costs and losses may have been known.")
    return sentences


def _next_steps(evaluation: Evaluation) -> list[str]:
    scores, steps = evaluation.scores, []
    if scores.run and scores.run.stopped:
        steps.append(f"To finish, {STOPS[scores.run.stopped][1]}, then {rerun_advice('eval', scores.folder)}.")
    if not evaluation.comparisons:
        return [*steps, f"Say which file is which route: {setting_advice('results', 'direct=a.eval,gateway=b.eval')}."]
    if scores.rule is None:
        return [*steps, "Agree on a `[rule]` in the config, such as `margin_points = 5`, then run the eval afresh."]
    # Among many routes, those that take the most traffic are the ones worth acting on.
    ranked = sorted(evaluation.comparisons.items(), key=lambda item: _merit(item[1].decision))
    for route, each in ranked[:_ROUTES_WITH_STEPS]:
        steps += _route_steps(route, each, each.decision, evaluation) if each.decision else []
    steps += [caveat for each in evaluation.comparisons.values() if each.replayed for caveat in each.replayed.caveats]
    if any(each.decision and each.decision.workloads for each in evaluation.comparisons.values()):
        if not scores.others:
            steps.append(f"This weighs answers only. To weigh cost, caching and reasoning too, {_name_a_replay()}.")
        elif not scores.others.plan:
            steps.append(
                f"The probes do not show how your own requests fare in production. For that, {_name_a_replay()}."
            )
        elif not scores.others.manifest:
            steps.append(
                f"A replay cannot see a setting that is dropped on the way. To weigh that too, {_name_probes()}."
            )
    if scores.rule_status.timing != "before":
        steps.append("For a decision that was fixed in advance, run `capkit register` and then collect new results.")
    return list(dict.fromkeys(steps))


def _merit(decided: Decision | None) -> tuple[int, float]:
    return (-len(decided.workloads), decided.monthly_gap_usd or 0) if decided else (0, 0)


def _name_probes() -> str:
    return f"{setting_advice('probe_run', 'DIR')}, with the folder of probes that were given the replay's sample"


def _name_a_replay() -> str:
    return f"{setting_advice('replay_run', 'DIR')}, with the folder of a replay"


def _route_steps(route: str, each: Comparison, decided: Decision, evaluation: Evaluation) -> list[str]:
    """What would settle each open condition, or lift each proven one."""

    def held_by(cause: Cause, proven: bool) -> list[str]:
        """A workload that is declined anyway is not worth more measuring."""
        return [
            one.workload
            for one in decided.exceptions
            if any((each.cause, each.proven) == (cause, proven) for each in one.objections) and proven == one.declined
        ]

    steps = []
    if decided.workloads:
        moving = _names(decided.workloads) if decided.exceptions else "the traffic"
        steps.append(f"You can move {moving} to {route}.{_cost(decided)}")
    if each.holds_among_routes is False:
        steps.append(
            f"If you would pick {route} for scoring best, confirm it on new tasks first: its approval does not hold "
            f"once the intervals allow for {len(evaluation.comparisons)} routes being tried."
        )
    proven = [
        (held.workload, one.code) for held in decided.exceptions for one in held.objections if one.proven and one.code
    ]
    if proven:
        lost, codes = (list(dict.fromkeys(each)) for each in zip(*proven, strict=True))
        steps.append(
            f'For {_names(lost)}, apply the remedies under "The decision" to {route}, then measure again. To put up '
            f"with a loss, name its code in the rule's `accept`: {', '.join(sorted(codes))}."
        )
    if expensive := [name for name in held_by("cost", True) if name not in dict(proven)]:
        steps.append(f"For {_names(expensive)}, lower what {route} charges, or raise the rule's `max_monthly_usd`.")
    if decided.answers == "failed" or held_by("answers", True):
        steps.append(f"Read the tasks that scored lower on {route}, listed below, to see what it changes.")
    if decided.verdict == "decline":
        return steps
    if held_by("answers", False):
        steps.append(_more_tasks(route, each, decided, held_by("answers", False)))
    if held_by("missing_answers", False):
        steps.append(f"Get fresh answers for the calls that have none: they could hide a loss on {route}.")
    if untested := held_by("no_tasks", False):
        steps.append(f"Add tasks for {_names(untested)}, under the same workload names as in the replay.")
    if held_by("no_passes", False):
        steps.append("Check the graders and the expected answers.")
    doubts = [(held.workload, one) for held in decided.exceptions if not held.declined for one in held.objections]
    doubts = [doubt for doubt in doubts if doubt[1].cause in UNMEASURED]
    return steps + _measuring_steps(route, each, doubts, bool(evaluation.scores.others.outdated))


def _measuring_steps(route: str, each: Comparison, doubts: list[tuple[str, Objection]], is_outdated: bool) -> list[str]:
    """How another run could measure what none has. More requests do not help while something hides the loss."""
    if each.replayed is None:
        return [f"Run replay.ipynb on the same routes, with `[traffic]` set. Then {_name_a_replay()}."] * bool(doubts)
    remedies = {one.code: one.remedy for one in each.replayed.findings if one.remedy and code_of(one.code).hides}
    probed = {one.code for one in each.replayed.findings if one.probes}
    steps, rest = [], []
    for name, doubt in doubts:
        if doubt.cause == "unprobed":
            steps.append(f"Run the probes on {route} too, to their end.")
        elif doubt.cause in ("cost", "cost_range") and is_outdated:  # its caveat has the step
            continue
        elif doubt.code in remedies:
            steps.append(f"Nothing has ruled out a {doubt.cause} loss on {route}. {remedies[doubt.code]}")
        elif doubt.code in probed:
            steps.append(f"The probes found losses on {route}, and not which workloads meet them: {_name_probes()}.")
        else:
            rest.append(name)
    if rest:
        steps.append(
            f"Replay more requests of {_names(list(dict.fromkeys(rest)))} on {route}, with `[traffic]` and "
            "prices set. The replay's report says what it could not measure, and how to finish it if it stopped."
        )
    return steps


def _more_tasks(route: str, each: Comparison, decided: Decision, names: list[str]) -> str:
    if isnan(each.gap.mean):
        return f"Run the same tasks, under the same ids, on the baseline and on {route}."
    if len(names) < len(decided.exceptions) + len(decided.workloads) or decided.answers != "open":
        return f"Add tasks for {_names(names)}. The table of exceptions says about how many would settle each."
    if decided.tasks_to_settle is None:
        return f"The gap of {route} lies on the margin, so more tasks are unlikely to settle it."
    return (
        f"About {decided.tasks_to_settle:,} tasks in all, in place of {each.gap.tasks:,}, would settle it for {route} "
        "if the gap stays as it is. More tasks help more than more runs."
    )
