"""The path report: one line for each thing that happened to a path, with a count."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import filterfalse, islice
from typing import Any

import msgspec
import pandas as pd
from deepdiff import DeepDiff

from capkit.diff.matching import Step
from capkit.diff.private_keys import is_content, masked, text_of, unknown_keys
from capkit.diff.shapes import Keys, Shape, shape_reader
from capkit.diff.tally import SAME_CALL, Case, Tally, pair_count, tally_pairs
from capkit.diff.verdicts import Line, judge
from capkit.errors import CapkitError
from capkit.findings import MAX_EXAMPLES
from capkit.frames import sealed
from capkit.notebook import hides_errors
from capkit.runs import Call, Run

VERDICTS = ("lost", "changed", "moved", "added", "noise")
COLUMNS = (
    *("change", "path", "verdict", "to_path", "count", "of"),
    *("values", "note", "part", "role", "same_api", "sure", "examples"),
)
_NOTES_KEPT_APART = ("rewritten", "reordered", "merged", "exposed", "collapsed", "retyped")
_TEXTS_KEPT = 256  # of pairs; a request's can be as long as its prompt
Pairs = Iterable[tuple[Any, Any]]
_Record = dict[str, Any]  # a row of the report, and under "cases" what it was counted from


class Evidence(msgspec.Struct, frozen=True):
    """The two raw payloads behind a line of the report, and DeepDiff's own view of them. Private."""

    row_id: str
    baseline: dict[str, Any] | None
    routed: dict[str, Any] | None
    difference: DeepDiff
    baseline_keys: Keys | None  # the keys and indexes that lead to the line's field, on a side that has it
    routed_keys: Keys | None

    def __repr__(self) -> str:
        return "<Evidence: private; read .baseline, .routed and .difference>"


@hides_errors
def diff_paths(pairs: Pairs, repeats: Pairs = (), *, requests: bool = False) -> pd.DataFrame:
    """Report every path at which (baseline body, routed body) pairs differ. The bodies may be in different APIs.

    `repeats` are (first, second) answers of the baseline to one request; they show what differs by chance.
    With `requests`, each pair is one request before and after a gateway. `rows` are positions in `pairs`.
    """
    records = [record | {"rows": tuple(_positions(record["cases"]))} for record in _records(pairs, repeats, requests)]
    return _frame(records, (*COLUMNS, "rows"))


@hides_errors
def diff_run(run: Run) -> pd.DataFrame:
    """Report each route against the baseline, streamed and unstreamed calls apart.

    `rows` holds the id of every row that shows a line, and `examples` the first few.
    """
    records = [
        record
        for route in run.compared
        for stream, pairs in first_pairs(run, route).items()
        for record in _route_records(run, route, stream, pairs)
    ]
    return sealed(_frame(records, ("route", "stream", *COLUMNS, "workloads", "rows")))


def first_pairs(run: Run, route: str) -> dict[bool, list[tuple[Call, Call]]]:
    """Return one successful pair for each row, by whether the route streamed it."""
    by_row: dict[str, tuple[Call, Call]] = {}
    for pair in run.pairs(route):
        by_row.setdefault(pair[1].row.id, pair)
    modes = {stream: [pair for pair in by_row.values() if pair[1].stream == stream] for stream in (False, True)}
    return {stream: pairs for stream, pairs in modes.items() if pairs}


@hides_errors
def drill_down(run: Run, line: "pd.Series[Any]", example: int = 0) -> Evidence:
    """Return the payloads of one of the rows that show a line; `line` is a row of `diff_run(run)`."""
    if not 0 <= example < line["count"]:
        raise CapkitError(f"This line has examples 0 to {line['count'] - 1}. Choose one of those.")
    # The frame holds no private key, and only the commonest index, so the field's real place is worked out again.
    pairs = first_pairs(run, line["route"]).get(line["stream"], [])
    records = _route_records(run, line["route"], line["stream"], pairs)
    columns = ("change", "path", "verdict", "values", "note", "examples")
    record = next((record for record in records if all(record[name] == line[name] for name in columns)), None)
    if record is None:
        raise CapkitError("This line is not from this run. Take one from `diff_run(run)`.")
    position = _positions(record["cases"])[example]
    case = next(case for case in record["cases"] if position in case.pairs())
    old = case.group.shape.nodes.get(case.step.leaf.slot)
    new = case.step.to or case.group.routed_shape.nodes.get(case.step.leaf.slot)
    base, call = pairs[position]
    difference = DeepDiff(base.body, call.body, threshold_to_diff_deeper=0, ignore_private_variables=False)
    return Evidence(call.row.id, base.body, call.body, difference, old.keys if old else None, new.keys if new else None)


def _route_records(run: Run, route: str, stream: bool, pairs: list[tuple[Call, Call]]) -> list[_Record]:
    """Return the report's rows for a route's streamed or unstreamed pairs."""
    repeats = [(first.body, second.body) for first, second in run.repeats(run.baseline) if first.stream == stream]
    counted = {id(call) for _, call in pairs}
    second_pairs = [
        (base.body, call.body) for base, call in run.pairs(route) if call.stream == stream and id(call) not in counted
    ]
    read_request = shape_reader(requests=True)

    def request_text(position: int) -> str:
        shape, values = read_request(pairs[position][0].row.request)
        return text_of(shape, values.__getitem__, is_request=True)

    records = _records([(base.body, call.body) for base, call in pairs], repeats, False, second_pairs, request_text)
    row_ids, workloads = [call.row.id for _, call in pairs], [call.row.workload for _, call in pairs]
    for record in records:
        positions = _positions(record["cases"])
        rows = tuple(map(row_ids.__getitem__, positions))
        record.update(route=route, stream=stream, rows=rows, examples=rows[:MAX_EXAMPLES])
        record["workloads"] = tuple(sorted(set(map(workloads.__getitem__, positions))))
    return records


