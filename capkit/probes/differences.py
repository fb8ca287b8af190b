"""Put both sides of each wire call through the ordinary differ and the arrival checks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.asked import read_request
from capkit.apis.http import replayable_headers
from capkit.apis.requests import Body
from capkit.apis.usage import read_usage
from capkit.diff import diff_paths
from capkit.diff.report import VERDICTS
from capkit.findings import MAX_EXAMPLES
from capkit.probes.arrival import CHECKS
from capkit.probes.records import Seen, Upstream
from capkit.probes.upstream import by_stamp, records
from capkit.runs import Call, Run

DIFF_COLUMNS = ("route", "side", "verdict", "path", "to_path", "note", "values", "count", "of", "examples")
_BATCH = 200  # the differ holds what it is given, and arrived prompts share nothing


class Tally(Struct):
    """The rows that asked for a capability on a route, and those in which it did not arrive."""

    asked: int = 0
    lost: list[Call] = []


def diff_sides(route: str, steps: Iterable[Seen]) -> pd.DataFrame:
    """Request as sent against request as it arrived, and the provider's response against the route's."""
    lines: dict[tuple[Any, ...], dict[str, Any]] = {}
    whole = (
        (step, step.upstream) for step in steps if step.upstream and step.upstream.status == 200 and not step.call.error
    )
    total = 0
    while batch := list(islice(whole, _BATCH)):
        total += len(batch)
        requests = [
            (_with_headers(step.sent.body, step.call.row.headers), _with_headers(up.arrived.body, up.headers))
            for step, up in batch
        ]
        responses = [(up.body, step.call.body) for step, up in batch]
        for side, frame in (("request", diff_paths(requests, requests=True)), ("response", diff_paths(responses))):
            for line in frame[frame["verdict"] != "noise"].to_dict("records"):
                key = (side, line["verdict"], line["path"], line["note"])
                blank = {"route": route, "side": side, "count": 0, "examples": ()}
                kept = lines.setdefault(key, {str(name): value for name, value in line.items()} | blank)
                rows = [batch[index][0].call.row for index in line["examples"]] if side == "request" else []
                kept["count"] += line["count"]
                kept["examples"] = (*kept["examples"], *(row.id for row in rows))[:MAX_EXAMPLES]
    ordered = sorted(lines.values(), key=lambda line: (line["side"], VERDICTS.index(line["verdict"]), -line["count"]))
    return pd.DataFrame([line | {"of": total} for line in ordered], columns=DIFF_COLUMNS)


def _with_headers(body: Body, headers: dict[str, str]) -> Body:
    """Each beta flag is a leaf of its own, since their order means nothing."""
    flags = replayable_headers(headers).items()
    return body | {
        "headers": {name: dict.fromkeys(sorted(map(str.strip, text.split(","))), True) for name, text in flags}
    }


def follow_sample(run: Run, folder: Path) -> tuple[pd.DataFrame, dict[tuple[str, str], Tally], Run]:
    """The sample's differences, its tallies by route and capability, and the run as the provider would bill it."""
    tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
    billed = {call.key: call for call in run.calls if call.error or call.route == run.baseline}

    def steps(route: str) -> Iterator[Seen]:
        calls = by_stamp([call for call in run.calls if call.route == route and not call.error])
        for record in records(folder):
            if call := calls.get(record.stamp):
                upstream = record.read()
                billed[call.key] = _as_billed(call, upstream)
                if not call.repeat:
                    yield _tallied(call, run.sent(call), upstream, tallies)

    frames = [diff_sides(route, steps(route)) for route in list(run.routes)[1:]]
    calls = [billed[call.key] for call in run.calls if call.key in billed]
    return pd.concat(frames, ignore_index=True), dict(tallies), replace(run, calls=calls)


def _as_billed(call: Call, upstream: Upstream) -> Call:
    """A gateway may hide or garble the counts, and here the provider's own are known."""
    return replace(call, usage=read_usage(upstream.body), headers={})


def _tallied(call: Call, body: Body, upstream: Upstream, tallies: dict[tuple[str, str], Tally]) -> Seen:
    sent = read_request(call.api, body, call.row.headers)
    for capability, check in CHECKS.items():
        if (intact := check(sent, upstream.arrived)) is not None:
            tally = tallies[call.route, capability]
            tally.asked += 1
            tally.lost += [] if intact else [call]
    return Seen(call, sent, upstream)
