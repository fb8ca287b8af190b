"""From logs to a sample, the trace of all their calls, and a record of what the sample covers."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile
from time import perf_counter
from typing import IO, Any, NamedTuple, TypeVar

import orjson
from msgspec.structs import replace

from capkit.apis.http import is_sendable
from capkit.apis.models import model_name
from capkit.apis.requests import features, has_signed_reasoning
from capkit.apis.values import Body
from capkit.calls import Call, Row
from capkit.errors import CapkitError
from capkit.files import OWNER_ONLY, StrPath, replacing, too_deep, write_json
from capkit.logs import log_files, read_logs
from capkit.logs.coverage import Coverage, Shape, Tally, coverage_beside
from capkit.logs.draw import Draw, Drawn, Stratum, priority
from capkit.logs.entry import RESULT_ONLY, TOO_DEEP, damage
from capkit.logs.names import digest, shown_model
from capkit.logs.redact import Redactor
from capkit.logs.tracing import collecting_seldom, unbilled
from capkit.trace import MOSTLY, Tracer, trace_beside, write_trace

NOT_CHOSEN = "another workload or model than those asked for"
_NAMES_SHOWN = 20
_AHEAD_S = 0.002  # a few dozen ordinary calls; a limit in time is also one in memory, however large they are

Item = TypeVar("Item")


class _Held(NamedTuple):
    """A candidate row. Its body waits on disk, so that large prompts cost no memory."""

    id: str
    timestamp_s: float | None
    conversation: int
    offset: int
    size_bytes: int


@collecting_seldom()
def sample_logs(
    logs: StrPath | Iterable[StrPath],
    output: StrPath,
    *,
    size: int = 500,
    seed: int = 0,
    redact: bool = True,
    patterns: Sequence[re.Pattern[str]] = (),
    workload_field: str | None = None,
    workloads: Sequence[str] = (),
    models: Sequence[str] = (),
) -> Coverage:
    """Write a sample to `output`, with `.trace.npz`, `.arrivals.csv` and `.coverage.json` beside it.

    `workloads` and `models`, which are patterns such as `claude-*`, keep only those calls.
    """
    files, sample_path = log_files(logs), Path(output)
    arrivals_path, coverage_path = sample_path.with_suffix(".arrivals.csv"), coverage_beside(sample_path)
    for target in (sample_path, trace_beside(sample_path), arrivals_path, coverage_path):
        if target.exists() and not target.is_file():
            raise CapkitError(f"{target}: not an ordinary file. Name a file for the sample, such as s.jsonl.")
        if target.exists() and any(file.exists() and target.samefile(file) for file in files):
            raise CapkitError(f"{target}: this is one of the logs, and would be overwritten. Name another output.")
    coverage, draw, tracer = Coverage(seed=seed, skipped_files=files.skipped), Draw(size), Tracer()
    calls = read_logs(files, workload_field=workload_field, on_skip=coverage.skip, on_doubt=coverage.doubt)
    if workloads or models:
        calls = _chosen(calls, workloads, models, coverage)
    with replacing(arrivals_path, OWNER_ONLY) as arrivals, TemporaryFile(buffering=0) as bodies:
        timed = _scan(calls, patterns, draw, tracer, coverage, arrivals, bodies)
        if not (chosen := draw.chosen()):
            reasons = "; ".join(f"{tally.count:,}: {reason}" for reason, tally in coverage.unusable().items())
            raise CapkitError(f"{files[0]}: no call can be replayed, so no sample was written ({reasons}).")
        rows = Counter(drawn.stratum for drawn in chosen)
        weights = {stratum: draw.calls[stratum] / count for stratum, count in rows.items()}
        redactor = Redactor(patterns) if redact else None
        if redactor:  # a value that one row gives away is replaced in all of them
            for row in _rows(chosen, weights, bodies):
                for body in _requests(row):
                    redactor.learn(body)
        sha256 = hashlib.sha256()
        with replacing(sample_path, OWNER_ONLY) as sample:
            for row in _rows(chosen, weights, bodies):
                if redactor:
                    _redact(row, redactor, coverage)
                sample.write(line := orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
                sha256.update(line)
    write_trace(tracer.finish().in_order(), trace_beside(sample_path))
    if timed >= MOSTLY * coverage.calls:
        coverage.arrivals = timed
    else:
        arrivals_path.unlink()
    coverage.sample_sha256 = sha256.hexdigest()
    coverage.replaced = dict(redactor.replaced) if redactor else None
    coverage.strata = [
        Shape(s.workload, s.api, s.model, sorted(s.features), round(count), count / coverage.calls, rows[s])
        for s, count in sorted(draw.calls.items(), key=lambda item: -item[1])
    ]
    write_json(coverage_path, coverage.stored(), OWNER_ONLY)
    return coverage


def _chosen(
    calls: Iterable[Call], workloads: Sequence[str], models: Sequence[str], coverage: Coverage
) -> Iterator[Call]:
    """The calls of those workloads and models. A name that fits no call is an error, since it may be misspelt."""

    @lru_cache(maxsize=1024)
    def patterns_of(model: str | None) -> list[str]:
        names = (model.lower(), model_name(model)) if model else ()
        return [pattern for pattern in models if any(fnmatchcase(name, pattern.lower()) for name in names)]

    logged: set[tuple[str, str | None]] = set()
    for call in calls:
        logged.add((call.row.workload, call.model))
        if (not workloads or call.row.workload in workloads) and (not models or patterns_of(call.model)):
            yield call
        else:
            coverage.skip(NOT_CHOSEN, call.where)
    named = {workload for workload, _ in logged}
    _check_fit("--workload", workloads, named, named)
    fitted = {pattern for _, model in logged for pattern in patterns_of(model)}
    _check_fit("--model", models, fitted, {shown_model(model) for _, model in logged})


def _check_fit(option: str, asked: Sequence[str], fitted: set[str], logged: set[str]) -> None:
    for name in asked:
        if name not in fitted:
            raise CapkitError(f"{option} {name} fits no call. The log has: {', '.join(sorted(logged)[:_NAMES_SHOWN])}.")


def _billed(calls: Iterable[Call], coverage: Coverage) -> Iterator[tuple[int, Call]]:
    """The calls that are part of the traffic, each with its position among them all."""
    for position, call in enumerate(calls):
        if reason := unbilled(call) or (call.problem == RESULT_ONLY and RESULT_ONLY):
            coverage.skip(reason, call.where)
        else:
            yield position, call


def _read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, made several at a time. A step that repeats finds its code still in the processor's caches."""
    batch, until_s = [], perf_counter() + _AHEAD_S
    for item in items:
        batch.append(item)
        if perf_counter() > until_s:
            yield from batch
            batch, until_s = [], perf_counter() + _AHEAD_S
    yield from batch


