"""A whole replay: send a sample, judge what came back, and write the shareable files. replay.ipynb takes each step."""

from pathlib import Path
from typing import Any

import msgspec
import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict, replace

from capkit.apis.models import same_model
from capkit.cache.findings import behaviours_frame
from capkit.cache.follow_ups import send_follow_ups
from capkit.cache.replayed import fit_behaviours, prefixes_frame
from capkit.checks import response_findings
from capkit.config import Config
from capkit.config.sections import EVERY_MODEL, Traffic, check_prices
from capkit.cost.model import Lifetime, asking_for, monthly_costs, ttl_windows
from capkit.cost.production import Production, check_names, checked_production, production_of, read_production
from capkit.cost.replayed import ReplayModel, cost_model, doubts_that_matter
from capkit.cost.study import Study, study
from capkit.diff import diff_run
from capkit.errors import CapkitError, suggest
from capkit.files import StrPath
from capkit.findings import Finding, rank
from capkit.frames import call_stats, calls_frame, is_edited, pairs_frame
from capkit.notebook import STARTER, example, hides_errors, setting_advice
from capkit.replay import send
from capkit.runs import Run, load_plan
from capkit.runs.folder import TRACE, holds_run
from capkit.runs.load import load_rows
from capkit.sample import Sample, read_sample
from capkit.summary import cost_terms, route_stats, write_csv, write_summary
from capkit.trace import write_trace


class Replayed(Struct, frozen=True):
    """A sample that has been sent, with the traffic that it stands for and the settings that it was sent under."""

    run: Run
    production: Production
    config: Config

    def __repr__(self) -> str:
        return repr(self.run)

    @property
    def baseline(self) -> str:
        """The route that the others are compared with."""
        return self.run.baseline

    @property
    def simulated(self) -> bool:
        """Whether the sandbox answered in place of any route."""
        return self.run.simulated


