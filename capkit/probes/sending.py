"""Plan a probe run and send it in stages. Each is one ordinary send, so it resumes and keeps to the cap."""

import glob
import secrets
import shutil
import time
from collections import Counter
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain, count, product
from pathlib import Path
from typing import Literal

import msgspec
import pandas as pd
from msgspec import Struct, field
from msgspec.structs import replace

from capkit.apis import LIVE_APIS
from capkit.apis.clouds import provider_at
from capkit.apis.corpus import corpus_of
from capkit.apis.corpus.keyed import KEYED
from capkit.apis.edits import route_tag, with_model
from capkit.apis.requests import model_of
from capkit.cache.follow_ups import echo
from capkit.calls import Row
from capkit.config import Config
from capkit.config.routes import table_name
from capkit.config.sections import Traffic
from capkit.diff.rules import CATCH_ALL
from capkit.errors import CapkitError, suggest
from capkit.files import FORMAT, OWNER_ONLY, StrPath, now_text, read_record, write_json
from capkit.frames import calls_frame
from capkit.groups import grouped
from capkit.notebook import hides_errors, tell
from capkit.probes import prompts
from capkit.probes.batches import Batch, batches, request_of, singly
from capkit.probes.caching import EXPIRY_WAIT_S
from capkit.probes.live import LIVE_PROBES
from capkit.probes.matrix import CAPABILITIES
from capkit.probes.trials import (
    LARGEST_MINIMUM_TOKENS,
    PLAIN,
    Extras,
    Probe,
    StepsBy,
    Trial,
    addresses,
    first_rows,
    gather,
    later_rows,
    provider_model,
)
from capkit.probes.upstream import (
    BEFORE_SAMPLE,
    Scripts,
    Watch,
    guard,
    in_providers_apis,
    match_upstream,
    serve_upstream,
    simulated,
    stamp_of,
)
from capkit.probes.wire import WIRE_PROBES
from capkit.replay import send
from capkit.replay.start import route_info
from capkit.runs import RouteInfo, Run, load_run, private_folder
from capkit.runs.folder import PROBE_MANIFEST, fingerprint, holds_run, locked, mark_finished, refuse_changed, run_folder
from capkit.sample import Sample, read_sample

SAMPLE = "sample"  # the stage that holds the user's own rows

# Probes bear their own tags, and their failures are evidence.
_send_stage = partial(send, kind="probe", repeat=False, tag=False, expect_errors=True, quiet=True)


class Manifest(Struct, frozen=True, kw_only=True):
    """A probe run. Each stage is an ordinary run folder."""

    format: int = FORMAT
    created: str = field(default_factory=now_text)
    method: Literal["live", "wire"]
    fingerprint: str  # of everything that decides what is sent where
    models: list[str]
    capabilities: list[str]
    sample_name: str = ""
    sample_sha256: str = ""
    nonce: str = field(default_factory=lambda: secrets.token_hex(8))
    routes: dict[str, RouteInfo] = {}
    extras: dict[str, Extras] = {}  # by route
    stages: list[str] = []
    complete: bool = False

    @property
    def probes(self) -> list[Probe]:
        """The chosen probes of this method."""
        every = WIRE_PROBES if self.method == "wire" else LIVE_PROBES
        return [probe for probe in every if probe.capability in self.capabilities]

    def evidence(self, folder: Path) -> Path:
        """Where the stages are."""
        return folder / self.method

    def save(self, folder: Path) -> None:
        """Write it atomically."""
        write_json(folder / PROBE_MANIFEST, msgspec.to_builtins(self), OWNER_ONLY)


