"""What a matrix is made of: capabilities, levels and cells. And how two stored ones differ, as after an upgrade."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from capkit.errors import CapkitError
from capkit.files import StrPath, check_format, read_json
from capkit.findings import Finding, Severity

Level = Literal["rejected", "accepted", "round_tripped", "honoured", "equivalent", "not_verified"]
# From worst to best. `not_verified` has no place among them.
LEVELS: tuple[Level, ...] = ("rejected", "accepted", "round_tripped", "honoured", "equivalent")
WORKING: tuple[Level, ...] = ("honoured", "equivalent")
STATES = ("lost", "to review", "not verified", "working")  # of a cell, from worst to best
KINDS = ("regressed", "unconfirmed", "improved", "new", "gone")


class Capability(NamedTuple):
    """One thing that a route may keep or lose."""

    group: str
    title: str
    code: str
    stake: str  # what follows from losing it


_PAID_AGAIN = "That part of the prompt is paid for in full on every call."
_NO_EFFECT = "The setting has no effect."
_UNREAD = "The model answers without it."
_UNFINISHED = "The application takes an unfinished answer for a finished one."
_MISCOUNTED = "Budgets and chargebacks built on these counts are wrong."
_OTHER_LEVEL = "The model reasons at another level, with other cost and quality."
_BACK_OFF = "Clients cannot back off as the provider asks."
CACHING, ACCOUNTING = "Prompt cache", "Accounting"
_GROUPS = {
    CACHING: {
        "cache_system": ("Cache marker on the system prompt", "cache_not_delivered", _PAID_AGAIN),
        "cache_tools": ("Cache marker on a tool", "cache_not_delivered", _PAID_AGAIN),
        "cache_messages": ("Cache marker on a message", "cache_not_delivered", _PAID_AGAIN),
        "cache_tool_result": ("Cache marker on a tool result", "cache_not_delivered", _PAID_AGAIN),
        "cache_top_level": ("Cache marker on the whole request", "cache_not_delivered", _PAID_AGAIN),
        "cache_breakpoint": ("Breakpoint before changing text", "cache_partial", _PAID_AGAIN),
        "cache_conversation": ("Growing conversation", "cache_partial", "Earlier turns are paid for again."),
        "cache_ttl_1h": ("One-hour lifetime", "cache_ttl_downgraded", "Entries expire after five idle minutes."),
        "cache_affinity": ("Repeats find their entry", "cache_partial", "The same prefix is written many times."),
        "cache_key": ("Cache key", "field_lost", "Repeats may reach machines that lack the entry."),
        "later_system": ("Later system message", "system_hoisted", "Each new one rewrites the cached history."),
        "stable_prefix": ("Unchanged prefix", "cache_never_read", _PAID_AGAIN),
        "stable_tools": ("Steady tool order", "cache_partial", "Each new order misses the whole cache."),
    },
    ACCOUNTING: {
        "cache_usage": ("Cache counters", "cache_unreported", "Nobody can tell whether caching works."),
        "usage_totals": ("Token totals", "usage_inconsistent", _MISCOUNTED),
        "stream_usage": ("Usage in streams", "usage_inconsistent", _MISCOUNTED),
        "reported_cost": ("Reported cost", "cost_mispriced", "Budgets and chargebacks built on it are wrong."),
        "no_added_prompt": (
            "No added prompt",
            "prompt_inflated",
            "It is paid for on every call, and may steer answers.",
        ),
    },
    "Reasoning": {
        "reasoning_signature": ("Signed second turn", "signature_lost", "The model loses its earlier reasoning."),
        "reasoning_order": ("Interleaved reasoning", "reasoning_reordered", "Some models refuse an edited turn."),
        "reasoning_budget": ("Reasoning budget", "field_lost", _OTHER_LEVEL),
        "reasoning_effort": ("Reasoning effort", "field_lost", _OTHER_LEVEL),
    },
    "Tools and output": {
        "strict_tools": ("Strict tools", "field_lost", "Arguments are no longer guaranteed valid."),
        "tool_schema": ("Tool schema", "schema_altered", "The model sees another schema."),
        "tool_choice": ("Forced tool", "field_lost", _NO_EFFECT),
        "tool_errors": ("Failed tool result", "field_lost", "The model takes a failure for a result."),
        "parallel_tools": ("Tool calls, also in parallel", "tool_calls_merged", "The application cannot run them."),
        "parallel_limit": ("One call at a time", "field_lost", _NO_EFFECT),
        "structured_output": ("Structured output", "field_lost", "Answers are no longer guaranteed to parse."),
    },
    "Content and settings": {
        "whole_prompt": ("Every message and tool", "content_dropped", _UNREAD),
        "documents": ("Documents", "content_dropped", _UNREAD),
        "images": ("Images", "content_dropped", _UNREAD),
        "citations": ("Citations", "field_lost", "Claims cannot be traced to their sources."),
        "stop_sequences": ("Stop sequences", "field_lost", _NO_EFFECT),
        "no_output_cap": ("No added output cap", "output_capped", "Long answers are cut short."),
        "temperature": ("Temperature", "field_lost", _NO_EFFECT),
        "user_id": ("End-user id", "field_lost", "The provider cannot attribute abuse to one user."),
        "beta_headers": ("Beta flags", "field_lost", "Features behind those flags stay off."),
        "unknown_request_field": ("New request field", "field_lost", "New features wait for a gateway release."),
    },
    "Endings and failures": {
        "truncation": ("Cut at the output limit", "stop_reason_collapsed", _UNFINISHED),
        "refusal": ("Refusal", "stop_reason_collapsed", _UNFINISHED),
        "pause": ("Paused turn", "stop_reason_collapsed", _UNFINISHED),
        "context_exceeded": ("Context window full", "stop_reason_collapsed", _UNFINISHED),
        "rate_limit": ("Rate limit (429)", "error_changed", _BACK_OFF),
        "overloaded": ("Overload (529)", "error_changed", _BACK_OFF),
        "stream_cut": ("Stream cut midway", "stream_truncated", _UNFINISHED),
        "stream_error": ("Error inside a stream", "stream_truncated", _UNFINISHED),
        "stream_pacing": ("Stream not held back", "stream_buffered", "Users wait for the whole answer."),
        "unknown_response_field": ("New response field", "field_lost", "New features wait for a gateway release."),
    },
    "Every other field": {
        "readable_answers": (
            "Answers that the SDK can read",
            "answer_unreadable",
            "The application does not get them.",
        ),
        "request_fields": ("Other fields of a request", "field_lost", ""),
        "answer_fields": ("Other fields of an answer", "field_lost", ""),
    },
    "Identity": {
        "same_model": ("The model asked for", "model_changed", "Cost and quality are another model's."),
        "fresh_answers": ("No stored answers", "response_cached", "Retries and evals are not fresh samples."),
    },
}
CAPABILITIES = {name: Capability(group, *row) for group, rows in _GROUPS.items() for name, row in rows.items()}


def capability_of(finding: Finding) -> str | None:
    """The capability that a probe's finding is about, which its message begins by naming."""
    named = re.match(r"[^`]*\(`(\w+)`\): ", finding.message)
    return named[1] if named and named[1] in CAPABILITIES else None


