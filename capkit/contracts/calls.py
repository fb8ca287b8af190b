"""The calls of a workflow, read alike from a log and from one route of a run folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from capkit.apis.answers import read_answer
from capkit.apis.gateways import fell_back, gateway_retries, is_stored_answer, served_model
from capkit.apis.models import known_model
from capkit.apis.requests import Body, model_of
from capkit.apis.usage import Usage
from capkit.apis.values import as_dict
from capkit.contracts.record import first_value
from capkit.errors import CapkitError, suggest
from capkit.logs import read_logs
from capkit.runs import Run, load_run, recorded_run
from capkit.runs.folder import holds_run
from capkit.sample import read_sample

# A workload that a log does not name is called after its model and its prompt. A step must outlive a change of model.
_MODEL_IN_NAME = re.compile(r".+(?=-[0-9a-f]{6}$)")


class WorkflowCall(NamedTuple):
    """One call, as far as a contract cares."""

    step: str
    workload: str
    api: str
    request: Body | None  # None where it was not recorded whole
    usage: Usage
    requested_model: str | None  # as recorded, and so not yet shareable
    resolved_model: str | None
    failed: bool
    retries: int
    fallback: bool
    simulated: bool
    weight: float


class Calls(NamedTuple):
    """A stream of calls, and the run and route that they came from unless that was a log."""

    stream: Iterator[WorkflowCall]
    run: Run | None = None
    route: str | None = None


def read_calls(path: Path, route: str | None, *, compared: bool) -> Calls:
    """Open a log or a run. Of two routes, the second is the one `compared` and the first the one to compare with."""
    first = first_value(path)
    if holds_run(path):
        run = load_run(path)
    elif len(as_dict(as_dict(first).get("responses"))) > 1:
        run = recorded_run(read_sample(path).rows)
    elif route:
        raise CapkitError(f"{path} is a log, which has no routes to choose from. Leave the route out.")
    else:
        return Calls(_logged(path) if first is not None or path.is_dir() else iter(()))
    names = list(run.routes)
    if route is None and compared and len(names) > 2:
        raise CapkitError(f"{path} has {len(names)} routes. Name one with --route: {', '.join(names)}.")
    route = route or names[-1 if compared else 0]
    if route not in names:
        raise CapkitError(f"{path} has no route `{route}`. {suggest(route, names)}")
    return Calls(_replayed(run, route), run, route)


def _logged(path: Path) -> Iterator[WorkflowCall]:
    for call in read_logs([path]):
        if call.response_cached:  # No model was called, and its counts are another call's.
            continue
        answered = _answered_by(call.response)
        # With no request in the log, its `model` may be whatever the gateway answered.
        asked = call.model if call.request or call.model != answered else known_model(answered or "")
        yield WorkflowCall(
            step=call.step or _MODEL_IN_NAME.sub("prompt", call.workload),
            workload=call.workload,
            api=call.api or "",
            request=None if call.problem else call.request,
            usage=call.usage,
            requested_model=asked,
            resolved_model=answered,
            failed=call.failed,
            retries=call.retries,
            fallback=call.fallback,
            simulated=call.simulated,
            weight=call.weight,
        )


def _replayed(run: Run, route: str) -> Iterator[WorkflowCall]:
    for call in run.calls:
        # The replay's own repeats would always hit, and the workflow never makes them.
        if call.route != route or call.repeat or is_stored_answer(call.headers):
            continue
        own_body = call.row.requests.get(route)
        yield WorkflowCall(
            step=_MODEL_IN_NAME.sub("prompt", call.row.workload),
            workload=call.row.workload,
            # The row's request rather than the one sent: capkit's translation is no change of the application's.
            api=call.api if own_body else call.row.api,
            request=own_body or call.row.request,
            usage=call.usage,
            requested_model=call.model,
            resolved_model=served_model(call.headers) or _answered_by(call.body),
            failed=call.error is not None,
            retries=call.attempts - 1 + gateway_retries(call.headers),
            fallback=fell_back(call.headers),
            simulated=run.routes[route].simulated,
            weight=call.row.weight,
        )


def _answered_by(response: Body | None) -> str | None:
    return model_of(response) or read_answer(response).model if response else None