class ProbeRun(Struct, frozen=True, dict=True):
    """Probes that have been sent. Private."""

    path: Path
    manifest: Manifest
    stages: dict[str, Run]
    config: Config
    sample: Sample | None = None

    def __repr__(self) -> str:
        return f"<Probe run of {len(self.stages)} stages in {self.path}>"

    @property
    def baseline(self) -> str:
        """The route that the others are compared with."""
        return next(iter(self.manifest.routes))

    @property
    def simulated(self) -> bool:
        """Whether the sandbox answered in place of any route."""
        return any(route.simulated for route in self.manifest.routes.values())

    @property
    def probing(self) -> list[Run]:
        """The stages that hold probes, and not the user's rows."""
        return [run for stage, run in self.stages.items() if stage != SAMPLE]

    @property
    def calls(self) -> pd.DataFrame:
        """The `calls` frame of the probes. Each capability is a workload."""
        runs = self.probing or [replace(self.stages[SAMPLE], calls=[])]
        return pd.concat(map(calls_frame, runs), ignore_index=True)

    @property
    def origin(self) -> str:
        """Whether the calls are new, resumed or stored, and how to send them afresh."""
        runs = list(self.stages.values())
        stored = [len(run.calls) if run.calls_before is None else run.calls_before for run in runs]
        sent_any = any(run.calls_before is not None for run in runs)
        plan = replace(runs[0].plan, created=self.manifest.created, calls=sum(run.plan.calls for run in runs))
        return replace(runs[0], plan=plan, calls_before=sum(stored) if sent_any else None).origin

    @cached_property
    def steps(self) -> StepsBy:
        """Each trial's calls, with what the recording upstream saw of them."""
        manifest, wire = self.manifest, self.manifest.method == "wire"
        upstreams = match_upstream(self.probing, manifest.evidence(self.path)) if wire else {}
        return gather(self.probing, manifest.extras, upstreams)


@hides_errors
def send_probes(config: Config, sample: StrPath | None = None, run_dir: StrPath | None = None) -> ProbeRun:
    """Run the wire test if `[probe] upstream_port` is set or there are no routes, and else the live probes.

    A `sample` names the model to probe, and the wire test also sends its rows. A finished run sends nothing.
    """
    rows = read_sample(str(sample), config.baseline_api) if sample else None
    planned = _plan(config, rows)
    if holds_run(run_dir):
        raise CapkitError(f"{run_dir} holds another notebook's run. Name a new run_dir.")
    folder = run_folder(run_dir, "probe", (planned.fingerprint, planned.sample_sha256))
    with locked(folder):
        manifest = planned
        if (folder / PROBE_MANIFEST).exists():
            manifest = read_record(folder / PROBE_MANIFEST, Manifest)
            _refuse_changes(folder, manifest, planned, config)
        if manifest.complete:
            runs = {stage: load_run(manifest.evidence(folder) / stage) for stage in manifest.stages}
        else:
            manifest, runs = _send(manifest, folder, config, rows)
    # The config's prices may have been added or corrected since the run.
    runs = {stage: run.repriced(config) for stage, run in runs.items()} if config.prices or config.routes else runs
    return ProbeRun(folder, manifest, runs, config, rows)


def _plan(config: Config, sample: Sample | None) -> Manifest:
    """Check the config, and settle the method, the models and the capabilities."""
    settings = config.probe
    for name in settings.capabilities:
        if name not in CAPABILITIES:
            raise CapkitError(
                f"{config.path} (probe.capabilities): unknown name `{name}`. {suggest(name, CAPABILITIES)}"
            )
    wire = bool(settings.upstream_port) or not (config.routes or settings.live)
    if not wire and len(config.routes) == 1:
        raise CapkitError(
            f"{config.path}: live probes compare routes, and there is only one. Add the direct route before it, "
            "or set `upstream_port` under [probe] for the wire test."
        )
    models = list(dict.fromkeys(settings.models)) or [_usual_model(config, sample, wire)]
    for name, route in config.routes.items():
        for table, own in grouped(models, route.table_for).items():
            if table is not None and route.tables[table].model and len(own) > 1:
                raise CapkitError(
                    f"{table_name(name, table)} sets one `model`, but [probe] names {len(own)}. Map them in `models`."
                )
    for model in models:
        if lacking := _lacking(config, model, wire):
            raise CapkitError(
                f"Route `{lacking}` has no address for `{model}`. Name the models to probe in `models` under [probe], "
                f"or add a table {table_name(lacking, model)}."
            )
    routes = {name: route.identity() for name, route in config.routes.items()}
    return Manifest(
        method="wire" if wire else "live",
        fingerprint=fingerprint([routes or config.sandbox, settings]),
        models=models,
        capabilities=[name for name in CAPABILITIES if name in (settings.capabilities or CAPABILITIES)],
        sample_name=sample.name if sample else "",
        sample_sha256=sample.sha256 if sample else "",
    )


