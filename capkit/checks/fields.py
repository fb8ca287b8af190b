"""Findings that follow from lines of the path report alone."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from capkit.apis.correspondences import USAGE_ROLES
from capkit.checks.evidence import Compared
from capkit.checks.turns import OWN_API
from capkit.diff.matching import SIGNATURE_ROLES
from capkit.findings import Finding, Severity

# What it breaks, and how bad that is in the same API and in another, which may have no place for it.
_TOPICS: dict[str, tuple[str, Severity, Severity]] = {
    "citation": ("Citations are dropped, so claims cannot be traced to their sources.", "loss", "loss"),
    "citation_source": ("Citations lose their sources, so claims cannot be traced.", "loss", "loss"),
    "citation_span": ("Citations lose the text that they refer to.", "loss", "review"),
    "tool_call": ("Tool calls that the model makes directly do not come back.", "loss", "loss"),
    "tool_field": ("Tool calls lose their id, name or arguments, so the client cannot run them.", "loss", "loss"),
    "server_tool": ("Calls and results of tools that the provider runs are dropped.", "loss", "review"),
    "reasoning": ("The model's reasoning text does not come back.", "loss", "review"),
    "text": ("Answer text that comes back directly is missing.", "loss", "loss"),
    "fewer": ("Fewer blocks or values come back than directly; they may have been merged.", "review", "review"),
    "stop_reason": ("The stop reason is missing, so a cut-off answer looks like a whole one.", "loss", "loss"),
    "stop_sequence": ("The answer does not say which stop sequence ended it.", "loss", "info"),
    "framing": ("Labels that a client uses to read the answer are missing.", "review", "info"),
    "usage": ("Usage counters are missing. The cache and cost findings say what that hides.", "info", "info"),
    "detail": ("Details about the call are missing. Only code that reads them is affected.", "info", "info"),
    "unknown": ("A field is dropped. Any code that reads it breaks on this route.", "loss", "review"),
}
_DETAILS = ("detail", "echo", "time", "id", "model", "service_tier", "native_stop_reason", "citation_title")
_CHANGES = {
    "reordered": ("blocks_rearranged", "Blocks come back in another order, which can break signed reasoning."),
    "merged": ("blocks_rearranged", "Separate text blocks are joined, so what belonged to each is no longer clear."),
    "exposed": ("blocks_rearranged", "Tools that the provider has already run come back as calls for the client."),
    "rewritten": ("tool_id_rewritten", "Tool-call ids are not the provider's. They must map back on the next turn."),
}
_MAX_UNKNOWN = 20  # findings; the path report has every line


def field_findings(compared: Compared) -> Iterator[Finding]:
    """Report lost fields by what they are for, and changes of type, order, id and value."""
    topics: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for line in compared.lines:
        if line.verdict == "lost" and (topic := _topic(line)):
            together = (line.path.rpartition("[")[0], line.count) if topic == "unknown" else ()
            topics[topic, *together].append(line)
        elif line.verdict == "changed" and (finding := _change(compared, line)):
            yield finding
    unknown = [key for key in topics if key[0] == "unknown"]
    for key, lines in topics.items():
        if key in unknown[_MAX_UNKNOWN:]:
            continue
        message, *severities = _TOPICS[key[0]]
        line = max(lines, key=lambda line: (line.sure, line.same_api, line.count, line.role != "framing"))
        severity: Any = severities[not line.same_api]
        if severity == "loss" and not line.sure:
            severity, message = "review", f"{message} There are too few calls to rule out chance."
        if key[0] == "unknown":
            names = ", ".join(dict.fromkeys(f"`{_last_key(line.path)}`" for line in lines[:5]))
            message = f"{message} Missing: {names}{' and more' if len(lines) > 5 else ''}."
        yield compared.from_line("field_lost", severity, message, line, None if severity == "info" else OWN_API)


def _last_key(path: str) -> str:
    """Return the last key of a path."""
    return path.rpartition("['")[2].partition("'")[0]


def _topic(line: Any) -> str | None:
    """Say what a lost line is about; None where another check reports it."""
    if line.role in SIGNATURE_ROLES or (line.role == "stop_reason" and line.note == "collapsed"):
        return None
    if line.part and line.note == "absent":
        return str(line.part)
    if line.role in USAGE_ROLES:
        return "usage"
    if line.role in _DETAILS or line.note == "collapsed":
        return "detail"
    if line.part and line.note == "fewer" and (line.change == "iterable_item_removed" or line.role != line.part):
        return "tool_call" if line.role in ("tool_id", "tool_name") else "fewer"
    if line.role.startswith("tool_"):
        return "tool_field"
    return str(line.role) if line.role in _TOPICS else "server_tool" if line.part == "server_tool" else "unknown"


def _change(compared: Compared, line: Any) -> Finding | None:
    """Make the finding for a changed line, if it calls for one."""
    if line.note == "retyped":
        proven = line.sure and line.same_api and line.role not in _DETAILS
        message = f"`{_last_key(line.path)}` holds another type ({line.values}), so code that reads it can crash."
        return compared.from_line("type_changed", "loss" if proven else "review", message, line, OWN_API)
    if line.note in _CHANGES:
        code, message = _CHANGES[line.note]
        matters = line.note in ("reordered", "exposed") or (line.note == "merged" and line.same_api)
        return compared.from_line(code, "review" if matters else "info", message, line, OWN_API if matters else None)
    # Input and cache counts are priced by the cost study, and two APIs count output differently.
    counted = line.role in USAGE_ROLES and (line.role not in ("output_tokens", "reasoning_tokens") or not line.same_api)
    if line.sure and line.values and not counted and line.role not in (*_DETAILS, "framing"):
        message = f"`{_last_key(line.path)}` differs more steadily than chance explains ({line.values})."
        remedy = "Run probe.ipynb to see whether the gateway changes the request's settings."
        return compared.from_line("value_changed", "review", message, line, remedy)
    return None
