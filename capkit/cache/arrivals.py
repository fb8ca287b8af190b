"""Real arrival times, and how often they would find a prefix gone from the cache."""

import warnings
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capkit.cache.expected import DAY_S
from capkit.errors import CapkitError
from capkit.files import json_rows, open_bytes, parse_time
from capkit.text import folded
from capkit.trace import Trace

if TYPE_CHECKING:  # `capkit audit` makes no frame, and need not wait for pandas
    import pandas as pd

Integers = NDArray[np.int64]

TICKS_PER_S = 1_000_000  # whole microseconds make "exactly at expiry" exact, which differences of floats do not
WHOLE_DAY_S = 20 * 3600  # a shorter log does not show a day's volume
MAX_ARRIVALS = 50_000_000
_TIME_HEADINGS = (
    *("datetime", "ts", "timestamp_s", "time_s", "arrival", "arrival_s", "arrival_time", "request_time"),
    *("start_time", "started_at", "created_at", "created", "time", "date"),
)
_LABELS = ("workload", "prefix", "conversation")
_LONGEST_SPAN_S = 5 * 365 * DAY_S
_LONGEST_S = 1e12
_SERIAL_DAYS = (43_000, 50_000)  # how a spreadsheet stores the dates from 2017 to 2036
_LONGEST_EXPORT_DAYS = 100  # such numbers that span more are taken for seconds, around noon
_ENOUGH_CALLS = 200_000  # for the miss rate of a prefix that gets a random share of the calls
_LONGEST_TTL_S = 2 * DAY_S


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
    return _tick_writes(ticks, round(min(ttl_s, 2 * _LONGEST_S) * TICKS_PER_S), refresh)


def _tick_writes(ticks: NDArray[np.int64], ttl: int, refresh: bool) -> NDArray[np.bool_]:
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


