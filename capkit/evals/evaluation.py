"""A whole eval: get scores, compare them, apply the rule, write the shareable files. eval.ipynb takes each step."""

from math import isnan
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from capkit.checks import response_cache_findings
from capkit.config import Config
from capkit.config.sections import Rule
from capkit.errors import CapkitError
from capkit.evals import compare
from capkit.evals.compare import Consistency, Gap
from capkit.evals.decision import Decision, Exclusion, decide
from capkit.evals.evidence import RouteEvidence
from capkit.evals.other_runs import OtherRuns, read_other_runs
from capkit.evals.results import Files, Source, read_results
from capkit.evals.rule import (
    Registration,
    RuleStatus,
    in_force_at,
    parse_registrations,
    read_register,
    register_path,
    rule_status,
    stamp,
)
from capkit.evals.tasks import grade_run, read_tasks
from capkit.files import StrPath, parse_time
from capkit.findings import Finding, rank
from capkit.intervals import rate_intervals, shared_level
from capkit.notebook import example, hides_errors, setting_advice
from capkit.runs import Plan, RouteInfo, Run, load_plan
from capkit.runs.folder import PLAN, default_folder, holds_run, private_folder
from capkit.summary import write_csv, write_summary

DEFAULT_BASELINE = "direct"
MAX_RUNS = 100  # each run is paid for, and more tasks narrow an interval far more than more runs do
TASK_SCORES = "task_scores.csv"
_NAMED_ROUTES = 20


class Scores(Struct, frozen=True, kw_only=True):
    """Trials, where they came from, and the rule and the replay that they are to be judged with."""

    trials: pd.DataFrame  # the baseline's first
    folder: Path
    began_s: float  # when the first call was made, as far as is known
    dated: bool  # False: `began_s` is only when a file was last saved
    rule: Rule | None
    rule_status: RuleStatus
    baseline: str = DEFAULT_BASELINE  # the route that the others are compared with
    run: Run | None = None
    sources: list[Source] = []
    findings: list[Finding] = []
    others: OtherRuns = field(default_factory=OtherRuns)
    replay_came_first: bool = False  # the replay's results could be seen before the rule was fixed

    def __repr__(self) -> str:
        return f"<Scores of {len(self.trials):,} trials in {self.folder}>"

    @property
    def simulated(self) -> bool:
        """Whether the sandbox gave the answers."""
        return self.run is not None and self.run.simulated

    @property
    def origin(self) -> str:
        """A sentence that says whether the answers are new, resumed, stored or made elsewhere."""
        if not self.run:
            return "The scores were made elsewhere, so this eval sent nothing."
        return " ".join(filter(None, [self.run.origin, self.run.slowed]))


class Comparison(Struct, frozen=True):
    """One route against the baseline."""

    gap: Gap
    workloads: dict[str, Gap]
    consistency: Consistency
    replayed: RouteEvidence | None
    decision: Decision | None  # None without a rule
    first_decision: Decision | None  # under the rule that was in force, if it has changed since
    gap_among_routes: Gap  # with an interval that holds for all routes at once
    holds_among_routes: bool | None  # whether what may move still may, by such intervals; None if nothing may


class Evaluation(Struct, frozen=True):
    """What an eval found. Only `scores.run` leads to private text."""

    scores: Scores
    trials: pd.DataFrame
    rates: pd.DataFrame
    pairs: pd.DataFrame
    gaps: pd.DataFrame
    workloads: pd.DataFrame
    comparisons: dict[str, Comparison]
    findings: list[Finding]

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self.rates)} routes in {self.scores.folder}>"

    @property
    def baseline(self) -> str:
        """The route that the others are compared with."""
        return self.scores.baseline


def evaluate(
    config: Config,
    *,
    results: Files | None = None,
    tasks: StrPath | None = None,
    runs: int = 3,
    baseline: str = DEFAULT_BASELINE,
    replay_run: StrPath | None = None,
    probe_run: StrPath | None = None,
    run_dir: StrPath | None = None,
) -> Evaluation:
    """Run `tasks` or read `results`, judge them, and write summary.json."""
    scores = score_routes(
        config,
        results=results,
        tasks=tasks,
        runs=runs,
        baseline=baseline,
        replay_run=replay_run,
        probe_run=probe_run,
        run_dir=run_dir,
    )
    return conclude_eval(scores, scores.trials, *compare.compare_trials(scores.trials, scores.baseline))


