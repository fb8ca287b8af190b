"""The cache model: what each call of a trace reads and writes, under its provider's rule and its route's behaviour."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.apis.prompt import PLACES
from capkit.cache.arrivals import TICKS_PER_S
from capkit.trace import LONG_TTL_S, Array, Trace

Fate = Literal["kept", "dropped", "short", "long"]  # of a marker: as it was sent, gone, or with that lifetime
# What a route changes from call to call, so that no longer prefix is matched.
Unstable = Literal["start", "tools", "system", "messages", "later system", "attribution", "last block"]

_KEPT, _DROPPED, _SHORT, _LONG = range(4)


class Behaviour(Struct, frozen=True, cache_hash=True):
    """What a route does to one group of calls. The defaults deliver what was asked."""

    markers: tuple[Fate, ...] = ("kept",) * len(PLACES)  # by place
    added: tuple[Literal["system", "last block"], ...] = ()  # the route's own markers
    moved: bool = False  # a request's markers give way to one at its end
    unstable: Unstable | None = None
    ttl_s: float | None = None  # of a best-effort cache, where it is not the documented one
    caches: float = 1  # over which calls are spread at random
    read_share: float = 1.0  # of what the above leaves to read; the rest is missed at random, or unexplained
    stored_share: float = 1.0  # likewise, of what it leaves to cache at all
    added_tokens: float = 0.0
    adds_in_front: bool = False  # the added tokens are part of every prefix
    token_factor: float = 1.0
    price_factor: float = 1.0

    def steps_to(self, other: "Behaviour") -> dict[str, "Behaviour"]:
        """From this behaviour to another, one part of the gap at a time. Only the factor on prices is left."""
        fates = zip(self.markers, other.markers, strict=True)
        markers = tuple(new if "dropped" in (old, new) else old for old, new in fates)
        same_input = {name: getattr(self, name) for name in ("added_tokens", "adds_in_front", "token_factor")}
        extra_input = replace(other, price_factor=self.price_factor)
        lifetime = replace(extra_input, **same_input)
        delivery = replace(lifetime, markers=markers, ttl_s=self.ttl_s)
        return {"cache delivery": delivery, "cache lifetime": lifetime, "extra input": extra_input}

    @property
    def caching(self) -> "Behaviour":
        """The behaviour without what it does to input counts and prices."""
        return replace(self, added_tokens=0, adds_in_front=False, token_factor=1, price_factor=1)


class Play:
    """A trace with one behaviour for each group, reduced to the prefixes that each call stores or looks up.

    `call`, `prefix`, `stores`, `ttl_s` and `long` have an item for each of those, ordered by call and then by length.
    """

    def __init__(self, trace: Trace, behaviours: Sequence[Behaviour]) -> None:
        self.trace, self.behaviours = trace, behaviours
        self._factor = self.by_behaviour(lambda one: one.token_factor)
        self._in_front = self.by_behaviour(lambda one: one.added_tokens * one.adds_in_front)
        self._step = self.by_rule(lambda rule: rule.step_tokens)
        any_prefix = self.by_rule(lambda rule: rule.caches == "any prefix")
        self.look_back = np.where(any_prefix, np.inf, self.by_rule(lambda rule: rule.look_back))

        marked, long = self._breakpoints()
        call, slot = np.nonzero(marked)
        found = [(call, marked[call, slot]), *self._looked_up(marked.max(axis=1))]
        keys = np.concatenate([call * len(trace.parent) + prefix for call, prefix in found])
        keys, first = np.unique(keys, return_index=True)
        stores, long = first < len(call), np.append(long[call, slot], False)[first.clip(max=len(call))]
        call, prefix = np.divmod(keys, len(trace.parent))

        # A lookup belongs to the next breakpoint, and counts only within that one's look-back.
        owner = np.minimum.accumulate(np.where(stores, np.arange(len(call)), len(call) - 1)[::-1])[::-1]
        distance = trace.position[prefix[owner]] - trace.position[prefix]
        long_enough = self._unrounded(call, prefix) >= self.by_rule(lambda rule: rule.min_tokens)[call]
        kept = long_enough & (distance < self.look_back[call])
        self.call, self.prefix = call[kept].astype(np.int32), prefix[kept].astype(np.int32)
        self.stores = stores[kept] | any_prefix[self.call]
        self.long = self.prefix <= self.longest(long[kept])[self.call]
        usual_s = trace.per_call(one.ttl_s or rule.ttl_s for one, rule in zip(behaviours, trace.rules, strict=True))
        long_s = self.by_rule(lambda rule: rule.long_ttl_s or 0)
        self.ttl_s = np.where(self.long, long_s[self.call], usual_s[self.call]).astype(np.float32)
        self.stable, self.variant = self._instability()

    def by_behaviour(self, value: Callable[[Behaviour], Any]) -> Array:
        """Something of each call's behaviour."""
        return self.trace.per_call(map(value, self.behaviours))

    def by_rule(self, value: Callable[[Model], Any]) -> Array:
        """Something of each call's rule."""
        return self.trace.per_call(map(value, self.trace.rules))

    def longest(self, chosen: Array | slice = slice(None)) -> Array:
        """Each call's longest prefix among those chosen; 0 if it has none."""
        prefix = np.zeros(len(self.trace.calls), np.int32)
        np.maximum.at(prefix, self.call[chosen], self.prefix[chosen])
        return prefix

    def tokens(self, prefix: Array, call: Array | slice = slice(None)) -> Array:
        """The tokens that the provider counts as cached in these prefixes of these calls, or of every call."""
        return self._unrounded(call, prefix) // self._step[call] * self._step[call]

    def input_tokens(self) -> Array:
        """Each call's whole input on this route."""
        added = self.by_behaviour(lambda one: one.added_tokens)
        return self.trace.calls["input_tokens"] * self._factor + added

    def key(self, prefix: Array, call: Array, cache: Array) -> Array:
        """What a call looks a prefix up by: the prefix, the call's cache, and whatever its route made unstable."""
        variant = np.where(prefix > self.stable[call], self.variant[call], 0)
        return (variant * (int(cache.max()) + 1) + cache[call]) * len(self.trace.parent) + prefix

    def _unrounded(self, call: Array | slice, prefix: Array) -> Array:
        return np.where(prefix, np.rint(self.trace.tokens[prefix] * self._factor[call] + self._in_front[call]), 0)

    def _breakpoints(self) -> tuple[Array, Array]:
        """For each call, the prefixes that reach the provider marked (0 for none), and which ask to live long."""
        trace, calls = self.trace, self.trace.calls
        fates = np.array([[get_args(Fate).index(fate) for fate in one.markers] for one in self.behaviours], np.int8)
        fate = fates[calls["group"][:, None], calls["places"]]
        # A lifetime that the request asks for as a whole shares the fate of a top-level marker.
        asked_long = np.array([(group.ttl_s or 0) >= LONG_TTL_S for group in trace.groups])
        all_long = trace.per_call(np.where(fates[:, -1] == _KEPT, asked_long, fates[:, -1] == _LONG))
        marked = np.where(fate == _DROPPED, 0, calls["markers"])
        long = np.where(fate == _KEPT, calls["long"], fate == _LONG) & (marked > 0)

        implicit = trace.per_call(rule.automatic and not group.explicit for group, rule in _with_rules(trace))
        moved = self.by_behaviour(lambda one: one.moved) & marked.any(axis=1)
        at_head = self.by_behaviour(lambda one: "system" in one.added)
        at_head |= implicit & self.by_rule(lambda rule: rule.caches == "at messages")
        at_end = self.by_behaviour(lambda one: "last block" in one.added) | implicit | moved
        marked = np.column_stack([marked * ~moved[:, None], calls["head"] * at_head, calls["end"] * at_end])
        long = np.column_stack([long, np.zeros_like(moved), moved & long.any(axis=1)])
        long |= (all_long & self.by_rule(lambda rule: rule.automatic))[:, None]
        return marked, long & self.by_rule(lambda rule: rule.long_ttl_s is not None)[:, None]

    def _looked_up(self, last: Array) -> list[tuple[Array, Array]]:
        """The calls and prefixes, short of each last breakpoint, that another call may need kept alive."""
        trace, earlier = self.trace, self.trace.calls["earlier"]
        call = np.flatnonzero((earlier > 0) & (earlier < last))
        found = [(call, earlier[call])]
        call, prefix = np.arange(len(last)), last
        while len(call):
            prefix = trace.fork[trace.parent[prefix]]
            reached = (prefix > 0) & (trace.position[last[call]] - trace.position[prefix] < self.look_back[call])
            call, prefix = call[reached], prefix[reached]
            found.append((call, prefix))
        return found

    def _instability(self) -> tuple[Array, Array]:
        """Each call's longest stable prefix, and a number that is equal for the calls that match beyond it."""
        calls = self.trace.calls
        own = np.arange(1, len(calls) + 1)
        kinds: dict[Unstable, tuple[Any, Any]] = {
            "start": (0, own),
            "tools": (0, own * (calls["tools"] > 0)),
            "system": (calls["tools"], own),
            "messages": (calls["head"], own),
            "later system": (calls["head"], calls["later_system"]),
            "attribution": (calls["tools"], calls["attribution"]),
            "last block": (0, calls["end"]),
        }
        stable, variant = np.zeros(len(calls), np.int32), np.zeros(len(calls), np.int64)
        for kind in {one.unstable for one in self.behaviours} & kinds.keys():
            affected = self.trace.per_call(one.unstable == kind for one in self.behaviours)
            stable, variant = np.where(affected, kinds[kind][0], stable), np.where(affected, kinds[kind][1], variant)
        return stable, variant


