"""One finding for each cause: a capability that is lost, a field that the sample meets, or the rest of one kind."""

import re
from collections.abc import Iterator
from typing import Any

import pandas as pd
from msgspec.structs import replace

from capkit.diff.rules import CATCH_ALL
from capkit.findings import MAX_EXAMPLES, SEVERITIES, Finding, finding_in
from capkit.groups import grouped
from capkit.probes.differences import READABLE
from capkit.probes.matrix import CAPABILITIES
from capkit.probes.trials import Trial
from capkit.text import listed

MAX_SENTENCES = 3  # of evidence in one cell or finding; differences.csv has every line
MAX_FIELDS = 12  # that one finding names
MAX_OWN_FINDINGS = 10  # for single fields of the sample's rows, on one route

_CONTENT = ("messages", "input", "system", "tools", "content", "output", "choices", "usage")
_OTHERS = {
    ("request", "lost"): "Never reached the provider",
    ("request", "changed"): "Arrived changed",
    ("request", "moved"): "Arrived in another place",
    ("request", "added"): "Added to requests",
    ("request", "refused"): "Refused",
    ("response", "lost"): "Never came back",
    ("response", "changed"): "Came back changed",
    ("response", "moved"): "Came back in another place",
    ("response", "added"): "Added to answers",
    ("response", "refused"): "Answers on which the gateway fails",
}


def in_sentences(messages: list[str]) -> str:
    """The first few of some differences' messages. Those that differ only in their field are said as one."""
    distinct = list(dict.fromkeys(messages))
    parts = [re.split(r"(`[^`]*`)", message, maxsplit=1) for message in distinct[:MAX_SENTENCES]]
    alike = grouped(parts, lambda own: (own[0], "".join(own[2:])))
    sentences = [f"{start}{listed([''.join(own[1:2]) for own in same])}{end}" for (start, end), same in alike.items()]
    more = [f"`differences.csv` has {len(distinct) - MAX_SENTENCES} more."] * (len(distinct) > MAX_SENTENCES)
    return " ".join(sentences + more)


def probe_findings(
    matrix: pd.DataFrame, diffs: pd.DataFrame, sample_diffs: pd.DataFrame, used: pd.DataFrame
) -> list[Finding]:
    """Each names the probes that show it, and the workloads that would meet it, given what the sample's rows use."""
    probed, own = ([line for line in frame.itertuples() if line.severity] for frame in (diffs, sample_diffs))
    findings = _matrix_findings(matrix)
    uses = dict(iter(used.groupby(["route", "capability"], sort=False)))
    for (route, name), finding in findings.items():
        # A request that arrived intact has shown that it does not meet the loss. An answer cannot show that.
        if any((line.route, line.capability, line.side) == (route, name, "request") for line in probed):
            continue
        # Every row needs an answer that can be read, but meets only the kinds of answer that it can bring about.
        needs = {Trial.of_id(row).capability for row in finding.rows} - {name} if name == READABLE else {name}
        users = used[(used["route"] == route) & used["capability"].isin(needs)]
        users = users if finding.stream is None else users[users["stream"] == finding.stream]
        findings[route, name] = replace(finding, workloads=tuple(sorted(set(users["workload"]))))
    named = (line for line in own if line.capability not in CATCH_ALL.values() and line.severity != "info")
    for key, lines in grouped(named, lambda line: (line.route, line.capability)).items():
        findings[key] = _with_sample(findings.get(key), lines, len(uses[key]))
    others = ([line for line in lines if line.capability in CATCH_ALL.values()] for lines in (probed, own))
    return [*findings.values(), *_field_findings(*others)]


def _matrix_findings(matrix: pd.DataFrame) -> dict[Any, Finding]:
    """One finding for each route and capability that it loses, whatever the models and ways of sending."""
    measured: list[Any] = list(matrix.dropna(subset="stream").itertuples())
    # Missing counters blind every cache probe, and are one finding.
    alike = grouped(
        measured, lambda cell: (cell.route, "cache_usage" if cell.code == "cache_unreported" else cell.capability)
    )
    findings = {}
    for (route, name), cells in alike.items():
        if name in CATCH_ALL.values() or not (flagged := [cell for cell in cells if cell.severity]):
            continue
        worst = min(flagged, key=lambda cell: cell.severity != "loss")
        one_way = {cell.stream for cell in flagged} != {cell.stream for cell in cells}
        message = _message(name, worst.evidence, worst.severity == "loss" and worst.level != "rejected")
        rows = [row for cell in flagged for row in cell.rows]
        more = {"count": len(flagged), "of": len(cells), "stream": worst.stream if one_way else None}
        finding = finding_in(worst.code, route, worst.severity, message, rows, **more)
        findings[route, name] = replace(finding, probes=finding.examples)
    return findings


