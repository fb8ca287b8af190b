"""What other runs showed of a route, workload by workload: its losses, what is unverified, and what it costs."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Struct

from capkit.config.sections import Loss
from capkit.errors import CapkitError
from capkit.files import read_record
from capkit.findings import CODES, Code, Finding
from capkit.runs import Plan, RouteInfo, load_plan
from capkit.runs.folder import SUMMARY
from capkit.trace import MOSTLY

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
