"""Choose the files to read as logs, and keep the reason for skipping each of the others."""

import os
from collections.abc import Iterable, Iterator
from math import inf
from pathlib import Path
from typing import Any

from capkit.errors import CapkitError
from capkit.files import STANDARD_INPUT, StrPath, UnreadableError, open_bytes, parse_time
from capkit.groups import grouped
from capkit.logs import exports
from capkit.logs.formats import BROKEN, BROKEN_ROW, HARMLESS, Reader

NO_CALL = "it holds no call to a model"
OWN_SAMPLE = "capkit's own sample, or a file that belongs to one"
OWN_RUN = "capkit's own run folder"
COPIES = "a folder of saved copies"
NOT_ORDINARY = "not an ordinary file"
UNJOINED = "a raw request of Claude Code's with no index.jsonl beside it, so its response counts as the call"

_BESIDE_A_SAMPLE = (".coverage.json", ".trace.npz", ".arrivals.csv")
_IN_EVERY_SAMPLE_ROW = frozenset({"id", "api", "workload", "weight", "request"})
_IN_A_SAMPLE_ROW = _IN_EVERY_SAMPLE_ROW | {"conversation", "timestamp", "headers", "requests"}
_IN_A_RUN_FOLDER = ({"plan.json", "rows.jsonl"}, {"probe.json", "upstream.jsonl.zst"})
_FOLDERS_OF_COPIES = (".git", ".ipynb_checkpoints")
_NAMES_SHOWN = 20


class LogFiles(list[Path]):
    """The files to read, and why each of the others was skipped."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self.batch_results: set[Path] = set()


def log_files(paths: StrPath | Iterable[StrPath]) -> LogFiles:
    """The logs among the paths, each once. A folder stands for every file inside it, the oldest log first."""
    if isinstance(paths, LogFiles):
        return paths
    named = list(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
    named = list(map(_index_for, named)) if len(named) > 1 else named
    files, seen, also_named = LogFiles(), set[str](), set(named)
    for path in named:
        if path.is_dir() and str(path) != STANDARD_INPUT:
            starts_s = {file: _start_s(file, files, samples=False) for file in _inside(path, files, seen)}
            logs = sorted((at_s, file) for file, at_s in starts_s.items() if at_s is not None)
            for at_s, together in grouped(logs, lambda log: log[0]).items():
                begun = [file for _, file in together]
                files += begun if at_s == inf else _without_copies(begun, files)
        elif _is_new(path, seen):
            # A pipe can be read only once, and a lone file gets its problem as an error.
            unchecked = len(named) == 1 or not path.is_file()
            # A sample may be sampled again, but one that comes with its coverage file was caught by a wildcard.
            samples = unchecked or path.with_suffix(".coverage.json") not in also_named
            if unchecked or _start_s(path, files, samples=samples) is not None:
                files.append(path)
    if not files:
        names = ", ".join(map(str, named[:3]))
        raise CapkitError(" ".join([f"{names}: no log found. Name a file of calls.", *skipped_lines(files.skipped)]))
    return files


def skipped_lines(skipped: dict[str, str]) -> list[str]:
    """A sentence for each skipped file. Those that could be logs come first, so that a long list hides none."""
    names = sorted(skipped, key=lambda name: skipped[name] in (OWN_SAMPLE, OWN_RUN, COPIES))
    lines = [f"Skipped {name}: {skipped[name]}." for name in names[:_NAMES_SHOWN]]
    return lines + [f"Skipped {len(names) - _NAMES_SHOWN:,} more files."] * (len(names) > _NAMES_SHOWN)


def _without_copies(logs: list[Path], files: LogFiles) -> list[Path]:
    """Of logs that begin at one moment, leave out each that only repeats the start of another, as a backup does."""
    kept = list(logs)
    for log in reversed(logs):
        if original := next((other for other in kept if other != log and _starts_with(other, log)), None):
            kept.remove(log)
            files.skipped[str(log)] = f"a copy of calls that {original.name} holds"
    return kept


def _starts_with(whole: Path, start: Path) -> bool:
    with open_bytes(whole) as longer, open_bytes(start) as shorter:
        return all(longer.read(len(piece)) == piece for piece in iter(lambda: shorter.read(4096), b""))


def _is_new(path: Path, seen: set[str], real: str | None = None) -> bool:
    """Whether a path leads somewhere for the first time. Bedrock's bodies are read with the log that names them."""
    real = real or os.path.realpath(path)
    is_new = real not in seen and not exports.is_offloaded_body(path)
    seen.add(real)
    return is_new


def _inside(folder: Path, files: LogFiles, seen: set[str]) -> Iterator[Path]:
    """The ordinary files at any depth, through links too."""
    if not _is_new(folder, seen, real := os.path.realpath(folder)):
        return
    try:
        items = sorted(os.scandir(folder), key=lambda item: item.name)
    except OSError as error:
        files.skipped[str(folder)] = f"cannot be read ({error.strerror})"
        return
    if any(marks <= {item.name for item in items} for marks in _IN_A_RUN_FOLDER):
        files.skipped[str(folder)] = OWN_RUN
        return
    for item in items:
        path = folder / item.name
        if item.name in _FOLDERS_OF_COPIES:
            files.skipped[str(path)] = COPIES
        elif item.is_file(follow_symlinks=False) and _index_for(path) is path:  # the listing says all about it
            if _is_new(path, seen, os.path.join(real, item.name)):
                yield path
        elif os.path.isdir(path):
            yield from _inside(path, files, seen)
        elif not os.path.isfile(path):
            files.skipped[str(path)] = NOT_ORDINARY
        elif _is_new(path := _index_for(path), seen):
            yield path


def _index_for(path: Path) -> Path:
    """Claude Code's raw bodies are read with the index that joins them. Any other file stands for itself."""
    is_body = exports.CLAUDE_BODY.fullmatch(path.name) and (path.parent / exports.CLAUDE_INDEX).is_file()
    return path.parent / exports.CLAUDE_INDEX if is_body else path


def refusals(reasons: Iterable[str]) -> list[str]:
    """Those reasons for skipping an entry that name a format which is not read."""
    return [reason for reason in reasons if reason not in (*HARMLESS, BROKEN, BROKEN_ROW)]


def _start_s(file: Path, files: LogFiles, *, samples: bool) -> float | None:
    """When a log's first call was made, or infinity if it does not say. None for a file that is skipped."""
    if file.name.endswith(_BESIDE_A_SAMPLE):
        files.skipped[str(file)] = OWN_SAMPLE
        return None
    is_raw_request = file.name.endswith(".request.json") and exports.CLAUDE_BODY.fullmatch(file.name)
    if is_raw_request and any(file.parent.glob("req_*.response.json")):
        files.skipped[str(file)] = UNJOINED
        return None
    reasons: dict[str, str] = {}
    reader = Reader(reasons.__setitem__)
    try:
        first = next(reader.entries(file, only_first=True), None) or next(iter(reader.copies), None)
    except UnreadableError as error:
        files.skipped[str(file)] = error.reason
        return None
    if first is None or (not samples and _is_sample_row(first[1])):
        files.skipped[str(file)] = OWN_SAMPLE if first else [*refusals(reasons), NO_CALL][0]
        return None
    _, value, entry = first
    if exports.is_batch_result(value):
        files.batch_results.add(file)
    try:
        return parse_time(entry.time)
    except ValueError:
        return inf


def _is_sample_row(value: Any) -> bool:
    return _IN_EVERY_SAMPLE_ROW <= value.keys() <= _IN_A_SAMPLE_ROW