def _usual_model(config: Config, sample: Sample | None, wire: bool) -> str:
    """The sample's commonest model, one that the routes name, or else a usual one for the baseline's API."""
    routes = list(config.routes.values())
    counts = Counter(model_of(row.request) for row in (sample.rows if sample else ()))
    named = [model for model, _ in counts.most_common()]
    named += [route.model for route in routes[:1]]
    named += [model for route in routes for own in route.tables.values() for model in own.models]
    named += [pattern for route in routes for pattern in route.overrides if not glob.has_magic(pattern)]
    apis = [own.api for route in routes[:1] for own in route.tables.values()]
    # On the wire any model is free, and a Messages model has the most to lose.
    apis = [api if api in KEYED or not wire else "messages" for api in apis] + list(LIVE_APIS) * bool(routes)
    models = [*filter(None, named), *(LIVE_APIS[api].usual_model for api in apis or ["messages"])]
    return next((model for model in models if not _lacking(config, model, wire)), models[0])


def _lacking(config: Config, model: str, wire: bool) -> str | None:
    """The route that keeps a model from being probed: the baseline, or the next one if no other has an address."""
    # The recording upstream is every vendor at once.
    reached = [n for n, route in config.routes.items() if route.serving(model)] if wire else addresses(config, model)
    names = list(config.routes)
    if names and names[0] not in reached:
        return names[0]
    return names[1] if len(names) > 1 and len(reached) == 1 else None


def _refuse_providers(config: Config, models: dict[str, list[str]]) -> None:
    """Only the baseline is stood in for, so no other route may lead straight to a provider, even with a canary."""
    for name, route in list(config.routes.items())[1:]:
        for table in grouped(models[name], route.table_for):
            if table is not None and provider_at(host := route.tables[table].hostname):
                raise CapkitError(
                    f"{table_name(name, table)} leads to {host}, and the wire test calls no real provider. Give it "
                    "your gateway's address, or remove `upstream_port` for live probes. Nothing was sent."
                )


def _refuse_changes(folder: Path, stored: Manifest, planned: Manifest, config: Config) -> None:
    """A finished run can be analysed again with neither its config nor its sample."""
    changed = []
    if stored.fingerprint != planned.fingerprint and not (stored.complete and config == Config()):
        changed.append("the routes or [probe]")
    if stored.sample_sha256 != planned.sample_sha256 and not (stored.complete and not planned.sample_sha256):
        changed.append("the sample")
    refuse_changed(folder, " and ".join(changed))


def _send(manifest: Manifest, folder: Path, config: Config, sample: Sample | None) -> tuple[Manifest, dict[str, Run]]:
    """Send what is left to send, and store what the analysis needs to know of the routes."""
    evidence = manifest.evidence(folder)
    if manifest.method == "wire":
        # It is free, and neither the upstream's cache nor its stamps outlive the process, so it always starts afresh.
        shutil.rmtree(evidence, ignore_errors=True)
        manifest = replace(manifest, nonce=secrets.token_hex(8))
    manifest.save(folder)
    if manifest.method == "wire":
        used, runs = _send_wire(manifest, evidence, config, sample)
    else:
        used, runs = _send_live(manifest, evidence, config)
    manifest = replace(
        manifest,
        routes={name: route_info(route, used) for name, route in used.routes.items()},
        extras={name: Extras.of(route) for name, route in used.routes.items()},
        stages=list(runs),
        complete=not any(run.stopped for run in runs.values()),
    )
    manifest.save(folder)
    if manifest.complete:
        mark_finished(folder)
    return manifest, runs


