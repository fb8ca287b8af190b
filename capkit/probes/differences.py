"""Tabulate the differences between both sides of each wire call, and follow the user's own rows to the provider."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict, replace

from capkit.apis import APIS
from capkit.apis.corpus import DIALECT, meaning, vocabulary
from capkit.apis.requests import is_streamed
from capkit.cache.replayed import fit_behaviours
from capkit.checks.delivery import is_refused
from capkit.checks.validity import unreadable
from capkit.config.sections import Traffic
from capkit.cost.model import monthly_costs
from capkit.cost.production import read_production
from capkit.cost.replayed import cost_model
from capkit.cost.study import Study, study
from capkit.diff.rules import CATCH_ALL, Difference, circumstances, used_capabilities
from capkit.findings import MAX_EXAMPLES, SEVERITIES, Severity
from capkit.frames import calls_frame, pairs_frame
from capkit.notebook import hides_errors
from capkit.probes.emulation import undefined_values
from capkit.probes.sending import SAMPLE, ProbeRun
from capkit.probes.trials import Extras, Step, as_billed
from capkit.probes.upstream import by_stamp, records
from capkit.runs import Run

READABLE = "readable_answers"
_DIFF_COLUMNS = (
    *("route", "side", "translated", "verdict", "path", "to_path", "note", "values", "count", "of"),
    *("field", "severity", "capability", "code", "message", "workloads", "examples", "rows"),
)
_BROKEN_ON_PURPOSE = ("stream_cut", "stream_error")
_ARRIVAL_COLUMNS = {
    "route": "str",
    "capability": "str",
    "row": "str",
    "workload": "str",
    "stream": "bool",
    "lost": "bool",
}
_COST_COLUMNS = {"route": "str", "workload": "str", "model": "str", "calls": "float64", "total_usd": "float64"}


class Followed(Struct, frozen=True):
    """What became of the user's own rows in the wire test. Where none were sent, the frames are empty."""

    arrivals: pd.DataFrame  # one row for each route, sample row and capability that the row uses
    diffs: pd.DataFrame
    costs: pd.DataFrame  # the provider's bill for the requests as they arrived
    study: Study | None = None

    def __repr__(self) -> str:
        return f"<{self.arrivals['row'].nunique()} rows followed to the provider>"


def provider_apis(sent: ProbeRun, route: str) -> dict[str, str]:
    """The provider's API for each model, which a call that never reached it cannot show."""
    firsts = ((trial, steps[0].upstream) for (trial, on), steps in reversed(sent.steps.items()) if on == route)
    return {trial.model: upstream.arrived.api for trial, upstream in firsts if upstream}


def probed_differences(sent: ProbeRun, route: str) -> Iterator[tuple[Step, list[Difference]]]:
    """Each probe's call on a gateway, and what differs in it. A turn that is handed back has a judge of its own."""
    handed_back = {probe.capability for probe in sent.manifest.probes if probe.then}
    own = {trial: steps for (trial, on), steps in sent.steps.items() if on == route}
    apis = provider_apis(sent, route)
    for trial, steps in own.items():
        for step in steps[:1] if trial.capability in handed_back else steps:
            if trial.capability in CATCH_ALL.values() and step.call.error:
                # A failed call is matched by its tag, which only here is the call's own.
                yield step, [*step.explained[0], *_refusal(step, apis.get(trial.model, step.call.api))]
            elif step.upstream and not step.call.error and trial.capability not in _BROKEN_ON_PURPOSE:
                yield step, _in_dialect(step, _differences(step))


def _differences(step: Step) -> list[Difference]:
    """Those of its leaves, and what keeps the client's SDK from reading the answer."""
    assert step.upstream
    call, api = step.call, step.upstream.arrived.api
    breaches = unreadable(call.body, call.breaches)
    shared = unreadable(step.upstream.body) if breaches else ()
    is_misshapen = not APIS[call.api].is_answer(call.body or {})  # then every leaf has moved, for that one cause
    return [one for one in step.explained[0] if one.side == "request" or not is_misshapen] + [
        Difference(
            "response",
            api != call.api,
            "unreadable",
            one,
            severity="loss",
            capability=READABLE,
            message=f"{one[0].upper()}{one[1:]}.",
        )
        for one in breaches
        if one not in shared
    ]


def _in_dialect(step: Step, differences: list[Difference]) -> list[Difference]:
    """What happens to an answer in another provider's dialect is only for review: the user's may never send one."""
    if DIALECT not in (step.call.row.conversation or ""):
        return differences
    return [
        replace(one, severity="review", capability=CATCH_ALL["answer"], code=one.code or "field_lost")
        if one.severity == "loss" and one.side == "response"
        else one
        for one in differences
    ]


