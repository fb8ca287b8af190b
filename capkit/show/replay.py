"""The replay notebook's own sentences and tables."""

from collections import Counter

import pandas as pd

from capkit.investigation import Investigation
from capkit.show import page
from capkit.show.costs import gap_sentence, money_keys
from capkit.summary import route_stats
from capkit.text import counted, listed, percent, usd

_LOSSES = {
    "cache_not_delivered": "the prompt cache",
    "cache_never_read": "the prompt cache",
    "cache_partial": "part of the prompt cache",
    "cache_ttl_downgraded": "the cache's lifetime",
    "signature_lost": "signed reasoning",
    "stop_reason_collapsed": "the reason an answer ended",
    "stream_buffered": "prompt streaming",
    "stream_truncated": "the ends of streams",
    "field_lost": "fields of the answer",
    "type_changed": "the types of fields",
    "usage_inconsistent": "correct token counts",
    "prompt_inflated": "money on extra input",
    "model_changed": "the model asked for",
    "response_cached": "fresh answers",
    "errors_higher": "calls to errors",
}
_NAMED_LOSSES = 3
_MOST_ROUTES_WITH_DETAIL = 2


def answer(found: Investigation) -> None:
    """The verdict on each route, its cost, and what to do next."""
    run = found.run
    routes = run.compared
    sentences = [_verdict(found, route) for route in routes] or [f"Only {run.baseline} has responses to read."]
    if run.stopped:
        sentences.append(f"The spending cap stopped the run after {len(run.calls):,} of {run.plan.calls:,} calls.")
    page.answer(" ".join(sentences), _figures(found), found.findings, _next_steps(found), run.simulated)


def _verdict(found: Investigation, route: str) -> str:
    pairs = sum(not call.repeat for _, call in found.run.pairs(route))
    if not pairs:
        return f"No request succeeded on both {found.run.baseline} and {route}, so nothing is known of {route}."
    own = [finding for finding in found.findings if finding.route == route]
    lost = list(dict.fromkeys(_LOSSES.get(f.code, f.code.replace("_", " ")) for f in own if f.severity == "loss"))
    if len(lost) > _NAMED_LOSSES:
        lost[_NAMED_LOSSES - 1 :] = [counted(len(lost) - _NAMED_LOSSES + 1, "other thing")]
    if lost:
        verdict = f"Route {route} loses {listed(lost)}."
    else:
        reviews = sum(finding.severity == "review" for finding in own)
        verdict = f"Route {route} showed no loss on {counted(pairs, 'request')}"
        verdict += f", with {counted(reviews, 'point')} to review." if reviews else "."
    return f"{verdict} {gap_sentence(found.study, route, brief=True)}"


def _figures(found: Investigation) -> dict[str, str]:
    run, stats = found.run, route_stats(found.run)
    cost, gap, unit = money_keys(found.study)
    figures = {}
    for route, money in found.study.routes.items():
        if route != run.baseline:
            figures[f"gap {unit}, {route}"] = _amount(money[gap], money[f"{gap}_range"])
        if len(run.routes) <= _MOST_ROUTES_WITH_DETAIL or route == run.baseline:
            figures[f"{unit} on {route}"] = _amount(money[cost], money[f"{cost}_range"])
    figures = dict(sorted(figures.items(), key=lambda figure: not figure[0].startswith("gap ")))
    if len(run.routes) == _MOST_ROUTES_WITH_DETAIL:
        shares = [route["cached_share"] for route in stats.values()]
        figures[f"of input cached, {' → '.join(stats)}"] = " → ".join(percent(share, 0) for share in shares)
    return figures


def _amount(amount: float | None, span: list[float] | None) -> str:
    return f"{usd(span[0])} to {usd(span[1]).removeprefix('USD ')}" if amount is None and span else usd(amount)


def _next_steps(found: Investigation) -> list[str]:
    run, steps = found.run, []
    if run.stopped:
        steps.append("Raise `max_usd` under `[replay]`, and run again with the same `run_dir` to finish.")
    steps += dict.fromkeys(finding.remedy for finding in page.most_important(found.findings, 2) if finding.remedy)
    for route in run.compared:
        losses = [finding for finding in found.findings if finding.route == route and finding.severity == "loss"]
        harmed = {workload for finding in losses for workload in finding.workloads}
        measured = [line["workload"] for line in found.study.workloads if line["route"] == route and line["pairs"]]
        if (clear := [name for name in measured if name not in harmed]) and losses and all(f.workloads for f in losses):
            steps.append(f"Consider moving only what showed no loss on {route}: {', '.join(clear[:8])}.")
    if found.study.model.demand.calls_per_day is None:
        steps.append(
            "Put `calls_per_day` under `[traffic]` for monthly figures. The same `run_dir` sends nothing again."
        )
    steps.append("Run `eval.ipynb` with this run as `replay_run`: it checks the answers, and ends in the decision.")
    return steps


def usage(found: Investigation) -> None:
    """Calls, tokens and latency by route and workload, and why calls failed."""
    names = {
        "ttft_p50_s": "first token, s",
        "total_p50_s": "whole call, s",
        "input_tokens": "mean input tokens",
        "output_tokens": "mean output tokens",
    }
    formats = {"cached_share": ".1%"} | {name: ".3f" if name.endswith(", s") else ",.0f" for name in names.values()}
    page.table(found.usage.rename(columns=names), formats)
    errors = Counter((call.route, call.error) for call in found.run.calls if call.error)
    failed = "; ".join(f"{route}, `{error}` {count:,}" for (route, error), count in errors.most_common())
    page.say(f"Failed calls count as neither differences nor savings: {failed}." if failed else "No call failed.")


def capkits_doing(found: Investigation) -> None:
    """What capkit itself skipped, dropped or added, which no route is blamed for."""
    run = found.run
    lines = [("all", f"Skipped: {reason}", rows) for reason, rows in run.skipped.items()]
    lines += [("all", f"Added: {change}", rows) for change, rows in run.plan.added.items()]
    for route, fields in run.not_carried.items():
        lines += [(route, f"Not carried into its API: `{field}`", rows) for field, rows in fields.items()]
    tagged = sum(call.tagged for call in run.calls)
    page.say(
        "The responses were recorded, so capkit sent nothing."
        if run.plan.recorded
        else f"{tagged:,} of {counted(len(run.calls), 'call')} had a tag that keeps each route's cache apart."
        + (
            " The rest went untagged, so one route may have warmed the cache for another."
            if tagged < len(run.calls)
            else ""
        ),
        None if lines else "No row was skipped, and no field was dropped or added.",
    )
    page.table(pd.DataFrame(lines, columns=["route", "what capkit did", "rows"]))