def _send_live(manifest: Manifest, folder: Path, config: Config) -> tuple[Config, dict[str, Run]]:
    """Greet each route first, so that a wrong key, URL or model stops the run before the long prompts are paid for."""
    with ExitStack() as stack:
        if not config.routes:
            from capkit.sandbox import stand_in  # starts servers, which real routes do without

            config = replace(config, routes=stack.enter_context(stand_in(config.sandbox)))
        config = _with_settings(config, stream=None)
        rows = _plain_rows({"hello": PLAIN}, manifest.models, config, manifest.nonce)
        hello = _send_stage(rows, config, private_folder(folder) / "hello", expect_errors=False)
        runs = {} if hello.stopped else _send_stages(manifest, folder, config, None, hello.spent_usd)
    return config, {"hello": hello} | runs


def _send_wire(
    manifest: Manifest, folder: Path, config: Config, sample: Sample | None
) -> tuple[Config, dict[str, Run]]:
    """Send canaries, probes and then the sample. Returns the config with the routes that were used, and the stages."""
    with serve_upstream(config, folder, sample.rows[0].api if sample else None) as (used, recorder, url):
        tell(f"Wire test: the recording upstream is at {url}. Nothing is charged.")
        free, exact = _on_the_wire(used)
        in_sample = _models_by_route(sample.rows if sample else [], free, manifest.models[0])
        every = {route: manifest.models + models for route, models in in_sample.items()}
        _refuse_providers(used, every)

        canaries = _for_each_model({"hello": PLAIN}, every, exact, manifest.nonce)
        hello = _send_stage(
            canaries,
            _with_settings(exact, concurrency=1),
            folder / "canary",
            watch=guard(recorder, used, url, canary=True),
        )
        watch = guard(recorder, used, url, canary=False)
        apis = {(c.route, Trial.of(c.row).model): (c.api, recorder.apis[stamp_of(c)]) for c in hello.calls}
        if len(config.routes) == 1:
            (baseline, stand_in), (gateway, route) = used.routes.items()
            arriving = {model: api for (on, model), (_, api) in apis.items() if on == gateway}
            used = replace(used, routes={baseline: in_providers_apis(stand_in, arriving), gateway: route})
            free, exact = _on_the_wire(used)
        runs = _send_corpus(manifest, folder, _with_settings(exact, retries=0), watch, apis, url)
        runs = _send_stages(manifest, folder, exact, watch) | runs
        if sample:
            baits = _for_each_model(BEFORE_SAMPLE, in_sample, exact, manifest.nonce)
            _send_stage(baits, _with_settings(exact, retries=0), folder / "guard", watch=watch)
            recorder.in_sample = True
            rows = [replace(row, responses={}) for row in sample.rows]
            own = replace(sample, rows=rows)
            runs[SAMPLE] = send(own, free, folder / SAMPLE, kind="probe", watch=watch, expect_errors=True, quiet=True)
    return used, runs


def _on_the_wire(config: Config) -> tuple[Config, Config]:
    """The config for the sample, and the one for the probes."""
    # Nothing is charged, so there is no price to ask for and no cap to reach.
    routes = {name: simulated(route.tables) for name, route in config.routes.items()}
    free = _with_settings(replace(config, routes=routes), max_usd=None)
    # Any model behind an alias must cache the long prompts. A retry tells a hiccup from a refusal.
    long = Traffic(min_cache_tokens=LARGEST_MINIMUM_TOKENS)
    return free, _with_settings(replace(free, traffic=long), stream=None, retries=1)


def _send_corpus(
    manifest: Manifest,
    folder: Path,
    config: Config,
    watch: Watch,
    apis: dict[tuple[str, str], tuple[str, str]],
    url: str,
) -> dict[str, Run]:
    """Send it to each gateway. `apis` holds the client's and the provider's, by route and model."""
    config, numbers, runs = _with_settings(config, allow_side_effects=True), count(), {}  # nothing real is behind it
    due: dict[tuple[str, str], list[Batch]] = {key: [] for key in product(list(config.routes)[1:], manifest.models)}
    for key, side in product(due, ("request", "answer")):
        if CATCH_ALL[side] in manifest.capabilities and key in apis and corpus_of(apis[key][side == "answer"]):
            due[key] += batches(side, *apis[key][:: 1 if side == "request" else -1])  # type: ignore[arg-type]
    for stage in ("corpus", "corpus-singly"):
        rows, sent = [], {}
        for (route, model), own in due.items():
            for batch in own:
                name, api = CATCH_ALL[batch.side], apis[route, model][0]
                row_id = Trial(name, model, batch.stream).row_id(next(numbers))
                real_model = provider_model(config, model)
                body = with_model(request_of(batch, api, real_model, route_tag(manifest.nonce, row_id), url), model)
                label = batch.label and f"{batch.label} {row_id}"  # a conversation of its own, named after its entry
                rows.append(Row(row_id, api, body, name, label, requests={route: body}, only_routes=(route,)))
                sent[row_id] = batch
        if rows:
            runs[stage] = _send_stage(rows, config, folder / stage, watch=watch)
            failed = grouped((c for c in runs[stage].calls if c.error), lambda c: (c.route, Trial.of(c.row).model))
            due = {key: singly([sent[call.row.id] for call in calls]) for key, calls in failed.items()}
    return runs


