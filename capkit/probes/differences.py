"""Put both sides of each wire call through the ordinary differ, and follow the user's own rows to the provider."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from capkit.apis.asked import comparable_headers, essentials, with_schemas, without_item_wrapping
from capkit.apis.translate import Untranslatable, translate
from capkit.apis.values import Body
from capkit.cache.replayed import fit_behaviours
from capkit.config.sections import Traffic
from capkit.cost.model import monthly_costs
from capkit.cost.production import read_production
from capkit.cost.replayed import cost_model
from capkit.cost.study import Study, study
from capkit.diff import diff_paths
from capkit.diff.report import VERDICTS
from capkit.findings import MAX_EXAMPLES
from capkit.frames import calls_frame, pairs_frame
from capkit.notebook import hides_errors
from capkit.probes.arrival import CHECKS, same_schema
from capkit.probes.sending import SAMPLE, ProbeRun
from capkit.probes.trials import Extras, Step, Upstream, as_billed
from capkit.probes.upstream import by_stamp, records
from capkit.runs import Run

_DIFF_COLUMNS = (
    *("route", "side", "translated", "verdict", "path", "to_path"),
    *("note", "values", "count", "of", "examples", "rows"),
)
_ARRIVAL_COLUMNS = {"route": "str", "capability": "str", "row": "str", "workload": "str", "lost": "bool"}
_COST_COLUMNS = {"route": "str", "workload": "str", "model": "str", "calls": "float64", "total_usd": "float64"}
_BATCH = 200  # the differ holds what it is given, and arrived prompts share nothing


class Followed(Struct, frozen=True):
    """What became of the user's own rows in the wire test. Where none were sent, the frames are empty."""

    arrivals: pd.DataFrame  # one row for each route, sample row and capability that the row uses
    diffs: pd.DataFrame
    costs: pd.DataFrame  # the provider's bill for the requests as they arrived
    study: Study | None = None

    def __repr__(self) -> str:
        return f"<{self.arrivals['row'].nunique()} rows followed to the provider>"


@hides_errors
def probe_diffs(sent: ProbeRun) -> pd.DataFrame:
    """Every path at which a probe's request or answer differs on the two sides of a gateway. Empty for live probes."""
    lines = []
    for route in list(sent.manifest.routes)[1:]:
        steps = (step for (_, on), steps in sent.steps.items() if on == route for step in steps)
        lines += _diff_sides(route, steps, sent.manifest.extras.get(route, Extras()))
    return pd.DataFrame(lines, columns=_DIFF_COLUMNS)


@hides_errors
def follow_sample(sent: ProbeRun) -> Followed:
    """Check each of the sample's requests as it arrived, and price what the provider counted as a replay would."""
    if (run := sent.stages.get(SAMPLE)) is None:
        return Followed(_typed([], _ARRIVAL_COLUMNS), pd.DataFrame(columns=_DIFF_COLUMNS), _typed([], _COST_COLUMNS))
    arrivals: list[tuple[Any, ...]] = []
    billed = {call.key: call for call in run.calls if call.error or call.route == run.baseline}

    def steps(route: str, extras: Extras) -> Iterator[Step]:
        """One pass over the recording, which is too large to hold."""
        calls = by_stamp([call for call in run.calls if call.route == route and not call.error])
        for record in records(sent.manifest.evidence(sent.path)):
            if call := calls.get(record.stamp):
                upstream = record.read()
                billed[call.key] = as_billed(call, upstream)
                if not call.repeat:
                    asked = extras.read(call.api, run.sent(call), call.row.headers)
                    for name, check in CHECKS.items():
                        if (intact := check(asked, upstream.arrived)) is not None:
                            arrivals.append((route, name, call.row.id, call.row.workload, not intact))
                    yield Step(run, call, asked, upstream)

    lines = []
    for route in run.compared:
        extras = sent.manifest.extras.get(route, Extras())
        lines += _diff_sides(route, steps(route, extras), extras)
    # The provider bills a stream like any other call, and one group of them may hold all the writes.
    calls = [replace(billed[call.key], stream=False) for call in run.calls if call.key in billed]
    costs, studied = _priced(replace(run, calls=calls), sent.config.traffic or Traffic())
    return Followed(_typed(arrivals, _ARRIVAL_COLUMNS), pd.DataFrame(lines, columns=_DIFF_COLUMNS), costs, studied)


def _typed(lines: list[tuple[Any, ...]], columns: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(lines, columns=list(columns)).astype(columns)


def _priced(run: Run, traffic: Traffic) -> tuple[pd.DataFrame, Study]:
    production = read_production(traffic, Path(run.plan.sample_path) if run.plan.sample_path else None)
    model = cost_model(fit_behaviours(run, pairs_frame(calls_frame(run), run.baseline), traffic), production)
    costs = monthly_costs(model)
    return costs, study(model, costs)


def _diff_sides(route: str, steps: Iterable[Step], extras: Extras) -> list[dict[str, Any]]:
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
        for side, own in (("request", requests), ("response", responses)):
            for line in own:
                blank = {"route": route, "side": side, "translated": translated, "count": 0, "rows": []}
                kept = lines.setdefault((side, line["verdict"], line["path"], line["note"]), line | blank)
                kept["count"] += line["count"]
                kept["rows"] += [batch[at][0].call.row.id for at in line["rows"]]
    ordered = sorted(lines.values(), key=lambda line: (line["side"], VERDICTS.index(line["verdict"]), -line["count"]))
    return [
        line | {"of": total, "rows": tuple(line["rows"]), "examples": tuple(line["rows"][:MAX_EXAMPLES])}
        for line in ordered
    ]


def _lines(pairs: list[tuple[Any, Any]], requests: bool) -> list[Any]:
    frame = diff_paths(pairs, requests=requests)
    return frame[(frame["verdict"] != "noise") & (frame["role"] != "framing")].to_dict("records")


def _reordered_schemas(batch: list[tuple[Step, Upstream]]) -> list[Any]:
    """To the differ, objects with the same members are equal. A model and a cache read properties in their order."""
    reordered = [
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
    return [line | {"count": len(reordered), "rows": reordered}] if reordered else []


def _request_pair(step: Step, upstream: Upstream, extras: Extras) -> tuple[Body, Body]:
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
