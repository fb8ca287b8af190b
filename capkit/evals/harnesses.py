"""The logs of other eval tools, as trials: Inspect, promptfoo and lm-evaluation-harness."""

import json
import re
import struct
import zipfile
import zlib
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import pandas as pd
import zstandard
from msgspec import Meta, Struct, ValidationError, field
from msgspec.json import decode

from capkit.apis.values import as_dict, dicts
from capkit.config.sections import Eval
from capkit.errors import CapkitError
from capkit.evals.trials import Status, Trial, digest, label, read_score, trial_table
from capkit.files import MAX_DOCUMENT_BYTES, open_bytes

Record = TypeVar("Record")


def _choose(offered: Collection[str], wanted: str | tuple[str, ...], key: str, path: Path) -> str:
    """The one score or filter to read. capkit never picks among several, since they can disagree."""
    names = [wanted] if isinstance(wanted, str) else wanted
    if chosen := next((name for name in names if name in offered), None):
        return chosen
    if not offered:
        raise CapkitError(f"{path} holds no scores. Run or score the eval again with a scorer.")
    if len(offered) == 1 and not names:
        return next(iter(offered))
    raise CapkitError(
        f"{path}: say which {key} to read, one of {', '.join(sorted(offered))}. "
        f'In the config, under [eval], write {key} = "{min(offered)}".'
    )


def _checked(value: Any, kind: type[Record], where: str, tool: str) -> Record:
    """A tool's record as `kind`, or an error that says which field is off."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise CapkitError(f"{where}: not as {tool} writes it ({error}). Export the results again.") from None


# Inspect: `.json`, or `.eval`, which is a zip archive.

MAX_EPOCHS = 1000  # a stopped eval gets a trial for each planned epoch, so a damaged count must not fill the memory

_ZSTANDARD = 93  # the zip method that Inspect uses, and that Python reads only from 3.14
_INSPECT_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_COMPARED_CHARACTERS = 500  # summaries shorten long inputs, so only the start is the same in both kinds of log


class _InspectDataset(Struct):
    sample_ids: list[int | str] | None = None


class _InspectConfig(Struct):
    epochs: Annotated[int, Meta(le=MAX_EPOCHS)] | None = None


class _InspectEval(Struct):
    task: str
    model: str
    created: str
    dataset: _InspectDataset = field(default_factory=_InspectDataset)
    config: _InspectConfig = field(default_factory=_InspectConfig)


class _InspectSample(Struct):
    id: int | str
    epoch: Annotated[int, Meta(ge=1, le=MAX_EPOCHS)]
    input: Any = None
    target: Any = None
    metadata: dict[str, Any] | None = None
    scores: dict[str, dict[str, Any]] | None = None
    error: Any = None
    events: Any = None


class _InspectLog(Struct):
    eval: _InspectEval
    status: str = "started"
    samples: list[_InspectSample] | None = None


def is_inspect_json(head: bytes) -> bool:
    """Whether a file that starts so is a `.json` log."""
    return re.search(rb'"eval"\s*:\s*\{[^{]*"created"', head) is not None


def read_inspect(path: Path, settings: Eval, archive: bool) -> tuple[pd.DataFrame, str]:
    """The trials in a log, and when the eval began."""
    try:
        if archive:
            document = _read_archive(path)
        else:
            with open_bytes(path) as file:
                document = _parse_inspect(file.read(MAX_DOCUMENT_BYTES + 1), path)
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
    log = _checked(document, _InspectLog, str(path), "Inspect")
    if not log.samples:
        raise CapkitError(f"{path} holds no samples. Run the eval without --no-log-samples.")
    # A sample that was run again is listed again; the last one stands.
    samples = list({(sample.id, sample.epoch): sample for sample in log.samples}.values())
    values = [_inspect_scores(sample) for sample in samples]
    names = {name for scores in values for name in scores}
    scorer = _choose(names, settings.score, "score", path) if names or log.status == "success" else ""
    trials = [
        _inspect_trial(sample, scores.get(scorer), scorer, log.eval, path)
        for sample, scores in zip(samples, values, strict=True)
    ]
    if log.status != "success":
        trials += _never_run(trials, log.eval)
    if not any(trial.workload for trial in trials):
        trials = [trial._replace(workload=log.eval.task) for trial in trials]
    return trial_table(trials), log.eval.created


def _inspect_scores(sample: _InspectSample) -> dict[str, Any]:
    """A sample's scores by name; each part of a score with several is `scorer.part`."""
    values: dict[str, Any] = {}
    for scorer, score in (sample.scores or {}).items():
        value = score.get("value")
        if isinstance(value, dict):
            values |= {f"{scorer}.{part}": item for part, item in value.items()}
        elif value == value:  # NaN stands for a sample left unscored, whatever the shape of other scores
            values[scorer] = value
    return values


