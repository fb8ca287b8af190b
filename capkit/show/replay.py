"""The replay notebook's own sentences and tables."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from capkit.config.sections import Rule
from capkit.cost.logged import MATERIAL
from capkit.evals.decision import loss_objections
from capkit.evals.evidence import Figures, Summary, summary_of
from capkit.findings import CODES
from capkit.frames import call_stats
from capkit.investigation import Investigation
from capkit.notebook import rerun_advice
from capkit.runs.load import STOPS
from capkit.show import costs, page
from capkit.show.overview import TOTAL, Status, Verdict, loss_text, overview, recipients, uncompared_text
from capkit.text import counted, is_nothing, listed, percent, usd, usd_range

_NAMED_LOSSES = 3
_MOST_ROUTES_WITH_DETAIL = 2


def verdict(investigation: Investigation) -> None:
    """The first screen: what each route loses, what that costs, and what to do next."""
    run = investigation.run
    summary = summary_of(investigation.study.routes, investigation.study.workloads, investigation.findings, run.stopped)
    verdicts = [one for route in run.compared for one in _verdicts(investigation, summary, route)]
    if len(run.compared) > 1:
        losing = {one.route for one in investigation.findings if one.severity == "loss"}.intersection(run.compared)
        sentence = f"Of {len(run.compared)} routes compared with {run.baseline}, {len(losing)} showed a loss."
    else:
        sentence = (
            _verdict(investigation, *run.compared) if run.compared else f"Only {run.baseline} has responses to read."
        )
    headline = " ".join(filter(None, [_supposing(investigation), run.shortfall, sentence]))
    origin = " ".join(filter(None, [run.origin, run.slowed]))
    caption = f"What each route costs beyond {run.baseline}, {investigation.study.model.period}, with any range."
    table = overview(verdicts, caption) if verdicts else None
    figures, steps = _figures(investigation), _next_steps(investigation, verdicts)
    page.answer(
        headline,
        figures,
        investigation.findings,
        steps,
        run.simulated,
        origin,
        table,
        on_top=not investigation.is_what_if,
    )


def _supposing(investigation: Investigation) -> str | None:
    if investigation.edited:
        names = listed([f"`{name}`" for name in investigation.edited])
        return f"This is a what-if, since the notebook edited {names}. The run's files are as they were."
    return (
        "This is a what-if, under other traffic, prices or lifetimes than the run's."
        if investigation.is_what_if
        else None
    )


def _verdicts(investigation: Investigation, summary: Summary, route: str) -> Iterator[Verdict]:
    def gap(figures: Figures) -> str:
        if investigation.calls_per_day:
            return usd_range(figures.monthly_gap_usd, figures.monthly_gap_usd_range)
        return usd_range(figures.gap_usd_per_1000_calls, figures.gap_usd_per_1000_calls_range)

    lines = [line for line in summary.workloads if line.route == route]
    for line, evidence in zip(lines, summary.evidence(route).workloads, strict=True):
        objections = sorted(loss_objections(evidence.losses, Rule()), key=lambda one: not one.proven)
        status: Status = "no loss" if not objections else "stay" if objections[0].proven else "unknown"
        reasons = [loss_text(one) if one.code else uncompared_text(line.compared_share) for one in objections]
        yield Verdict(line.workload, route, status, gap(line), reasons, line.share or None)
    total = summary.routes[route]
    notes = [f"covers {percent(total.priced_share, 0)} of calls"]
    notes += [f"with {usd(total.fixed_monthly_usd)} fixed"] * bool(
        total.fixed_monthly_usd and investigation.calls_per_day
    )
    yield Verdict(TOTAL, route, None, gap(total), notes)


def _verdict(investigation: Investigation, route: str) -> str:
    pairs = sum(line["pairs"] for line in investigation.study.workloads if line["route"] == route)
    if not pairs:
        return f"No request succeeded on both {investigation.run.baseline} and {route}, so nothing is known of {route}."
    own = [finding for finding in investigation.findings if finding.route == route]
    lost = list(dict.fromkeys(CODES[finding.code].loses for finding in own if finding.severity == "loss"))
    if len(lost) > _NAMED_LOSSES:
        lost[_NAMED_LOSSES - 1 :] = [f"has {len(lost) - _NAMED_LOSSES + 1} other losses"]
    if lost:
        verdict = f"Route {route} {listed(lost)}."
    else:
        reviews = sum(finding.severity == "review" for finding in own)
        verdict = f"Route {route} showed no loss on {counted(pairs, 'request')}"
        verdict += f", with {counted(reviews, 'point')} to review." if reviews else "."
    gap = investigation.gaps["gap_usd"][route]
    if pd.isna(gap):
        return f"{verdict} What it costs is unknown."
    saves = any(CODES[one.code].blocks == "cache" and (one.monthly_usd or 0) < 0 for one in own)
    why = ", as the baseline pays to write entries that are seldom read" * bool(saves and gap < 0)
    costs = _costs(investigation, route, investigation.run.baseline)
    return f"{verdict} It {costs}{why}.{_left_out(investigation, route)}"


def _left_out(investigation: Investigation, route: str) -> str:
    """A sentence on the traffic that a route's figures do not cover, if there is any."""
    share = 1 - investigation.study.routes[route]["priced_share"]
    shown = percent(share, 0 if share >= 0.01 else 2)
    return f" That leaves out {shown} of the calls, which were skipped or have no price." if share > 0 else ""


