"""Judge how a route caches one model's calls: which counters to believe, the behaviour, and the charges."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cache.charges import Charges, charged_as_cached, check_charges
from capkit.cache.evidence import Checked, Evidence
from capkit.cache.fit import Fit, fit_alone, fit_beside
from capkit.cache.model import Behaviour
from capkit.chance import severity_of
from capkit.prices import Rates
from capkit.trace import Array, Group, most

SLOWER_WHEN_COLD = 1.5  # times to first token vary by less than this between two warm calls in a row


class Judged(Struct, frozen=True):
    """One route's calls of one model, and what they show. Lists are by group, and arrays by call."""

    route: str
    evidence: Evidence
    ids: Array
    counted: Array  # False for repeats and follow-ups, which are evidence but no part of the traffic
    rates: list[Rates | None]
    fits: list[Fit]
    unknown: dict[int, str]  # why nothing can be said of these groups' caching
    charges: Charges
    baseline: "Judged | None" = None
    twin: Array | None = None  # each call's place among the baseline's, or -1

    @property
    def groups(self) -> list[Group]:
        """The groups, some of which may have no call on this route."""
        return self.evidence.trace.groups

    @property
    def behaviours(self) -> list[Behaviour]:
        """Each group's behaviour."""
        return [fit.behaviour for fit in self.fits]

    @property
    def is_paired(self) -> Array:
        """Which calls the baseline answered too."""
        return np.zeros(len(self.ids), bool) if self.twin is None else self.twin >= 0

    def calls_of(self, groups: Sequence[int]) -> Array:
        """Which calls belong to these groups."""
        return self.evidence.trace.is_of(groups)

    def each_group(self) -> list["JudgedGroup"]:
        """The groups that have calls on this route."""
        return [JudgedGroup(self, at) for at in np.unique(self.evidence.trace.calls["group"]).tolist()]


class JudgedGroup(NamedTuple):
    """One group of one route's calls."""

    judged: Judged
    at: int

    @property
    def group(self) -> Group:
        """What its calls have in common."""
        return self.judged.groups[self.at]

    @property
    def fit(self) -> Fit:
        """How the route caches them."""
        return self.judged.fits[self.at]

    @property
    def rule(self) -> Model:
        """Their provider's caching rule."""
        return self.judged.evidence.trace.rules[self.at]

    @property
    def mask(self) -> Array:
        """Which of the route's calls they are."""
        return self.judged.evidence.trace.calls["group"] == self.at

    @property
    def calls(self) -> Array:
        """Their records in the trace."""
        return self.judged.evidence.trace.calls[self.mask]


def judge(
    route: str,
    evidence: Evidence,
    ids: Array,
    counted: Array,
    rates: list[Rates | None],
    trusted: Array,
    baseline: Judged | None = None,
    twin: Array | None = None,
) -> Judged:
    """Fit a behaviour to each group, beside the baseline's if there is one. Check the `trusted` calls' charges."""
    unknown = _unreported(evidence.asked, rates)
    hidden = evidence.trace.is_of(unknown)
    if hidden.any():
        evidence = evidence.without_counters(hidden)
    if baseline is None or twin is None:
        fits = fit_alone(evidence)
    else:
        fits = fit_beside(evidence, baseline.evidence, baseline.fits, twin)
    for group in unknown:
        fits[group] = Fit(baseline.fits[group].behaviour) if baseline else Fit()
    charges = check_charges(evidence.check([fit.behaviour for fit in fits]), rates, trusted & ~hidden)
    fits = [replace(fit, rivals=tuple(dict.fromkeys(fit.rivals))) for fit in fits]
    return Judged(route, evidence, ids, counted, rates, fits, unknown, charges, baseline, twin)


def _unreported(asked: Checked, rates: list[Rates | None]) -> dict[int, str]:
    """The groups whose counters are absent, or are zeros that charges or timing contradict, each with that reason."""
    calls = asked.evidence.trace.calls
    group, read = calls["group"], calls["cache_read_tokens"]
    asks, silent = asked.stored > 0, np.isnan(read)
    # Some servers leave the counters out only when they are zero, which is to be believed of a cold call.
    absent = {*group[asks & silent & (asked.read > 0)], *np.setdiff1d(group[asks & silent], group[asks & ~silent])}
    unknown = dict.fromkeys(map(int, absent), "No cache counters came back")
    caching = group[np.fmax(read, calls["cache_write_tokens"]) > TEMPLATE_TOKENS]
    zeros = asks & ~np.isin(group, [*caching, *absent])
    if charged_as_cached(asked, rates, zeros):
        why = "The cache counters are zero, but warm calls are charged as if they had been cached"
    elif _slower_when_cold(asked, zeros):
        why = "The cache counters are zero, but calls start sooner whenever their prefix should be cached"
    else:
        return unknown
    return unknown | dict.fromkeys(np.unique(group[zeros]).tolist(), why)


def _slower_when_cold(asked: Checked, chosen: Array) -> bool:
    """Pair each cold call with the warm one just before it, so that a slow start or a busy spell slows both."""
    at = np.flatnonzero(chosen & (asked.evidence.trace.calls["ttft_s"] > 0))
    calls, warm = asked.evidence.trace.calls[at], asked.read[at] > asked.stored[at] / 2
    cold = 1 + np.flatnonzero(warm[:-1] & (asked.read[at][1:] == 0) & (calls["group"][1:] == calls["group"][:-1]))
    ratio = calls["ttft_s"][cold] / calls["ttft_s"][cold - 1]
    longer = np.fmax(calls["input_tokens"][cold] / calls["input_tokens"][cold - 1], 1)
    slower, quicker = ratio > SLOWER_WHEN_COLD * longer, ratio < 1 / SLOWER_WHEN_COLD
    return severity_of(int(slower.sum()), int(quicker.sum()), len(cold)) == "loss" and most(slower)
