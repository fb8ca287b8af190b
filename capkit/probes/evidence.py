"""Gather the steps of each trial from a probe run's stages."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from capkit.calls import CallKey
from capkit.probes.records import Extras, Seen, Upstream
from capkit.probes.rows import SeenBy, Trial
from capkit.probes.upstream import Record, by_stamp, records
from capkit.runs import Run


def gather(runs: Iterable[Run], extras: dict[str, Extras], upstreams: dict[CallKey, Upstream]) -> SeenBy:
    """The steps that were made, in order."""
    seen: SeenBy = defaultdict(list)
    for run in runs:
        for call in run.calls:
            sent = extras.get(call.route, Extras()).read(call.api, run.sent(call), call.row.headers)
            step = Seen(call, sent, upstreams.get(call.key))
            seen[Trial.of(call.row), call.route].append(step)
    return dict(seen)


def match_upstream(runs: list[Run], folder: Path, nonce: str) -> dict[CallKey, Upstream]:
    """The provider's side of each call: found by the answer's stamp, or for a failure by the prompt's tag."""
    calls = [call for run in runs for call in run.calls]
    stamped = by_stamp(calls)
    found: dict[CallKey, Upstream] = {}
    unclaimed: list[Record] = []
    for record in takewhile(lambda record: not record.of_sample, records(folder)):
        if call := stamped.get(record.stamp):
            found[call.key] = record.read()
        else:
            unclaimed.append(record)
    for call in calls:
        if call.key not in found:
            tag = Trial.of(call.row).tag(nonce, call.route).encode()
            if last := next((record for record in reversed(unclaimed) if tag in bytes(record.request)), None):
                found[call.key] = last.read()
    return found