@hides_errors
def score_routes(
    config: Config,
    *,
    results: Files | None = None,
    tasks: StrPath | None = None,
    runs: int = 3,
    baseline: str = DEFAULT_BASELINE,
    replay_run: StrPath | None = None,
    probe_run: StrPath | None = None,
    run_dir: StrPath | None = None,
) -> Scores:
    """Run and grade `tasks`, or read `results`. With neither, take up `run_dir` or run the example tasks."""
    if results and tasks:
        raise CapkitError("Give either `results` (scores that exist) or `tasks` (to run them), not both.")
    registered = read_register(register_path(config.path)) if config.path else []
    others = read_other_runs(config, replay_run, probe_run)

    def checked_routes(names: list[str], known: dict[str, RouteInfo], simulated: bool) -> list[str]:
        names = _baseline_first(names, str(baseline), next(iter(config.routes), None) if results else names[0])
        others.check(names, known, simulated)
        return names

    known = _configured_routes(config) if others else {}
    if results:
        scores = _read_scores(results, config, registered, run_dir)
    else:
        if config.routes:  # whatever would be refused afterwards is refused before it is paid for
            checked_routes(list(config.routes), known, any(route.simulated for route in config.routes.values()))
        scores = _run_tasks(_tasks_path(tasks, config, run_dir), runs, config, registered, run_dir)
    known = scores.run.routes if scores.run and not scores.run.plan.recorded else known
    names = checked_routes(list(scores.trials["route"].unique()), known, scores.simulated)
    places = {name: place for place, name in enumerate(names)}
    return replace(
        scores,
        trials=scores.trials.sort_values("route", key=lambda own: own.map(places), kind="stable", ignore_index=True),
        baseline=names[0],
        others=others,
        replay_came_first=others.plan is not None and _came_before_rule(others.plan, scores.rule_status, registered),
    )


def conclude_eval(
    scores: Scores, trials: pd.DataFrame, rates: pd.DataFrame, pairs: pd.DataFrame, gaps: pd.DataFrame
) -> Evaluation:
    """Apply the rule to the frames of an eval, rank its findings, and write the shareable files."""
    _check_frames(trials, rates, pairs, gaps)
    overall, comparisons = compare.as_gaps(gaps), {}
    margin = scores.rule.margin_points / 100 if scores.rule else None
    known_caches = {finding.route for finding in scores.findings if finding.code == "response_cached"}
    findings = scores.findings + compare.trial_findings(trials, known_caches)
    for route, gap in overall.items():
        own = pairs[pairs["route"] == route]
        flips = compare.consistency(trials[trials["task"].isin(own["task"])], scores.baseline, route)
        comparisons[route] = _comparison(scores, route, own, gap, flips, len(overall))
        findings += compare.route_findings(own, gap, flips, margin, len(overall))
    if scores.run:
        findings = [compare.allow_for_translation(finding, scores.run.not_carried) for finding in findings]
    workloads = _workloads(trials, comparisons)
    evaluation = Evaluation(scores, trials, rates, pairs, gaps, workloads, comparisons, rank(findings))
    _write_shareable(evaluation)
    return evaluation


def _check_frames(trials: pd.DataFrame, rates: pd.DataFrame, pairs: pd.DataFrame, gaps: pd.DataFrame) -> None:
    """A cell that was not run again after `trials` changed would put figures of two sets of tasks side by side."""
    scored = trials.dropna(subset="score")
    counts = (
        (rates["tasks"], scored.groupby("route")["task"].nunique()),
        (gaps["paired_tasks"], pairs.groupby("route")["gap"].count()),
    )
    if any(given.sub(due, fill_value=0).any() for given, due in counts) or not pairs["task"].isin(trials["task"]).all():
        raise CapkitError(
            "`rates`, `pairs` and `gaps` are not all of the same `trials`. Run every cell from the one that computes "
            "`means` again."
        )


