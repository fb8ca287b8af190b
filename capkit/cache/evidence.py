"""Set a route's reported counters beside what the cache model says of a behaviour, and weigh the misfit."""

from collections.abc import Sequence
from functools import cached_property
from math import log
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.cache.model import Behaviour, Cache, Play
from capkit.chance import LOSS_LEVEL, REVIEW_LEVEL
from capkit.trace import Array, Trace

# Misfit is a negative log likelihood, and these three are in its units.
EDIT_PENALTY = log(30 / LOSS_LEVEL)  # of some thirty edits, one gains this much by chance less often than LOSS_LEVEL
RIVAL_MARGIN = -log(REVIEW_LEVEL)  # a behaviour this close to the best is not ruled out
RATE_PENALTY = EDIT_PENALTY + RIVAL_MARGIN + 1  # a free rate fits anything, so it must not rival an edit that fits too
USUAL_MISS_RATE = 0.05  # of a healthy cache, through eviction
ROUNDING_TOKENS = 128  # the step in which most providers count what they cache
LARGEST_STEP_TOKENS = 1024  # some hosts cache whole blocks of up to this size
CACHE_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64)

_LEAST_RATE = 1e-6  # the least rate of anything, so that one call cannot rule a behaviour out


class Evidence:
    """One route's calls in order of time, each with the counters that came back. NaN counters show nothing.

    `cache` keeps apart calls that cannot read each other's entries. `surplus_tokens` is how far a call's input is from
    the one that sized its prefixes. A call is `exposed` if calls outside the trace may have warmed its cache.
    """

    def __init__(
        self,
        trace: Trace,
        cache: Array,
        delay_s: Array,
        surplus_tokens: Array | float = 0,
        exposed: Array | bool = False,
    ) -> None:
        calls = trace.calls
        self.trace, self.cache, self.delay_s, self.exposed = trace, cache, delay_s, exposed
        self._surplus_tokens = surplus_tokens
        own = calls["server_work"] == 0  # a provider caches what its tools fetched too, and that differs by chance
        self.read = np.where(own, calls["cache_read_tokens"], np.nan)
        hides_writes = (self.read > 0).any() and not (calls["cache_write_tokens"] > 0).any()
        counts_writes = trace.per_call(rule.caches != "any prefix" and not hides_writes for rule in trace.rules)
        self.stored = np.where(counts_writes, self.read + calls["cache_write_tokens"], np.nan)
        self.long = np.where(counts_writes & own, calls["long_write_tokens"], np.nan)
        whole = np.nan_to_num(np.fmax(self.read, self.stored)).astype(np.int64)
        self.slack = np.clip(whole & -whole, ROUNDING_TOKENS, LARGEST_STEP_TOKENS) + np.abs(surplus_tokens)
        self._checked: dict[tuple[Behaviour, ...], Checked] = {}

    def without_counters(self, hidden: Array) -> "Evidence":
        """The same evidence, in which the cache counters of some calls show nothing."""
        calls = self.trace.calls.copy()
        for kind in ("cache_read", "cache_write", "long_write"):
            calls[f"{kind}_tokens"][hidden] = np.nan
        return Evidence(replace(self.trace, calls=calls), self.cache, self.delay_s, self._surplus_tokens, self.exposed)

    def check(self, behaviours: Sequence[Behaviour]) -> "Checked":
        """Compare the counters with these behaviours, leaving chance aside."""
        key = tuple(replace(one, caches=1, read_share=1, stored_share=1) for one in behaviours)
        if key not in self._checked:
            self._checked = dict(list(self._checked.items())[-1:])  # each holds arrays as long as the trace
            self._checked[key] = Checked(self, Play(self.trace, key))
        return self._checked[key]

    @cached_property
    def asked(self) -> "Checked":
        """The comparison with caching as it was asked for."""
        return self.check([Behaviour()] * len(self.trace.groups))

    @cached_property
    def read_early(self) -> Array:
        """Calls that read more than their requests allow for: a slow call had written, or an unseen one."""
        return self.read > self.asked.read + self.slack


