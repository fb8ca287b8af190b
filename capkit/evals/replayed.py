"""What a finished replay says of each route's losses and cost, and whether it is a replay of these routes at all."""

from pathlib import Path

from msgspec import Struct

from capkit.config.sections import Loss
from capkit.errors import CapkitError
from capkit.files import read_record
from capkit.findings import Finding
from capkit.runs import Plan, RouteInfo, load_plan
from capkit.runs.folder import SUMMARY

LOSS_CODES: dict[Loss, tuple[str, ...]] = {
    "cache": ("cache_not_delivered", "cache_never_read", "cache_partial", "cache_ttl_downgraded"),
    "reasoning": ("signature_lost",),
}
# What keeps a loss from being seen, were there one.
_BLIND_CODES: dict[Loss, tuple[str, ...]] = {
    "cache": ("cache_unreported", "errors_higher", "response_cached"),
    "reasoning": ("errors_higher",),
}


class WorkloadReplay(Struct, frozen=True):
    """One workload on one route; the name is empty for all workloads together."""

    name: str
    monthly_gap_usd: float | None
    losses: dict[Loss, bool]  # True: it reproduces. False: seen only once, or it could not be measured.
    range_usd: tuple[float, float] | None = None  # of `monthly_gap_usd`


class Replayed(Struct, frozen=True):
    """One route in a replay."""

    workloads: list[WorkloadReplay]
    whole: WorkloadReplay
    findings: list[Finding]  # its losses

    @property
    def unweighed_codes(self) -> list[str]:
        """The kinds of loss found that no rule can decline on."""
        return sorted({finding.code for finding in self.findings}.difference(*LOSS_CODES.values()))


NOT_REPLAYED = Replayed([], WorkloadReplay("", None, dict.fromkeys(LOSS_CODES, False)), [])


class _Figures(Struct):
    route: str = ""
    workload: str = ""
    monthly_gap_usd: float | None = None
    monthly_gap_usd_range: tuple[float, float] | None = None
    pairs: int | None = None


class _Summary(Struct):
    routes: dict[str, _Figures]
    findings: list[Finding]
    workloads: list[_Figures] = []


def read_replay(folder: Path) -> tuple[Plan, dict[str, Replayed]]:
    """A replay's plan, and what it showed of each route but its baseline."""
    plan, path = load_plan(folder), folder / SUMMARY
    if plan.kind != "replay":
        raise CapkitError(f"{folder} is a run of {plan.kind}.ipynb. As `replay_run`, name the run_dir of replay.ipynb.")
    if not path.exists():
        raise CapkitError(f"{folder} has no summary.json. Run replay.ipynb on it to the end first.")
    summary = read_record(path, _Summary, "Run replay.ipynb on its folder again.")
    return plan, {route: _replayed(summary, route) for route in list(plan.routes)[1:]}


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


def _replayed(summary: _Summary, route: str) -> Replayed:
    findings = [finding for finding in summary.findings if finding.route == route]
    rows = [row for row in summary.workloads if row.route == route]
    workloads = [
        WorkloadReplay(
            row.workload,
            row.monthly_gap_usd,
            _losses([f for f in findings if row.workload in f.workloads or not f.workloads], bool(row.pairs)),
            row.monthly_gap_usd_range,
        )
        for row in rows
    ]
    measured = bool(rows) and all(row.pairs for row in rows)
    total = summary.routes.get(route, _Figures())
    whole = WorkloadReplay("", total.monthly_gap_usd, _losses(findings, measured), total.monthly_gap_usd_range)
    return Replayed(workloads, whole, [f for f in findings if f.severity == "loss"])


def _losses(findings: list[Finding], measured: bool) -> dict[Loss, bool]:
    """The kinds of loss that are not ruled out, each with whether it was seen more than once."""
    losses = {}
    for loss, codes in LOSS_CODES.items():
        seen = sum(f.count or 1 for f in findings if f.code in codes and f.severity == "loss")
        doubted = any(f.code in codes + _BLIND_CODES[loss] and f.severity != "info" for f in findings)
        if seen or doubted or not measured:
            losses[loss] = seen > 1
    return losses