def _inspect_trial(sample: _InspectSample, value: Any, scorer: str, spec: _InspectEval, path: Path) -> Trial:
    where = f"sample {sample.id}, epoch {sample.epoch}"
    try:
        score = _INSPECT_GRADES[value] if isinstance(value, str) and value in _INSPECT_GRADES else read_score(value)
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


def _never_run(trials: list[Trial], spec: _InspectEval) -> list[Trial]:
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
            return _parse_inspect(member.read(MAX_DOCUMENT_BYTES + 1), path)
    with path.open("rb") as file:
        file.seek(info.header_offset + 26)  # the local header ends with the lengths of its name and extra field
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        packed = file.read(min(info.compress_size, MAX_DOCUMENT_BYTES))
    reader = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
    data = reader.read(min(info.file_size, MAX_DOCUMENT_BYTES + 1))
    if len(data) <= MAX_DOCUMENT_BYTES and zlib.crc32(data) != info.CRC:
        raise zipfile.BadZipFile
    return _parse_inspect(data, path)


def _parse_inspect(data: bytes, path: Path) -> Any:
    if len(data) > MAX_DOCUMENT_BYTES:
        raise CapkitError(
            f"{path} holds over {MAX_DOCUMENT_BYTES // 2**20} MB in one JSON value. "
            "Use `inspect log convert --to eval`, or split the eval."
        )
    return json.loads(data)  # not orjson: Inspect writes NaN


# promptfoo: `-o results.json` or `-o results.jsonl`.

_CALL_FAILED = 2  # of `failureReason`; 1 is a failed assertion


# Rows hold no cycles, so the garbage collector need not walk a large export again and again.
class _PromptfooPart(Struct, rename="camel", gc=False):
    """What is read of a row's prompt, test case, response or grading; all else is skipped unparsed."""

    label: Any = None
    display: Any = None
    description: Any = None
    cached: Any = None
    reason: Any = None
    metadata: Any = None
    component_results: "list[_PromptfooPart | None] | None" = None


class _PromptfooProvider(Struct, gc=False):
    id: str
    label: str | None = None


class _PromptfooRow(Struct, rename="camel", gc=False):
    success: bool
    provider: _PromptfooProvider
    prompt: _PromptfooPart = field(default_factory=_PromptfooPart)
    prompt_id: str | None = None
    prompt_idx: int | None = None
    test_idx: int = 0
    test_case: _PromptfooPart = field(default_factory=_PromptfooPart)
    vars: dict[str, Any] = {}
    response: _PromptfooPart | None = None
    grading_result: _PromptfooPart | None = None
    failure_reason: int | None = None
    error: Any = None


class _PromptfooExport(Struct):
    results: "_PromptfooExport | list[_PromptfooRow] | None" = None  # old exports have the rows and the time at the top
    timestamp: Any = None


def is_promptfoo_row(value: Any) -> bool:
    """Whether this is one of promptfoo's result rows."""
    return isinstance(value, dict) and "success" in value and isinstance(value.get("provider"), dict)


def read_promptfoo(path: Path) -> tuple[pd.DataFrame, Any] | None:
    """The trials in a whole export and the time of the eval; None if the file is something else."""
    with open_bytes(path) as file:
        data = file.read(MAX_DOCUMENT_BYTES).removeprefix(BOM_UTF8)
    try:
        export = decode(data, type=_PromptfooExport)
    except ValidationError as error:
        raise CapkitError(f"{path}: not as promptfoo writes it ({error}). Export the results again.") from None
    except (ValueError, RecursionError):
        return None
    export = export.results if isinstance(export.results, _PromptfooExport) else export
    return (_promptfoo_trials(export.results, path), export.timestamp) if isinstance(export.results, list) else None


def read_promptfoo_rows(values: Iterable[tuple[int, Any]], path: Path) -> pd.DataFrame:
    """The trials in a file with one of promptfoo's rows on each line."""
    return _promptfoo_trials(
        [_checked(value, _PromptfooRow, f"{path}, line {line}", "promptfoo") for line, value in values], path
    )


