"""Check everything, then start a run or take up the one that a folder holds."""

import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

from msgspec.structs import replace

from capkit.apis.edits import route_tag
from capkit.apis.requests import model_of
from capkit.calls import Row
from capkit.config import Config, Route
from capkit.config.sections import FOLLOW_UP_SHARE
from capkit.errors import CapkitError
from capkit.files import OWNER_ONLY, StrPath
from capkit.groups import grouped
from capkit.logs.coverage import redaction_note
from capkit.notebook import hides_errors, rerun_advice, setting_advice, tell
from capkit.prices import freeze_prices
from capkit.replay.budget import Budget, expected_usd, require_prices
from capkit.replay.order import Job, link_jobs, plan_jobs
from capkit.replay.prepare import Survey, require_rows, survey
from capkit.replay.progress import drive
from capkit.replay.refusals import is_not_the_rows
from capkit.replay.sender import Sender
from capkit.replay.wire import endpoints_of
from capkit.runs import Call, Plan, RouteInfo, Run, load_plan, load_run, recorded_run
from capkit.runs.folder import (
    CALLS,
    FOLLOW_UPS_DUE,
    Writer,
    fingerprint,
    holds_run,
    mark_finished,
    outermost,
    refuse_changed,
    rows_sha256,
    run_folder,
    writing,
)
from capkit.runs.load import assemble_run, recorded_models
from capkit.runs.records import Entry
from capkit.sample import Sample
from capkit.text import counted, listed, usd

_SHAPING_SETTINGS = (
    "stream",
    "output_limit",
    "repeat_share",
    "seed",
    "isolate_caches",
    "allow_side_effects",
    "same_account",
)
_NO_USAGE = (
    "the stream does not ask for token counts. If none come, caching and cost will be unknown, and the cap will count "
    "far more than is spent. `stream = true` under [replay] asks for them, in a new run."
)


@hides_errors
def send(
    rows: Sample | list[Row],
    config: Config,
    run_dir: StrPath | None = None,
    *,
    kind: str = "replay",
    runs: int = 1,
    repeat: bool = True,
    tag: bool = True,
    spent_usd: float = 0.0,
    notes: dict[str, Any] | None = None,
    watch: Callable[[Call], None] | None = None,
    expect_errors: bool = False,
    quiet: bool = False,
    nonce: str | None = None,
    follow_ups: bool = False,
) -> Run:
    """Send each row down each route `runs` times, and return the run. Calls already in `run_dir` are not sent again.

    `repeat` sends a seeded subset twice. `tag` keeps the routes' caches apart. `spent_usd` is earlier spend under the
    same cap. `notes` go into the plan. `watch` sees each call, and stops the run by raising. With `expect_errors`,
    a route that fails every call does not stop it.
    `quiet` leaves out the opening and closing lines, for a caller that prints its own. `nonce` gives the tags of
    another run. With `follow_ups`, a share of the cap is kept for the calls that `follow_up` may send afterwards.
    """
    sample = rows if isinstance(rows, Sample) else Sample(rows, "", "", Path())
    rows = sample.rows
    source: dict[str, Any] = {
        "kind": kind,
        "sample_name": sample.name,
        "sample_path": str(sample.path.resolve()) if sample.name else "",
        "sample_sha256": sample.sha256,
        "prices_fingerprint": fingerprint([config.prices, [route.prices for route in config.routes.values()]]),
        "notes": notes or {},
        "redaction": redaction_note(sample.path, sample.sha256) if sample.name and kind == "replay" else "",
    }
    if rows and all(row.responses for row in rows):
        run = recorded_run(rows, config)
        plan = replace(run.plan, **source)
        with _opened(plan, rows, config, run_dir, Survey(rows, recorded_models(run.calls)), run.calls) as (run, writer):
            mark_finished(writer.folder)
            return run
    if not config.routes and run_dir and (finished := _finished_real_run(Path(str(run_dir)), rows)):
        if not quiet:
            tell(finished.origin)
        return finished

    with _with_routes(config, rows) as config:
        surveyed = survey(rows, config)
        if not holds_run(run_dir):
            require_rows(surveyed)
        jobs = plan_jobs(surveyed.rows, config, runs, repeat)
        settings = {name: getattr(config.replay, name) for name in _SHAPING_SETTINGS}
        plan = Plan(
            nonce=nonce or secrets.token_hex(8),
            rows_sha256=rows_sha256(rows),
            routes={name: route_info(route, config) for name, route in config.routes.items()},
            settings=settings | {"runs": runs, "repeat": repeat, "tag": tag},
            calls=len(jobs),
            skipped=dict(surveyed.skipped),
            not_carried={route: dict(fields) for route, fields in surveyed.not_carried.items()},
            added=dict(surveyed.added),
            **source,
        )
        with _opened(plan, rows, config, run_dir, surveyed) as (run, writer):
            run, jobs = _replanned(run, jobs, plan, writer) if run.plan.skipped != plan.skipped else (run, jobs)
            resends = config.replay.retries or not expect_errors
            done = {call.key for call in run.calls if not (resends and is_not_the_rows(call))}
            if jobs := [job for job in jobs if job.key not in done]:
                if surveyed.without_usage:
                    tell(f"In {counted(surveyed.without_usage, 'row')}, {_NO_USAGE}")
                run = _send_jobs(
                    run, jobs, surveyed, config, writer, spent_usd, watch, expect_errors, quiet, follow_ups
                )
            elif not quiet:
                tell(run.origin)
            if not (run.stopped or (writer.folder / FOLLOW_UPS_DUE).exists()):
                mark_finished(writer.folder)
            return run


