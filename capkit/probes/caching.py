"""The cache probes. They are the replay's follow-up experiments, and the replay's fit and cost model judge them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from msgspec.structs import replace

from capkit.apis.compose import MARKED_1H
from capkit.apis.models import USUAL_TTL_S
from capkit.apis.values import Body
from capkit.cache.follow_ups import (
    CONVERSATIONS,
    IDLE_PREFIXES,
    PAST_EXPIRY,
    PREFIXES,
    SENDS,
    TURNS,
    conversation_prompt,
    marked_prompt,
)
from capkit.cache.judge import Judged
from capkit.cache.replayed import Fitted, fit_behaviours
from capkit.config.sections import Traffic
from capkit.cost.demand import unweighed
from capkit.cost.model import monthly_costs
from capkit.cost.production import production_of
from capkit.cost.replayed import cost_model
from capkit.findings import Finding
from capkit.frames import calls_frame, pairs_frame
from capkit.probes import prompts
from capkit.probes.matrix import Level
from capkit.probes.trials import PLAIN, Probe, Step, Trial, Verdict, as_replay, unverified

READS = 3  # the fewest misses in a row that the paired test calls a loss
EXPIRY_WAIT_S = PAST_EXPIRY * USUAL_TTL_S

# The level that a route reaches despite each finding: it accepts the marker, or also returns the counters.
_LEVELS: dict[str, Level] = {
    "cache_not_delivered": "accepted",
    "cache_ttl_downgraded": "accepted",
    "cache_never_read": "round_tripped",
    "cache_partial": "round_tripped",
}
_SINGLE_CAUSE_PROBES = ("cache_ttl_1h", "later_system", "cache_affinity")  # each tests one cause of cache misses


def _fresh(prompt: Callable[..., Body], prefixes: int, steps: Sequence[int]) -> Callable[[int], list[Body]]:
    """Several prefixes, each sent at each of these steps."""
    return lambda tokens: [prompt(tokens, step, part=part) for part in range(prefixes) for step in steps]


def _written_and_read(capability: str, prompt: Callable[..., Body], streams: tuple[bool, ...] = PLAIN) -> Probe:
    return Probe(capability, lambda tokens: [prompt(tokens, step) for step in range(READS + 1)], None, streams)


def _with_reminders(tokens: int) -> list[Body]:
    """The first two steps have no later system message, and show whether the history is cached at all."""
    return [prompts.reminded(tokens, step, reminder=step > 1) for step in range(READS + 2)]


_long_lived = partial(marked_prompt, "system", marker=MARKED_1H)
CONVERSATION = Probe("cache_conversation", _fresh(conversation_prompt, CONVERSATIONS, range(TURNS)), None, PLAIN)
AFFINITY = Probe("cache_affinity", _fresh(partial(marked_prompt, "system"), PREFIXES, range(SENDS)), None, PLAIN)
CACHE_PROBES = (
    _written_and_read("cache_system", partial(marked_prompt, "system"), (False, True)),
    _written_and_read("cache_tools", partial(marked_prompt, "tools")),
    _written_and_read("cache_messages", partial(marked_prompt, "messages")),
    _written_and_read("cache_tool_result", partial(marked_prompt, "tool results")),
    _written_and_read("cache_top_level", partial(marked_prompt, "top level")),
    _written_and_read("cache_breakpoint", prompts.marked_before_change),
    CONVERSATION,
    Probe("later_system", _with_reminders, None, PLAIN),
    AFFINITY,
    Probe(
        "cache_ttl_1h",
        _fresh(_long_lived, IDLE_PREFIXES, (0, 1)),
        None,
        PLAIN,
        asks="marker",
        later=_fresh(_long_lived, IDLE_PREFIXES, (2,)),
        wait_s=EXPIRY_WAIT_S,
    ),
)


def fit_probes(steps: list[Step], traffic: Traffic) -> Fitted:
    """Fit each route's behaviour to these calls, as a replay would. Each capability is a workload."""
    run = as_replay(steps)
    return fit_behaviours(run, pairs_frame(calls_frame(run), run.baseline), traffic)


def probe_costs(fitted: Fitted, traffic: Traffic) -> "pd.Series[float]":
    """The cost of each probe's calls, a second apart and with the same output, by route, capability and model."""
    model = cost_model(fitted, production_of(traffic, None, None))
    calls = model.demand.trace.calls.copy()
    calls["time_s"], calls["weight"] = np.arange(len(calls)), 1
    played = unweighed(model.demand.production, replace(model.demand.trace, calls=calls))
    costs = monthly_costs(replace(model, demand=played))
    return costs.groupby(["route", "workload", "model"])["total_usd"].sum(min_count=1)


def cache_verdict(fitted: Fitted | None, steps: list[Step]) -> Verdict:
    """What the fit found in one trial's calls on one route."""
    if fitted is None:
        return unverified("The baseline answered no call.")
    trial, route = Trial.of(steps[0].call.row), steps[0].call.route
    judged, rows = fitted.judged[route, trial.model], {step.call.row.id for step in steps}
    own = np.array([row in rows for row in judged.ids])
    findings = {one.code: one for one, _ in fitted.findings if one.route == route and rows.intersection(one.rows)}
    if unknown := findings.get("cache_unreported"):
        return Verdict("not_verified", unknown.message, "review", unknown.code)

    asked = judged.evidence.asked
    due, hits = (asked.due & own).sum(), (asked.due & ~asked.short & own).sum()
    evidence = f"{hits} of {due} later calls read the prefix from the cache."
    failures = [finding for code, finding in findings.items() if code in _LEVELS]
    for finding in failures:
        cause = _cause(finding, judged, judged.evidence.trace.calls["group"][own][0])
        if cause == trial.capability or (
            trial.capability not in _SINGLE_CAUSE_PROBES and cause not in finding.workloads
        ):
            code = "system_hoisted" if cause == "later_system" else finding.code
            return Verdict(_LEVELS[finding.code], f"{evidence} {finding.message}", finding.severity, code)
    if not hits:
        why = "The cause is not what this probe tests." if failures else "That may be chance."
        return unverified(f"{evidence} {why}" if due else "No call was due to read the cache, so nothing could show.")
    if trial.capability == "cache_ttl_1h":
        if "cache_ttl_unverified" in findings:
            return Verdict("accepted", "Usage does not split writes by lifetime. Set `wait_for_expiry` to test it.")
        evidence += " The counters rule out the shorter lifetime."
    return Verdict("honoured", evidence)


def _cause(finding: Finding, judged: Judged, group: int) -> str | None:
    """The single-cause probe that a finding belongs to. None if it is about the markers or the prefix."""
    fit = judged.fits[group]
    behaviour = fit.rivals[0] if judged.baseline and fit.severity == "review" else fit.behaviour
    if finding.code == "cache_ttl_downgraded":
        return "cache_ttl_1h"
    if behaviour.unstable == "later system":
        return "later_system"
    return "cache_affinity" if behaviour.caches > 1 or 0 < behaviour.read_share < 1 else None
