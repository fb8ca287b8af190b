"""The cache model: what each call of a trace reads and writes, under its provider's rule and its route's behaviour."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.apis.prompt import PLACES
from capkit.cache.arrivals import TICKS_PER_S
from capkit.trace import LONG_TTL_S, Array, Trace

Treatment = Literal["kept", "dropped", "short", "long"]  # of a marker: as it was sent, gone, or with that lifetime
# What a route changes from call to call, so that no longer prefix is matched.
Unstable = Literal["start", "tools", "system", "messages", "later system", "attribution", "last block"]

_KEPT, _DROPPED, _SHORT, _LONG = range(4)
_AS_SENT: tuple[Treatment, ...] = get_args(Treatment)[:1] * len(PLACES)
_STORES_LONG, _STORES, _LOOKS_UP = _USES = range(3)  # of a prefix by a call; the first that applies
_PACKED_BITS = 62
_BATCH = 200_000  # breakpoints that are searched at once, which bounds memory


class Behaviour(Struct, frozen=True, cache_hash=True):
    """What a route does to one group of calls. The defaults deliver what was asked."""

    markers: tuple[Treatment, ...] = _AS_SENT  # by place
    added: tuple[Literal["system", "last block"], ...] = ()  # the route's own markers
    moved: bool = False  # a request's markers give way to one at its end
    unstable: Unstable | None = None
    ttl_s: float | None = None  # of a best-effort cache, where it is not the documented one
    caches: float = 1  # over which calls are spread at random,
    round_robin: bool = False  # or in turn
    read_share: float = 1.0  # of what the above leaves to read; the rest is missed at random, or unexplained
    stored_share: float = 1.0  # likewise, of what it leaves to cache at all
    added_tokens: float = 0.0
    adds_in_front: bool = False  # the added tokens are part of every prefix
    token_factor: float = 1.0
    price_factor: float = 1.0

    def steps_to(self, other: "Behaviour") -> dict[str, "Behaviour"]:
        """From this behaviour to another, one part of the gap at a time. Only the factor on prices is left."""
        treatments = zip(self.markers, other.markers, strict=True)
        markers = tuple(new if "dropped" in (old, new) else old for old, new in treatments)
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
        self._factor = _lean(self.by_behaviour(lambda one: one.token_factor))
        self._in_front = _lean(self.by_behaviour(lambda one: one.added_tokens * one.adds_in_front))
        self._alters_sizes = any(one.token_factor != 1 or one.adds_in_front for one in behaviours)
        self._step = _lean(self.by_rule(lambda rule: rule.step_tokens))
        any_prefix = self.by_rule(lambda rule: rule.caches == "any prefix")
        # Anthropic's count includes the breakpoint itself, and OpenAI's does not.
        positions = self.by_rule(lambda rule: rule.look_back + (rule.caches == "at messages"))
        self.look_back = _lean(np.where(any_prefix, np.inf, positions).astype(np.float32))

        call, prefix, use = self._candidates()
        kept = self._within_reach(call, prefix, use != _LOOKS_UP)
        kept &= self._unrounded(call, prefix) >= self.by_rule(lambda rule: rule.min_tokens)[call]
        self.call, self.prefix, use = call[kept], prefix[kept], use[kept]
        self.stores = (use != _LOOKS_UP) | any_prefix[self.call]
        self.long = self.prefix <= self.longest(use == _STORES_LONG)[self.call]
        usual_s = trace.per_call(one.ttl_s or rule.ttl_s for one, rule in zip(behaviours, trace.rules, strict=True))
        long_s = self.by_rule(lambda rule: rule.long_ttl_s or 0)
        self.ttl_s = np.where(self.long, long_s[self.call], usual_s[self.call]).astype(np.float32)
        self.stable, self.variant = self._instability()

    def by_behaviour(self, value: Callable[[Behaviour], Any]) -> Array:
        """For each call, a value that is taken from its group's behaviour."""
        return self.trace.per_call(map(value, self.behaviours))

    def by_rule(self, value: Callable[[Model], Any]) -> Array:
        """For each call, a value that is taken from its model's caching rule."""
        return self.trace.per_call(map(value, self.trace.rules))

    def longest(self, chosen: Array | slice = slice(None)) -> Array:
        """Each call's longest prefix among those chosen; 0 if it has none."""
        prefix = np.zeros(len(self.trace.calls), np.int32)
        np.maximum.at(prefix, self.call[chosen], self.prefix[chosen])
        return prefix

    def tokens(self, prefix: Array, call: Array | slice = slice(None)) -> Array:
        """The tokens that the provider counts as cached in these prefixes of these calls, or of every call."""
        tokens = self._unrounded(call, prefix)
        return tokens // self._step[call] * self._step[call] if (self._step > 1).any() else tokens

    def input_tokens(self) -> Array:
        """Each call's whole input on this route."""
        added = self.by_behaviour(lambda one: one.added_tokens)
        return self.trace.calls["input_tokens"] * self._factor + added

    def key(self, prefix: Array, call: Array, cache: Array) -> Array:
        """What a call looks a prefix up by: the prefix, the call's cache, and whatever its route made unstable."""
        if not (self.variant.any() or cache.any()):
            return prefix.astype(np.int64)
        variant = np.where(prefix > self.stable[call], self.variant[call], 0)
        return (variant * (int(cache.max()) + 1) + cache[call]) * len(self.trace.parent) + prefix

    def _unrounded(self, call: Array | slice, prefix: Array) -> Array:
        tokens = self.trace.tokens[prefix]
        if self._alters_sizes:
            tokens = tokens * self._factor[call] + self._in_front[call]
        return np.where(prefix, np.rint(tokens), 0)

    def _candidates(self) -> tuple[Array, Array, Array]:
        """Each call's breakpoints and the prefixes that it may look up, once each, with its use of them."""
        stride, last, packed = len(self.trace.parent), np.zeros(len(self.trace.calls), np.int32), []
        for marked, long in self._breakpoints():
            call = np.flatnonzero(marked)
            packed.append((call * stride + marked[call]) * len(_USES) + np.where(long[call], _STORES_LONG, _STORES))
            last = np.maximum(last, marked)
        packed += [(call * stride + prefix) * len(_USES) + _LOOKS_UP for call, prefix in self._looked_up(last)]
        keys = np.concatenate(packed)
        del packed
        keys.sort()
        keys = keys[starts_a_run(keys // len(_USES))]
        use = (keys - keys // len(_USES) * len(_USES)).astype(np.int8)  # NumPy divides quickly, but not for a remainder
        keys //= len(_USES)
        call = keys // stride
        return call.astype(np.int32), (keys - call * stride).astype(np.int32), use

    def _within_reach(self, call: Array, prefix: Array, is_breakpoint: Array) -> Array:
        """A lookup belongs to the next breakpoint, and counts only within that one's look-back."""
        position, index = self.trace.position[prefix], np.arange(len(call), dtype=np.int32)
        owner = np.minimum.accumulate(np.where(is_breakpoint, index, len(call) - 1)[::-1])[::-1]
        return position[owner] - position < self.look_back[call]

    def _breakpoints(self) -> Iterator[tuple[Array, Array]]:
        """Each kind of breakpoint: the prefix that each call has marked (0 for none), and if it asks to live long."""
        trace, calls = self.trace, self.trace.calls
        treatments = np.array(
            [[get_args(Treatment).index(treatment) for treatment in one.markers] for one in self.behaviours], np.int8
        )
        # A lifetime that the request asks for as a whole is treated like a top-level marker.
        asked_long = np.array([(group.ttl_s or 0) >= LONG_TTL_S for group in trace.groups])
        all_long = trace.per_call(np.where(treatments[:, -1] == _KEPT, asked_long, treatments[:, -1] == _LONG))
        all_long &= self.by_rule(lambda rule: rule.automatic)
        can_be_long, moves = (
            self.by_rule(lambda rule: rule.long_ttl_s is not None),
            self.by_behaviour(lambda one: one.moved),
        )
        any_marked, any_long = np.zeros((2, len(calls)), bool)
        for slot, (marked, long) in enumerate(zip(calls["markers"].T.copy(), calls["long"].T, strict=True)):
            if not marked.any():
                continue
            if (treatments != _KEPT).any():
                treatment = treatments[calls["group"], calls["places"][:, slot]]
                marked, long = marked * (treatment != _DROPPED), np.where(treatment == _KEPT, long, treatment == _LONG)
            long = long & (marked > 0)
            any_marked |= marked > 0
            any_long |= long
            yield marked * ~moves, (long | all_long) & can_be_long

        implicit = trace.per_call(rule.automatic and not group.explicit for group, rule in _with_rules(trace))
        at_head = self.by_behaviour(lambda one: "system" in one.added)
        at_head |= implicit & self.by_rule(lambda rule: rule.caches == "at messages")
        at_end = self.by_behaviour(lambda one: "last block" in one.added) | implicit | (moves & any_marked)
        yield calls["head"] * at_head, all_long & can_be_long
        yield calls["end"] * at_end, (all_long | (moves & any_long)) & can_be_long

    def _looked_up(self, last: Array) -> list[tuple[Array, Array]]:
        """The calls and prefixes, short of each last breakpoint, that another call may need kept alive."""
        trace, earlier = self.trace, self.trace.calls["earlier"]
        call = np.flatnonzero((earlier > 0) & (earlier < last))
        lookups = [(call, earlier[call])]
        call, prefix = np.arange(len(last)), last
        while len(call):
            prefix = trace.fork[trace.parent[prefix]]
            reached = (prefix > 0) & (trace.position[last[call]] - trace.position[prefix] < self.look_back[call])
            call, prefix = call[reached], prefix[reached]
            lookups.append((call, prefix))
        return lookups

    def _instability(self) -> tuple[Array, Array]:
        """Each call's longest stable prefix, and a number that is equal for the calls that match beyond it."""
        calls = self.trace.calls
        own = np.arange(1, len(calls) + 1)
        kinds: dict[Unstable | None, tuple[Any, Any]] = {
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
        return _lean(stable), _lean(variant)


def _lean(values: Array) -> Array:
    """The same values, in no memory if they are all equal. A fit holds several plays at once."""
    return np.broadcast_to(values[:1].copy(), values.shape) if (values == values[:1]).all() else values


def starts_a_run(values: Array) -> Array:
    """Which values differ from the one before."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


def stable_order(values: Array) -> Array:
    """The stable argsort of whole numbers. Sorting them with their places packed in is several times quicker."""
    bits = len(values).bit_length()
    if not len(values) or int(np.abs(values).max()).bit_length() + bits > _PACKED_BITS:
        return np.argsort(values, kind="stable")
    packed = values.astype(np.int64) << bits
    packed |= np.arange(len(values))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def _with_rules(trace: Trace) -> zip:
    return zip(trace.groups, trace.rules, strict=True)


def _first_after(ticks: Array, call: Array, shift_s: Array) -> Array:
    """The first call that comes this long after each of these, or later. A call's uses mostly share one search."""
    moments = np.rint(np.multiply(shift_s, TICKS_PER_S, dtype=float))
    moments += ticks[call]
    is_new = starts_a_run(moments)
    return np.searchsorted(ticks, moments[is_new]).astype(np.int32)[np.cumsum(is_new, dtype=np.int32) - 1]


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
        # Uses are ordered by key and then by call, and packed into one number, so that one search serves every key.
        base = play.key(play.prefix, play.call, cache)
        self._order = order = stable_order(base).astype(np.int32)
        base, call = base[order], play.call[order]
        self._keys = base[is_new := starts_a_run(base)]
        base = (np.cumsum(is_new) - 1) * self._stride
        # Calls without times come one after another, too quickly for anything to expire.
        ticks = np.rint(trace.calls["time_s"] * TICKS_PER_S) if trace.is_timed else np.arange(count, dtype=float)
        readable = np.arange(1, count + 1)
        if delay_s.any() and trace.is_timed:
            readable = np.maximum(readable, np.searchsorted(ticks, ticks + np.rint(delay_s * TICKS_PER_S)))
        self._opens = base + readable[call]

        self._ends = _first_after(ticks, play.call, play.ttl_s)[order] + base
        np.maximum(self._ends, self._opens, out=self._ends)
        base += call  # in place, as each of these arrays is several times as long as the trace
        kept = self._takes_effect(base, self._ends)
        self._ends = self._ends[kept]
        self._starts = self._opens[kept]
        if period_s is not None and shared is not None:
            again = kept & shared[order]
            uses, back_s, base = order[again], period_s[call[again]], base[again] - call[again]
            self._starts = np.append(self._starts, base + _first_after(ticks, play.call[uses], -back_s))
            self._ends = np.append(self._ends, base + _first_after(ticks, play.call[uses], play.ttl_s[uses] - back_s))
        self._starts.sort()
        self._ends.sort()

    def _takes_effect(self, at: Array, closes: Array) -> Array:
        """Which uses start or extend a window: a lookup only if the entry is alive, and a read only if it refreshes."""
        play = self.play
        refresh, stores = play.by_rule(lambda rule: rule.refresh)[play.call][self._order], play.stores[self._order]
        index = np.arange(len(at), dtype=np.int32)
        after_a_gap = np.append(True, closes[:-1] <= at[1:])
        kept = np.maximum.accumulate(np.where(stores, index, -1)) >= np.maximum.accumulate(index * after_a_gap)
        kept &= refresh
        if (fixed := stores & ~refresh).any():
            following, write = np.searchsorted(at[fixed], closes[fixed]).data, 0
            writes = bytearray(len(following))
            while write < len(writes):
                writes[write], write = True, following[write]
            kept[fixed] = np.frombuffer(writes, bool)
        return kept

    def uses(self, prefix: Array, call: Array, among: Array | None = None) -> Array:
        """How many earlier uses keep these prefixes alive for these calls.

        With `among`, only those uses count, and they count even if they have expired.
        """
        at = self._packed(prefix, call)
        if among is None:
            return np.searchsorted(self._starts, at, "right") - np.searchsorted(self._ends, at, "right")
        starts = np.sort(self._opens[among[self._order]])
        return np.searchsorted(starts, at, "right") - np.searchsorted(starts, at - call)

    def _packed(self, prefix: Array, call: Array) -> Array:
        """Where these lookups fall among the uses: before them all, if no call used that key."""
        key = self.play.key(prefix, call, self._cache)
        number = np.searchsorted(self._keys, key).clip(max=len(self._keys) - 1)
        return np.where(self._keys[number] == key, number, -1) * self._stride + call

    def hits(self) -> Array:
        """The prefix that each call reads: the longest live one within the look-back of a breakpoint. 0 for none."""
        play, trace = self.play, self.play.trace
        call, prefix = play.call[play.stores], play.prefix[play.stores]
        # The search from a breakpoint ends at the one before it, which has its own.
        shortest = np.zeros_like(play.prefix)
        shortest[play.stores] = np.where(starts_a_run(call), 0, np.roll(prefix, 1))
        hit = np.zeros(len(trace.calls), np.int32)
        order = self._order[play.stores[self._order]]  # searches in the order of their keys are several times quicker
        for start in range(0, len(order), _BATCH):
            self._search(hit, *(each[order[start : start + _BATCH]] for each in (play.call, play.prefix, shortest)))
        return hit

    def _search(self, hit: Array, call: Array, prefix: Array, shortest: Array) -> None:
        """Walk back from these breakpoints, and raise each call's `hit` to the first live prefix."""
        trace = self.play.trace
        furthest = trace.position[prefix] - self.play.look_back[call]
        while len(call):
            # More windows have opened than closed unless the last of that many has closed, which saves a search.
            opened = np.searchsorted(self._starts, at := self._packed(prefix, call), "right")
            live = (opened > 0) & (self._ends[opened - 1] > at)
            np.maximum.at(hit, call[live], prefix[live])
            prefix = trace.parent[prefix]
            going_on = ~live & (prefix > np.maximum(shortest, hit[call])) & (trace.position[prefix] > furthest)
            call, prefix, shortest, furthest = (each[going_on] for each in (call, prefix, shortest, furthest))