class Investigation(Struct, frozen=True):
    """What a replay found. Only `run` and `study` lead to private text."""

    run: Run
    findings: list[Finding]
    calls: pd.DataFrame
    diffs: pd.DataFrame
    windows: pd.DataFrame
    costs: pd.DataFrame
    study: Study
    config: Config
    is_what_if: bool = False
    lifetime: Lifetime | None = None  # of a what-if
    edited: tuple[str, ...] = ()  # the frames that were changed before they were gathered

    def __repr__(self) -> str:
        return f"<Investigation with {len(self.findings)} findings in {self.run.path}>"

    @property
    def usage(self) -> pd.DataFrame:
        """Calls, errors, cached share, median times and mean tokens, by workload, streaming and route."""
        usage = call_stats(self.calls, ["workload", "stream", "route"]).reset_index()
        order = usage["route"].map(list(self.run.routes).index)
        usage = usage.assign(order=order).sort_values(["workload", "stream", "order"], ignore_index=True)
        return usage.drop(columns="order").rename(columns={"stream": "streamed"})

    @property
    def pairs(self) -> pd.DataFrame:
        """Each call on a compared route, beside the baseline's."""
        return pairs_frame(self.calls, self.run.baseline)

    @property
    def prefixes(self) -> pd.DataFrame:
        """Each call's cacheable prefixes."""
        return prefixes_frame(self.study.model.fitted)

    @property
    def gaps(self) -> pd.DataFrame:
        """Each route's cost and its gap to the baseline, with the gap's range, in a month or for 1,000 calls."""
        cost, gap = (
            ("monthly_usd", "monthly_gap_usd")
            if self.calls_per_day
            else ("usd_per_1000_calls", "gap_usd_per_1000_calls")
        )
        lines = [
            (name, own[cost], own[gap], *(own[f"{gap}_range"] or (None, None)))
            for name, own in self.study.routes.items()
        ]
        columns = ["route", "cost_usd", "gap_usd", "gap_low_usd", "gap_high_usd"]
        return (
            pd.DataFrame(lines, columns=columns)
            .set_index("route")
            .astype(float)
            .rename_axis(columns=self.study.model.period)
        )

    @property
    def calls_per_day(self) -> float | None:
        """The volume that the costs are for; None if it is unknown."""
        return self.study.model.demand.production.calls_per_day

    def what_if(
        self, *, prices: dict[str, Any] | None = None, lifetime: Lifetime | None = None, **traffic: Any
    ) -> "Investigation":
        """The same run under other `[prices]`, `[traffic]` keys or cache lifetime. Nothing is sent or written."""
        model = self.study.model
        production, fitted, config = model.demand.production, model.fitted, self.config
        lifetime = lifetime or self.lifetime
        if lifetime not in (None, "short", "long"):
            raise CapkitError('what_if: `lifetime` must be "short" or "long".')
        if unknown := traffic.keys() - set(Traffic.__struct_fields__):
            raise CapkitError(f"what_if has no `{min(unknown)}`. {suggest(min(unknown), Traffic.__struct_fields__)}")
        if not isinstance(prices, dict | None):
            raise CapkitError('what_if: `prices` is a table as under `[prices]`, such as {"MODEL": {"input": 2.4}}.')
        try:
            traffic, prices = msgspec.to_builtins([traffic, prices or {}], enc_hook=lambda number: number.item())
            changed = msgspec.convert(asdict(production.traffic) | traffic, Traffic)
            priced = check_prices(prices or {}).keys() - {EVERY_MODEL}
        except (ValueError, AttributeError) as error:
            raise CapkitError(f"what_if: {error}.") from None
        models = {call.model or "" for call in self.run.calls}
        if name := next((name for name in priced if not any(same_model(name, one) for one in models)), None):
            raise CapkitError(f"what_if: no call went to the model `{name}`. {suggest(name, models)}")
        check_names(changed, {row.workload for row in self.run.rows}, list(self.run.routes))
        is_other_log = changed.log != production.traffic.log
        production = (
            read_production(changed) if is_other_log else production_of(changed, production.trace, production.arrivals)
        )
        if unused := traffic.keys() & production.unused_keys:
            raise CapkitError(f"what_if: `{min(unused)}` would change nothing, since the log gives each call's time.")
        if prices:
            config = replace(config, prices=config.prices | prices)
            fitted = replace(fitted, run=fitted.run.repriced(config))
        model = cost_model(fitted, production)
        model = replace(model, demand=asking_for(model.demand, lifetime)) if lifetime else model
        windows = ttl_windows(model)
        other = _gathered(config, calls_frame(fitted.run), self.diffs, model, windows, monthly_costs(model, windows))
        return replace(other, is_what_if=True, lifetime=lifetime)


def investigate(sample: StrPath | None, config: Config, run_dir: StrPath | None = None) -> Investigation:
    """Replay a sample file and write summary.json. With no sample, take up `run_dir`, or replay the example."""
    replayed = replay_sample(sample, config, run_dir)
    calls = calls_frame(replayed.run)
    diffs = diff_run(replayed.run)
    model = fit_routes(replayed, pairs_frame(calls, replayed.baseline))
    windows = ttl_windows(model)
    return conclude(replayed, calls, diffs, model, windows, monthly_costs(model, windows))


@hides_errors
def replay_sample(sample: StrPath | None, config: Config, run_dir: StrPath | None = None) -> Replayed:
    """Check everything, so that a mistake costs nothing, and then send the sample down each route."""
    folder = Path(str(run_dir)) if run_dir else None
    rows = _choose_sample(sample, config, folder)
    production = checked_production(rows, config, folder and folder / TRACE)
    run = send(rows, config, run_dir, follow_ups=config.replay.follow_ups)
    # The run keeps the trace, so that its figures outlive the next `capkit sample`.
    if run.path and production.trace is not None and not production.traffic.log and not (run.path / TRACE).exists():
        write_trace(production.trace, run.path / TRACE)
    return Replayed(run, production, config)