def _run_tasks(
    path: Path, runs: Any, config: Config, registered: list[Registration], run_dir: StrPath | None
) -> Scores:
    """Send each task `runs` times down each route, untagged. The rule goes into the plan before the first call."""
    from capkit.replay import send  # reading results needs no HTTP client

    if not str(runs).isdecimal() or not 1 <= int(runs) <= MAX_RUNS:
        raise CapkitError(f"`runs` must be a whole number from 1 to {MAX_RUNS}.")
    tasks, rule = read_tasks(path, config), stamp(config)
    notes = {"rules": msgspec.to_builtins([rule] if rule else []), "answer_key": tasks.answer_key}
    run = send(tasks.sample, config, run_dir, kind="eval", runs=int(runs), repeat=False, tag=False, notes=notes)
    assert run.path is not None
    findings = response_cache_findings(run)
    trials = grade_run(run, tasks, {finding.route for finding in findings if finding.severity == "loss"})
    if run.plan.recorded:  # the answers are older than the plan
        began_s = path.stat().st_mtime
        in_force = in_force_at(registered, began_s)
    else:
        began_s = parse_time(run.plan.created)
        in_force = next(iter(parse_registrations(run.plan.notes.get("rules", []), run.path / PLAN)), None)
    if run.plan.notes.get("answer_key") != tasks.answer_key:
        message = "Graders or expected answers were changed after the first call, when answers could be seen."
        remedy = "Say so when you share the result, or run the eval afresh."
        rows = tuple(trials["task"].unique())  # the plan keeps one digest for them all
        findings.append(Finding("eval_regraded", run.baseline, "review", message, remedy=remedy, rows=rows))
    return Scores(
        trials=trials,
        folder=run.path,
        began_s=began_s,
        dated=not run.plan.recorded,
        rule=config.rule,
        rule_status=rule_status(rule, in_force),
        run=run,
        findings=findings,
    )


def _read_scores(files: Files, config: Config, registered: list[Registration], run_dir: StrPath | None) -> Scores:
    """Read results that were made elsewhere. Only a rule that was registered can have come before them."""
    if holds_run(run_dir):
        raise CapkitError(f"{run_dir} holds a run of its own, whose summary would be replaced. Name a new run_dir.")
    trials, sources = read_results(files, config.eval)
    began_s = min(source.made_s for source in sources)
    return Scores(
        trials=trials,
        folder=private_folder(run_dir) if run_dir else default_folder("eval", [source.sha256 for source in sources]),
        began_s=began_s,
        dated=all(source.dated for source in sources),
        rule=config.rule,
        rule_status=rule_status(stamp(config), in_force_at(registered, began_s)),
        sources=sources,
    )


def _configured_routes(config: Config) -> dict[str, RouteInfo]:
    from capkit.replay import route_info  # reading results alone needs no HTTP client

    return {name: route_info(route, config) for name, route in config.routes.items()}


def _tasks_path(tasks: StrPath | None, config: Config, run_dir: StrPath | None) -> Path:
    if tasks:
        return Path(str(tasks))
    if holds_run(run_dir) and (plan := load_plan(str(run_dir))).kind == "eval":
        return Path(plan.sample_path)
    if config.routes:
        raise CapkitError(
            f"No tasks are named: {setting_advice('tasks', 'tasks.jsonl')}, or name `results` to read. "
            "The example runs only on the sandbox."
        )
    return example("tasks.jsonl")


def _baseline_first(names: list[str], baseline: str, configured: str | None) -> list[str]:
    """The routes with the baseline in front. Without a `direct`, the config's first route is the default one."""
    wanted = [baseline.strip(), *([configured] if configured and baseline == DEFAULT_BASELINE else [])]
    first = next((name for each in wanted for name in names if name.casefold() == each.casefold()), None)
    if first is None and not (baseline == DEFAULT_BASELINE and len(names) == 1):
        raise CapkitError(
            f"There is no route `{baseline}` to compare with: {setting_advice('baseline', 'NAME')}, with one of: "
            f"{', '.join(names[:_NAMED_ROUTES])}. Or name the files' routes, as in direct=a.eval,gateway=b.eval."
        )
    return sorted(names, key=lambda name: name != first)


def _came_before_rule(replay: Plan, status: RuleStatus, registered: list[Registration]) -> bool:
    """Whether a replay began before today's rule was first on record."""
    began_s = parse_time(replay.created)
    if (earlier := in_force_at(registered, began_s)) and earlier.sha256 == status.sha256:
        return False
    return status.in_force is not None and began_s < parse_time(status.in_force.registered_at)


def _comparison(
    scores: Scores, route: str, pairs: pd.DataFrame, gap: Gap, flips: Consistency, routes: int
) -> Comparison:
    rule, status = scores.rule, scores.rule_status
    replayed = scores.others.evidence(route)
    widened = compare.gap_over(pairs, shared_level(routes)) if routes > 1 else gap
    decision, holds = decide(pairs, gap, rule, replayed) if rule else None, None
    if rule and decision and decision.workloads:
        holds = routes == 1 or set(decision.workloads) <= set(decide(pairs, widened, rule, replayed, routes).workloads)
    first_rule = status.in_force.rule if status.in_force and status.timing == "changed" else None
    first_decision = decide(pairs, gap, first_rule, replayed) if first_rule and first_rule != rule else None
    return Comparison(gap, compare.workload_gaps(pairs), flips, replayed, decision, first_decision, widened, holds)


