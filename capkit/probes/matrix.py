"""Judge each trial on each route, hold it against the baseline, and turn what is lost into findings."""

from collections import defaultdict

from msgspec.structs import replace

from capkit.apis.usage import Usage
from capkit.findings import Finding
from capkit.prices import cost_usd
from capkit.probes.capabilities import ACCOUNTING, CACHING, CAPABILITIES
from capkit.probes.manifest import Manifest
from capkit.probes.records import LEVELS, WORKING, Cell, Level, Probe, Seen, Verdict, failed, unverified
from capkit.probes.rows import SeenBy, trials
from capkit.runs.records import PriceBook

_SAME_SHARE, _SAME_TOKENS = 0.05, 16  # how far two routes' counts for one call may differ and still be the same


def fill_matrix(manifest: Manifest, seen: SeenBy, prices: PriceBook) -> list[Cell]:
    """One cell for each route, model, capability and way of sending."""
    baseline, wire = next(iter(manifest.routes)), manifest.method == "wire"
    blind = {route: set() if wire else _blind_groups(seen, route) for route in manifest.routes}
    cells = []

    def add(route: str, model: str, stream: bool | None, capability: str, verdict: Verdict) -> None:
        if CAPABILITIES[capability].group in blind[route] and verdict.level in LEVELS[2:] and not verdict.severity:
            verdict = Verdict("accepted", "The route reports the same whatever it is sent, so that shows nothing.")
        code = (verdict.code or CAPABILITIES[capability].code) if verdict.severity else None
        api = manifest.routes[route].api
        cells.append(
            Cell(route, api, model, stream, capability, verdict.level, verdict.evidence, verdict.severity, code)
        )

    for probe, trial in trials(manifest.probes, manifest.models):
        base = seen.get((trial, baseline), [])
        control = _judge(probe, base, base, manifest)
        add(baseline, trial.model, trial.stream, probe.capability, control._replace(severity=None))
        for route in list(manifest.routes)[1:]:
            steps = seen.get((trial, route), [])
            verdict = _judge(probe, steps, [] if _obstacle(probe, base, manifest) else base, manifest)
            if verdict.level == "rejected":
                verdict = _blamed(verdict, control, steps, base)
            elif not wire:
                verdict = _against(verdict, control, _same_cost(steps, base, prices))
            add(route, trial.model, trial.stream, probe.capability, verdict)
    probed = {probe.capability for probe in manifest.probes}
    for capability in (name for name in manifest.capabilities if name not in probed):
        for route in manifest.routes:
            for model in manifest.models:
                add(route, model, None, capability, unverified("Only the wire test can show this."))
    order = list(CAPABILITIES)
    return sorted(cells, key=lambda cell: order.index(cell.capability))


def _blind_groups(seen: SeenBy, route: str) -> set[str]:
    """The groups of capabilities that a route cannot show, since its counts, or whole answers, ignore the request."""
    steps = [step for (_, on), steps in seen.items() if on == route for step in steps if not step.call.error]
    sizes = [sum(block.size_bytes for block in step.sent.blocks) for step in steps]
    if len({step.call.usage.input_tokens for step in steps}) != 1 or max(sizes) < 2 * min(sizes):
        return set()
    if len({(step.answer.text, len(step.answer.tool_calls)) for step in steps}) > 1:
        return {CACHING, ACCOUNTING}
    return {capability.group for capability in CAPABILITIES.values()}


def _obstacle(probe: Probe, steps: list[Seen], manifest: Manifest) -> Verdict | None:
    """What keeps the steps from being put before the judge, if anything does."""
    if not manifest.complete and len(steps) < len(probe.steps(1)):
        return unverified("The spending cap stopped the run first.")
    if not steps:
        return unverified("capkit has no way to ask this of that model in that API.")
    if probe.judges_errors:
        return None
    unusable = (step for step in steps if step.call.error or (manifest.method == "wire" and not step.upstream))
    return next(map(failed, unusable), None)


