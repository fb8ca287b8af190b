"""Real arrival times, and how often they would find a prefix gone from the cache."""

from collections.abc import Hashable
from math import ceil
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from capkit.apis.outline import prefix_key
from capkit.cost.expected import DAY_S
from capkit.cost.ttl import TICKS_PER_S, tick_writes
from capkit.errors import CapkitError
from capkit.files import json_rows, parse_time
from capkit.logs import Logged, read_logs
from capkit.tables import read_table

Integers = NDArray[np.int64]

WHOLE_DAY_S = 20 * 3600  # a shorter log does not show a day's volume
_TIME_HEADINGS = ("time", "date", "datetime", "ts", "timestamp_s", "start_time", "created_at")
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".har"}
_ENOUGH_CALLS = 200_000  # for the miss rate of a prefix that gets a random share of the calls
_LONGEST_TTL_S = 2 * DAY_S


class Arrivals:
    """Calls with their times and, where known, their workloads, prefixes and conversations."""

    def __init__(self, name: str, times_s: Any, columns: dict[str, Any]) -> None:
        self.name = name
        times = np.asarray(times_s, dtype=float)
        self.ticks: Integers = np.rint((times - times.min()) * TICKS_PER_S).astype(np.int64)
        self.span_s = float(self.ticks.max()) / TICKS_PER_S
        self._codes: dict[str, Integers] = {}  # -1 where a call has no value
        self._workloads: dict[str, int] = {}  # their codes
        self.workloads: dict[str, int] = {}  # calls by workload, under its first spelling
        for column, values in columns.items():
            codes, names = pd.factorize(values)
            if column == "workload":
                alike = [self._workloads.setdefault(_folded(name), len(self._workloads)) for name in names]
                codes = np.array([*alike, -1])[codes]
                self._calls = np.bincount(codes + 1)[1:].tolist()
                spellings = dict(zip(reversed(alike), names[::-1], strict=True))
                self.workloads = {str(name): self._calls[code] for code, name in spellings.items()}
            if len(names):
                self._codes[column] = codes
        self._laid_out: dict[Hashable, tuple[Integers, int, int]] = {}

    def __len__(self) -> int:
        return len(self.ticks)

    def has(self, column: str) -> bool:
        """Whether any call names its `prefix` or `conversation`."""
        return column in self._codes

    def calls_of(self, workload: str | None) -> int:
        """How many calls name this workload, in any letter case."""
        code = self._workloads.get(_folded(workload)) if workload else None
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
        return (int(tick_writes(ticks, ttl, refresh).sum()) - firsts) / (len(ticks) - firsts)

    def _lay_out(self, workload: str | None, by: str | None, share: float) -> tuple[Integers, int, int]:
        """The groups' calls end to end on one clock, so that one sort and one pass serve every group."""
        ticks = self.ticks
        groups = self._codes[by] if by else np.zeros(len(ticks), dtype=np.int64)
        wanted = groups >= 0
        if workload is not None:
            wanted &= self._codes["workload"] == self._workloads[_folded(workload)]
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


def _folded(name: object) -> str:
    return normalize("NFKC", str(name)).casefold()


def days_covered(sorted_times_s: Any) -> float | None:
    """How many days of traffic a log stands for; None if it is too short to show a whole day.

    A log that runs from Monday morning to Friday evening is five days, because what it lacks is one more night.
    """
    span_s = float(sorted_times_s[-1] - sorted_times_s[0]) if len(sorted_times_s) else 0.0
    if span_s < WHOLE_DAY_S:
        return None
    whole_days = ceil(span_s / DAY_S)
    lacks_a_pause = whole_days * DAY_S - span_s <= 1.25 * np.diff(sorted_times_s).max()
    return whole_days if lacks_a_pause else span_s / DAY_S


def read_arrivals(path: Path) -> Arrivals:
    """Read a CSV file with a `timestamp` column, or a production log."""
    if path.is_dir() or _JSON_SUFFIXES & {suffix.lower() for suffix in path.suffixes}:
        table = _from_json(path)
    else:
        names = ("workload", "prefix", "conversation")
        table = read_table(path, {"timestamp": _TIME_HEADINGS}, names, numbers=("timestamp", "conversation"))
    if table.empty:
        raise CapkitError(f"{path} holds no arrival times. Give one line for each call, or use calls_per_day.")
    times_s = _seconds(table.pop("timestamp"), path)
    return Arrivals(path.name, times_s, {str(name): column.to_numpy() for name, column in table.items()})


def _from_json(path: Path) -> pd.DataFrame:
    """A log in any known format, or JSON Lines that hold nothing but times and names."""
    columns = ["timestamp", "workload", "prefix", "conversation"]
    first = None if path.is_dir() else next(json_rows(path), (0, None))[1]
    if isinstance(first, dict) and "timestamp" in first and not any(isinstance(v, dict) for v in first.values()):
        rows = {line: [row.get(name) for name in columns] for line, row in json_rows(path) if isinstance(row, dict)}
        table = pd.DataFrame(rows.values(), index=list(rows), columns=columns, dtype=object)
        return table.map(str, na_action="ignore")
    calls = [
        (call.timestamp_s, call.workload, _prefix(call), call.conversation)
        for call in read_logs(path, answers=False, on_skip=lambda reason, where: None)
        if call.timestamp_s is not None and not (call.failed or call.response_cached)
    ]
    return pd.DataFrame(calls, columns=columns)


def _prefix(call: Logged) -> str | None:
    return prefix_key(call.model, call.request) if call.request and not call.problem else None


def _seconds(column: pd.Series, path: Path) -> NDArray[np.float64]:
    """Epoch seconds from a column of numbers or of ISO 8601 text, read as `parse_time` would."""
    if column.dtype.kind in "iuf":
        seconds = column.to_numpy(dtype=float)
        largest = float(np.abs(seconds).max())
        if 0 < largest < np.inf:
            seconds = seconds * (parse_time(largest) / largest)
    else:
        moments = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
        seconds = (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy(copy=True)
        # Whatever the fast reader left is read a cell at a time; bare digits are never a date here.
        if not any(mark in str(column.iloc[0])[1:] for mark in "-/"):
            seconds[:] = np.nan
        for place in np.flatnonzero(np.isnan(seconds)):
            try:
                seconds[place] = parse_time(str(column.iloc[place]).replace(",", "."))
            except ValueError:
                break
    if (unread := ~np.isfinite(seconds)).any():
        raise CapkitError(
            f"{path}, line {column.index[int(unread.argmax())]}: the timestamp is missing, or its date could be read "
            "in more than one way. Write ISO 8601 (2027-01-31T09:30:00Z) or epoch numbers."
        )
    return seconds
