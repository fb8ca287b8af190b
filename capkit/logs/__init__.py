"""Read the logs that teams already hold, as a stream of calls."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from capkit.apis.values import Body, as_dict, parsed
from capkit.calls import Call
from capkit.errors import CapkitError
from capkit.files import StrPath, json_rows
from capkit.logs import exports
from capkit.logs.entry import TRACE, Entry
from capkit.logs.litellm import is_litellm, read_litellm
from capkit.logs.logged import interpret
from capkit.logs.names import WorkloadNamer
from capkit.logs.plain import read_plain

__all__ = ["log_files", "read_logs"]

BROKEN = "not valid JSON"
NOT_A_CALL = "not a call to a chat model"
REPEATED = "the same call logged again"

OnSkip = Callable[[str, str], None]

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".har", ".gz")
_PAGES = ("data", "events", "logEvents", "requests")  # an API's answer that holds the entries


def log_files(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """The files named, each once. A folder stands for the logs anywhere inside it."""
    files: dict[str, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        inside = sorted(file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES) if path.is_dir() else None
        if inside == []:
            raise CapkitError(f"{path}: the folder holds no {', '.join(_SUFFIXES)} file. Name the log itself.")
        for file in inside or [path]:
            if not exports.is_offloaded_body(file):
                files.setdefault(os.path.realpath(file), file)
    return list(files.values())


def read_logs(
    paths: StrPath | Iterable[StrPath],
    *,
    workload_field: str | None = None,
    on_skip: OnSkip | None = None,
) -> Iterator[Call]:
    """Yield each call in the logs, in the order written.

    `workload_field` is the dotted path of the field that names the workload. `on_skip(reason, where)` hears of entries
    that are no call; without it, a broken line is an error.
    """
    files = log_files(paths)
    namer, position, field_found = WorkloadNamer(), 0, False
    seen: set[int] = set()
    skip = on_skip or (lambda reason, where: None)
    for where, value, entry in _joined_entries(files, on_skip):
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
        for file in files:
            next(json_rows(file), None)  # a file that is not JSON at all gets that as its error
        raise CapkitError(
            f"{', '.join(map(str, files[:3]))}: no call to a model found. A log is JSON Lines of requests or "
            "responses, a batch file, a LiteLLM, Helicone or Bedrock log, or a HAR file."
        )
    if workload_field and not field_found:
        raise CapkitError(
            f"{files[0]}: no entry has a name at `{workload_field}`. Join the keys that lead to it by dots."
        )


def _joined_entries(files: list[Path], on_skip: OnSkip | None) -> Iterator[tuple[str, Any, Entry | None]]:
    """Every entry, with batch results joined to their requests."""
    outputs = [file for file in files if len(files) > 1 and _holds_batch_results(file)]
    results: dict[str, list[tuple[str, Any, Entry | None]]] = {}
    for file in outputs:
        for found in _entries(file, on_skip):
            results.setdefault(str(found[2] and found[2].id), []).append(found)
    for file in files:
        for where, value, entry in () if file in outputs else _entries(file, on_skip):
            # An id that several batches share cannot be matched, so those results stand alone.
            if results and entry and "custom_id" in value and len(results.get(str(entry.id), ())) == 1:
                result = results.pop(str(entry.id))[0][2] or Entry()
                entry.response, entry.status, entry.error = result.response, result.status, result.error
            yield where, value, entry
    for alone in results.values():
        yield from alone


def _holds_batch_results(file: Path) -> bool:
    if not file.is_file():  # a pipe can be read only once
        return False
    return exports.is_batch_result(next(json_rows(file, lambda line: None), (0, None))[1])


def _entries(file: Path, on_skip: OnSkip | None) -> Iterator[tuple[str, Any, Entry | None]]:
    name = str(file)
    for line, value in json_rows(file, on_skip and (lambda line: on_skip(BROKEN, f"{name}, line {line}"))):
        entry = _read(value, file)
        if entry is None and (page := _page(value)):
            for number, item in enumerate(page, 1):
                yield f"{name}, line {line}, entry {number}", item, _read(item, file)
        else:
            yield f"{name}, line {line}", value, entry


def _page(value: Any) -> list[Any] | None:
    """The entries inside a HAR file or a page of an API's results."""
    fields = as_dict(value)
    lists = [value, as_dict(fields.get("log")).get("entries"), *map(fields.get, _PAGES)]
    return next((found for found in lists if isinstance(found, list)), None)


def _read(value: Any, file: Path) -> Entry | None:
    """Recognise the format of each entry by itself, so that logs can be mixed."""
    if not isinstance(value, dict):
        return None
    if "request" in value:
        if "startedDateTime" in value or "postData" in as_dict(value["request"]):
            return exports.read_har(value)
    elif is_litellm(value):
        return read_litellm(value)
    elif "request_created_at" in value or "signed_body_url" in value:
        return exports.read_helicone(value)
    elif "modelId" in value and ("operation" in value or isinstance(value.get("input"), dict)):
        return exports.read_bedrock(value, file)
    elif "custom_id" in value and exports.is_batch_result(value):
        return exports.read_batch_result(value)
    elif "input" in value and ("modelParameters" in value or "model_parameters" in value):  # Langfuse
        return Entry(model=value["model"], problem=TRACE) if value.get("model") else None
    if (entry := read_plain(value)) is None and isinstance(value.get("message"), str):
        # CloudWatch and other collectors wrap the entry as the text of their own.
        return _read(parsed(value["message"]), file)
    return entry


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