def _workloads(trials: pd.DataFrame, comparisons: dict[str, Comparison]) -> pd.DataFrame:
    """The pass rate of each route and workload, and the gap that the rule saw there."""
    keys = ["route", "workload"]
    lines = [(route, name, *gap) for route, each in comparisons.items() for name, gap in each.workloads.items()]
    gaps = pd.DataFrame(lines, columns=[*keys, *compare.GAP_COLUMNS]).set_index(keys).astype(float)
    means = trials.groupby([*keys, "task"], sort=False)["score"].mean()
    return rate_intervals(means.groupby(keys, sort=False), compare.workload_level(trials)).join(gaps)


def _write_shareable(evaluation: Evaluation) -> None:
    """Write summary.json, and each task's scores with the greatest loss first."""
    scores, status, trials = evaluation.scores, evaluation.scores.rule_status, evaluation.trials
    columns = ["route", "task", "workload", "where", "baseline", "routed", "gap"]
    task_scores = evaluation.pairs[columns].sort_values("gap", kind="stable").assign(simulated=scores.simulated)
    write_csv(task_scores, scores.folder / TASK_SCORES)

    counts = compare.status_counts(trials, ["route", "workload", "run"]).rename(columns={"error": "errors"})
    single_runs = rate_intervals(trials.groupby(["route", "run"])["score"])
    routes: dict[str, dict[str, Any]] = {
        route: own | {"runs": []} for route, own in _rate_records(evaluation.rates, counts).items()
    }
    for (route, run), own in _rate_records(single_runs, counts).items():
        routes[route]["runs"].append({"run": run} | own)
    for route, comparison in evaluation.comparisons.items():
        routes[route] |= _comparison_record(comparison)
    workloads = []
    for (route, name), own in _rate_records(evaluation.workloads, counts).items():
        gap = (
            _gap_record(evaluation.comparisons[route].workloads.get(name, Gap()))
            if route in evaluation.comparisons
            else {}
        )
        workloads.append({"route": route, "workload": name} | own | gap)
    rule = {"timing": status.timing, "sha256": status.sha256, "settings": scores.rule, "in_force": status.in_force}
    write_summary(
        scores.folder,
        scores.simulated,
        routes,
        evaluation.findings,
        baseline=scores.baseline,
        workloads=workloads,
        sent_to=scores.run.sent_to if scores.run else [],
        rule=None if status.timing == "none" else rule,
    )


def _rate_records(rates: pd.DataFrame, counts: pd.DataFrame) -> dict[Any, dict[Any, Any]]:
    """What summary.json says of each row of a frame of rates, by its index, with its share of `counts`."""
    totals = counts.groupby(level=rates.index.names).sum()
    intervals = [_ends(low, high) for low, high in zip(rates["low"], rates["high"], strict=True)]
    return rates[["tasks", "pass_rate"]].assign(interval=intervals).join(totals).to_dict("index")


def _ends(low: float, high: float) -> Any:
    return None if isnan(low) else (low, high)


def _gap_record(gap: Gap) -> dict[str, Any]:
    return {
        "paired_tasks": gap.tasks,
        "gap": gap.mean,
        "gap_interval": _ends(gap.low, gap.high),
        "worst_case_low": np.minimum(gap.low, gap.worst_low),
    }


def _exception_record(one: Exclusion) -> dict[str, Any]:
    causes = dict.fromkeys((each.cause, each.proven) for each in one.objections)
    objections = [{"cause": cause, "proven": proven} for cause, proven in causes]
    return asdict(one) | _gap_record(one.gap or Gap()) | {"objections": objections, "codes": one.codes}


def _comparison_record(comparison: Comparison) -> dict[str, Any]:
    decision, flips, widened = comparison.decision, comparison.consistency, comparison.gap_among_routes
    return _gap_record(comparison.gap) | {
        "gap_interval_among_routes": _ends(widened.low, widened.high),
        "holds_among_routes": comparison.holds_among_routes,
        "consistency": {
            "tasks": flips.tasks,
            "only_routed": len(flips.only_routed),
            "only_baseline": len(flips.only_baseline),
            "p_value": flips.p_value,
        },
        "decision": decision and decision.verdict,
        "migrate_workloads": decision and decision.workloads,
        "migrate_monthly_gap_usd": decision and decision.monthly_gap_usd,
        "migrate_monthly_gap_usd_range": decision and decision.monthly_gap_usd_range,
        "exceptions": decision and list(map(_exception_record, decision.exceptions)),
        "tasks_to_settle": decision and decision.tasks_to_settle,
        "decision_under_first_rule": comparison.first_decision and comparison.first_decision.verdict,
    }
