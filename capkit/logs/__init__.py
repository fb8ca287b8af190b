"""Read the logs that teams already hold, as a stream of calls."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from capkit.apis.values import Body, as_dict
from capkit.calls import Call
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.logs.entry import Entry, parsed
from capkit.logs.folders import LogFiles, log_files, skipped_lines
from capkit.logs.formats import BROKEN, TEXT, Located, OnSkip, entries
from capkit.logs.logged import interpret
from capkit.logs.names import WorkloadNamer

__all__ = ["BROKEN", "LogFiles", "log_files", "read_logs", "skipped_lines"]

NOT_A_CALL = "not a call to a chat model"
REPEATED = "the same call logged again"
SKIPPED_FILE = "a file that was skipped"


def read_logs(
    paths: StrPath | Iterable[StrPath],
    *,
    workload_field: str | None = None,
    on_skip: OnSkip | None = None,
) -> Iterator[Call]:
    """Yield each call in the logs, in the order written.

    `workload_field` is the dotted path of the field that names the workload. `on_skip(reason, where)` hears of files
    and entries that hold no call. Without it, a broken entry is an error, and skipped files and lines of text are
    reported on standard error.
    """
    files = log_files(paths)
    namer, position, field_found = WorkloadNamer(), 0, False
    seen: set[int] = set()
    untold: Counter[str] = Counter()
    skip = on_skip or (lambda reason, where: untold.update([reason]))
    for name in files.skipped:
        skip(SKIPPED_FILE, name)
    for where, value, entry in _joined_entries(files, partial(entries, on_skip=skip, strict=not on_skip)):
        if entry and entry.unique_id and entry.id:
            # Exports overlap, and a call counted twice would inflate the traffic.
            if (key := hash((str(entry.id), str(entry.time)))) in seen:
                skip(REPEATED, where)
                continue
            seen.add(key)
        if entry and workload_field and isinstance(given := _field(value, workload_field), str | int):
            entry.workload, field_found = given, True
        if call := entry and interpret(entry, where, position + 1, namer):
            position += 1
            yield call
        else:
            skip(NOT_A_CALL, where)
    if not position:
        raise CapkitError(
            f"{', '.join(map(str, files[:3]))}: no call to a model found. A log is JSON Lines of requests or "
            "responses, a batch file, a LiteLLM, Helicone or Bedrock log, or a HAR file."
        )
    if workload_field and not field_found:
        raise CapkitError(
            f"{files[0]}: no entry has a name at `{workload_field}`. Join the keys that lead to it by dots."
        )
    if not on_skip:
        text_lines = [f"Lines of plain text skipped in the log: {untold[TEXT]:,}."] * (TEXT in untold)
        sys.stderr.writelines(f"{line}\n" for line in skipped_lines(files.skipped) + text_lines)


def _joined_entries(files: LogFiles, read: Callable[[Path], Iterator[Located]]) -> Iterator[Located]:
    """Every entry, with batch results joined to their requests."""
    results: dict[str, list[Located]] = {}
    for file in files:
        for found in read(file) if file in files.batch_results else ():
            results.setdefault(str(found[2] and found[2].id), []).append(found)
    for file in files:
        for where, value, entry in () if file in files.batch_results else read(file):
            # An id that several batches share cannot be matched, so those results stand alone.
            if results and entry and "custom_id" in value and len(results.get(str(entry.id), ())) == 1:
                result = results.pop(str(entry.id))[0][2] or Entry()
                entry.response, entry.status, entry.error = result.response, result.status, result.error
            yield where, value, entry
    for alone in results.values():
        yield from alone


def _field(value: Body, path: str) -> Any:
    found: Any = value
    for key in path.split("."):
        found = parsed(found)
        found = (
            found[int(key)]
            if isinstance(found, list) and key.isdecimal() and int(key) < len(found)
            else as_dict(found).get(key)
        )
    return found
