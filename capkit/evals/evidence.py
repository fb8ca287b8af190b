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
from capkit.runs import Plan, load_plan
from capkit.runs.folder import SUMMARY
from capkit.trace import MOSTLY

_HIDDEN_LIFETIME = "cache_ttl_unverified"
TIMES_TO_DECLINE = 2  # a loss that the replay saw only once has not been reproduced

# By finding code; or by kind of loss, where nothing was measured. True: it reproduces. False: it is not ruled out.
Losses = dict[str, bool]
UNMEASURED_LOSSES: Losses = dict.fromkeys(get_args(Loss), False)
UNPROBED = "unprobed"  # among a route's losses, where the probes left it out or did not finish


class WorkloadEvidence(Struct, frozen=True):
    """One workload on one route; the name is empty for all workloads together."""

    name: str
    monthly_gap_usd: float | None
    losses: Losses
    range_usd: tuple[float, float] | None = None  # of `monthly_gap_usd`
    share: float | None = None  # of production's calls
    compared_share: float = 1.0  # of its rows in the replay


class RouteEvidence(Struct, frozen=True):
    """One route in a replay and in probes."""

    workloads: list[WorkloadEvidence]
    whole: WorkloadEvidence
    findings: list[Finding]
    fixed_monthly_usd: float = 0.0  # in the whole's gap and in no workload's: it is due once anything moves
    priced_share: float = 0.0  # of production's calls,
    priced_part: tuple[float | None, tuple[float, float] | None] = (None, None)  # and the gap over them, with its range
    unmet: list[Finding] = []  # losses in the probes that no row of the sample would meet
    caveats: list[str] = []  # why some of a run is not used, or may not apply, and what to do about it

    @property
    def losses(self) -> list[Finding]:
        """The findings that are losses."""
        return [finding for finding in self.findings if finding.severity == "loss"]


NOT_MEASURED = RouteEvidence([], WorkloadEvidence("", None, UNMEASURED_LOSSES), [])


class Figures(Struct):
    """What summary.json says of a route, or of one workload on it."""

    route: str = ""
    workload: str = ""
    monthly_usd: float | None = None
    monthly_gap_usd: float | None = None
    monthly_gap_usd_range: tuple[float, float] | None = None
    gap_usd_per_1000_calls: float | None = None
    gap_usd_per_1000_calls_range: tuple[float, float] | None = None
    fixed_monthly_usd: float = 0.0
    pairs: int | None = None
    compared_share: float = 1.0
    share: float | None = None
    priced_share: float = 1.0

    def evidence(self, losses: Losses) -> WorkloadEvidence:
        """The figures as a decision may use them. The cost of a part says too little of the whole."""
        is_priced = self.priced_share >= MOSTLY
        gap, span = (self.monthly_gap_usd, self.monthly_gap_usd_range) if is_priced else (None, None)
        return WorkloadEvidence(self.workload, gap, losses, span, self.share, self.compared_share)


class Summary(Struct):
    """The part of a replay's summary.json that other runs read."""

    routes: dict[str, Figures]
    findings: list[Finding]
    workloads: list[Figures] = []
    sent_to: list[dict[str, Any]] = []
    sampled_workloads: list[str] = []  # of live probes, which send no row but know what each uses
    stopped: str | None = None
    calls_per_day: float | None = None
    cost_terms: dict[str, str] = {}

    def is_measured(self, line: Figures) -> bool:
        """Whether enough of a workload was compared to rule a loss out. Any row that is yet to be sent may show one."""
        return bool(line.pairs) and line.compared_share >= (1 if self.stopped else MOSTLY)

    def other_terms(self, terms: dict[str, str]) -> list[str]:
        """Which of these `cost_terms` its money was not worked out under."""
        return [name for name, digest in terms.items() if self.cost_terms.get(name, digest) != digest]

    def without_money(self) -> "Summary":
        """The same run, with every cost unknown."""
        unknown = {"monthly_usd": None, "monthly_gap_usd": None, "monthly_gap_usd_range": None, "priced_share": 0.0}
        routes = {name: replace(one, fixed_monthly_usd=0.0, **unknown) for name, one in self.routes.items()}
        return replace(self, routes=routes, workloads=[replace(one, **unknown) for one in self.workloads])

    def evidence(self, route: str) -> RouteEvidence:
        """What the replay showed of one route."""
        findings = [finding for finding in self.findings if finding.route == route]
        rows = [row for row in self.workloads if row.route == route]
        workloads = [row.evidence(losses_in(met_by(row.workload, findings), self.is_measured(row))) for row in rows]
        total = self.routes.get(route, Figures())
        whole = total.evidence(losses_in(findings, bool(rows) and all(map(self.is_measured, rows))))
        part = (total.monthly_gap_usd, total.monthly_gap_usd_range)
        return RouteEvidence(workloads, whole, findings, total.fixed_monthly_usd, total.priced_share, part)