def _refusal(step: Step, provider_api: str) -> Iterator[Difference]:
    """A failure of one entry of the corpus. It is loud, and right where the provider's API has no such thing."""
    call, upstream = step.call, step.upstream
    if not call.row.conversation or not (is_refused(call) or call.status in (200, 500) or call.error == "disconnected"):
        return
    label, translated = call.row.conversation.rpartition(" ")[0], call.api != provider_api
    severity: Severity = "review"
    if call.row.workload == CATCH_ALL["answer"]:
        side, message = "response", f"The gateway fails on an answer with `{label}`."
    else:
        doubt = ", which the model itself may refuse too" * ("(setting" in label)
        side, message = "request", f"A request with `{label}` is refused{doubt}."
        if upstream and (fields := undefined_values(upstream.arrived.api, upstream.arrived.body)):
            message = f"For `{label}`, the provider is sent a value at `{fields[0]}` that its API does not define."
        meanings = vocabulary(provider_api, "request")[0]
        leaves = [leaf for leaf in step.sent.leaves if leaf.keys[0] not in ("headers", "stream", "stream_options")]
        # A gateway may also decline to fetch from a private address.
        if DIALECT in label or any(
            meaning(leaf) not in meanings or str(leaf.value).startswith("http") for leaf in leaves
        ):
            severity = "info"
    yield Difference(
        side,
        translated,
        "refused",
        label,
        severity=severity,
        capability=call.row.workload,
        code="errors_higher",
        message=message,
    )


@hides_errors
def probe_diffs(sent: ProbeRun) -> pd.DataFrame:
    """Every path at which a probe's request or answer differs on the two sides of a gateway. Empty for live probes."""
    lines = [
        line for route in list(sent.manifest.routes)[1:] for line in _lines(route, probed_differences(sent, route))
    ]
    return pd.DataFrame(lines, columns=_DIFF_COLUMNS, dtype=object).astype(
        {"count": int, "of": int, "translated": bool}
    )


@hides_errors
def follow_sample(sent: ProbeRun) -> Followed:
    """Check each of the sample's requests as it arrived, and price what the provider counted as a replay would."""
    if (run := sent.stages.get(SAMPLE)) is None:
        return Followed(_typed([], _ARRIVAL_COLUMNS), pd.DataFrame(columns=_DIFF_COLUMNS), _typed([], _COST_COLUMNS))
    arrivals: list[tuple[Any, ...]] = []
    billed = {call.key: call for call in run.calls if call.error or call.route == run.baseline}

    def steps(route: str, extras: Extras) -> Iterator[tuple[Step, list[Difference]]]:
        """One pass over the recording, which is too large to hold."""
        calls = by_stamp([call for call in run.calls if call.route == route and not call.error])
        for record in records(sent.manifest.evidence(sent.path)):
            if call := calls.get(record.stamp):
                upstream = record.read()
                billed[call.key] = as_billed(call, upstream)
                if not call.repeat:
                    step = Step(run, call, extras.asked(run, call, upstream), upstream, private=True)
                    differences = _differences(step)
                    harmed = {one.capability for one in differences if one.capability and one.severity != "info"}
                    for name in sorted(harmed | used_capabilities(step.sent, step.explained[1])):
                        arrivals.append((route, name, call.row.id, call.row.workload, call.stream, name in harmed))
                    yield step, differences

    lines = [
        line
        for route in run.compared
        for line in _lines(route, steps(route, sent.manifest.extras.get(route, Extras())))
    ]
    diffs = pd.DataFrame(lines, columns=_DIFF_COLUMNS, dtype=object).astype(
        {"count": int, "of": int, "translated": bool}
    )
    # The provider bills a stream like any other call, and one group of them may hold all the writes.
    calls = [replace(billed[call.key], stream=False) for call in run.calls if call.key in billed]
    costs, studied = _priced(replace(run, calls=calls), sent.config.traffic or Traffic())
    return Followed(_typed(arrivals, _ARRIVAL_COLUMNS), diffs, costs, studied)


@hides_errors
def sample_uses(sent: ProbeRun) -> pd.DataFrame:
    """What each row of the sample uses, in the columns of `arrivals`. Live probes send no row, so none is `lost`."""
    lines = []
    for row in sent.sample.rows if sent.sample else ():
        asked, stream = Extras().read(row.api, row.request, row.headers), is_streamed(row.request)
        names = used_capabilities(asked, circumstances(stream, asked, asked, []))
        lines += [
            (route, name, row.id, row.workload, stream, False) for route in sent.manifest.routes for name in names
        ]
    return _typed(lines, _ARRIVAL_COLUMNS)


def _typed(lines: list[tuple[Any, ...]], columns: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(lines, columns=list(columns)).astype(columns)


def _priced(run: Run, traffic: Traffic) -> tuple[pd.DataFrame, Study]:
    production = read_production(traffic, Path(run.plan.sample_path) if run.plan.sample_path else None)
    model = cost_model(fit_behaviours(run, pairs_frame(calls_frame(run), run.baseline), traffic), production)
    costs = monthly_costs(model)
    return costs, study(model, costs)


def _lines(route: str, steps: Iterable[tuple[Step, list[Difference]]]) -> list[dict[str, Any]]:
    """One line for what happened to a field, with the path and the values of its first case. The worst come first."""
    firsts: dict[tuple[Any, ...], tuple[Difference, dict[str, str]]] = {}
    total = 0
    for step, differences in steps:
        total += 1
        for one in differences:
            firsts.setdefault(one.cause, (one, {}))[1][step.call.row.id] = (
                step.call.row.workload if step.private else ""
            )
    lines = [
        asdict(one)
        | {"route": route, "count": len(rows), "of": total, "rows": tuple(rows), "examples": tuple(rows)[:MAX_EXAMPLES]}
        | {"workloads": tuple(sorted(set(rows.values()) - {""}))}
        for one, rows in firsts.values()
    ]
    return sorted(lines, key=lambda line: ((*SEVERITIES, None).index(line["severity"]), line["side"], -line["count"]))