def _scan(
    calls: Iterable[Call],
    patterns: Sequence[re.Pattern[str]],
    draw: Draw,
    tracer: Tracer,
    coverage: Coverage,
    arrivals: IO[bytes],
    bodies: IO[bytes],
) -> int:
    """Trace every call, offer it to the draw and write down when it arrived. Returns the number of arrivals."""
    arrivals.write(b"timestamp,workload,prefix,conversation\n")
    timed, seed = 0, coverage.seed
    ids: set[int] = set()
    billed = _read_ahead(_billed(calls, coverage))
    for position, call, request in _read_ahead((at, call, call.whole_request()) for at, call in billed):
        if call.id_hash in ids:
            coverage.repeated_ids = coverage.repeated_ids or Tally(call.where)
            coverage.repeated_ids.count += 1
        elif call.id_hash is not None:
            ids.add(call.id_hash)
        if call.alias and call.model and call.alias != call.model:
            coverage.aliases.setdefault(call.model, call.alias)
        row, problem = call.row, call.problem
        if patterns and any(pattern.search(row.workload) for pattern in patterns):
            row = replace(row, workload=digest("workload", row.workload))
        conversation = tracer.add(row, request, call)
        if request:
            stratum, rank = (
                Stratum(row.workload, call.api, call.model, features(row.request)),
                priority(conversation, seed),
            )
            # Checking every call would double the time; a log in a known format has been checked already.
            if draw.wants(stratum, rank) and not (problem := _unfit(row)):
                draw.add(Drawn(rank, position, stratum, _hold(row, conversation.number, bodies)))
            if problem is None:
                draw.calls[stratum] += row.weight
        elif problem is None:
            problem = TOO_DEEP
        if problem is not None:
            coverage.unreplayable.setdefault(problem, Tally(call.where)).count += 1
        coverage.calls += row.weight
        if row.timestamp_s is not None:
            prefix = f"{request.shared_digest() % 2**64:016x}" if request else ""
            arrivals.write(f"{row.timestamp_s:.3f},{row.workload},{prefix},{conversation.number}\n".encode())
            timed += 1
    return timed


def _unfit(row: Row) -> str | None:
    bodies = {"request": row.request, "requests": row.requests}
    return TOO_DEEP if too_deep(bodies) else damage(bodies)


def _hold(row: Row, conversation: int, bodies: IO[bytes]) -> _Held:
    data = orjson.dumps((row.headers, row.request, row.requests))
    held = _Held(row.id, row.timestamp_s, conversation, bodies.tell(), len(data))
    bodies.write(data)
    return held


def _rows(chosen: list[Drawn], weights: dict[Stratum, float], bodies: IO[bytes]) -> Iterator[dict[str, Any]]:
    """The sample's rows, in the order in which the calls were made."""
    if all(drawn.item.timestamp_s is not None for drawn in chosen):
        chosen = sorted(chosen, key=lambda drawn: drawn.item.timestamp_s)
    turns = Counter(drawn.item.conversation for drawn in chosen)
    uses = Counter(drawn.item.id for drawn in chosen)
    for _, position, stratum, held in chosen:
        bodies.seek(held.offset)
        headers, request, requests = orjson.loads(bodies.read(held.size_bytes))
        row = {
            "id": held.id if uses[held.id] == 1 else f"{held.id}.{position + 1}",
            "api": stratum.api,
            "workload": stratum.workload,
            "conversation": f"conversation-{held.conversation}" if turns[held.conversation] > 1 else None,
            "timestamp": held.timestamp_s,
            "weight": weights[stratum],
            "headers": {name: text for name, text in headers.items() if is_sendable(text)} or None,
            "request": request,
            "requests": requests or None,
        }
        yield {key: value for key, value in row.items() if value is not None}


def _requests(row: dict[str, Any]) -> list[Body]:
    return [row["request"], *row.get("requests", {}).values()]


def _redact(row: dict[str, Any], redactor: Redactor, coverage: Coverage) -> None:
    logged = _requests(row)
    row["request"], *per_route = edited = [redactor.request(body) for body in logged]
    if per_route:
        row["requests"] = dict(zip(row["requests"], per_route, strict=True))
    if edited != logged:
        coverage.redacted_rows += 1
        if any(map(has_signed_reasoning, logged)):
            coverage.signed_rows_edited.append(row["id"])
