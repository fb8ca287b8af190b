"""Inspect's logs, as `.json` and as `.eval` (a zip archive)."""

import json
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import zstandard
from msgspec import Meta, Struct, field

from capkit.apis.values import as_dict, dicts
from capkit.config.sections import Eval
from capkit.errors import CapkitError
from capkit.evals.results.values import checked, choose, digest, label, read_score
from capkit.evals.trials import Status, Trial, trial_table
from capkit.files import MAX_DOCUMENT_BYTES, open_bytes

MAX_EPOCHS = 1000

_ZSTANDARD = 93  # the zip method that Inspect uses, and that Python reads only from 3.14
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_COMPARED_CHARACTERS = 500  # summaries shorten long inputs, so only the start is the same in both kinds of log


class _Dataset(Struct):
    sample_ids: list[int | str] | None = None


class _Config(Struct):
    epochs: Annotated[int, Meta(le=MAX_EPOCHS)] | None = None


class _Eval(Struct):
    task: str
    model: str
    created: str
    dataset: _Dataset = field(default_factory=_Dataset)
    config: _Config = field(default_factory=_Config)


class _Sample(Struct):
    id: int | str
    epoch: Annotated[int, Meta(ge=1, le=MAX_EPOCHS)]
    input: Any = None
    target: Any = None
    metadata: dict[str, Any] | None = None
    scores: dict[str, dict[str, Any]] | None = None
    error: Any = None
    events: Any = None


class _Log(Struct):
    eval: _Eval
    status: str = "started"
    samples: list[_Sample] | None = None


def is_json_log(head: bytes) -> bool:
    """Whether a file that starts so is a `.json` log."""
    return re.search(rb'"eval"\s*:\s*\{[^{]*"created"', head) is not None


def read_log(path: Path, settings: Eval, archive: bool) -> tuple[pd.DataFrame, str]:
    """The trials in a log, and when the eval began."""
    try:
        if archive:
            document = _read_archive(path)
        else:
            with open_bytes(path) as file:
                document = _parse(file.read(MAX_DOCUMENT_BYTES + 1), path)
    except (
        ValueError,
        RuntimeError,
        OSError,
        EOFError,
        struct.error,
        zipfile.BadZipFile,
        zlib.error,
        zstandard.ZstdError,
    ):
        raise CapkitError(f"{path} is cut short or damaged. Let the eval finish, then copy the log again.") from None
    log = checked(document, _Log, str(path), "Inspect")
    if not log.samples:
        raise CapkitError(f"{path} holds no samples. Run the eval without --no-log-samples.")
    # A sample that was run again is listed again; the last one stands.
    samples = list({(sample.id, sample.epoch): sample for sample in log.samples}.values())
    values = [_values(sample) for sample in samples]
    names = {name for scores in values for name in scores}
    scorer = choose(names, settings.score, "score", path) if names or log.status == "success" else ""
    trials = [
        _trial(sample, scores.get(scorer), scorer, log.eval, path)
        for sample, scores in zip(samples, values, strict=True)
    ]
    if log.status != "success":
        trials += _never_run(trials, log.eval)
    if not any(trial.workload for trial in trials):
        trials = [trial._replace(workload=log.eval.task) for trial in trials]
    return trial_table(trials), log.eval.created


def _values(sample: _Sample) -> dict[str, Any]:
    """A sample's scores by name; each part of a score with several is `scorer.part`."""
    values: dict[str, Any] = {}
    for scorer, score in (sample.scores or {}).items():
        value = score.get("value")
        if isinstance(value, dict):
            values |= {f"{scorer}.{part}": item for part, item in value.items()}
        elif value == value:  # NaN stands for a sample left unscored, whatever the shape of other scores
            values[scorer] = value
    return values


def _trial(sample: _Sample, value: Any, scorer: str, spec: _Eval, path: Path) -> Trial:
    where = f"sample {sample.id}, epoch {sample.epoch}"
    try:
        score = _GRADES[value] if isinstance(value, str) and value in _GRADES else read_score(value)
    except ValueError:
        raise CapkitError(
            f"{path}, {where}: the score `{scorer}` is not C, P, I, N, yes, no or a number from 0 to 1. "
            "Name another under [eval] with `score`, or score the log again."
        ) from None
    status: Status = "cached" if any(event.get("cache") == "read" for event in dicts(sample.events)) else "answered"
    if sample.error or score is None:
        score, status = None, "error"
    asked = [message.get("content") for message in dicts(sample.input)] or [sample.input]
    texts = [text[:_COMPARED_CHARACTERS] for text in (*asked, sample.target) if isinstance(text, str)]
    question = digest(texts, scorer) if scorer else None
    workload = label(as_dict(sample.metadata).get("workload"))
    return Trial(f"{spec.task}/{sample.id}", spec.model, sample.epoch, workload, score, status, where, question)


def _never_run(trials: list[Trial], spec: _Eval) -> list[Trial]:
    """The samples that an eval which stopped early had planned and does not list."""
    listed = {(trial.task, trial.run) for trial in trials}
    return [
        Trial(f"{spec.task}/{sample}", spec.model, epoch, None, None, "missing", f"sample {sample}, epoch {epoch}")
        for sample in dict.fromkeys(spec.dataset.sample_ids or ())
        for epoch in range(1, (spec.config.epochs or 1) + 1)
        if (f"{spec.task}/{sample}", epoch) not in listed
    ]


def _read_archive(path: Path) -> dict[str, Any]:
    """An `.eval` file in the shape of a `.json` log, from its summaries; an unfinished one from its journal."""
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        header = next((name for name in ("header.json", "_journal/start.json") if name in names), None)
        if header is None:
            raise CapkitError(f'{path} is a zip file but no Inspect log. Save a spreadsheet as "CSV UTF-8".')
        journal = sorted((name for name in names if name.startswith("_journal/summaries/")), key=lambda n: (len(n), n))
        parts = ["summaries.json"] if "summaries.json" in names else journal
        samples = [sample for name in parts for sample in dicts(_member(archive, name, path))]
        for sample in samples:
            # An answer from Inspect's cache uses no tokens, but neither does a route that reports none.
            name = f"samples/{sample.get('id')}_epoch_{sample.get('epoch')}.json"
            if sample.get("model_usage") == {} and name in names:
                events = dicts(as_dict(_member(archive, name, path)).get("events"))
                sample["events"] = [{"cache": event.get("cache")} for event in events]
        return as_dict(_member(archive, header, path)) | {"samples": samples}


def _member(archive: zipfile.ZipFile, name: str, path: Path) -> Any:
    """One member's JSON."""
    info = archive.getinfo(name)
    if info.compress_type != _ZSTANDARD:
        with archive.open(info) as member:
            return _parse(member.read(MAX_DOCUMENT_BYTES + 1), path)
    with path.open("rb") as file:
        file.seek(info.header_offset + 26)  # the local header ends with the lengths of its name and extra field
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        packed = file.read(min(info.compress_size, MAX_DOCUMENT_BYTES))
    reader = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
    data = reader.read(min(info.file_size, MAX_DOCUMENT_BYTES + 1))
    if len(data) <= MAX_DOCUMENT_BYTES and zlib.crc32(data) != info.CRC:
        raise zipfile.BadZipFile
    return _parse(data, path)


def _parse(data: bytes, path: Path) -> Any:
    if len(data) > MAX_DOCUMENT_BYTES:
        raise CapkitError(
            f"{path} holds over {MAX_DOCUMENT_BYTES // 2**20} MB in one JSON value. "
            "Use `inspect log convert --to eval`, or split the eval."
        )
    return json.loads(data)  # not orjson: Inspect writes NaN
