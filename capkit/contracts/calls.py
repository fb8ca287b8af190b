"""The calls of a workflow, read alike from a log and from one route of a run folder."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from capkit.apis.models import known_model
from capkit.apis.values import as_dict
from capkit.calls import Call
from capkit.contracts.record import first_value
from capkit.errors import CapkitError, suggest
from capkit.logs import read_logs
from capkit.runs import Run, load_run, recorded_run
from capkit.runs.folder import holds_run
from capkit.sample import read_sample

# A workload that a log does not name is called after its model and its prompt. A step must outlive a change of model.
_MODEL_IN_NAME = re.compile(r".+(?=-[0-9a-f]{6}$)")


class Calls(NamedTuple):
    """A stream of calls, and the run and route that they came from unless that was a log."""

    stream: Iterator[Call]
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


def _logged(path: Path) -> Iterator[Call]:
    for call in read_logs([path]):
        # With no request in the log, its `model` may be whatever the gateway answered.
        if not call.request and call.model == call.answered_by:
            call = replace(call, model=known_model(call.model or ""))
        if not call.response_cached:  # No model was called, and its counts are another call's.
            yield call


def _replayed(run: Run, route: str) -> Iterator[Call]:
    for call in run.calls:
        # The replay's own repeats would always hit, and the workflow never makes them.
        if call.route == route and not (call.repeat or call.response_cached):
            # The row's request rather than the one sent: capkit's translation is no change of the application's.
            api = call.api if route in call.row.requests else call.row.api
            yield replace(call, api=api, simulated=run.routes[route].simulated)


def step_of(call: Call) -> str:
    """The step of the workflow that a call belongs to."""
    return call.step or _MODEL_IN_NAME.sub("prompt", call.row.workload)