def summary_of(routes: dict[str, Any], workloads: list[Any], findings: list[Finding], stopped: str | None) -> Summary:
    """The same, from a replay that is at hand."""
    plain = msgspec.to_builtins([routes, workloads], enc_hook=lambda number: number.item())
    figures = msgspec.convert(plain, tuple[dict[str, Figures], list[Figures]])
    return Summary(figures[0], findings, figures[1], stopped=stopped)


def read_replay(folder: Path) -> tuple[Plan, Summary]:
    """A replay's plan and its summary."""
    plan, path = load_plan(folder), folder / SUMMARY
    if plan.kind != "replay":
        raise CapkitError(f"{folder} is a run of {plan.kind}.ipynb, not a replay. Name the run_dir of replay.ipynb.")
    if not path.exists():
        raise CapkitError(f"{folder} has no summary.json. Run replay.ipynb on it to the end first.")
    return plan, read_record(path, Summary, "Run replay.ipynb on its folder again.")


def with_probes(
    replayed: RouteEvidence | None, probed: Summary, route: str, *, same_sample: bool = True
) -> RouteEvidence:
    """A route's evidence with that of probes, which hold back the workloads whose own requests would meet a loss.

    Rows other than the replay's can show that a workload meets a loss, but not that the replay's rows would not.
    """
    own = probed.evidence(route)
    followed = {line.workload: line.evidence({}) for line in probed.workloads if line.route == route and line.pairs}
    placed = {*followed, *probed.sampled_workloads} if same_sample else set()
    alone = [followed.get(name, WorkloadEvidence(name, None, {})) for name in sorted(placed)]
    base = replayed or replace(own, workloads=alone, whole=replace(own.whole, losses={}), findings=[])

    def joined(one: WorkloadEvidence) -> WorkloadEvidence:
        # A probe sees a loss itself, or repeats its call, so one sighting is proof.
        met = [replace(finding, count=TIMES_TO_DECLINE) for finding in own.findings if one.name in finding.workloads]
        unplaced = {} if one.name in placed else dict.fromkeys(losses_in(own.findings, True), False)
        if same_sample and one.name in followed and _HIDDEN_LIFETIME in one.losses:  # the wire test saw it arrive
            one = replace(one, losses={code: proven for code, proven in one.losses.items() if code != _HIDDEN_LIFETIME})
            if (seen := followed[one.name]).range_usd:
                one = replace(one, monthly_gap_usd=seen.monthly_gap_usd, range_usd=seen.range_usd)
            elif any(code_of(finding.code).blocks == "cache" for finding in met):  # the replay's figure assumed no loss
                one = replace(one, monthly_gap_usd=None)
        return replace(one, losses=_either(one.losses, losses_in(met, True), unplaced))

    workloads = list(map(joined, base.workloads))
    whole = replace(base.whole, losses=_either(*(one.losses for one in workloads or [joined(base.whole)])))
    part = base.priced_part
    if any(replace(one, losses=old.losses) != old for one, old in zip(workloads, base.workloads, strict=True)):
        part = _total(workloads, base.fixed_monthly_usd)
        whole = replace(whole, monthly_gap_usd=part[0], range_usd=part[1])
    met = [finding for finding in own.findings if finding.workloads or not placed]
    unmet = [finding for finding in own.losses if finding not in met]
    return replace(base, workloads=workloads, whole=whole, findings=base.findings + met, priced_part=part, unmet=unmet)


def _either(*seen: Losses) -> Losses:
    """The losses in any of these, each proven if one of them proves it."""
    return {code: any(losses.get(code) for losses in seen) for losses in seen for code in losses}


def unprobed(evidence: RouteEvidence) -> RouteEvidence:
    """A route that the probes did not cover must not look better than one that they did."""
    whole, *workloads = (
        replace(one, losses=one.losses | {UNPROBED: False}) for one in (evidence.whole, *evidence.workloads)
    )
    return replace(evidence, whole=whole, workloads=workloads)


def _total(workloads: list[WorkloadEvidence], fixed_usd: float) -> tuple[float | None, tuple[float, float] | None]:
    gaps = [one.monthly_gap_usd for one in workloads if one.monthly_gap_usd is not None]
    ranges = [one.range_usd for one in workloads if one.range_usd]
    if len(ranges) < len(workloads):
        return None, None
    low_usd, high_usd = (fixed_usd + sum(ends) for ends in zip(*ranges, strict=True))
    return fixed_usd + sum(gaps) if len(gaps) == len(workloads) else None, (low_usd, high_usd)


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