def _replanned(run: Run, jobs: list[Job], plan: Plan, writer: Writer) -> tuple[Run, list[Job]]:
    """Take up a run of a release that skipped other rows. What that finished stays finished."""
    made = {call.key for call in run.calls}
    if not run.stopped:
        return run, [job for job in jobs if job.key in made]
    writer.note(Entry(calls=len(made | {job.key for job in jobs}), skipped=plan.skipped))
    return assemble_run(writer.folder, run.plan, run.rows, run.calls), jobs


class Forecast(NamedTuple):
    """What a replay would send."""

    surveyed: Survey
    routes: dict[str, Route]
    calls: int
    unpriced: list[str]  # the models whose calls would be held back
    usd: list[float]  # if every shared prefix is read from the cache, and if none is


def forecast(rows: list[Row], config: Config) -> Forecast:
    """Check all that `send` checks, and work out its spend. Nothing is sent to a route, or written."""
    with _with_routes(config, rows) as config:
        require_rows(surveyed := survey(rows, config))
        jobs = plan_jobs(surveyed.rows, config, runs=1, repeat=True)
        prices = freeze_prices(config, surveyed.models, named=surveyed.named)
        paid = {name: route for name, route in config.routes.items() if not route.simulated}
        endpoints_of(paid, surveyed)
        require_prices(prices, list(paid))
        routes = {name: route_info(route, config) for name, route in config.routes.items()}
        run = Run(None, Plan(kind="replay", rows_sha256="", routes=routes, calls=len(jobs)), rows, [])
        unpriced = sorted({model for name in paid for model, rates in prices[name].items() if rates is None})
        spend_usd = expected_usd(jobs, link_jobs(jobs, run, config), prices, config)
        return Forecast(surveyed, config.routes, len(jobs), unpriced, spend_usd)


@contextmanager
def _with_routes(config: Config, rows: list[Row]) -> Iterator[Config]:
    if config.routes:
        yield config
        return
    from capkit.sandbox import stand_in  # starts servers, which real routes do without

    sample_api = mode(row.api for row in rows) if rows else "messages"
    by_model = {
        model: mode(row.api for row in own) for model, own in grouped(rows, lambda row: model_of(row.request)).items()
    }
    others = {model: api for model, api in by_model.items() if model and api != sample_api}
    with stand_in(config.sandbox, sample_api, others) as routes:
        yield replace(config, routes=routes)


def expected_spend(cached_usd: float, uncached_usd: float) -> str:
    """The forecast in words."""
    return f"Expected spend: about USD {cached_usd:,.2f} if shared prefixes are cached, USD {uncached_usd:,.2f} if not"


def route_info(route: Route, config: Config) -> RouteInfo:
    """What a plan keeps of a route: enough to show it, and to notice that it changed."""
    identity, first = route.identity(), route.first
    if route.simulated:  # a stand-in's port changes when a run is resumed
        identity = replace(first.identity(), base_url="http://sandbox")
    digest = fingerprint([identity, config.sandbox if route.simulated else None])
    tables = {pattern: RouteInfo(own.api, own.host, own.public_url) for pattern, own in route.tables.items()}
    return RouteInfo(
        first.api, first.host, first.public_url, route.simulated, digest, tables if route.overrides else {}
    )


def _finished_real_run(folder: Path, rows: list[Row]) -> Run | None:
    """A finished run needs no config to be analysed again, so someone without the routes can read it."""
    plan = load_plan(folder) if holds_run(folder) else None
    if plan is None or plan.simulated:
        return None
    _refuse_changes(folder, plan, replace(plan, rows_sha256=rows_sha256(rows)))
    run = load_run(folder, rows)
    if run.stopped in ("refused", "interrupted"):
        raise CapkitError(f"{folder} holds an unfinished run. To resume it, {setting_advice('config', 'FILE')}.")
    return run


@contextmanager
def _opened(
    plan: Plan,
    rows: list[Row],
    config: Config,
    run_dir: StrPath | None,
    surveyed: Survey,
    recorded: list[Call] | None = None,
) -> Iterator[tuple[Run, Writer]]:
    """Lock the folder, and write the plan there or check it against the one that is."""
    paid_routes = [name for name, route in plan.routes.items() if not (route.simulated or plan.recorded)]

    def priced() -> Plan:
        prices = freeze_prices(config, surveyed.models, named=surveyed.named)
        require_prices(prices, paid_routes)
        return replace(plan, prices=prices)

    if not holds_run(run_dir):
        # A missing key or price should leave no folder behind.
        endpoints_of({name: config.routes[name] for name in paid_routes}, surveyed)
        plan = priced()
    identity = (plan.rows_sha256, plan.routes, plan.settings)
    folder = run_folder(run_dir, plan.kind, identity)
    with writing(folder) as writer:
        if holds_run(folder):
            _refuse_changes(folder, load_plan(folder), plan)
        else:
            writer.begin(plan, rows)
        run = assemble_run(folder, load_plan(folder), rows, recorded) if recorded else load_run(folder, rows)
        if run.prices_fingerprint != plan.prices_fingerprint:
            writer.note(Entry(prices=priced().prices, prices_fingerprint=plan.prices_fingerprint))
            run = assemble_run(folder, run.plan, rows, run.calls)
        yield run, writer