class Arrivals:
    """Calls with their times and, where known, their workloads, prefixes and conversations.

    Each of the `columns` has a value for each call, or is a tuple of codes and the values that they stand for.
    """

    def __init__(self, name: str, times_s: Any, columns: dict[str, Any]) -> None:
        self.name = name
        times = np.asarray(times_s, dtype=float)
        self.ticks: Integers = np.rint((times - times.min()) * TICKS_PER_S).astype(np.int64)
        self.span_s = float(self.ticks.max()) / TICKS_PER_S
        self._codes: dict[str, Integers] = {}  # -1 where a call has no value
        self._workloads: dict[str, int] = {}  # their codes
        self.workloads: dict[str, int] = {}  # calls by workload, under its first spelling
        for column, values in columns.items():
            codes, names = values if isinstance(values, tuple) else _coded(values)
            if column == "workload":
                alike = [self._workloads.setdefault(folded(str(name)), len(self._workloads)) for name in names]
                codes = np.array([*alike, -1])[codes]
                self._calls = np.bincount(codes + 1, minlength=len(self._workloads) + 1)[1:].tolist()
                spellings = dict(zip(reversed(alike), names[::-1], strict=True))
                self.workloads = {str(name): self._calls[code] for code, name in spellings.items()}
            if len(names):
                self._codes[column] = codes
        self._laid_out: dict[Hashable, tuple[Integers, int, int]] = {}

    def __len__(self) -> int:
        return len(self.ticks)

    @cached_property
    def days(self) -> float | None:
        """How many days of traffic the calls stand for; None if they do not show a whole day."""
        return days_covered(np.sort(self.ticks) / TICKS_PER_S)

    def has(self, column: str) -> bool:
        """Whether any call names its `prefix` or `conversation`."""
        return column in self._codes

    def calls_of(self, workload: str | None) -> int:
        """How many calls name this workload, in any letter case."""
        code = self._workloads.get(folded(workload)) if workload else None
        return 0 if code is None else int(self._calls[code])

    def miss_rate(
        self, workload: str | None, by: str | None, ttl_s: float, refresh: bool, share: float = 1.0
    ) -> float | None:
        """The share of a workload's calls that write, with one entry for each prefix or conversation (`by`) or for all.

        Under a `share` below 1 the calls are dealt out at random, as over separate caches or equally popular prefixes.
        A conversation's first call is not counted. None where no call qualifies.
        """
        key = (workload if self.calls_of(workload) else None, by, share)
        if key not in self._laid_out:
            self._laid_out[key] = self._lay_out(*key)
        ticks, groups, coarser = self._laid_out[key]
        firsts = groups if by == "conversation" else 0
        if len(ticks) == firsts:
            return None
        ttl = round(min(ttl_s, _LONGEST_TTL_S) * TICKS_PER_S / coarser)
        return (int(_tick_writes(ticks, ttl, refresh).sum()) - firsts) / (len(ticks) - firsts)

    def _lay_out(self, workload: str | None, by: str | None, share: float) -> tuple[Integers, int, int]:
        """The groups' calls end to end on one clock, so that one sort and one pass serve every group."""
        ticks = self.ticks
        groups = self._codes[by] if by else np.zeros(len(ticks), dtype=np.int64)
        wanted = groups >= 0
        if workload is not None:
            wanted &= self._codes["workload"] == self._workloads[folded(workload)]
        if not wanted.all():
            ticks, groups = ticks[wanted], groups[wanted]
        if not len(ticks):
            return ticks, 0, 1
        if share < 1:
            parts = max(1, min(int(1 / share), ceil(_ENOUGH_CALLS / (len(ticks) * share))))
            part = (np.random.default_rng(0).random(len(ticks)) / share).astype(np.int64)
            ticks, groups = ticks[part < parts], (groups * parts + part)[part < parts]
        stride = int((self.span_s + 2 * _LONGEST_TTL_S) * TICKS_PER_S)
        coarser = 1
        while (int(groups.max(initial=0)) + 1) * (stride // coarser) >= 2**62:
            coarser *= 10
        laid = groups * (stride // coarser)
        laid += ticks if coarser == 1 else ticks // coarser
        laid.sort()
        return laid, int(np.count_nonzero(np.bincount(groups))) if by == "conversation" else 0, coarser


def arrivals_of(trace: Trace) -> Arrivals:
    """The times of a trace's calls, with their workloads and conversations."""
    workload = (trace.calls["group"], [group.workload for group in trace.groups])
    conversation = trace.calls["conversation"].astype(np.int64)
    columns = {"workload": workload, "conversation": (conversation, range(conversation.max() + 1))}
    return Arrivals("the log", trace.calls["time_s"], columns)


def _coded(values: Any) -> tuple[Any, Any]:
    import pandas as pd

    return pd.factorize(values)


def days_covered(sorted_times_s: Any) -> float | None:
    """How many days of traffic a log stands for; None if it is too short to show a whole day.

    A log that runs from Monday morning to Friday evening is five days, because what it lacks is one more night.
    """
    span_s = float(sorted_times_s[-1] - sorted_times_s[0]) if len(sorted_times_s) else 0.0
    whole_days = ceil(span_s / DAY_S)
    if span_s and whole_days * DAY_S - span_s <= 2 * np.diff(sorted_times_s).max():  # it lacks a pause at each end
        return whole_days
    return span_s / DAY_S if span_s >= WHOLE_DAY_S else None


def read_arrivals(path: Path) -> Arrivals:
    """Read a CSV or JSON Lines file with a `timestamp` field, or a bare list of times."""
    import pandas as pd

    from capkit.tables import read_table

    start = next(_lines(path), (0, ""))[1]
    if start.startswith(("{", "[")):
        table = _from_json(path)
    elif _time_or_nan(start) >= 0:
        table = pd.DataFrame({"timestamp": dict(_lines(path))})
    else:
        numbers, labels = ("timestamp", "conversation"), ("workload", "prefix")
        table = read_table(path, {"timestamp": _TIME_HEADINGS}, _LABELS, numbers, labels, MAX_ARRIVALS)
    if table.empty:
        raise CapkitError(f"{path} holds no arrival times. Give one line for each call, or use calls_per_day.")
    times_s = _seconds(table.pop("timestamp"), path)
    return Arrivals(path.name, times_s, {str(name): column.array for name, column in table.items()})


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that hold anything; a long one comes in pieces."""
    with open_bytes(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(1000), b""), 1):
            if text := line.decode("utf-8-sig", "replace").strip():
                yield number, text


def _from_json(path: Path) -> "pd.DataFrame":
    """JSON that holds times and names but no calls."""
    import pandas as pd

    from capkit.tables import match_columns

    rows = [(line, row if isinstance(row, dict) else {"timestamp": row}) for line, row in json_rows(path)]
    fields = list(rows[0][1]) if rows else []
    places = match_columns(fields, {"timestamp": _TIME_HEADINGS} | dict.fromkeys(_LABELS, ()), path)
    if "timestamp" not in places:
        raise CapkitError(f"{path}: neither a log of calls nor a list of times. Give each line a `timestamp`.")
    columns = {name: [row.get(fields[place]) for _, row in rows] for name, place in places.items()}
    if "hash_ids" in fields:  # a Mooncake trace, which counts milliseconds from its start
        columns["timestamp"] = [time / 1000 if isinstance(time, int) else time for time in columns["timestamp"]]
    return pd.DataFrame(columns, index=[line for line, _ in rows], dtype=object).map(str, na_action="ignore")


def _seconds(column: "pd.Series", path: Path) -> NDArray[np.float64]:
    """Epoch seconds from a column of numbers or dates, refusing times that cannot be those of real calls."""
    if column.dtype.kind in "iuf":
        seconds: NDArray[np.float64] = column.to_numpy(dtype=float)
        if 1e11 <= (largest := float(np.abs(seconds).max())) < np.inf:
            seconds = seconds * (parse_time(largest) / largest)
    else:
        seconds = _from_text(column)
    if (unread := ~np.isfinite(seconds)).any():
        place, problem = unread.argmax(), "is missing, or its date could be read in more than one way"
    elif (span_s := np.ptp(seconds)) > _LONGEST_SPAN_S:
        place, problem = np.abs(seconds - np.median(seconds)).argmax(), "is years away from the others"
    elif span_s and not (seconds[:1000] % DAY_S).any() and not (seconds % DAY_S).any():
        place, problem = np.intp(0), "is a date with no time of day"
    elif _SERIAL_DAYS[0] < seconds[0] < _SERIAL_DAYS[1] and span_s < _LONGEST_EXPORT_DAYS and (seconds % 1).any():
        place, problem = np.intp(0), "looks like a spreadsheet's count of days"
    else:
        return seconds
    raise CapkitError(
        f"{path}, line {column.index[int(place)]}: the timestamp {problem}. "
        "Write ISO 8601 (2027-01-31T09:30:00Z) or epoch numbers."
    )


def _from_text(column: "pd.Series") -> NDArray[np.float64]:
    """Epoch seconds, NaN where unreadable. Other spellings than ISO 8601 are read if only one reading fits them all."""
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    def read_as(layout: str) -> NDArray[np.float64]:
        moments = pd.to_datetime(column, format=layout, utc=True, errors="coerce")
        return np.array((moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds(), dtype=np.float64)

    first = str(column.iloc[0])
    if np.isnan(_time_or_nan(first)):
        with warnings.catch_warnings(action="ignore"):  # it warns when a date overrules `dayfirst`
            layouts = {guess_datetime_format(first, dayfirst=day_first) for day_first in (False, True)}
        readings = [read_as(layout) for layout in layouts if layout and "%H" in layout.replace("%I", "%H")]
        fitting = [reading for reading in readings if not np.isnan(reading).any()]
        if fitting and all(np.array_equal(reading, fitting[0]) for reading in fitting):
            return fitting[0]
    # Bare digits are never a date here. Whatever the fast reader leaves is read a cell at a time.
    seconds: NDArray[np.float64] = read_as("ISO8601") if {"-", "/"} & set(first[1:]) else np.full(len(column), np.nan)
    for place, text in zip(unread := np.flatnonzero(np.isnan(seconds)), column.to_numpy()[unread], strict=True):
        seconds[place] = _time_or_nan(str(text).replace(",", "."))
        if np.isnan(seconds[place]):
            break
    return seconds


def _time_or_nan(text: str) -> float:
    try:
        return parse_time(text)
    except ValueError:
        return np.nan
