"""Read the logs that teams already hold, as a stream of calls."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from msgspec.structs import replace
from xxhash import xxh3_64_digest

from capkit.apis.usage import Usage
from capkit.apis.values import Body
from capkit.calls import Call
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.logs.counts import MIXED, counters_of
from capkit.logs.entry import NOT_A_CALL, Alike, Located, inside
from capkit.logs.folders import LogFiles, log_files, refusals, skipped_lines
from capkit.logs.formats import BROKEN, REPEATED, TEXT, OnSkip, Reader
from capkit.logs.logged import interpret
from capkit.logs.names import WorkloadNamer, shareable_ids
from capkit.logs.spans import merged

__all__ = ["BROKEN", "NOT_A_CALL", "REPEATED", "LogFiles", "log_files", "read_alike", "read_logs", "skipped_lines"]

SKIPPED_FILE = "a file that was skipped"
_NO_CALL = (
    "no call to a model found. A log holds each call's request, response or token counts, as JSON or CSV. "
    "`capkit record` makes one"
)


def read_logs(
    paths: StrPath | Iterable[StrPath],
    *,
    workload_field: str | None = None,
    on_skip: OnSkip | None = None,
    on_doubt: OnSkip | None = None,
) -> Iterator[Call]:
    """Yield each call in the logs, in the order written.

    `workload_field` is the dotted path of the field that names the workload. `on_skip(reason, where)` hears of files
    and entries that hold no call. Without it, a broken entry is an error, and skipped files and lines of text are
    reported on standard error. `on_doubt` hears of calls whose counts cannot be trusted, and which come without them.
    Without it, such a call is an error.
    """
    return (call for call, _ in read_alike(paths, on_skip, on_doubt, workload_field))


def read_alike(
    paths: StrPath | Iterable[StrPath],
    on_skip: OnSkip | None,
    on_doubt: OnSkip | None = None,
    workload_field: str | None = None,
    *,
    in_bulk: bool = False,
) -> Iterator[tuple[Call, Alike | None]]:
    """The same calls. With `in_bulk`, one without a request may come with others like it, which is much quicker."""
    files = log_files(paths)
    namer, position, field_found = WorkloadNamer(), 0, False
    skipped: Counter[str] = Counter()
    cache_added: dict[tuple[str | None, ...], bool] = {}  # by model and spelling, which one writer keeps to

    def skip(reason: str, where: str) -> None:
        skipped[reason] += 1
        if on_skip:
            on_skip(reason, where)

    if on_skip:
        for name in files.skipped:
            on_skip(SKIPPED_FILE, name)
    reader = Reader(skip, strict=not on_skip, in_bulk=in_bulk)
    for where, value, entry in merged(_joined_entries(files, reader)):
        key = entry.key or (entry.unique_id and entry.id and (str(entry.id), str(entry.time)))
        if key and not reader.is_new(key, where):
            continue
        if workload_field and isinstance(given := _field(value, workload_field), str | int):
            entry.workload, field_found = given, True
        if not (call := interpret(entry, where, position + 1, namer)):
            skip(NOT_A_CALL, where)
            continue
        if not key and (key := _key_by_answer(call, value)) and not reader.is_new(key, where):
            continue
        if (added := entry.cache_added) is not None:
            writer = (call.model, *counters_of(entry.counters))
            if cache_added.setdefault(writer, added) != added:
                call, entry.doubt = replace(call, usage=Usage()), MIXED
        if entry.doubt and not call.error:
            if not on_doubt:
                raise CapkitError(f"{where}: {entry.doubt}.")
            on_doubt(entry.doubt, where)
        position += 1
        if alike := entry.alike:
            alike.ids = shareable_ids(alike.ids, position + 1)
            position += len(alike.ids)
        yield call, alike
    if not position:
        raise CapkitError(f"{', '.join(map(str, files[:3]))}: {[*refusals(skipped), _NO_CALL][0]}.")
    if workload_field and not field_found:
        raise CapkitError(
            f"{files[0]}: no entry has a name at `{workload_field}`. Join the keys that lead to it by dots."
        )
    if not on_skip:
        lines = [f"Lines of plain text skipped in the log: {skipped[TEXT]:,}."] * (TEXT in skipped)
        lines += [f"Skipped {skipped[reason]:,} entries: {reason}." for reason in refusals(skipped)]
        sys.stderr.writelines(f"{line}\n" for line in skipped_lines(files.skipped) + lines)


def _key_by_answer(call: Call, value: Body) -> bytes | None:
    """What tells a call from others if its provider gave the answer an id.

    The id alone does not: a mock or a response cache gives one to many calls, which differ in their time or content.
    """
    if not (answer_id := call.body and (call.body.get("id") or call.body.get("responseId"))):
        return None
    try:
        return xxh3_64_digest(orjson.dumps((answer_id, call.started_s, value)))
    except orjson.JSONEncodeError:  # nested too deeply
        return None


def _joined_entries(files: LogFiles, reader: Reader) -> Iterator[Located]:
    """Every entry, with batch results joined to their requests."""
    results: dict[str, list[Located]] = {}
    for file in files:
        for located in reader.entries(file) if file in files.batch_results else ():
            results.setdefault(str(located[2].id), []).append(located)
    for file in files:
        for where, value, entry in () if file in files.batch_results else reader.entries(file):
            # An id that several batches share cannot be matched, so those results stand alone.
            if results and "custom_id" in value and len(results.get(str(entry.id), ())) == 1:
                result = results.pop(str(entry.id))[0][2]
                entry.response, entry.status, entry.error = result.response, result.status, result.error
            yield where, value, entry
    for alone in results.values():
        yield from alone
    yield from reader.copies


def _field(value: Body, path: str) -> Any:
    """The name of a span's attribute may have dots of its own."""
    return value[path] if path in value else inside(value, path.split("."))
