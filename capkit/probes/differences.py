"""Put both sides of each wire call through the ordinary differ and the arrival checks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.asked import essentials, read_request, versions_and_betas, with_schemas
from capkit.apis.requests import Body
from capkit.apis.translate import Untranslatable, translate
from capkit.apis.usage import read_usage
from capkit.diff import diff_paths
from capkit.diff.report import VERDICTS
from capkit.findings import MAX_EXAMPLES
from capkit.probes.arrival import CHECKS
from capkit.probes.records import Seen, Upstream
from capkit.probes.schemas import same_schema
from capkit.probes.upstream import by_stamp, records
from capkit.runs import Call, Run

DIFF_COLUMNS = (
    "route",
    "side",
    "translated",
    "verdict",
    "path",
    "to_path",
    "note",
    "values",
    "count",
    "of",
    "examples",
)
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
        requests = [_request_pair(step, up) for step, up in batch]
        translated = any(step.sent.api != up.arrived.api for step, up in batch)
        responses = [(up.body, step.call.body) for step, up in batch]
        for side, frame in (("request", diff_paths(requests, requests=True)), ("response", diff_paths(responses))):
            for line in frame[(frame["verdict"] != "noise") & (frame["role"] != "framing")].to_dict("records"):
                key = (side, line["verdict"], line["path"], line["note"])
                blank = {"route": route, "side": side, "translated": translated, "count": 0, "examples": ()}
                kept = lines.setdefault(key, {str(name): value for name, value in line.items()} | blank)
                rows = [batch[index][0].call.row for index in line["examples"]] if side == "request" else []
                kept["count"] += line["count"]
                kept["examples"] = (*kept["examples"], *(row.id for row in rows))[:MAX_EXAMPLES]
    ordered = sorted(lines.values(), key=lambda line: (line["side"], VERDICTS.index(line["verdict"]), -line["count"]))
    return pd.DataFrame([line | {"of": total} for line in ordered], columns=DIFF_COLUMNS)


def _request_pair(step: Seen, upstream: Upstream) -> tuple[Body, Body]:
    """What should arrive in the provider's API, and what did, each with its version and beta headers."""
    body, api = step.sent.body, upstream.arrived.api
    with suppress(Untranslatable):
        respelt, not_carried = translate(body, step.sent.api, api, 0)
        # A top-level field that capkit cannot respell stays as it is, and so still gets its line.
        body = respelt | {name: value for name, value in body.items() if f"root['{name}']" in not_carried}
    sent = {tool.name: tool.schema for tool in step.sent.tools}
    tidied = {
        t.name: t.schema for t in upstream.arrived.tools if t.name in sent and same_schema(sent[t.name], t.schema)
    }
    return (
        essentials(with_schemas(body, tidied), api) | {"headers": versions_and_betas(step.sent, step.call.row.headers)},
        essentials(upstream.arrived.body, api) | {"headers": versions_and_betas(upstream.arrived, upstream.headers)},
    )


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