def _refuse_changes(folder: Path, stored: Plan, plan: Plan) -> None:
    changed = [
        f"route `{name}`" for name in stored.routes | plan.routes if stored.routes.get(name) != plan.routes.get(name)
    ]
    if not changed and list(stored.routes) != list(plan.routes):
        changed.append("the order of the routes")
    changed += [f"`{name}`" for name, value in plan.settings.items() if stored.settings.get(name, value) != value]
    if stored.rows_sha256 != plan.rows_sha256:
        changed.insert(0, "the sample")
    if stored.kind != plan.kind:
        changed = [f"the notebook (it was {stored.kind}.ipynb)"]
    refuse_changed(folder, ", ".join(changed))


def _send_jobs(
    run: Run,
    jobs: list[Job],
    surveyed: Survey,
    config: Config,
    writer: Writer,
    spent_usd: float,
    watch: Callable[[Call], None] | None,
    expect_errors: bool,
    quiet: bool,
    follow_ups: bool,
) -> Run:
    """Announce the spend, send the jobs, and return the run with their calls."""
    endpoints = endpoints_of(config.routes, surveyed)
    free = all(route.simulated for route in config.routes.values())
    cap_usd = config.replay.cap_usd(free)
    kept_usd = FOLLOW_UP_SHARE * cap_usd if follow_ups and cap_usd < math.inf else 0.0
    if follow_ups:
        (writer.folder / FOLLOW_UPS_DUE).touch(OWNER_ONLY)
    spent_usd += run.spent_usd
    resume = rerun_advice(run.plan.kind, outermost(writer.folder))

    tagging = run.plan.settings["tag"] and config.replay.isolate_caches
    spend_usd = expected_usd(jobs, link_jobs(jobs, run, config), run.prices, config)
    announce = (lambda _: None) if quiet else tell
    where = " to the sandbox (simulated: nothing is charged)" if free else ""
    cap = f"; the cap is USD {cap_usd:,.2f}, of which USD {spent_usd:,.2f} is used" if cap_usd < math.inf else ""
    cap += f" and USD {kept_usd:,.2f} is kept for follow-up calls, should a route's misses be unclear" * bool(kept_usd)
    announce(
        f"{replace(run, calls_before=len(run.calls)).origin}\n"
        f"Sending {len(jobs):,} calls{where}. {expected_spend(*spend_usd)}{cap}.\n"
        f"To resume it if it is interrupted, {resume}."
    )
    tags = {name: route_tag(run.plan.nonce, name) for name in config.routes if tagging}
    budget = Budget(cap_usd - kept_usd, spent_usd, lambda amount: writer.note(Entry(usd=amount)))
    sender = Sender(run, jobs, config, endpoints, tags, writer, budget, watch, expect_errors)
    drive(sender, len(jobs), resume)

    run = run.with_calls(sender.calls)
    if lane := sender.refusal:
        raise CapkitError(
            f"Route `{lane.route}` ({lane.endpoint.route.public_url}) is refusing its calls, so the run stopped early: "
            f"{lane.last_reason}\n"
            f"Its whole answers are in {writer.folder / CALLS}. Once it answers again, {resume}."
        )
    if run.stopped == "cap":
        advice = (
            f"The next call could cost {usd(sender.unmet_usd)}, counting the model's longest answer if the request "
            f"sets no limit. Raise `max_usd` under [replay], then {resume}."
        )
        if not run.calls and not spent_usd:
            raise CapkitError(f"Nothing was sent: a call's worst case is above the cap of {usd(cap_usd)}. {advice}")
        tell(f"Stopped by the cap of {usd(cap_usd)} after {len(run.calls):,} of {run.plan.calls:,} calls. {advice}")
    if sender.unpriced:
        advice = f"Set {listed(list(sender.unpriced)[:5])} in the config, then {resume}."
        if not run.calls:
            raise CapkitError(
                f"Nothing was sent: the cap cannot hold without a price for what these rows ask. {advice}"
            )
        tell(f"{counted(sender.unpriced.total(), 'call')} held back, as the cap cannot price what they ask. {advice}")
    if sender.deferred:
        tell(f"{counted(len(sender.deferred), 'call')} met a limit, a key or an outage. To send them again, {resume}.")
    if not run.stopped:
        announce(f"Done: {len(sender.calls):,} calls, {sum(bool(call.error) for call in sender.calls):,} failed.")
    return run
