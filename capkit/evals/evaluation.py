"""The whole eval: get scores, compare each route with the baseline, and apply the rule."""

from pathlib import Path

import pandas as pd
from msgspec import Struct

from capkit.config import Config
from capkit.config.sections import Rule
from capkit.errors import CapkitError
from capkit.evals.compare import (
    Consistency,
    Gap,
    consistency,
    gap_over,
    pair_tasks,
    pass_rates,
    workload_gaps,
    workload_level,
)
from capkit.evals.decision import Decision, decide
from capkit.evals.findings import route_findings, sharing_the_blame, trial_findings
from capkit.evals.replayed import NOT_REPLAYED, Replayed, check_routes, read_replay
from capkit.evals.results import Files
from capkit.evals.rule import Standing, in_force_at, read_register, register_path, stamp, standing
from capkit.evals.scores import Scores, read_scores, run_tasks
from capkit.files import StrPath, parse_time
from capkit.findings import Finding, rank
from capkit.intervals import shared_level
from capkit.notebook import example, hides_errors
from capkit.runs import Plan, RouteInfo, load_plan
from capkit.runs.folder import holds_run

DEFAULT_BASELINE = "direct"


class Comparison(Struct, frozen=True):
    """One route against the baseline."""

    pairs: pd.DataFrame  # see `pair_tasks`
    gap: Gap
    workloads: dict[str, Gap]
    consistency: Consistency
    replayed: Replayed | None
    decision: Decision | None  # None without a rule
    first_decision: Decision | None  # under the rule that was in force, if it has changed since
    gap_among_routes: Gap  # with an interval that holds for all routes at once
    holds_among_routes: bool | None  # whether what may move still may, by such intervals; None if nothing may


class Evaluation(Struct, frozen=True):
    """Everything that the eval notebook shows."""

    scores: Scores
    baseline: str
    rates: pd.DataFrame  # by route, the baseline first
    run_rates: pd.DataFrame
    workload_rates: pd.DataFrame
    comparisons: dict[str, Comparison]
    findings: list[Finding]
    rule: Rule | None
    standing: Standing
    replay: Plan | None
    replay_came_first: bool  # the replay's results could be seen before the rule was fixed

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self.rates)} routes in {self.scores.folder}>"


@hides_errors
def evaluate(
    config: Config,
    *,
    results: Files | None = None,
    tasks: StrPath | None = None,
    runs: int = 3,
    baseline: str = DEFAULT_BASELINE,
    replay_run: StrPath | None = None,
    run_dir: StrPath | None = None,
) -> Evaluation:
    """Run `tasks` or read `results`, and judge them. With neither, take up `run_dir` or run the example tasks."""
    if results and tasks:
        raise CapkitError("Give either `results` (scores that exist) or `tasks` (to run them), not both.")
    registered = read_register(register_path(config.path)) if config.path else []
    replay_folder = Path(str(replay_run))
    plan, replayed = read_replay(replay_folder) if replay_run else (None, {})

    def ordered(names: list[str], known: dict[str, RouteInfo], simulated: bool) -> list[str]:
        names = _baseline_first(names, str(baseline), next(iter(config.routes), None) if results else names[0])
        if plan:
            check_routes(plan, replay_folder, names, known, simulated)
        return names

    known = _configured_routes(config) if plan else {}
    if results:
        scores = read_scores(results, config, registered, run_dir)
    else:
        if config.routes:  # whatever would be refused afterwards is refused before it is paid for
            ordered(list(config.routes), known, any(route.simulated for route in config.routes.values()))
        scores = run_tasks(_tasks_path(tasks, config, run_dir), runs, config, registered, run_dir)
    known = scores.run.routes if scores.run and not scores.run.plan.recorded else known
    first, *others = names = ordered(list(scores.trials["route"].unique()), known, scores.simulated)

    trials = scores.trials.sort_values(
        "route", key=lambda routes: routes.map({n: i for i, n in enumerate(names)}), kind="stable"
    )
    stands = standing(stamp(config), scores.in_force)
    by_name = {name.casefold(): each for name, each in replayed.items()}
    # A route that the replay lacks has none of the replay's conditions measured.
    unreplayed = NOT_REPLAYED if plan else None
    comparisons = {
        route: _compare(trials, first, route, config.rule, stands, by_name.get(route.casefold(), unreplayed))
        for route in others
    }
    findings = scores.findings + trial_findings(
        trials, {f.route for f in scores.findings if f.code == "response_cached"}
    )
    for route, each in comparisons.items():
        findings += route_findings(route, each.pairs, each.workloads, each.consistency, config.rule, len(others))
    if scores.run:
        findings = [sharing_the_blame(finding, scores.run.not_carried) for finding in findings]
    before_replay = in_force_at(registered, parse_time(plan.created)) if plan else None
    return Evaluation(
        scores=scores,
        baseline=first,
        rates=pass_rates(trials, ["route"]),
        run_rates=pass_rates(trials, ["route", "run"]),
        workload_rates=pass_rates(trials, ["route", "workload"], workload_level(trials)),
        comparisons=comparisons,
        findings=rank(findings),
        rule=config.rule,
        standing=stands,
        replay=plan,
        replay_came_first=bool(
            plan
            and stands.in_force
            and parse_time(plan.created) < parse_time(stands.in_force.registered_at)
            and not (before_replay and before_replay.sha256 == stands.sha256)
        ),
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
            "Name `tasks` to run on your routes, or `results` to read. The example runs only on the sandbox."
        )
    return example("tasks.jsonl")


def _baseline_first(names: list[str], baseline: str, configured: str | None) -> list[str]:
    """The routes with the baseline in front. Without a `direct`, the config's first route is the default one."""
    wanted = [baseline.strip(), *([configured] if configured and baseline == DEFAULT_BASELINE else [])]
    found = next((name for each in wanted for name in names if name.casefold() == each.casefold()), None)
    if found is None and not (baseline == DEFAULT_BASELINE and len(names) == 1):
        raise CapkitError(
            f"There is no route `{baseline}` to compare with. Pass `-p baseline NAME` with one of: "
            f"{', '.join(names[:20])}. Or name the files' routes, as in direct=a.eval,gateway=b.eval."
        )
    return sorted(names, key=lambda name: name != found)


def _compare(
    trials: pd.DataFrame, baseline: str, route: str, rule: Rule | None, stands: Standing, replayed: Replayed | None
) -> Comparison:
    pairs, routes = pair_tasks(trials, baseline, route), trials["route"].nunique() - 1
    decision, holds = decide(pairs, rule, replayed) if rule else None, None
    if rule and decision and decision.workloads:
        holds = routes == 1 or set(decision.workloads) <= set(decide(pairs, rule, replayed, routes).workloads)
    first_rule = stands.in_force.rule if stands.in_force and stands.timing == "changed" else None
    return Comparison(
        pairs,
        gap_over(pairs),
        workload_gaps(pairs),
        consistency(trials, baseline, route),
        replayed,
        decision,
        decide(pairs, first_rule, replayed) if first_rule and first_rule != rule else None,
        gap_over(pairs, shared_level(routes)),
        holds,
    )
