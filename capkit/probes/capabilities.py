"""The rows of the matrix: what each is called, the finding code for its loss, and why a reader should care."""

from typing import NamedTuple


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
        "parallel_tools": ("Parallel tool calls", "tool_calls_merged", "The application cannot run them."),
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
    "Identity": {
        "same_model": ("The model asked for", "model_changed", "Cost and quality are another model's."),
        "fresh_answers": ("No stored answers", "response_cached", "Retries and evals are not fresh samples."),
    },
}
CAPABILITIES = {name: Capability(group, *row) for group, rows in _GROUPS.items() for name, row in rows.items()}