class Checked:
    """What one behaviour predicts for each call, in tokens, and where the counters depart from that."""

    def __init__(self, evidence: Evidence, play: Play) -> None:
        self.evidence, self.play = evidence, play
        self._cache = Cache(play, evidence.cache, evidence.delay_s)
        self._hit = self._cache.hits()
        self.read, self.stored = play.tokens(self._hit), play.tokens(play.longest())
        self.long = np.maximum(play.tokens(play.longest(play.long)) - evidence.read, 0)
        read, slack = evidence.read, evidence.slack

        # A count is short by more than rounding or by over half, so reading nothing is a miss however little was due.
        def is_short(count: Array, due: Array) -> Array:
            return count < due - np.minimum(slack, due / 2)

        self.due = (self.read > 0) & ~np.isnan(read)
        self.short = self.due & is_short(read, self.read)
        self.over = read > self.read + slack
        self.stores_less = is_short(evidence.stored, self.stored)
        self.stores_more = np.fmax(evidence.stored, read) > self.stored + slack
        self.shortened = is_short(evidence.long, self.long) & (self.long > slack)
        self.lengthened = evidence.long > self.long + slack
        # No eviction changes what a provider stores, or for how long.
        self.misstored = self.stores_less | self.stores_more | self.shortened | self.lengthened

    @cached_property
    def _uses(self) -> Array:
        """For each read that is due: the earlier calls that wrote its prefix, that used it, and that used it lately."""
        play, call = self.play, np.flatnonzero(self.due)
        wrote = self.evidence.read[play.call] < play.tokens(play.prefix, play.call) - ROUNDING_TOKENS
        uses = np.ones((len(self.due), 3), np.uint8)
        for column, among in enumerate((wrote, np.ones_like(wrote), None)):
            uses[call, column] = self._cache.uses(self._hit[call], call, among).clip(1, 255)
        return uses

    def hit_chances(self, calls: Array, caches: Array) -> tuple[Array, Array, Array]:
        """Sort the due reads into kinds. Return each kind's chance under each number of caches, its hits and misses.

        Each write of a prefix warmed another cache. Of those, the ones that recent calls reached are still warm.
        """
        due = calls & self.due & ~self.stores_less
        if not due.any() or (caches == 1).all():
            return (
                np.ones((len(caches), 1)),
                (due & ~self.short).sum(keepdims=True),
                (due & self.short).sum(keepdims=True),
            )
        uses = self._uses[due]
        _, first, kind = np.unique(uses @ [1 << 16, 1 << 8, 1], return_index=True, return_inverse=True)
        (wrote, ever, lately), count = uses[first].T.astype(float), caches[:, None]
        elsewhere = 1 - 1 / count
        chance = np.minimum(wrote, count) / count * (1 - elsewhere**lately) / (1 - elsewhere**ever)
        return chance.clip(max=1), np.bincount(kind, ~self.short[due]), np.bincount(kind, self.short[due])


class Chance(NamedTuple):
    """What is left to chance once a behaviour's edits are made."""

    caches: int = 1
    miss_rate: float = 0.0
    odd_rate: float = 0.0  # of calls whose counters the behaviour cannot produce at all

    def misfit(self, checked: Checked, calls: Array) -> float:
        """The negative log likelihood of these calls' counters at these rates."""
        chance, hits, misses = checked.hit_chances(calls, np.array([self.caches]))
        missing = _misfit(chance * (1 - self.miss_rate), hits, misses).sum()
        odd, usual, penalty = _contradictions(checked, calls)
        return float(missing + _misfit(self.odd_rate, odd, usual) + penalty)


def explanations(checked: Checked, calls: Array, usual_miss_rate: float) -> dict[Chance, float]:
    """The best rates for each number of caches, with their misfit. What a healthy route would not need is penalised."""
    caches = np.array(CACHE_COUNTS if (checked.short & calls).any() else CACHE_COUNTS[:1])
    chance, hits, misses = checked.hit_chances(calls, caches)
    measured = (1 - hits.sum() / (chance @ (hits + misses)).clip(min=_LEAST_RATE)).clip(min=0) * misses.any()
    rates = np.stack([np.minimum(measured, usual_miss_rate), measured])
    # Misses that scatter cannot explain are there whatever the total suggests.
    rates = np.maximum(rates, np.minimum((chance == 1) @ misses / max(1, (hits + misses).sum()), usual_miss_rate))
    misfits = _misfit(chance * (1 - rates[:, :, None]), hits, misses).sum(axis=2) + np.array([[0], [RATE_PENALTY]])
    odd, usual, penalty = _contradictions(checked, calls)
    odd_rate = odd / max(1, odd + usual)
    rest = _misfit(odd_rate, odd, usual) + RATE_PENALTY * bool(odd) + penalty
    return {
        Chance(int(count), float(rates[best, at]), odd_rate): float(
            misfits[best, at] + EDIT_PENALTY * (count > 1) + rest
        )
        for at, (count, best) in enumerate(zip(caches, misfits.argmin(axis=0), strict=True))
    }


def _contradictions(checked: Checked, calls: Array) -> tuple[int, int, float]:
    """The calls that contradict a behaviour, those that do not, and the misfit of counts that it leaves unexplained."""
    evidence = checked.evidence
    odd = calls & (checked.misstored | (checked.over & ~evidence.read_early))
    read_early = calls & checked.over & evidence.read_early & ~np.asarray(evidence.exposed)
    # A count of zero is fully described by the rate. Any other wrong count adds a penalty of its own.
    unexplained = read_early | (odd & (evidence.stored != 0))
    return int(odd.sum()), int((calls & ~odd).sum()), RIVAL_MARGIN * unexplained.sum()


def _misfit(chance: Array | float, happened: Array | int, did_not: Array | int) -> Array:
    chance = np.clip(chance, _LEAST_RATE, 1 - _LEAST_RATE)
    return -happened * np.log(chance) - did_not * np.log1p(-chance)
