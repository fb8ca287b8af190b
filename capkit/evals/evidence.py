"""What other runs showed of a route, workload by workload: its losses, what is unverified, and what it costs."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from capkit.config.sections import Loss
from capkit.errors import CapkitError
from capkit.files import read_record
from capkit.findings import CODES, Code, Finding
from capkit.runs import Plan, RouteInfo, load_plan
from capkit.runs.folder import PROBE_MANIFEST, SUMMARY
from capkit.trace import MOSTLY

_HIDDEN_LIFETIME = "cache_ttl_unverified"
TIMES_TO_DECLINE = 2  # a loss that the replay saw only once has not been reproduced

# By finding code; or by kind of loss, where nothing was measured. True: it reproduces. False: it is not ruled out.
Losses = dict[str, bool]
UNMEASURED_LOSSES: Losses = dict.fromkeys(get_args(Loss), False)


class WorkloadEvidence(Struct, frozen=True):
    """One workload on one route; the name is empty for all workloads together."""

    name: str
    monthly_gap_usd: float | None
    losses: Losses
    range_usd: tuple[float, float] | None = None  # of `monthly_gap_usd`
    share: float | None = None  # of production's calls


class RouteEvidence(Struct, frozen=True):
    """One route in a replay and in probes."""

    workloads: list[WorkloadEvidence]
    whole: WorkloadEvidence
    findings: list[Finding]
    fixed_monthly_usd: float = 0.0  # in the whole's gap and in no workload's: it is due once anything moves
    priced_share: float = 0.0  # of production's calls,
    priced_part: tuple[float | None, tuple[float, float] | None] = (None, None)  # and the gap over them, with its range

    @property
    def losses(self) -> list[Finding]:
        """The findings that are losses."""
        return [finding for finding in self.findings if finding.severity == "loss"]


NOT_MEASURED = RouteEvidence([], WorkloadEvidence("", None, UNMEASURED_LOSSES), [])


class Figures(Struct):
    """What summary.json says of a route, or of one workload on it."""

    route: str = ""
    workload: str = ""
    monthly_gap_usd: float | None = None
    monthly_gap_usd_range: tuple[float, float] | None = None
    gap_usd_per_1000_calls: float | None = None
    gap_usd_per_1000_calls_range: tuple[float, float] | None = None
    fixed_monthly_usd: float = 0.0
    pairs: int | None = None
    share: float | None = None
    priced_share: float = 1.0

    def evidence(self, losses: Losses) -> WorkloadEvidence:
        """The figures as a decision may use them. The cost of a part says too little of the whole."""
        is_priced = self.priced_share >= MOSTLY
        gap, span = (self.monthly_gap_usd, self.monthly_gap_usd_range) if is_priced else (None, None)
        return WorkloadEvidence(self.workload, gap, losses, span, self.share)


class Summary(Struct):
    """The part of a replay's summary.json that other runs read."""

    routes: dict[str, Figures]
    findings: list[Finding]
    workloads: list[Figures] = []
    sent_to: list[dict[str, Any]] = []

    def evidence(self, route: str) -> RouteEvidence:
        """What the replay showed of one route."""
        findings = [finding for finding in self.findings if finding.route == route]
        rows = [row for row in self.workloads if row.route == route]
        workloads = [row.evidence(losses_in(met_by(row.workload, findings), bool(row.pairs))) for row in rows]
        total = self.routes.get(route, Figures())
        whole = total.evidence(losses_in(findings, bool(rows) and all(row.pairs for row in rows)))
        part = (total.monthly_gap_usd, total.monthly_gap_usd_range)
        return RouteEvidence(workloads, whole, findings, total.fixed_monthly_usd, total.priced_share, part)


def summary_of(routes: dict[str, Any], workloads: list[Any], findings: list[Finding]) -> Summary:
    """The same, from a replay that is at hand."""
    plain = msgspec.to_builtins([routes, workloads], enc_hook=lambda number: number.item())
    return Summary(msgspec.convert(plain[0], dict[str, Figures]), findings, msgspec.convert(plain[1], list[Figures]))


def read_replay(folder: Path) -> tuple[Plan, Summary]:
    """A replay's plan and its summary."""
    plan, path = load_plan(folder), folder / SUMMARY
    if plan.kind != "replay":
        raise CapkitError(f"{folder} is a run of {plan.kind}.ipynb, not a replay. Name the run_dir of replay.ipynb.")
    if not path.exists():
        raise CapkitError(f"{folder} has no summary.json. Run replay.ipynb on it to the end first.")
    return plan, read_record(path, Summary, "Run replay.ipynb on its folder again.")


class ProbeManifest(Struct):
    """The part of a probe run's probe.json that a decision reads."""

    created: str
    method: str
    routes: dict[str, RouteInfo]
    sample_name: str = ""
    complete: bool = False


