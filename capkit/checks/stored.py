"""Was each answer written anew, or did a response cache hand back an earlier one?"""

import msgspec

from capkit.apis.answers import Answer, answer_id, read_answer
from capkit.apis.http import is_stored_answer
from capkit.checks.evidence import from_calls
from capkit.diff.chance import BEYOND_DOUBT, chance, is_sure
from capkit.findings import Finding, Severity
from capkit.groups import grouped
from capkit.runs import Call, Run

_LONG_ANSWER_CHARS = 80  # shorter answers repeat by themselves
_LONG_ID_CHARS = 16  # shorter tool-call ids may be counters
_INSTANT = 0.2  # of the first call's time


class Repeats(msgspec.Struct):
    """One route's repeated rows: all of them, and those whose repeat said the same as the first call."""

    tried: set[str] = set()
    same: list[Call] = []
    varied: set[str] = set()
    long: set[str] = set()
    instant: set[str] = set()
    same_tool_ids: set[str] = set()

    def calls(self, rows: set[str]) -> list[Call]:
        """Return the repeats of these rows that said the same."""
        return [call for call in self.same if call.row.id in rows]


def response_cache_findings(run: Run) -> list[Finding]:
    """Report each route, the baseline included, that hands back a stored answer in place of a new one."""
    calls = {route: [call for call in run.calls if call.route == route and not call.error] for route in run.routes}
    base, base_copies = _repeats(run, run.baseline), _copies(calls[run.baseline])
    # A mock server's fixed id shows up in other rows' answers too, and then ids prove nothing.
    fixed_ids = any(not call.repeat for call in base_copies)
    findings = []
    for route in run.routes:
        is_base = route == run.baseline
        own = base if is_base else _repeats(run, route)
        proven = [call for call in calls[route] if call.headers and is_stored_answer(call.headers)]
        proven += [] if fixed_ids else base_copies if is_base else _copies(calls[route])
        if finding := _judge(own, base, proven, calls[route]):
            findings.append(finding)
    return findings


def _judge(own: Repeats, base: Repeats, proven: list[Call], calls: list[Call]) -> Finding | None:
    """Weigh headers and repeated ids, then answers that repeat on this route although they vary directly."""
    repeating = {call.row.id for call in base.same}
    varying = (base.tried & own.tried) - repeating
    proven = proven + own.calls(own.same_tool_ids & base.tried - base.same_tool_ids)
    alone = own.long & varying
    against = len(base.long & own.tried - own.long)
    steady = is_sure(len(alone), against, len(alone) + against)
    instant = is_sure(len(own.instant - base.instant), len(base.instant - own.instant), len(own.tried))
    if proven or (steady and instant):
        shown = list({call.key: call for call in (*proven, *own.calls(alone))}.values())
        return _stored("loss", "The route hands back stored answers", shown, calls)
    if steady or (len(alone) > 2 and not against):
        return _stored("review", "Long answers repeat word for word on this route alone", own.calls(alone), calls)
    if instant:
        return _stored("review", "Repeated requests get the same answer at once", own.calls(own.instant), calls)
    # Short answers repeat by themselves, but not on one route alone, row after row.
    fixed = base.varied & own.tried - own.varied
    if chance(len(fixed), len(own.varied & base.tried - base.varied)) < BEYOND_DOUBT:
        return _stored("review", "Answers that vary directly never do on this route", own.calls(fixed), calls)
    return None


def _stored(severity: Severity, evidence: str, shown: list[Call], calls: list[Call]) -> Finding:
    """Make the finding, counted against the calls that had been made before."""
    message = f"{evidence}. Stored answers are not fresh samples, and they flatter its latency, cost and steadiness."
    of = len({call.key for call in calls if call.repeat} | {call.key for call in shown})
    return from_calls(
        "response_cached", severity, message, shown, of, remedy="Turn the response cache off for the test."
    )


def _repeats(run: Run, route: str) -> Repeats:
    """Compare each repeat with the row's first call."""
    found = Repeats()
    for first, second in run.repeats(route):
        row, one, other = first.row.id, read_answer(first.body), read_answer(second.body)
        found.tried.add(row)
        if one.text != other.text:
            found.varied.add(row)
        if _content(one) != _content(other):
            continue
        found.same.append(second)
        if len(one.text) >= _LONG_ANSWER_CHARS:
            found.long.add(row)
        if first.total_s and second.total_s is not None and second.total_s < _INSTANT * first.total_s:
            found.instant.add(row)
        if one.tool_calls == other.tool_calls and any(len(call.id or "") >= _LONG_ID_CHARS for call in one.tool_calls):
            found.same_tool_ids.add(row)
    return found


def _content(answer: Answer) -> tuple[str, list[tuple[str | None, object]]]:
    """Return what an answer says, without its ids."""
    return answer.text, [(call.name, call.arguments) for call in answer.tool_calls]


def _copies(calls: list[Call]) -> list[Call]:
    """Return the calls whose answer has the id and content of an earlier one. An id that is fixed shows nothing."""
    by_id = grouped(calls, lambda call: answer_id(call.body))
    copies = []
    for identifier, same in by_id.items():
        if identifier and len(same) > 1:
            contents = [_content(read_answer(call.body)) for call in same]
            copies += same[1:] if contents.count(contents[0]) == len(same) else []
    return copies