def _costs(investigation: Investigation, route: str, other: str) -> str:
    _, gap, low, high = investigation.gaps.loc[route].to_numpy()
    if is_nothing(low, high):
        return f"costs the same as {other}"
    if is_nothing(gap):
        return f"may cost {usd_range(None, [low, high])} {investigation.study.model.period} beyond {other}"
    return f"costs {usd(abs(gap))} {investigation.study.model.period} {'more' if gap > 0 else 'less'} than {other}"


def _figures(investigation: Investigation) -> dict[str, str]:
    run, gaps, period = investigation.run, investigation.gaps, investigation.study.model.period
    figures = {}
    detailed = list(run.routes) if len(run.routes) <= _MOST_ROUTES_WITH_DETAIL else [run.baseline]
    for route in detailed:
        share = investigation.study.routes[route]["priced_share"]
        part = f", for {percent(share, 0)} of the calls" * (0 < round(share, 2) < 1)
        figures[f"{period} on {route}{part}"] = usd(gaps["cost_usd"][route])
    if len(run.routes) == _MOST_ROUTES_WITH_DETAIL:
        shares = call_stats(investigation.calls, ["route"])["cached_share"].reindex(detailed)
        figures[f"of the replay's input cached, {' → '.join(detailed)}"] = " → ".join(
            percent(share, 0) for share in shares
        )
    return figures


def _next_steps(investigation: Investigation, verdicts: list[Verdict]) -> list[str]:
    run, steps = investigation.run, []
    again = rerun_advice("replay", run.path) if run.path else "run it again"
    if run.stopped:
        steps.append(f"To finish, {STOPS[run.stopped][1]}, then {again}.")
    remedies = dict.fromkeys(
        finding.remedy for finding in page.most_important(investigation.findings, 2) if finding.remedy
    )
    steps += [remedy for remedy in remedies if not any(remedy in other for other in remedies.keys() - {remedy})]
    for route in run.compared if len(run.compared) == 1 else ():
        own = [one for one in verdicts if one.route == route]
        # A workload whose cost may yet turn out higher is no safe start.
        settled = {
            line["workload"] for line in investigation.study.workloads if line["route"] == route and _is_settled(line)
        }
        clear = [one.workload for one in own if one.status == "no loss" and one.workload in settled]
        if clear and any(one.status == "stay" for one in own):
            steps.append(f"Consider moving only what showed no loss on {route}: {', '.join(clear[:8])}.")
    if investigation.calls_per_day is None:
        steps.append(f"For monthly figures, put `calls_per_day` under `[traffic]`, then {again}. That sends nothing.")
    steps.append("Run `eval.ipynb` with this run as `replay_run`: it checks the answers, and ends in the decision.")
    return steps


def _is_settled(figures: dict[str, Any]) -> bool:
    gap, ends = figures["gap_usd_per_1000_calls"], figures["gap_usd_per_1000_calls_range"]
    return gap is not None and ends[1] - gap <= MATERIAL * figures["usd_per_1000_calls"]


def data_sent(investigation: Investigation) -> None:
    """Which hosts received which workloads, and what had been redacted."""
    recipients({"replay": investigation.run.sent_to})
    page.say(investigation.run.plan.redaction or "This run does not record whether its sample was redacted.")


