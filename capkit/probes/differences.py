"""Put both sides of each wire call through the ordinary differ and the arrival checks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.asked import Asked, comparable_headers, essentials, with_schemas, without_item_wrapping
from capkit.apis.models import USUAL_TTL_S
from capkit.apis.translate import Untranslatable, translate
from capkit.apis.usage import read_usage
from capkit.apis.values import Body
from capkit.diff import diff_paths
from capkit.diff.report import VERDICTS
from capkit.findings import MAX_EXAMPLES
from capkit.probes.arrival import CHECKS
from capkit.probes.records import Extras, Seen, Upstream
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


def diff_sides(route: str, steps: Iterable[Seen], extras: Extras) -> pd.DataFrame:
    """Request as sent against request as it arrived, and the provider's response against the route's."""
    lines: dict[tuple[Any, ...], dict[str, Any]] = {}
    whole = (
        (step, step.upstream) for step in steps if step.upstream and step.upstream.status == 200 and not step.call.error
    )
    total = 0
    while batch := list(islice(whole, _BATCH)):
        total += len(batch)
        translated = any(step.sent.api != up.arrived.api for step, up in batch)
        requests = _lines([_request_pair(step, up, extras) for step, up in batch], True) + _reordered_schemas(batch)
        responses = _lines([(up.body, step.call.body) for step, up in batch], False)
        for side, found in (("request", requests), ("response", responses)):
            for line in found:
                key = (side, line["verdict"], line["path"], line["note"])
                blank = {"route": route, "side": side, "translated": translated, "count": 0, "examples": ()}
                kept = lines.setdefault(key, line | blank)
                rows = [batch[index][0].call.row for index in line["examples"]] if side == "request" else []
                kept["count"] += line["count"]
                kept["examples"] = (*kept["examples"], *(row.id for row in rows))[:MAX_EXAMPLES]
    ordered = sorted(lines.values(), key=lambda line: (line["side"], VERDICTS.index(line["verdict"]), -line["count"]))
    return pd.DataFrame([line | {"of": total} for line in ordered], columns=DIFF_COLUMNS)


def _lines(pairs: list[tuple[Any, Any]], requests: bool) -> list[Any]:
    frame = diff_paths(pairs, requests=requests)
    return frame[(frame["verdict"] != "noise") & (frame["role"] != "framing")].to_dict("records")


def _reordered_schemas(batch: list[tuple[Seen, Upstream]]) -> list[Any]:
    """To the differ, objects with the same members are equal. A model and a cache read properties in their order."""
    found = [
        index
        for index, (step, up) in enumerate(batch)
        if any(
            one.schema == other.schema and not same_schema(one.schema, other.schema)
            for one, other in zip(step.sent.tools, up.arrived.tools, strict=False)
        )
    ]
    line = {
        "verdict": "changed",
        "path": "root['tools']",
        "note": "properties reordered",
        "to_path": None,
        "values": "",
    }
    return [line | {"count": len(found), "examples": found}] if found else []


def _request_pair(step: Seen, upstream: Upstream, extras: Extras) -> tuple[Body, Body]:
    """What was sent and what arrived, written in one API, each with its headers."""
    sent, arrived = step.sent, upstream.arrived
    # A field from the route's config may be meant for the gateway itself.
    consumed = set(extras.fields) - arrived.body.keys() - step.call.request.keys()
    schemas = {tool.name: tool.schema for tool in sent.tools}
    tidied = {t.name: t.schema for t in arrived.tools if t.name in schemas and same_schema(schemas[t.name], t.schema)}
    body = with_schemas({name: value for name, value in sent.body.items() if name not in consumed}, tidied)
    api = sent.api if sent.api == "responses" else arrived.api  # capkit translates into Responses, never out of it
    sides = [_respelt(body, sent.api, api), _respelt(arrived.body, arrived.api, api)]
    if sent.api != arrived.api:
        sides = list(map(without_item_wrapping, sides))
    headers = comparable_headers(sent, arrived)
    return essentials(sides[0], api) | {"headers": headers[0]}, essentials(sides[1], api) | {"headers": headers[1]}


def _respelt(body: Body, api: str, target_api: str) -> Body:
    """What capkit cannot translate stays as it is, and so still gets its line."""
    try:
        respelt, not_carried = translate(body, api, target_api, 0)
    except Untranslatable:
        return body
    return respelt | {name: value for name, value in body.items() if f"root['{name}']" in not_carried}


def follow_sample(
    run: Run, folder: Path, extras: dict[str, Extras]
) -> tuple[pd.DataFrame, dict[tuple[str, str], Tally], Run]:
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
                    sent = extras[route].read(call.api, run.sent(call), call.row.headers)
                    yield _tallied(call, sent, upstream, tallies)

    frames = [diff_sides(route, steps(route), extras[route]) for route in run.compared]
    # The provider bills a stream like any other call, and one group of them may hold all the writes.
    calls = [replace(billed[call.key], stream=False) for call in run.calls if call.key in billed]
    return pd.concat(frames, ignore_index=True), dict(tallies), replace(run, calls=calls)


def _as_billed(call: Call, upstream: Upstream) -> Call:
    """A gateway may hide or garble the counts, and here the provider's own are known."""
    usage = read_usage(upstream.body)
    if usage.cache_write_tokens and usage.long_write_tokens is None:  # only Messages splits writes by lifetime
        is_long = {marker.ttl_s > USUAL_TTL_S for marker in upstream.arrived.markers}
        if len(is_long) == 1:
            usage = replace(usage, long_write_tokens=usage.cache_write_tokens * is_long.pop())
    return replace(call, usage=usage, headers={}, charged_usd=None)


def _tallied(call: Call, sent: Asked, upstream: Upstream, tallies: dict[tuple[str, str], Tally]) -> Seen:
    for capability, check in CHECKS.items():
        if (intact := check(sent, upstream.arrived)) is not None:
            tally = tallies[call.route, capability]
            tally.asked += 1
            tally.lost += [] if intact else [call]
    return Seen(call, sent, upstream)