def _positions(cases: list[Case]) -> list[int]:
    """Return the positions of all the pairs to which any of the cases applies, in order."""
    return sorted(set().union(*map(Case.pairs, cases)))


def _records(
    pairs: Pairs,
    repeats: Pairs,
    requests: bool,
    second_pairs: Pairs = (),
    request_text: Callable[[int], str] = lambda position: "",
) -> list[_Record]:
    """Return the report's rows, the losses first."""
    repeated = tally_pairs(repeats, requests)
    # If two calls to the baseline look like one, as with fixed ids, then looking alike shows nothing.
    trust_ids = not any(group.sameness == SAME_CALL for group in repeated.groups)
    tally = tally_pairs(pairs, requests, trust_ids)
    places = {position: (group, at) for group in tally.groups for at, position in enumerate(group.pairs)}

    @lru_cache(maxsize=_TEXTS_KEPT)
    def text_at(position: int) -> str:
        group, at = places[position]
        sides = ((group.shape, group.before), (group.routed_shape, group.after))
        return request_text(position) + "".join(_text_in(shape, columns, at, requests) for shape, columns in sides)

    alike: dict[tuple[Any, ...], list[tuple[Line, Step]]] = defaultdict(list)
    private: dict[tuple[Any, ...], set[str]] = defaultdict(set)
    for line in judge(tally, repeated, tally_pairs(second_pairs, requests, trust_ids)):
        step = _commonest_step(line)
        apart = line.verdict in ("lost", "changed")
        kind = (line.note in _NOTES_KEPT_APART and line.note, line.values) if apart else line.note == "empty"
        keys = _private_keys(line, step, text_at, places)
        is_own = not keys.isdisjoint(unknown_keys(step.leaf.path))
        where = masked(step.leaf.path, keys) if is_own else step.leaf.pattern
        alike[same := (line.change or step.change, where, line.verdict, kind)].append((line, step))
        private[same] |= keys
    records = [_record(entries, tally, private[same]) for same, entries in alike.items()]
    return sorted(records, key=lambda record: (VERDICTS.index(record["verdict"]), -record["count"], record["path"]))


def _text_in(shape: Shape, columns: list[Any], at: int, is_request: bool) -> str:
    return text_of(shape, lambda position: columns[position][at], is_request)


def _private_keys(line: Line, step: Step, text_at: Callable[[int], str], every: Iterable[int]) -> set[str]:
    """Return the keys on a line's paths that come from the text of the pairs that show it."""
    paths = (unknown_keys(step.leaf.path), unknown_keys(step.to.path if step.to else ""))
    if not any(paths):
        return set()
    showing = _positions(line.cases)
    # A provider's own fields may come and go with a topic too, so only a route's additions are tested for that.
    others = filterfalse(set(showing).__contains__, every if line.verdict != "lost" else ())
    shown, unaffected = showing[:MAX_EXAMPLES], list(islice(others, MAX_EXAMPLES))
    # An API's own objects are never maps, so the first unknown key on a path is a field.
    return {
        key
        for keys in paths
        for depth, key in enumerate(keys)
        if is_content(key, map(text_at, shown), depth > 0, map(text_at, unaffected))
    }


def _commonest_step(line: Line) -> Step:
    """Return a step at the paths where a line's difference is most often."""
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    steps: dict[tuple[str, str], Step] = {}
    for case in line.cases:
        step = case.step
        paths = step.leaf.path, step.to.path if step.to else ""
        sizes[paths] += len(case.members())
        steps.setdefault(paths, step)
    return steps[max(sizes, key=sizes.__getitem__)]


def _record(alike: list[tuple[Line, Step]], tally: Tally, private_keys: set[str]) -> _Record:
    """Add up lines that say the same, each given with its commonest step."""
    main, step = max(alike, key=lambda entry: pair_count(entry[0].cases)) if len(alike) > 1 else alike[0]
    lines = [line for line, _ in alike]
    cases = [case for line in lines for case in line.cases]
    possible = sum(tally.possible.get(pattern, 0) for pattern in {step.leaf.pattern for _, step in alike})
    firsts = {case.group.pairs[offset] for case in cases for offset in case.members()[:MAX_EXAMPLES]}
    return {
        "change": main.change or step.change,
        "path": masked(step.leaf.path, private_keys),
        "verdict": main.verdict,
        "to_path": masked(step.to.path, private_keys) if step.to and step.event == "moved" else None,
        "count": pair_count(cases),
        "of": tally.size if step.event in ("added", "empty") else min(possible, tally.size),
        "values": ", ".join(sorted({line.values for line in lines} - {""})),
        "note": main.note,
        "part": step.leaf.feature or "",
        "role": step.leaf.role or "",
        "same_api": any(case.group.shape.api == case.group.routed_shape.api for case in cases),
        "sure": any(line.sure for line in lines),
        "examples": tuple(sorted(firsts)[:MAX_EXAMPLES]),
        "cases": cases,
    }


def _frame(records: list[_Record], columns: tuple[str, ...]) -> pd.DataFrame:
    """Make the table; its columns have the same types when it is empty."""
    types = {"count": int, "of": int, "same_api": bool, "sure": bool, "stream": bool}
    return pd.DataFrame(
        {name: pd.Series([record[name] for record in records], dtype=types.get(name, object)) for name in columns}
    )
