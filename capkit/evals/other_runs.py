"""The replay and the probes that a decision weighs: whether they are of its routes, and how far each applies."""

from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from capkit.config import Config
from capkit.errors import CapkitError
from capkit.evals.evidence import NOT_MEASURED, RouteEvidence, Summary, read_replay, unprobed, with_probes
from capkit.files import StrPath, read_record
from capkit.runs import Plan, RouteInfo
from capkit.runs.folder import PROBE_MANIFEST, SUMMARY
from capkit.summary import cost_terms
from capkit.text import listed


class ProbeManifest(Struct):
    """The part of a probe run's probe.json that a decision reads."""

    created: str
    method: str
    routes: dict[str, RouteInfo]
    sample_name: str = ""
    sample_sha256: str = ""
    complete: bool = False


class OtherRuns(Struct, frozen=True):
    """Either may be missing. Money that the config has outdated is unknown in their summaries."""

    replay_run: StrPath | None = None
    plan: Plan | None = None
    replayed: Summary = field(default_factory=lambda: Summary({}, []))
    probe_run: StrPath | None = None
    manifest: ProbeManifest | None = None
    probed: Summary = field(default_factory=lambda: Summary({}, []))
    outdated: dict[str, list[str]] = {}  # by notebook: the parts of the config that its costs do not follow

    def __bool__(self) -> bool:
        return bool(self.plan or self.manifest)

    @property
    def priced(self) -> Summary:
        """The run that gives the costs."""
        return self.replayed if self.plan else self.probed

    @property
    def sent_to(self) -> dict[str, list[dict[str, Any]]]:
        """Who received which rows, by the kind of run."""
        runs = (("replay", self.plan, self.replayed), ("probes", self.manifest, self.probed))
        return {kind: summary.sent_to for kind, is_given, summary in runs if is_given}

    def evidence(self, route: str) -> RouteEvidence | None:
        """What they showed of a route. One that the replay lacks has none of the replay's conditions measured."""
        plan, manifest = self.plan, self.manifest
        in_replay, in_probes = (_spelt(route, list(run.routes)[1:] if run else []) for run in (plan, manifest))
        measured = self.replayed.evidence(in_replay) if in_replay else NOT_MEASURED if plan else None
        caveats = []
        if manifest and in_probes:
            same_sample = not plan or plan.sample_sha256 == manifest.sample_sha256
            measured = with_probes(measured, self.probed, in_probes, same_sample=same_sample)
            if plan and in_replay and (host := manifest.routes[in_probes].host) != plan.routes[in_replay].host:
                caveats.append(
                    f"The probes of {route} went to {host}, and the replay to {plan.routes[in_replay].host}. Check "
                    "that both are the same gateway, in version and settings."
                )
        if manifest and not (in_probes and manifest.complete):
            measured = unprobed(measured or NOT_MEASURED)
        for notebook, terms in self.outdated.items():
            folder = self.replay_run if notebook == "replay" else self.probe_run
            caveats.append(
                f"The costs in `{folder}` are not used, since they were worked out with other {listed(terms)}. Run "
                f"{notebook}.ipynb again with this config and that `run_dir`, which sends nothing."
            )
        return measured and replace(measured, caveats=caveats)

    def check(self, names: list[str], known: dict[str, RouteInfo], simulated: bool) -> None:
        """Refuse runs that are not of the eval's routes: `names`, baseline first, and all that is `known` of them."""
        if self.plan:
            _check_replay(self.plan, self.replay_run, names, known, simulated)
        if self.manifest:
            _check_probes(self.manifest, self.probe_run, names, known, simulated)


def read_other_runs(config: Config, replay_run: StrPath | None, probe_run: StrPath | None) -> OtherRuns:
    """Read their summaries. Where the config says nothing of traffic or prices, the replay's stand."""
    runs, terms = OtherRuns(), cost_terms(config, config.routes)
    terms = {name: digest for name, digest in terms.items() if digest or name not in cost_terms(config, ())}

    def current(notebook: str, summary: Summary) -> Summary:
        if outdated := summary.other_terms(terms):
            runs.outdated[notebook] = outdated
        return summary.without_money() if outdated else summary

    if replay_run:
        plan, summary = read_replay(Path(replay_run))
        runs = replace(runs, replay_run=replay_run, plan=plan, replayed=current("replay", summary))
        terms = summary.cost_terms | terms
    if probe_run:
        manifest, summary = _read_probes(Path(probe_run))
        runs = replace(runs, probe_run=probe_run, manifest=manifest, probed=current("probe", summary))
    return runs


def _read_probes(folder: Path) -> tuple[ProbeManifest, Summary]:
    if not ((folder / PROBE_MANIFEST).exists() and (folder / SUMMARY).exists()):
        raise CapkitError(f"{folder} holds no finished run of probe.ipynb. As `probe_run`, name the run_dir of one.")
    again = "Run probe.ipynb on its folder again."
    return read_record(folder / PROBE_MANIFEST, ProbeManifest, again), read_record(folder / SUMMARY, Summary, again)


def _spelt(route: str, names: list[str]) -> str | None:
    """A route's name as another run has it."""
    return next((name for name in names if name.casefold() == route.casefold()), None)


def _check_replay(
    plan: Plan, folder: StrPath | None, names: list[str], known: dict[str, RouteInfo], simulated: bool
) -> None:
    if plan.simulated != simulated:
        kinds = ("real", "simulated") if simulated else ("simulated", "real")
        raise CapkitError(
            f"The replay in {folder} is {kinds[0]} and these scores are {kinds[1]}, so it says nothing about them. "
            "Name a replay of the same routes, or leave out `replay_run`."
        )
    replayed = {name.casefold(): route for name, route in plan.routes.items()}
    if next(iter(replayed)) != names[0].casefold() or not any(name.casefold() in replayed for name in names[1:]):
        raise CapkitError(
            f"The replay in {folder} is of other routes: {', '.join(plan.routes)}, where the eval has "
            f"{', '.join(names)} (each baseline first). Give the routes the same names, or name another replay."
        )
    for name in () if plan.recorded else names:
        ours, theirs = known.get(name), replayed.get(name.casefold())
        if ours and theirs and ours.fingerprint != theirs.fingerprint:
            raise CapkitError(
                f"The replay in {folder} is of another route `{name}`: its address, API, model, headers or other "
                "settings differ from the config's. Use the replay's config, or replay again with this one."
            )


def _check_probes(
    manifest: ProbeManifest, folder: StrPath | None, names: list[str], known: dict[str, RouteInfo], simulated: bool
) -> None:
    """The wire test's gateway may be a copy at another address."""
    probed = {name: manifest.routes[own] for name in names[1:] if (own := _spelt(name, list(manifest.routes)))}
    if not probed:
        raise CapkitError(
            f"The probes in {folder} are of other routes: {', '.join(manifest.routes)}, where the eval has "
            f"{', '.join(names)}. Give the routes the same names, or name another `probe_run`."
        )
    for name, info in probed.items():
        if info.simulated != simulated or (name in known and known[name].api != info.api):
            raise CapkitError(
                f"The probes in {folder} are of another route `{name}`: it speaks another API, or only one of the two "
                "is the sandbox. Probe this route, or leave out `probe_run`."
            )
