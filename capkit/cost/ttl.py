"""Which calls find their prefix in a cache, given when they arrive and how long an entry lives."""

from bisect import bisect_left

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