def gaps(investigation: Investigation) -> None:
    """Each route's gap with its range and its parts, and what the figures rest on."""
    model = investigation.study.model
    page.say(*(_gap_sentence(investigation, route) for route in investigation.run.compared))
    parts = investigation.study.parts.dropna()
    is_zero = parts.select_dtypes("number").abs().lt(0.005).all()
    if not is_zero.all():
        page.say(f"The gap's parts, {model.period}:")
        page.table(parts.drop(columns=[*is_zero.index[is_zero], *["model"] * (parts["model"].nunique() == 1)]))
    if bill := model.logged_bill:
        served = f" That route did not cache as asked: {'; '.join(bill.departures)}." * bool(bill.departures)
        page.say(
            f"As a check, the model puts {bill.calls:,} logged calls at {usd(bill.modelled_usd)} on the route that "
            f"served them. Their counters come to {usd(bill.billed_usd)}, so it is {abs(bill.error):.1%} off."
            f"{served}"
        )
    for route in investigation.run.compared:
        figures = investigation.study.routes[route]
        if (fixed := figures["monthly_gap_usd_fixed_lifetime"]) and usd(fixed) != usd(figures["monthly_gap_usd"]):
            page.say(
                "For reference: if a read did not restart an entry's lifetime, "
                f"the gap on `{route}` would be {usd(fixed)}."
            )


def _gap_sentence(investigation: Investigation, route: str) -> str:
    """What a route costs beyond the baseline, with its range, or why that is unknown."""
    model, (_, gap, low, high) = investigation.study.model, investigation.gaps.loc[route].to_numpy()
    if pd.isna(low):
        return f"The cost of `{route}` is unknown: none of the traffic has prices and counts on both routes."
    between = f"{usd(low)} to {usd(high)}" + ", where a minus is a saving" * ("-" in usd(low))
    if pd.notna(gap):
        ranged = f" (range {between})" * (usd(low) != usd(high) and not is_nothing(gap))
        return f"`{route}` {_costs(investigation, route, 'the baseline')}{ranged}.{_left_out(investigation, route)}"
    if any(doubt.about == "counters" for name in (route, investigation.run.baseline) for doubt in model.doubts[name]):
        return (
            f"The cost of `{route}` is unknown, because nothing shows what was cached. From fully cached to uncached, "
            f"the gap {model.period} is {between}."
        )
    return (
        f"Whether `{route}` costs more or less depends on how often production reuses these prompts, which the sample "
        f"does not show: the gap {model.period} is {between}. A sample that `capkit sample` drew from a log settles it."
    )


def own_changes(investigation: Investigation) -> None:
    """What capkit itself skipped, dropped or added, which no route is blamed for."""
    run = investigation.run
    lines = [("all", f"Skipped: {reason}", rows) for reason, rows in run.skipped.items()]
    lines += [("all", f"Added: {change}", rows) for change, rows in run.plan.added.items()]
    for route, fields in run.not_carried.items():
        lines += [(route, f"Not carried into its API: `{field}`", rows) for field, rows in fields.items()]
    tagged = sum(call.tagged for call in run.calls)
    tags = f"{tagged:,} of {counted(len(run.calls), 'call')} had a tag that keeps each route's cache apart."
    tags += " The rest went untagged, so one route may have warmed the cache for another." * (tagged < len(run.calls))
    page.say(
        run.origin if run.plan.recorded else tags,
        None if lines else "No row was skipped, and no field was dropped or added.",
    )
    page.table(pd.DataFrame(lines, columns=["route", "what capkit did", "rows"]))


def provenance(investigation: Investigation) -> None:
    """The run, what its costs assume, and the prices behind them."""
    model = investigation.study.model
    page.provenance(page.run_facts(investigation.run))
    notes = [*model.demand.notes, "All routes are priced with the same output, so longer answers do not move the gap."]
    if investigation.calls_per_day is None and any(
        own["fixed_monthly_usd"] for own in investigation.study.routes.values()
    ):
        notes.append("Costs for 1,000 calls leave out `fixed_monthly_usd`.")
    if not model.demand.is_played:
        notes.append(
            "Reuse is assumed: a prefix that several conversations share recurs in proportion, and one that a single "
            "conversation has is not reused outside it. The range allows for more."
        )
    if not (model.demand.is_played or model.demand.turns) and model.demand.trace.calls["earlier"].any():
        notes.append(
            "Nothing gives the pauses within conversations, so each turn is taken to come within the lifetime."
        )
    page.say(
        " ".join(notes), "A range spans the behaviours that still fit, and what the log or the sample leaves open."
    )
    costs.assumptions([model])