class Cell(Struct, frozen=True):
    """One measured entry of the matrix. Every field is safe to share."""

    route: str
    api: str
    model: str
    stream: bool | None  # None: not sent in either way
    capability: str
    level: Level
    evidence: str
    severity: Severity | None = None
    code: str | None = None

    @property
    def state(self) -> str:
        """Its level and severity in a word: one of STATES."""
        if self.severity:
            return "lost" if self.severity == "loss" else "to review"
        return "working" if self.level in WORKING else "not verified"


class Change(NamedTuple):
    """A cell that differs. `unconfirmed` worked before and could not be shown again, with nothing against it."""

    kind: str
    before: Cell | None
    after: Cell | None


class _Summary(msgspec.Struct, frozen=True):
    matrix: list[Cell]
    method: str


def compare_runs(before: StrPath, after: StrPath) -> list[Change]:
    """The cells that differ between two run folders or summary.json files, regressions first."""
    old, new = _read(before), _read(after)
    if old.method != new.method:
        raise CapkitError(
            f"{before} used the {old.method} probes and {after} the {new.method} ones. Compare like runs."
        )
    was, now = ({(c.route, c.model, c.stream, c.capability): c for c in one.matrix} for one in (old, new))
    # The baselines alone always match, and comparing only those would report that nothing regressed.
    if not {key for key in was.keys() & now.keys() if key[0] != old.matrix[0].route}:
        raise CapkitError(f"{before} and {after} share no gateway cell. Keep the route's name and model the same.")
    changes = [Change(kind, was.get(k), now.get(k)) for k in was | now if (kind := _kind(was.get(k), now.get(k)))]
    return sorted(changes, key=lambda change: KINDS.index(change.kind))


def _kind(before: Cell | None, after: Cell | None) -> str | None:
    if before is None or after is None:
        return "gone" if before else "new"
    harm, harm_before = ((None, "review", "loss").index(cell.severity) for cell in (after, before))
    if harm > harm_before:
        return "regressed"
    if before.level == after.level:
        return "improved" if harm < harm_before else None
    if after.level == "not_verified":
        return "unconfirmed"
    if before.level == "not_verified" or LEVELS.index(after.level) > LEVELS.index(before.level):
        return "improved"
    return "regressed" if after.severity or after.level == "rejected" else "unconfirmed"


def _read(path: StrPath) -> _Summary:
    file = Path(path, "summary.json") if Path(path).is_dir() else Path(path)
    stored = read_json(file)
    check_format(stored, file)
    try:
        summary = msgspec.convert(stored, _Summary)
    except msgspec.ValidationError:
        summary = None
    if summary is None or not summary.matrix or any(cell.severity == "info" for cell in summary.matrix):
        raise CapkitError(f"{file} holds no probe matrix. Name a run_dir of probe.ipynb, or its summary.json.")
    return summary
