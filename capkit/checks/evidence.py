"""What every check reads, and the two ways in which it makes a finding."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pandas as pd

from capkit.apis.answers import Answer, read_answer
from capkit.diff.report import first_pairs
from capkit.findings import MAX_EXAMPLES, Finding, Severity
from capkit.runs import Call, Run


class Pair(msgspec.Struct, frozen=True, gc=False):
    """One row's calls on the baseline and on a route, and what each answered."""

    base: Call
    call: Call
    before: Answer
    after: Answer


class Compared(msgspec.Struct, frozen=True):
    """A route's streamed or unstreamed pairs, and their lines of the path report as named tuples."""

    run: Run
    route: str
    stream: bool
    pairs: list[Pair]
    lines: list[Any]

    def from_pairs(
        self, code: str, severity: Severity, message: str, pairs: Sequence[Pair], of: int, **more: Any
    ) -> Finding:
        """Make a finding that some pairs show."""
        return from_calls(code, severity, message, [pair.call for pair in pairs], of, stream=self.stream, **more)

    def from_line(self, code: str, severity: Severity, message: str, line: Any, remedy: str | None = None) -> Finding:
        """Make a finding that a line of the report shows."""
        where = {"examples": line.examples, "workloads": line.workloads, "stream": self.stream}
        return Finding(code, self.route, severity, message, line.count, line.of, line.path, remedy=remedy, **where)


def compare(run: Run, route: str, diffs: pd.DataFrame) -> Iterator[Compared]:
    """Gather a route's evidence, for unstreamed calls and then for streamed ones."""
    lines: list[Any] = list(diffs[diffs["route"] == route].itertuples())
    for stream, calls in first_pairs(run, route).items():
        pairs = [Pair(base, call, read_answer(base.body), read_answer(call.body)) for base, call in calls]
        yield Compared(run, route, stream, pairs, [line for line in lines if line.stream == stream])


def from_calls(code: str, severity: Severity, message: str, calls: Sequence[Call], of: int, **more: Any) -> Finding:
    """Make a finding that some calls of one route show."""
    examples = tuple(dict.fromkeys(call.row.id for call in calls))[:MAX_EXAMPLES]
    workloads = tuple(sorted({call.row.workload for call in calls}))
    return Finding(
        code, calls[0].route, severity, message, len(calls), of, examples=examples, workloads=workloads, **more
    )


def loss_if(proven: bool) -> Severity:
    """Call it a loss only when chance is ruled out."""
    return "loss" if proven else "review"
