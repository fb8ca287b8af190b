"""The path report: one line for each thing that happened to a path, with a count."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec
import orjson
import pandas as pd
from deepdiff import DeepDiff

from capkit.apis.correspondences import ENVELOPE_KEYS
from capkit.diff.hits import SAME_CALL, Hit, pair_count
from capkit.diff.lines import Line
from capkit.diff.shapes import shape_reader
from capkit.diff.tally import Tally, tally_pairs
from capkit.diff.verdicts import judge, noise_of
from capkit.errors import CapkitError
from capkit.findings import MAX_EXAMPLES
from capkit.notebook import hides_errors
from capkit.runs import Call, Run

VERDICTS = ("lost", "changed", "moved", "added", "noise")
COLUMNS = (
    *("change", "path", "verdict", "to_path", "count", "of"),
    *("values", "note", "part", "role", "same_api", "sure", "examples"),
)
_OWN_LINE = ("rewritten", "reordered", "merged", "exposed", "collapsed", "retyped")
_KEY = re.compile(r"\['([^']+)'\]")
Pairs = Iterable[tuple[Any, Any]]


class Evidence(msgspec.Struct, frozen=True):
    """The two raw payloads behind a line of the report, and DeepDiff's own view of them. Private."""

    row_id: str
    baseline: dict[str, Any] | None
    routed: dict[str, Any] | None
    difference: DeepDiff

    def __repr__(self) -> str:
        return "<Evidence: private; read .baseline, .routed and .difference>"


@hides_errors
def diff_paths(pairs: Pairs, repeats: Pairs = (), *, requests: bool = False) -> pd.DataFrame:
    """Report every path at which (baseline body, routed body) pairs differ. The bodies may be in different APIs.

    `repeats` are (first, second) answers of the baseline to one request; they show what differs by chance.
    With `requests`, each pair is one request before and after a gateway. `examples` are positions in `pairs`.
    """
    return _frame([record for record, _ in _records(pairs, repeats, requests)], COLUMNS)


@hides_errors
def diff_run(run: Run) -> pd.DataFrame:
    """Report each route against the baseline, streamed and unstreamed calls apart. `examples` are row ids."""
    records = []
    for route in run.compared:
        for stream, calls in first_pairs(run, route).items():
            repeats = [(one.body, two.body) for one, two in run.repeats(run.baseline) if one.stream == stream]
            firsts = {id(call) for _, call in calls}
            again = [(b.body, c.body) for b, c in run.pairs(route) if c.stream == stream and id(c) not in firsts]
            words: dict[int, set[str]] = {}
            lines = list(_records([(base.body, call.body) for base, call in calls], repeats, False, again))
            known = _known_keys(record for record, _ in lines)
            workloads = [call.row.workload for _, call in calls]
            for record, hits in lines:
                if not record["role"]:
                    first = record["examples"][0]
                    if first not in words:
                        words[first] = _own_words(calls[first][0].row.request) - known
                    _mask(record, words[first])
                record["examples"] = tuple(calls[index][1].row.id for index in record["examples"])
                pairs = chain.from_iterable(hit.pick(hit.group.pairs) for hit in hits)
                record["workloads"] = tuple(sorted(set(map(workloads.__getitem__, pairs))))
                records.append({"route": route, "stream": stream, **record})
    return _frame(records, ("route", "stream", *COLUMNS, "workloads"))


def first_pairs(run: Run, route: str) -> dict[bool, list[tuple[Call, Call]]]:
    """Return one successful pair for each row, by whether the route streamed it."""
    by_row: dict[str, tuple[Call, Call]] = {}
    for pair in run.pairs(route):
        by_row.setdefault(pair[1].row.id, pair)
    modes = {stream: [pair for pair in by_row.values() if pair[1].stream == stream] for stream in (False, True)}
    return {stream: pairs for stream, pairs in modes.items() if pairs}


def drill_down(run: Run, line: "pd.Series[Any]", example: int = 0) -> Evidence:
    """Return the payloads of one of a line's examples; `line` is a row of `diff_run(run)`."""
    if not 0 <= example < len(line["examples"]):
        raise CapkitError(f"This line has examples 0 to {len(line['examples']) - 1}. Choose one of those.")
    row_id = line["examples"][example]
    base, call = next(pair for pair in run.pairs(line["route"]) if pair[1].row.id == row_id)
    difference = DeepDiff(base.body, call.body, threshold_to_diff_deeper=0, ignore_private_variables=False)
    return Evidence(row_id, base.body, call.body, difference)