def _with_rules(trace: Trace) -> zip:
    return zip(trace.groups, trace.rules, strict=True)


class Cache:
    """The entries that a play leaves, each as the span of calls that can read it: its TTL window.

    `cache` says which cache each call goes to. An entry is readable `delay_s` after its call starts. A call that
    comes exactly at expiry misses. With `period_s`, the prefixes that are `shared` were also used that long before.
    """

    def __init__(
        self, play: Play, cache: Array, delay_s: Array, period_s: Array | None = None, shared: Array | None = None
    ) -> None:
        self.play, self._cache = play, cache
        trace, count = play.trace, len(play.trace.calls)
        self._stride = count + 1
        self._keys, number = np.unique(play.key(play.prefix, play.call, cache), return_inverse=True)
        self._base = number * self._stride  # a key and a call in one number, so that one sort serves every key
        # Calls without times come one after another, too quickly for anything to expire.
        ticks = np.rint(trace.calls["time_s"] * TICKS_PER_S) if trace.is_timed else np.arange(count, dtype=float)
        readable = np.searchsorted(ticks, ticks + np.rint(delay_s * TICKS_PER_S * trace.is_timed))
        self._opens = self._base + np.maximum(readable, np.arange(1, count + 1))[play.call]
        expiry = ticks[play.call] + np.rint(play.ttl_s.astype(float) * TICKS_PER_S)
        closes = np.maximum(self._base + np.searchsorted(ticks, expiry), self._opens)
        kept = self._takes_effect(closes)
        spans = [(self._opens[kept], closes[kept])]
        if period_s is not None and shared is not None:
            again = kept & shared
            shift = period_s[play.call[again]] * TICKS_PER_S
            moments = (ticks[play.call[again]] - shift, expiry[again] - shift)
            spans.append((*(self._base[again] + np.searchsorted(ticks, moment) for moment in moments),))  # type: ignore[arg-type]
        self._starts, self._ends = (np.sort(np.concatenate(side)) for side in zip(*spans, strict=True))

    def _takes_effect(self, closes: Array) -> Array:
        """Which uses start or extend a window: a lookup only if the entry is alive, and a read only if it refreshes."""
        play = self.play
        refresh = play.by_rule(lambda rule: rule.refresh)[play.call]
        order = np.argsort(self._base, kind="stable")
        at, closes, stores = (self._base + play.call)[order], closes[order], play.stores[order]
        index = np.arange(len(order))
        after_a_gap = np.append(True, closes[:-1] <= at[1:])
        written = np.maximum.accumulate(np.where(stores, index, -1)) >= np.maximum.accumulate(index * after_a_gap)
        kept = np.zeros(len(order), bool)
        kept[order] = written & refresh[order]
        fixed = np.flatnonzero(stores & ~refresh[order])
        following, write = np.searchsorted(at[fixed], closes[fixed]).tolist(), 0
        while write < len(fixed):
            kept[order[fixed[write]]] = True
            write = following[write]
        return kept

    def uses(self, prefix: Array, call: Array, ever: Array | None = None) -> Array:
        """How many earlier uses keep these prefixes alive for these calls; or, of the uses in `ever`, came at all."""
        key = self.play.key(prefix, call, self._cache)
        number = np.searchsorted(self._keys, key).clip(max=len(self._keys) - 1)
        at = number * self._stride + call
        if ever is None:
            count = np.searchsorted(self._starts, at, "right") - np.searchsorted(self._ends, at, "right")
        else:
            starts = np.sort(self._opens[ever])
            count = np.searchsorted(starts, at, "right") - np.searchsorted(starts, at - call)
        return count * (self._keys[number] == key)

    def hits(self) -> Array:
        """The prefix that each call reads: the longest live one within the look-back of a breakpoint. 0 for none."""
        play, trace = self.play, self.play.trace
        call, prefix = play.call[play.stores], play.prefix[play.stores]
        # The search from a breakpoint ends at the one before it, which has its own.
        shortest = np.where(np.append(False, call[1:] == call[:-1])[: len(call)], np.roll(prefix, 1), 0)
        furthest = trace.position[prefix] - play.look_back[call]
        hit = np.zeros(len(trace.calls), np.int32)
        while len(call):
            live = self.uses(prefix, call) > 0
            np.maximum.at(hit, call[live], prefix[live])
            prefix = trace.parent[prefix]
            going_on = ~live & (prefix > np.maximum(shortest, hit[call])) & (trace.position[prefix] > furthest)
            call, prefix, shortest, furthest = (each[going_on] for each in (call, prefix, shortest, furthest))
        return hit