def _judge(probe: Probe, steps: list[Seen], base: list[Seen], manifest: Manifest) -> Verdict:
    return _obstacle(probe, steps, manifest) or probe.judge(steps, base)


def _blamed(verdict: Verdict, control: Verdict, steps: list[Seen], base: list[Seen]) -> Verdict:
    """A refusal is a loss where the baseline takes the very same request. Elsewhere the spelling may be capkit's."""
    if control.level in ("rejected", "not_verified"):
        return verdict._replace(severity=None)
    unlucky = any(step.call.status == 500 and step.call.attempts < 3 for step in steps)  # a flaky route can fail twice
    certain = steps[0].sent.api == base[0].sent.api and not unlucky
    return verdict._replace(severity="loss" if certain else "review", code="errors_higher")


def _against(verdict: Verdict, control: Verdict, same_cost: bool) -> Verdict:
    """Nothing is held against a live route that the baseline did not show."""
    shown = control.level in WORKING or (control.level, verdict.level) == ("round_tripped", "accepted")
    if verdict.severity and not shown and verdict.code != "model_changed":
        level: Level = "round_tripped" if verdict.level == "round_tripped" else "not_verified"
        return Verdict(level, f"{verdict.evidence} The baseline did not show the effect either.")
    if verdict.level == "honoured" and control.level == "honoured" and same_cost:
        return verdict._replace(level="equivalent")
    return verdict


def _same_cost(steps: list[Seen], base: list[Seen], prices: PriceBook) -> bool:
    """Whether the input took no more tokens, uncached tokens or money. Output lengths differ by chance."""
    if len(steps) != len(base):
        return False
    totals = []
    for calls in ([step.call for step in side if not step.call.error] for side in (steps, base)):
        if not calls or any(call.usage.input_tokens is None for call in calls):
            return False
        tokens = sum(call.usage.input_tokens or 0 for call in calls)
        uncached = tokens - sum(call.usage.cache_read_tokens or 0 for call in calls)
        usd = sum(cost_usd(_input(call.usage), prices[call.route].get(call.model or "")) or 0 for call in calls)
        totals.append((tokens, uncached, usd))
    (tokens, uncached, usd), (base_tokens, base_uncached, base_usd) = totals
    slack = _SAME_TOKENS * len(steps)
    return (
        abs(tokens - base_tokens) <= _SAME_SHARE * base_tokens + slack
        and uncached <= (1 + _SAME_SHARE) * base_uncached + slack
        and usd / max(tokens, 1) <= (1 + _SAME_SHARE) * base_usd / max(base_tokens, 1)
    )


def _input(usage: Usage) -> Usage:
    """A gateway that hides the split by lifetime does not make the write any cheaper."""
    return replace(usage, output_tokens=0, long_write_tokens=None)


def matrix_findings(cells: list[Cell]) -> dict[tuple[str, str], Finding]:
    """One finding for each route and capability that it loses, whatever the models and ways of sending."""
    groups: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        # Missing counters blind every cache probe, and are one finding.
        if cell.stream is not None:
            groups[cell.route, "cache_usage" if cell.code == "cache_unreported" else cell.capability].append(cell)
    findings = {}
    for (route, name), group in groups.items():
        flagged = [cell for cell in group if cell.severity]
        if not flagged:
            continue
        worst, capability = next((c for c in flagged if c.severity == "loss"), flagged[0]), CAPABILITIES[name]
        streams = {cell.stream for cell in flagged}
        stake = f" {capability.stake}" if worst.severity == "loss" and worst.level != "rejected" else ""
        findings[route, name] = Finding(
            code=worst.code or capability.code,
            route=route,
            severity=worst.severity or "review",
            message=f"{capability.title} (`{name}`): {worst.evidence}{stake}",
            count=len(flagged),
            of=len(group),
            stream=worst.stream if len(streams) < len({cell.stream for cell in group}) else None,
        )
    return findings