def _records(
    pairs: Pairs, repeats: Pairs, requests: bool, again: Pairs = ()
) -> Iterator[tuple[dict[str, Any], list[Hit]]]:
    """Yield the report's rows in order, each with its hits."""
    own = tally_pairs(repeats, requests)
    # If two calls to the baseline look like one, as with fixed ids, then looking alike shows nothing.
    trust_ids = not any(group.sameness == SAME_CALL for group in own.groups)
    tally = tally_pairs(pairs, requests, trust_ids)
    alike: dict[tuple[Any, ...], list[Line]] = defaultdict(list)
    for line in judge(tally, noise_of(own, tally_pairs(again, requests, trust_ids))):
        apart = line.verdict in ("lost", "changed")
        kind = (line.note in _OWN_LINE and line.note, line.values) if apart else line.note == "empty"
        alike[line.change, line.leaf.pattern, line.verdict, kind].append(line)
    rows = [_record(lines, tally) for lines in alike.values()]
    names = _tool_names(tally) - _known_keys(record for record, _ in rows)
    for record, _ in rows:
        _mask(record, names)
    yield from sorted(rows, key=lambda row: (VERDICTS.index(row[0]["verdict"]), -row[0]["count"], row[0]["path"]))


def _record(lines: list[Line], tally: Tally) -> tuple[dict[str, Any], list[Hit]]:
    """Add up lines that say the same."""
    main = max(lines, key=lambda line: pair_count(line.hits)) if len(lines) > 1 else lines[0]
    hits = [hit for line in lines for hit in line.hits]
    firsts = {hit.group.pairs[offset] for hit in hits for offset in hit.places()[:MAX_EXAMPLES]}
    record = {
        "change": main.change,
        "path": main.leaf.path,
        "verdict": main.verdict,
        "to_path": main.to.path if main.to else None,
        "count": pair_count(hits),
        "of": tally.possible[main.leaf.pattern] if main.of_baseline else tally.size,
        "values": ", ".join(sorted({line.values for line in lines} - {""})),
        "note": main.note,
        "part": main.leaf.feature or "",
        "role": main.leaf.role or "",
        "same_api": any(hit.group.shape.api == hit.group.routed_shape.api for hit in hits),
        "sure": any(line.sure for line in lines),
        "examples": tuple(sorted(firsts)[:MAX_EXAMPLES]),
    }
    return record, hits


def _frame(records: list[dict[str, Any]], columns: tuple[str, ...]) -> pd.DataFrame:
    """Make the table; its columns have the same types when it is empty."""
    types = {"count": int, "of": int, "same_api": bool, "sure": bool, "stream": bool}
    return pd.DataFrame(
        {name: pd.Series([record[name] for record in records], dtype=types.get(name, object)) for name in columns}
    )


def _tool_names(tally: Tally) -> set[Any]:
    """Return the names of the tools that the baseline called."""
    columns = (g.before[leaf.position] for g in tally.groups for leaf in g.shape.roles.get("tool_name", ()))
    return {name for column in columns for name in column if type(name) is str}


def _known_keys(records: Iterable[dict[str, Any]]) -> set[str]:
    """Return the keys on paths whose meaning is known, which are field names even if a tool has the same name."""
    known = "".join(
        record["path"] for record in records if record["role"] not in ("", "echo", "server_tool", "server_input")
    )
    return set(_KEY.findall(known)) | ENVELOPE_KEYS


def _own_words(request: dict[str, Any]) -> set[str]:
    """Return a request's short strings and the keys of its schemas and arguments, which a gateway may echo as keys."""
    shape, values = shape_reader(requests=True)(request)
    words = set()
    for leaf in shape.leaves:
        value = values[leaf.position]
        if type(value) is tuple:
            words.update(re.findall(r'"([\w$-]+)"', orjson.dumps(value).decode()))
        elif type(value) is str and len(value) <= 64 and leaf.role != "framing":
            words.add(value)
    return words - {"type", "title", "description"}


def _mask(record: dict[str, Any], words: set[str]) -> None:
    """Replace keys that are the user's own words by a star."""
    for column in ("path", "to_path"):
        if words and record[column]:
            record[column] = _KEY.sub(lambda key: "['*']" if key[1] in words else key[0], record[column])