def _message(name: str, evidence: str, is_loss: bool) -> str:
    return f"{CAPABILITIES[name].title} (`{name}`): {evidence} {CAPABILITIES[name].stake * is_loss}".strip()


def _with_sample(probed: Finding | None, lines: list[Any], asked: int) -> Finding:
    """Say how many of the user's rows a loss touches, or report what only those rows show."""
    worst, rows = lines[0], tuple(dict.fromkeys(row for line in lines for row in line.rows))
    if probed is None or SEVERITIES.index(probed.severity) > SEVERITIES.index(worst.severity):
        message = _message(worst.capability, in_sentences([line.message for line in lines]), worst.severity == "loss")
        code = worst.code or CAPABILITIES[worst.capability].code
        probed = finding_in(code, worst.route, worst.severity, message, rows, probes=probed.probes if probed else ())
    return replace(
        probed,
        message=f"{probed.message} It happened to {len(rows):,} of the {asked:,} sample rows that use it.",
        count=len(rows),
        of=asked,
        examples=rows[:MAX_EXAMPLES],
        workloads=tuple(sorted({name for line in lines for name in line.workloads})),
        rows=rows,
    )


def _field_findings(probed: list[Any], own: list[Any]) -> Iterator[Finding]:
    """The fields that no capability names. One that the sample meets has its own finding, and the others share."""
    shown_by = grouped(probed, lambda line: (line.route, line.side, line.verdict, line.field))
    left: list[Any] = []
    for lines in grouped(own, lambda line: line.route).values():
        for at, line in enumerate(lines):
            probes = [
                row
                for one in shown_by.pop((line.route, line.side, line.verdict, line.field), ())
                for row in one.examples
            ]
            if at < MAX_OWN_FINDINGS and line.severity != "info":
                yield _of_fields(
                    [line], f"{line.message} It happened to {line.count:,} of {line.of:,} sample rows.", probes
                )
            else:
                left.append(line)
    left += [line for lines in shown_by.values() for line in lines]

    def kind(line: Any) -> tuple[Any, ...]:
        return line.route, line.side, line.severity, bool(line.workloads), line.severity != "info" and line.verdict

    for (_, side, severity, in_sample, _), lines in grouped(left, kind).items():
        message = in_sentences([line.message for line in lines])
        if len(lines) > MAX_SENTENCES or severity == "info":
            fields = sorted({line.field for line in lines}, key=lambda field: (field.count("."), field))
            names = [f"`{same[0] if len(same) == 1 else head + '.*'}`" for head, same in grouped(fields, _head).items()]
            more = f", and {len(names) - MAX_FIELDS} more" if len(names) > MAX_FIELDS else ""
            what = (
                _OTHERS[side, lines[0].verdict]
                if severity != "info"
                else f"Differs in {side}s, where one API has no place for what the other says"
            )
            message = f"{what}: {', '.join(names[:MAX_FIELDS])}{more}. See `differences.csv`."
        yield _of_fields(lines, message, [] if in_sample else [row for line in lines for row in line.examples[:1]])


def _head(field: str) -> str:
    """The setting that a field is part of, so that one which is gone whole is named once."""
    first = re.split(r"[.\[]", field)[0]
    return field if first in _CONTENT else first


def _of_fields(lines: list[Any], message: str, probes: list[str]) -> Finding:
    first, rows = lines[0], list(dict.fromkeys(row for line in lines for row in line.rows))
    workloads = tuple(sorted({name for line in lines for name in line.workloads}))
    more = {"count": len(rows), "of": first.of, "path": first.path, "workloads": workloads}
    code = first.code if first.severity != "info" else "field_lost"
    return finding_in(
        code, first.route, first.severity, message, rows, probes=tuple(dict.fromkeys(probes))[:MAX_EXAMPLES], **more
    )