def _promptfoo_trials(rows: list[_PromptfooRow], path: Path) -> pd.DataFrame:
    """A task is one prompt with one test's variables, since no id is stable."""
    trials = []
    runs: Counter[tuple[str, str]] = Counter()
    columns: dict[tuple[str, str], int | None] = {}
    for at, row in sorted(enumerate(rows, 1), key=lambda item: item[1].test_idx):
        route = _promptfoo_route(row.provider)
        prompt = row.prompt_id or digest(row.prompt.label, row.prompt.display)
        if columns.setdefault((route, prompt), row.prompt_idx) != row.prompt_idx:
            raise CapkitError(
                f"{path}: two providers, or two prompts, have the same name, so their results cannot be told apart. "
                "Give each a `label` in promptfoo's config, such as direct and gateway."
            )
        # promptfoo adds variables of its own that differ between repeats.
        variables = {
            name: value for name, value in row.vars.items() if not name.startswith("_") and name != "sessionId"
        }
        task = digest(prompt, variables, row.test_case.description)
        runs[route, task] += 1
        status = _promptfoo_status(row)
        workload = label(as_dict(row.test_case.metadata).get("workload"))
        score = None if status == "error" else float(row.success)
        trials.append(Trial(task, route, runs[route, task], workload, score, status, f"result {at}"))
    return trial_table(trials)


def _promptfoo_route(provider: _PromptfooProvider) -> str:
    """The provider's label, or else its id. An id may be a URL with a key in it, of which only the host is kept."""
    return provider.label or re.sub(r"://(?:[^/?#]*@)?([^/?#]*).*", r"://\1", provider.id, flags=re.DOTALL)


def _promptfoo_status(row: _PromptfooRow) -> Status:
    grading = row.grading_result or _PromptfooPart()
    # `error` also holds the reason for a failed assertion; exports without `failureReason` grade no failed call.
    if row.failure_reason == _CALL_FAILED or (not row.failure_reason and row.error and not row.grading_result):
        return "error"
    parts = [grading, *filter(None, grading.component_results or ())]
    if not row.success and any(as_dict(part.metadata).get("graderError") for part in parts):
        return "error"
    if row.response and row.response.cached:
        return "cached"
    return "ungraded" if grading.reason == "No assertions" else "answered"


# lm-evaluation-harness: the files of `--log_samples`.

_SAMPLES_FILE = re.compile(r"samples_(.+)_(\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d)")
_NOT_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}


def is_lm_eval_row(value: Any) -> bool:
    """Whether this is a line of a samples file."""
    return isinstance(value, dict) and "doc_id" in value and "filtered_resps" in value


def read_lm_eval(rows: Iterable[tuple[int, Any]], path: Path, settings: Eval) -> tuple[pd.DataFrame, float | None]:
    """The trials of one run, under one filter and one metric, and the time in the file's name."""
    by_filter: dict[str, list[tuple[int, str | None, str | None, dict[str, Any]]]] = {}
    for line, row in rows:
        if not is_lm_eval_row(row):
            raise CapkitError(f"{path}, line {line}: not as lm-evaluation-harness writes it. Remove that line.")
        metrics = {name: row.get(name) for name in _metric_names(row)}
        kept = (line, label(row["doc_id"]), label(row.get("doc_hash")), metrics)
        by_filter.setdefault(label(row.get("filter")) or "none", []).append(kept)
    chosen = _choose(by_filter, settings.filter, "filter", path)
    metric = _choose({name for *_, metrics in by_filter[chosen] for name in metrics}, settings.score, "score", path)
    named = _SAMPLES_FILE.match(path.name)
    task = named[1] if named else None
    trials = []
    for line, doc_id, doc_hash, metrics in by_filter[chosen]:
        try:
            score = read_score(metrics.get(metric))
        except ValueError:
            raise CapkitError(
                f"{path}, line {line}: `{metric}` is not a score from 0 to 1. Name another under [eval] with `score`."
            ) from None
        trials.append(
            Trial(
                # A renamed file no longer names its task, and every task numbers its documents from 0.
                task=f"{task}/{doc_id}" if task else f"{doc_id}/{(doc_hash or '')[:8]}",
                route=path.resolve().parent.name,  # the harness names the folder after the model
                run=1,
                workload=task,
                score=score,
                status="error" if score is None else "answered",
                where=f"line {line}",
                question=digest(doc_hash, chosen, metric),
            )
        )
    written_s = None
    with suppress(ValueError, OverflowError, OSError):
        written_s = datetime.strptime(named[2] if named else "", "%Y-%m-%dT%H-%M-%S").timestamp()  # local time
    return trial_table(trials), written_s


def _metric_names(row: dict[str, Any]) -> list[str]:
    """The keys that hold scores; older releases do not list them."""
    if isinstance(row.get("metrics"), list):
        return [name for name in row["metrics"] if isinstance(name, str)]
    return [name for name in row if name not in _NOT_METRICS and not name.endswith("_hash")]
