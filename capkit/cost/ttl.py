"""Which calls find their prefix in a cache, given when they arrive and how long an entry lives."""

from bisect import bisect_left
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capkit.errors import CapkitError

# Whole microseconds make "exactly at expiry" exact, which differences of floats do not.
TICKS_PER_S = 1_000_000
_LONGEST_S = 1e12


def cache_writes(times_s: ArrayLike, ttl_s: float, refresh: bool = True) -> NDArray[np.bool_]:
    """For the sorted arrival times of one prefix, which calls write the cache. An arrival at expiry misses.

    With `refresh` every read restarts the lifetime; without it the lifetime runs from the write.
    """
    try:
        times = np.asarray(times_s)
        if times.dtype.kind in "mM":
            times = (times - times[:1]) / np.timedelta64(1, "s")
        times = times.astype(float, copy=False)
    except (TypeError, ValueError):
        raise CapkitError("cache_writes takes arrival times as numbers of seconds.") from None
    if times.ndim != 1 or not (np.abs(times) < _LONGEST_S).all() or (times[1:] < times[:-1]).any():
        raise CapkitError("cache_writes takes a flat list of arrival times in seconds, sorted, with none missing.")
    if not ttl_s >= 0:
        raise CapkitError("cache_writes takes a lifetime of zero or more seconds.")
    ticks = np.rint(times * TICKS_PER_S).astype(np.int64)
    return tick_writes(ticks, round(min(ttl_s, 2 * _LONGEST_S) * TICKS_PER_S), refresh)


def tick_writes(ticks: NDArray[np.int64], ttl: int, refresh: bool) -> NDArray[np.bool_]:
    """`cache_writes` on an integer clock. Prefixes laid end to end, over a lifetime apart, are one call of this."""
    count = len(ticks)
    writes = np.ones(count + 1, dtype=bool)  # the spare element stops every chain below
    np.greater_equal(np.diff(ticks), ttl, out=writes[1:count])
    if refresh:
        return writes[:count]
    # An idle lifetime forces a write under either rule. From each such write, hop from expiry to expiry.
    latest = np.flatnonzero(writes[:count] & ~writes[1:])
    while len(latest) > 8:
        latest = np.searchsorted(ticks, ticks[latest] + ttl)
        latest = latest[~writes[latest]]
        writes[latest] = True
    view = np.ascontiguousarray(ticks).data
    for index in latest.tolist():
        while not writes[index := bisect_left(view, view[index] + ttl, index)]:
            writes[index] = True
    return writes[:count]


class PrefixCache:
    """One cache of nested prefixes, as calls visit it in order of time."""

    def __init__(self, refresh: bool = True) -> None:
        self.refresh = refresh
        self.entries: dict[Hashable, tuple[float, float, float]] = {}  # readable from, last used, lifetime

    def visit(
        self, now: float, keys: Sequence[Hashable], ttls: Sequence[float], delay: float = 0
    ) -> tuple[int, int, float]:
        """Read the longest live prefix and write the rest.

        `keys` name a prompt's prefixes, shortest first; those whose lifetime in `ttls` is zero are looked up but not
        stored. A write is readable after `delay`. Returns how many of the keys were read, how many had ever been
        written, and for how long the entry that was read had been idle.
        """
        entries = self.entries
        live = known = 0
        idle, broken = 0.0, False
        for depth, key in enumerate(keys, 1):
            if entry := entries.get(key):
                known = depth if entry[0] <= now else known
                if not broken and entry[0] <= now < entry[1] + entry[2]:
                    live, idle = depth, now - entry[1]
                    continue
            broken = broken or bool(ttls[depth - 1])
        for depth, (key, ttl) in enumerate(zip(keys, ttls, strict=True), 1):
            if depth > live and ttl:
                entry = entries.get(key)
                pending = entry and now < entry[1] + entry[2]
                entries[key] = (min(entry[0], now + delay) if entry and pending else now + delay, now, ttl)
            elif self.refresh and (depth == live or (ttl and depth < live)):
                entries[key] = (entries[key][0], now, entries[key][2])
        return live, known, idle