def _send_stages(
    manifest: Manifest, folder: Path, config: Config, watch: Watch = None, spent_usd: float = 0.0
) -> dict[str, Run]:
    """Send every stage, or as many as the cap allows, and return them by name."""
    probes, wire = manifest.probes, manifest.method == "wire"
    runs: dict[str, Run] = {}
    following = [
        p for p in probes if (p.then or p.later) and (p.wait_s < EXPIRY_WAIT_S or config.probe.wait_for_expiry)
    ]
    for stage in ("first", "timed", "second", "last"):
        if stage == "second":
            made = gather(runs.values(), {}, {})
            rows = later_rows(following, manifest.models, config, manifest.nonce, made)
            waits_s = {probe.capability: probe.wait_s for probe in following}
            steps = [(trial, step.call) for (trial, _), steps in made.items() for step in steps]
            _wait_until(max(((c.started_s or 0) + waits_s.get(t.capability, 0) for t, c in steps), default=0))
        else:
            rows = first_rows([p for p in probes if p.stage == stage], manifest.models, config, manifest.nonce)
        if rows:
            so_far_usd = spent_usd + sum(run.spent_usd for run in runs.values())
            settings = _with_settings(config, retries=0) if wire and stage == "last" else config  # scripted failures
            runs[stage] = _send_stage(
                rows, settings, folder / stage, watch=watch, spent_usd=so_far_usd, quiet=wire or bool(runs)
            )
            if runs[stage].stopped:
                break
    return runs


def _with_settings(config: Config, **settings: int | None) -> Config:
    """A copy with other values under [replay]."""
    return replace(config, replay=replace(config.replay, **settings))


def _plain_rows(scripts: Scripts, models: list[str], config: Config, nonce: str) -> list[Row]:
    """Harmless calls that fill no cell: for each name, that script (or none, for `hello`), streamed or not."""

    def probe(name: str, streams: tuple[bool, ...]) -> Probe:
        request = prompts.ask(echo(), 32) if name.startswith("hello") else prompts.scripted(name)
        return Probe(name, lambda _: [request], None, streams)

    return first_rows([probe(name, streams) for name, streams in scripts.items()], models, config, nonce)


def _models_by_route(rows: list[Row], config: Config, default: str) -> dict[str, list[str]]:
    """The models that each route is asked for, and those that choose its tables."""
    models = {}
    for name, route in config.routes.items():
        bodies = [row.request_for(name) for row in rows] + [row.request for row in rows if route.overrides]
        models[name] = list(dict.fromkeys(model_of(body) or default for body in bodies))
    return models


def _for_each_model(scripts: Scripts, models: dict[str, list[str]], config: Config, nonce: str) -> list[Row]:
    """Harmless rows for each route, under each model's name that it will be sent."""
    rows = _plain_rows(scripts, list(dict.fromkeys(chain(*models.values()))), config, nonce)
    due = ((row, tuple(name for name in row.only_routes if model_of(row.request) in models[name])) for row in rows)
    return [replace(row, only_routes=routes) for row, routes in due if routes]


def _wait_until(moment_s: float) -> None:
    wait_s = moment_s - time.time()
    if wait_s > 10:
        tell(f"Waiting {wait_s:.0f} seconds, until a five-minute entry would have expired.")
    time.sleep(max(wait_s, 0))
