"""A whole replay: send a sample, judge what came back, and write the shareable files."""

from pathlib import Path
from statistics import fmean, median

import pandas as pd
from msgspec import Struct

from capkit.cache.follow_ups import send_follow_ups
from capkit.cache.replayed import fit_behaviours
from capkit.checks import response_findings
from capkit.config import Config
from capkit.config.costs import Traffic
from capkit.cost.production import Production, check_names, read_production
from capkit.cost.replayed import CostModel, cost_model, doubts_that_matter, monthly_costs, ttl_windows
from capkit.cost.study import Study, study
from capkit.diff import diff_run
from capkit.errors import CapkitError
from capkit.examples import STARTER, example
from capkit.files import StrPath
from capkit.findings import Finding, rank
from capkit.frames import calls_frame, pairs_frame
from capkit.groups import grouped, known
from capkit.replay import send
from capkit.runs import Run, load_plan
from capkit.runs.folder import TRACE, holds_run
from capkit.runs.load import load_rows
from capkit.sample import Sample, read_sample
from capkit.summary import call_stats, route_stats, write_csv, write_summary
from capkit.trace import write_trace


class Investigation(Struct, frozen=True):
    """What a replay found. Only `run` and `study` hold private text."""

    run: Run
    findings: list[Finding]
    calls: pd.DataFrame
    diffs: pd.DataFrame  # one line for each path that differs
    usage: pd.DataFrame  # calls, tokens and latency by route, workload and streaming
    windows: pd.DataFrame
    costs: pd.DataFrame
    study: Study

    def __repr__(self) -> str:
        return f"<Investigation with {len(self.findings)} findings in {self.run.path}>"


def investigate(sample: StrPath | None, config: Config, run_dir: StrPath | None = None) -> Investigation:
    """Replay a sample file and write summary.json. With no sample, take up `run_dir`, or replay the example."""
    run, production = replay(sample, config, run_dir)
    calls = calls_frame(run.calls, run.rates)
    diffs = diff_run(run)
    model = measure(run, production, config, pairs_frame(calls, run.baseline))
    windows = ttl_windows(model)
    return conclude(calls, diffs, model, windows, monthly_costs(model, windows))


def replay(sample: StrPath | None, config: Config, run_dir: StrPath | None = None) -> tuple[Run, Production]:
    """Check everything, then send the sample down each route. Returns the run, and the traffic that it stands for."""
    folder = Path(str(run_dir)) if run_dir else None
    rows, traffic = _choose_sample(sample, config, folder), config.traffic or Traffic()
    if len(config.routes) == 1 and not all(row.responses for row in rows.rows):
        raise CapkitError(f"{config.path}: a replay compares routes, and there is one. Add a second [routes.NAME].")
    check_names(traffic, {row.workload for row in rows.rows}, list(config.routes))
    production = read_production(traffic, rows.path, folder and folder / TRACE)
    run = send(rows, config, run_dir, follow_ups=config.replay.follow_ups)
    # The run keeps the trace, so that its figures outlive the next `capkit sample`.
    if run.path and production.trace is not None and not traffic.log and not (run.path / TRACE).exists():
        write_trace(production.trace, run.path / TRACE)
    return run, production


def measure(run: Run, production: Production, config: Config, pairs: pd.DataFrame | None = None) -> CostModel:
    """Fit each route's behaviour, measure again what that leaves open, and give production's calls the result."""
    model = cost_model(fit_behaviours(run, config, pairs), production)
    followed = send_follow_ups(model.fitted, config, doubts_that_matter(model))
    return model if followed is run else cost_model(fit_behaviours(followed, config, model.fitted.pairs), production)


def conclude(
    calls: pd.DataFrame, diffs: pd.DataFrame, model: CostModel, windows: pd.DataFrame, costs: pd.DataFrame
) -> Investigation:
    """Gather the frames of a replay, rank its findings, and write the shareable files."""
    run, priced = model.fitted.run, study(model, costs)
    findings = rank(response_findings(run, diffs) + priced.findings)
    found = Investigation(run, findings, calls, diffs, usage_table(run), windows, costs, priced)
    _write_outputs(found)
    return found


def _choose_sample(sample: StrPath | None, config: Config, folder: Path | None) -> Sample:
    plan = load_plan(folder) if folder and holds_run(folder) else None
    if folder and plan and not sample:
        return Sample(load_rows(folder), plan.sample_sha256, plan.sample_name, Path(plan.sample_path))
    if not sample and config.routes:
        raise CapkitError("No sample is named. Pass `-p sample FILE`; `capkit sample` makes one from your logs.")
    # A checkout keeps the example in data/, where `capkit init` puts it beside the notebooks.
    in_checkout = Path.cwd() == (STARTER / "notebooks").resolve()
    if sample == "s.jsonl" and in_checkout and not config.routes and not Path(sample).exists():
        sample = None
    # A finished run is read again without its config, and its rows must come out as they did then.
    stored = [route.api for route in plan.routes.values() if not route.simulated] if plan and not plan.recorded else []
    apis = [route.api for route in config.routes.values()] or stored
    return read_sample(str(sample or example("s.jsonl")), apis[0] if apis else None)


def usage_table(run: Run) -> pd.DataFrame:
    """Calls, errors, mean tokens, cached share and median latency, by workload, streaming and route."""
    groups = grouped(run.calls, lambda call: (call.row.workload, call.stream, call.route))
    order = list(run.routes)
    lines = []
    for workload, stream, route in sorted(groups, key=lambda key: (*key[:2], order.index(key[2]))):
        calls = groups[workload, stream, route]
        done = [call for call in calls if not call.error and not call.repeat]
        lines.append(
            {"workload": workload, "streamed": stream, "route": route}
            | call_stats(calls)
            | {
                "total_p50_s": known(median, [call.total_s for call in done]),
                "input_tokens": known(fmean, [call.usage.input_tokens for call in done]),
                "output_tokens": known(fmean, [call.usage.output_tokens for call in done]),
            }
        )
    return pd.DataFrame(lines)


def _write_outputs(found: Investigation) -> None:
    run, folder = found.run, found.run.path or Path()
    write_summary(
        folder,
        run.simulated,
        {name: stats | found.study.routes[name] for name, stats in route_stats(run).items()},
        found.findings,
        baseline=run.baseline,
        workloads=found.study.workloads,
        planned_calls=run.plan.calls,
        stopped=run.stopped,
        skipped=run.skipped,
        not_carried=run.not_carried,
        added_by_capkit=run.plan.added,
    )
    tables = {"paths": found.diffs, "usage": found.usage, "costs": pd.DataFrame(found.study.workloads)}
    for name, frame in tables.items():
        write_csv(frame.assign(simulated=run.simulated), folder / f"{name}.csv")
