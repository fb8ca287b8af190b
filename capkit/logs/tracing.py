"""The trace of a whole log."""

import gc
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.calls import Call
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.logs import SKIPPED_FILE, log_files, read_alike, read_logs, skipped_lines
from capkit.logs.entry import ALIKE_COLUMNS, RESULT_ONLY
from capkit.logs.formats import HARMLESS
from capkit.text import counted
from capkit.trace import Array, Trace, Tracer

FAILED = "the call failed, so it is no part of the bill"
STORED_ANSWER = "a response cache answered, so no model was called"


class Traced(NamedTuple):
    """A log's billed calls, and what else it holds."""

    trace: Trace
    ids: Array  # by call
    hosts: dict[str, str | None]  # by route
    errors: Counter[str]  # by route
    left_out: Counter[str]  # by reason
    simulated: bool
    unread: list[str]  # a sentence for each file and kind of entry that was skipped, and may hold billed calls


def unbilled(call: Call) -> str | None:
    """Why a logged call is no part of the traffic, if it is not."""
    return FAILED if call.error else STORED_ANSWER if call.response_cached else None


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Parsed JSON has no cycles, and looking for them every few hundred objects takes a tenth of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@collecting_seldom()
def trace_logs(paths: StrPath | Iterable[StrPath]) -> Traced:
    """Read logs once, keeping times, counts and prefixes but no prompt."""
    tracer, hosts, simulated = Tracer(), {}, False
    ids = bytearray()  # as strings they would lie scattered among what reading frees, and keep that memory in use
    errors: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    more, numbers = array("q"), bytearray()  # how many calls are like each traced one, and how they differ
    files, first_at = log_files(paths), dict[str, str]()

    def skip(reason: str, where: str) -> None:
        left_out[reason] += 1
        first_at.setdefault(reason, where)

    for call, alike in read_alike(files, skip, in_bulk=True):
        hosts[call.route], simulated = call.host, simulated or call.simulated
        if reason := unbilled(call):
            errors[call.route] += bool(call.error)
            left_out[reason] += 1
        else:
            tracer.add(call.row, call.whole_request(), call)
            ids += " ".join([call.row.id, *(alike.ids if alike else ()), ""]).encode()
            more.append(len(alike.ids) if alike else 0)
            if alike:
                numbers += alike.numbers
    if not ids:
        raise CapkitError(
            f"{paths}: every call in it failed, or came from a response cache. Name a log of billed calls."
        )
    trace = _with_alike(tracer.finish(), more, numbers)
    by_call = np.fromiter(ids.decode().split(), object, len(trace.calls))
    trace = trace.in_order(by_call)
    left_out["without a time"] = len(by_call) - len(trace.calls)
    unread = skipped_lines(files.skipped) + [
        f"The figures lack {counted(left_out[reason], 'record')}, the first at {where}: {reason}."
        for reason, where in first_at.items()
        if reason not in (*HARMLESS, SKIPPED_FILE)
    ]
    return Traced(trace, by_call[: len(trace.calls)], hosts, errors, +left_out, simulated, unread)


def _with_alike(trace: Trace, more: "array[int]", numbers: bytearray) -> Trace:
    """The trace with each call followed by those that are like it."""
    if not numbers:
        return trace
    copies = np.asarray(more) + 1
    calls = np.repeat(trace.calls, copies)
    added = np.ones(len(calls), bool)
    added[np.cumsum(copies) - copies] = False
    for name, column in zip(ALIKE_COLUMNS, np.frombuffer(numbers).reshape(-1, len(ALIKE_COLUMNS)).T, strict=True):
        calls[name][added] = column
    return replace(trace, calls=calls)


def is_log(path: Path) -> bool:
    """Whether a file holds calls to a model, rather than times alone."""
    try:
        calls = read_logs(path, on_skip=lambda reason, where: None, on_doubt=lambda reason, where: None)
        return any(call.problem != RESULT_ONLY for call in calls)
    except CapkitError:
        if path.is_dir():
            raise
        return False