def read_probes(folder: Path) -> tuple[ProbeManifest, Summary]:
    """A probe run's manifest and its summary."""
    if not ((folder / PROBE_MANIFEST).exists() and (folder / SUMMARY).exists()):
        raise CapkitError(f"{folder} holds no finished run of probe.ipynb. As `probe_run`, name the run_dir of one.")
    again = "Run probe.ipynb on its folder again."
    return read_record(folder / PROBE_MANIFEST, ProbeManifest, again), read_record(folder / SUMMARY, Summary, again)


def with_probes(replayed: RouteEvidence | None, probed: Summary, route: str) -> RouteEvidence:
    """A route's evidence with that of probes, which hold back the workloads whose own requests would meet a loss."""
    own = probed.evidence(route)
    followed = {line.workload: line.evidence({}) for line in probed.workloads if line.route == route and line.pairs}
    base = replayed or replace(own, workloads=list(followed.values()), whole=replace(own.whole, losses={}), findings=[])

    def joined(one: WorkloadEvidence) -> WorkloadEvidence:
        if one.name not in followed:  # nothing says which of the losses its requests would meet
            return replace(one, losses=dict.fromkeys(losses_in(own.findings, True), False) | one.losses)
        met = [finding for finding in own.findings if one.name in finding.workloads]
        # A probe sees a loss itself, or repeats its call, so one sighting is proof.
        losses = losses_in([replace(finding, count=TIMES_TO_DECLINE) for finding in met], True)
        if _HIDDEN_LIFETIME in one.losses:  # the wire test saw the lifetime arrive, and priced what it saw
            rest = {code: proven for code, proven in one.losses.items() if code != _HIDDEN_LIFETIME}
            one = replace(followed[one.name], losses=rest, share=one.share)
        return replace(
            one, losses=one.losses | {code: proven or one.losses.get(code, False) for code, proven in losses.items()}
        )

    workloads = list(map(joined, base.workloads))
    losses = {} if workloads else joined(base.whole).losses
    for code, proven in (item for one in workloads for item in one.losses.items()):
        losses[code] = proven or losses.get(code, False)
    whole, part = replace(base.whole, losses=losses), base.priced_part
    if [one.monthly_gap_usd for one in workloads] != [one.monthly_gap_usd for one in base.workloads]:
        part = _total(workloads, base.fixed_monthly_usd)
        whole = replace(whole, monthly_gap_usd=part[0], range_usd=part[1])
    met = [finding for finding in own.findings if finding.workloads or not followed]
    return replace(base, workloads=workloads, whole=whole, findings=base.findings + met, priced_part=part)


def _total(workloads: list[WorkloadEvidence], fixed_usd: float) -> tuple[float | None, tuple[float, float] | None]:
    figures = [
        (one.monthly_gap_usd, *one.range_usd) for one in workloads if one.monthly_gap_usd is not None and one.range_usd
    ]
    if len(figures) < len(workloads):
        return None, None
    gap_usd, low_usd, high_usd = (fixed_usd + sum(column) for column in zip(*figures, strict=True))
    return gap_usd, (low_usd, high_usd)


def met_by(workload: str, findings: Iterable[Finding]) -> list[Finding]:
    """A replay's findings that concern a workload. One that names none concerns all."""
    return [finding for finding in findings if workload in finding.workloads or not finding.workloads]


def losses_in(findings: Iterable[Finding], measured: bool) -> Losses:
    """The losses that are not ruled out, each with whether it was seen more than once."""
    seen: Counter[str] = Counter()
    for finding in findings:
        code = code_of(finding.code)
        if finding.severity == "loss":
            seen[finding.code] += finding.count or 1
        elif finding.severity == "review" and (code.blocks or code.hides):
            seen[finding.code] += 0
    return ({} if measured else UNMEASURED_LOSSES) | {code: times >= TIMES_TO_DECLINE for code, times in seen.items()}


def code_of(name: str) -> Code:
    """Another release may have written a code that this one lacks."""
    return CODES.get(name, Code(name))


def check_routes(plan: Plan, folder: Path, names: list[str], known: dict[str, RouteInfo], simulated: bool) -> None:
    """Refuse a replay that is not of the eval's routes: `names`, baseline first, and all that is `known` of them."""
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


def check_probed_routes(
    manifest: ProbeManifest, folder: Path, names: list[str], known: dict[str, RouteInfo], simulated: bool
) -> None:
    """Refuse probes that are not of the eval's routes. The wire test's gateway may be a copy at another address."""
    wanted = {name.casefold(): name for name in names[1:]}
    probed = {wanted[name.casefold()]: info for name, info in manifest.routes.items() if name.casefold() in wanted}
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
