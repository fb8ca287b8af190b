"""A verdict on one group of calls, and how verdicts on several groups become one finding."""

from collections.abc import Callable, Iterable
from statistics import fmean
from typing import NamedTuple

from capkit.cache.calls import Seen, first_pass
from capkit.findings import MAX_EXAMPLES, SEVERITIES, Finding, Severity
from capkit.groups import grouped


class Verdict(NamedTuple):
    """Something wrong with some calls of one route and model. `message` may use {count} and {of}."""

    code: str
    severity: Severity
    message: str
    remedy: str
    calls: list[Seen]  # those that show it
    detail: str = ""  # further sentences, true of this group alone
    path: str | None = None
    mix_up: tuple[str, str] | None = None  # a rate, and the one that the route charges in its place


def to_findings(
    verdicts: Iterable[Verdict], everything: list[Seen], price: Callable[[Verdict], float | None], several_models: bool
) -> list[Finding]:
    """One finding for each kind of verdict on `everything`, the calls of one route and model."""
    merged = grouped(verdicts, lambda verdict: (verdict.code, verdict.message, verdict.path, verdict.severity))
    findings = []
    for alike in sorted(merged.values(), key=lambda alike: SEVERITIES.index(alike[0].severity)):
        largest = max(alike, key=lambda verdict: len(verdict.calls))
        whole = largest._replace(calls=[call for verdict in alike for call in verdict.calls])
        calls = first_pass(whole.calls)
        candidates = [call for call in everything if call.ask.size] if whole.code.startswith("cache") else everything
        modes = {call.stream for call in calls}
        workloads = sorted({call.workload for call in calls})
        # Streaming is named as the cause only where the same workloads also ran the other way.
        contrast = len(calls) > 2 and any(c.stream not in modes and c.workload in workloads for c in candidates)
        stream = next(iter(modes)) if contrast else None
        of = max(len(calls), sum(stream in (None, call.stream) for call in first_pass(candidates)))
        scope = [calls[0].model] if several_models else []
        if stream is not None:
            scope.append("streamed" if stream else "unstreamed")
        message = whole.message.format(count=f"{len(calls):,}", of=f"{of:,}")
        if whole.code == "cache_partial" and (short := [call for call in calls if call.lost_tokens]):
            read, due = fmean(call.read for call in short), fmean(call.due_tokens for call in short)
            message += f" On average they read {read:,.0f} tokens where {due:,.0f} were due."
        message += whole.detail
        findings.append(
            Finding(
                whole.code,
                calls[0].route,
                whole.severity,
                f"{', '.join(scope)}: {message}" if scope else message,
                count=len(calls),
                of=of,
                path=whole.path,
                monthly_usd=price(whole),
                remedy=whole.remedy,
                examples=tuple(dict.fromkeys(call.id for call in calls[:MAX_EXAMPLES])),
                workloads=tuple(workloads),
                stream=stream,
            )
        )
    return findings


def calls_with(code: str, verdicts: list[Verdict]) -> list[Seen]:
    """The calls that show a verdict of this kind."""
    return [call for verdict in verdicts if verdict.code == code for call in verdict.calls]