@hides_errors
def fit_routes(replayed: Replayed, pairs: pd.DataFrame) -> ReplayModel:
    """Fit each route's behaviour, measure again what that leaves open, and give production's calls the result."""
    run, production = replayed.run, replayed.production
    if "base_call" not in pairs:
        raise CapkitError("fit_routes takes the frame that `capkit.pairs_frame(calls, baseline)` gives.")
    model = cost_model(fit_behaviours(run, pairs, production.traffic), production)
    followed = send_follow_ups(model.fitted, replayed.config, doubts_that_matter(model))
    return model if followed is run else cost_model(fit_behaviours(followed, pairs, production.traffic), production)


def behaviours(model: ReplayModel) -> pd.DataFrame:
    """What each route does to each workload's calls, in words."""
    return behaviours_frame(model.fitted.judged.values(), model.fitted.billed_as)


@hides_errors
def conclude(
    replayed: Replayed,
    calls: pd.DataFrame,
    diffs: pd.DataFrame,
    model: ReplayModel,
    windows: pd.DataFrame,
    costs: pd.DataFrame,
) -> Investigation:
    """Gather the frames of a replay, rank its findings, and write the shareable files unless a frame was edited."""
    investigation = _gathered(replayed.config, calls, diffs, model, windows, costs)
    frames = {"calls": calls, "diffs": diffs, "windows": windows, "costs": costs}
    if edited := tuple(name for name, frame in frames.items() if is_edited(frame)):
        return replace(investigation, edited=edited)
    run, folder = investigation.run, investigation.run.path or Path()
    stats = route_stats(calls, run.routes, stopped=bool(run.stopped))
    write_summary(
        folder,
        run.simulated,
        {name: stats[name] | figures for name, figures in investigation.study.routes.items()},
        investigation.findings,
        baseline=run.baseline,
        workloads=investigation.study.workloads,
        calls_per_day=investigation.calls_per_day,
        cost_terms=cost_terms(replayed.config, run.routes),
        planned_calls=run.plan.calls,
        follow_up_calls=sum(len(stage.calls) for stage in run.follow_ups),
        logged_bill_error=model.logged_bill and round(model.logged_bill.error, 4),
        stopped=run.stopped,
        redaction=run.plan.redaction or None,
        sent_to=run.sent_to,
        skipped=run.skipped,
        not_carried=run.not_carried,
        added_by_capkit=run.plan.added,
    )
    tables = {
        "paths": diffs.drop(columns="rows"),
        "usage": investigation.usage,
        "costs": pd.DataFrame(investigation.study.workloads),
        "working": costs,
    }
    for name, frame in tables.items():
        write_csv(frame.assign(simulated=run.simulated), folder / f"{name}.csv")
    return investigation


def _gathered(
    config: Config,
    calls: pd.DataFrame,
    diffs: pd.DataFrame,
    model: ReplayModel,
    windows: pd.DataFrame,
    costs: pd.DataFrame,
) -> Investigation:
    run, priced = model.fitted.run, study(model, costs)
    findings = rank(response_findings(run, diffs) + priced.findings)
    return Investigation(run, findings, calls, diffs, windows, costs, priced, config)


def _choose_sample(sample: StrPath | None, config: Config, folder: Path | None) -> Sample:
    plan = load_plan(folder) if folder and holds_run(folder) else None
    if folder and plan and not sample:
        return Sample(load_rows(folder), plan.sample_sha256, plan.sample_name, Path(plan.sample_path))
    if not sample and config.routes:
        raise CapkitError(
            f"No sample is named: {setting_advice('sample', 's.jsonl')}. `capkit sample` makes one from your logs."
        )
    # A checkout keeps the example in data/, where `capkit init` puts it beside the notebooks.
    in_checkout = Path.cwd() == (STARTER / "notebooks").resolve()
    if sample == "s.jsonl" and in_checkout and not config.routes and not Path(sample).exists():
        sample = None
    # A finished run is read again without its config, and its rows must come out as they did then.
    stored = [route.api for route in plan.routes.values() if not route.simulated] if plan and not plan.recorded else []
    apis = [config.baseline_api] if config.routes else stored
    return read_sample(str(sample or example("s.jsonl")), apis[0] if apis else None)
