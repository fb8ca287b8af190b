"""The one kind of finding that every check reports, and the table of its codes."""

from collections.abc import Iterable, Sequence
from math import isnan
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

if TYPE_CHECKING:
    from capkit.calls import Call

Severity = Literal["loss", "review", "info"]
SEVERITIES: tuple[Severity, ...] = ("loss", "review", "info")
MAX_EXAMPLES = 3
PARTS = ("cache delivery", "cache lifetime", "extra input", "rates and fees")  # of a cost gap


class Finding(Struct, frozen=True):
    """Something that a route does differently. Every field is safe to share."""

    code: str
    route: str
    severity: Severity
    message: str
    count: int | None = None
    of: int | None = None  # the calls or pairs in which it could have happened
    path: str | None = None
    monthly_usd: float | None = None
    remedy: str | None = None
    examples: tuple[str, ...] = ()  # row ids
    workloads: tuple[str, ...] = ()
    stream: bool | None = None  # None: streamed and unstreamed calls alike
    rows: tuple[str, ...] = ()  # the id of every row that shows it; left out of summary.json
    probes: tuple[str, ...] = ()  # the ids of the first few probes that show it, which hold nothing of the user's

    def costing(self, monthly_usd: float | None) -> "Finding":
        """The finding with its cost, if that is known."""
        is_known = monthly_usd is not None and not isnan(monthly_usd)
        return replace(self, monthly_usd=round(float(monthly_usd or 0), 4) + 0.0) if is_known else self


class Code(NamedTuple):
    """What is the same for every finding of one kind."""

    loses: str  # completes "gateway ...", for a loss
    remedy: str | None = None  # unless the finding has a better one
    parts: tuple[str, ...] = ()  # those of PARTS that it causes
    blocks: str | None = None  # the kind of loss, in a rule's `decline_on`, that it is
    hides: tuple[str, ...] = ()  # the kinds that could go unseen because of it


OWN_API = "Use the gateway's endpoint for the provider's own API, or its pass-through."
_KEEP_DIRECT = "Keep these workloads on a route that caches until it is fixed."
_CHECK_TTL = "Check that the route forwards the marker's `ttl`, and any beta header that goes with it."
_RESTORE_MARKER = "Restore the cache marker and its lifetime, or bless a new baseline if the change is intended."

CODES = {
    "cache_not_delivered": Code(
        "loses the prompt cache",
        f"Check that the route forwards cache markers and keys on this API. {_KEEP_DIRECT}",
        ("cache delivery",),
        "cache",
    ),
    "cache_never_read": Code(
        "loses the prompt cache",
        f"Look for text that the route adds, moves or reorders ahead of the marker. {_KEEP_DIRECT}",
        ("cache delivery",),
        "cache",
    ),
    "cache_partial": Code(
        "loses part of the prompt cache",
        f"Check which markers the route forwards, and whether it moves system messages. {_KEEP_DIRECT}",
        ("cache delivery",),
        "cache",
    ),
    "cache_ttl_downgraded": Code("shortens the cache's lifetime", _CHECK_TTL, ("cache lifetime",), "cache"),
    "cache_ttl_unverified": Code(
        "may shorten the cache's lifetime",
        f"{_CHECK_TTL} A replay settles it with `wait_for_expiry`, and the wire test with the same sample.",
        hides=("cache",),
    ),
    "cache_markers_changed": Code("changes cache markers", "Check the route's settings for caching.", PARTS[:2]),
    "cache_unreported": Code(
        "hides the cache counters",
        "Have the route pass the provider's usage on, or compare the provider's own bill for the same calls.",
        hides=("cache",),
    ),
    "cache_unverified": Code(
        "shares its cache with the baseline",
        "Give each route its own workspace at the provider, or add rows without signed reasoning to these workloads.",
        hides=("cache",),
    ),
    "cache_prefix_changed": Code(
        "is sent a prompt that changes",
        "Keep the prompt the same between calls up to its last cache marker, and put what varies behind it.",
    ),
    "cache_not_asked": Code("is not asked to cache", "Mark the end of the system prompt.", ("cache delivery",)),
    "usage_inconsistent": Code(
        "miscounts tokens",
        "Fix the token accounting behind these counts, and do not bill or budget from them until then.",
    ),
    "prompt_inflated": Code(
        "adds to the prompt",
        "Switch off the route's own system prompts, guardrail text or added tools.",
        ("extra input",),
    ),
    "cost_mispriced": Code(
        "misprices calls", "Correct the model's rates in the gateway, and check what it has billed so far."
    ),
    "price_differs": Code(
        "charges other prices",
        "If that is its fee or your discount, set `fee_percent` or the rates in the route's `prices`.",
        ("rates and fees",),
    ),
    "signature_lost": Code("loses signed reasoning", OWN_API, blocks="reasoning"),
    "signature_moved": Code("moves signatures", "Send the whole answer back."),
    "field_lost": Code("loses fields", OWN_API),
    "type_changed": Code("changes the types of fields", OWN_API),
    "value_changed": Code(
        "changes values", "See what the gateway does to a request's settings, which probe.ipynb shows."
    ),
    "field_added": Code("adds fields", "Look for defaults, plugins or guardrails in the gateway's config."),
    "answer_unreadable": Code("returns answers that the official SDK cannot read", OWN_API),
    "request_ignored": Code(
        "returns answers that break their request",
        f"Run the wire test of probe.ipynb, which shows whether the setting reaches the provider. {OWN_API}",
    ),
    "stop_reason_collapsed": Code("hides why an answer ended", OWN_API),
    "blocks_rearranged": Code("rearranges blocks", OWN_API),
    "tool_id_rewritten": Code("rewrites tool-call ids"),
    "stream_buffered": Code(
        "buffers streams",
        "Turn off response buffering, compression and output guardrails at the gateway and any proxy before it.",
    ),
    "stream_truncated": Code(
        "cuts streams short",
        "Raise the idle and total timeouts at the gateway and any proxy before it, and read its error log.",
    ),
    "model_changed": Code("answers with another model", "Pin the model at the gateway, and turn its fallbacks off."),
    "response_cached": Code("returns stored answers", "Turn the response cache off for the test.", hides=("cache",)),
    "errors_higher": Code(
        "fails more calls",
        "Read the route's own error text for an example row in the run folder's calls.jsonl.",
        hides=("cache", "reasoning"),
    ),
    # Only the probes report these.
    "system_hoisted": Code("moves later system messages", f"Send such reminders as user text. {OWN_API}"),
    "schema_altered": Code("alters tool schemas", f"Validate tool arguments in the client. {OWN_API}"),
    "content_dropped": Code("drops content", OWN_API),
    "output_capped": Code(
        "caps the output", "Raise or remove the gateway's default limit, or set one in each request."
    ),
    "tool_calls_merged": Code("merges tool calls", "Turn off streaming or parallel tool calls on this route."),
    "reasoning_reordered": Code("reorders reasoning", OWN_API),
    "error_changed": Code("changes errors", "Have the gateway pass on the provider's status and its Retry-After."),
    # Of an eval.
    "eval_worse": Code(
        "answers worse",
        "Read the tasks that flipped, and look in the replay for settings or content that the route drops.",
    ),
    "eval_less_consistent": Code(
        "answers less consistently",
        "Check that it always reaches the same model with the same settings. A worse route also flips more.",
    ),
    "eval_errors": Code("fails tasks", "Find out why they failed, then run those tasks again."),
    "eval_missing": Code(
        "lacks trials",
        "Finish the run: raise the cap or fix what stopped it. Remove tasks that cannot be sent on this route.",
    ),
    "eval_ungraded": Code("has ungraded answers", "Give those tests an assertion, or remove them."),
    "eval_unpaired": Code("lacks tasks", "Run both routes on the same tasks, equally often."),
    "eval_unequal_runs": Code("ran tasks unequally often"),
    "eval_regraded": Code("was graded again"),
    # Of the CI gate. Where its issues have a common cause, the action for that cause replaces these remedies.
    "cached_input_ratio_below_contract": Code(
        "caches less than the contract demands", "Find out why less is cached than the contract asks, before promotion."
    ),
    "stable_segment_changed": Code("is sent a stable segment that changed"),
    "stable_segment_varies": Code("is sent a stable segment that varies"),
    "stable_segment_missing": Code("is not sent a stable segment"),
    "prefix_dropped": Code("bills less than the stable prefix"),
    "cache_lifetime_shortened": Code("caches a stable segment for less long", _RESTORE_MARKER),
    "cache_marker_lost": Code("is sent a stable segment without its cache marker", _RESTORE_MARKER),
    "usage_unreported": Code(
        "reports no token counts",
        "Make every call report its cached-token counts; a streamed call may have to ask for usage.",
    ),
    "requested_model_changed": Code("is asked for another model"),
    "resolved_model_changed": Code("answers with another model"),
    "model_family_changed": Code("answers with another family of models"),
    "fallback_used": Code("falls back"),
    "pricing_version_changed": Code(
        "is priced from another list", "Review the new prices, then put their version in the contract."
    ),
    "effective_group_changed": Code("bills another account group"),
    "retry_count_above_contract": Code("retries more than the contract allows"),
    "output_tokens_above_contract": Code("writes more than the contract allows"),
    "calls_failed": Code("fails calls"),
    "run_incomplete": Code("ran only part of the workflow"),
    "empty_run": Code("answered no call", "Run the workflow again, and check that it logs its calls."),
    "prompts_unrecorded": Code(
        "was logged without its prompts", "Log each call's whole request, or supply a run record with fingerprints."
    ),
    "fingerprints_not_comparable": Code(
        "was fingerprinted by another method", "Bless a baseline that was recorded in the same way as the candidate."
    ),
    "contract_mismatch": Code(
        "was recorded under another contract", "Name the record and the baseline that belong to this contract."
    ),
    "baseline_missing": Code("has no baseline", "Make the first baseline with `capkit bless`."),
    "baseline_edited": Code("has an edited baseline", "Restore the baseline, or replace it with `capkit bless`."),
}


def finding_in(code: str, route: str, severity: Severity, message: str, rows: Iterable[str], **more: Any) -> Finding:
    """A finding that these rows show. It takes its code's remedy, unless it has its own or calls for none."""
    rows = tuple(dict.fromkeys(rows))
    more.setdefault("remedy", None if severity == "info" else CODES[code].remedy)
    return Finding(code, route, severity, message, examples=rows[:MAX_EXAMPLES], rows=rows, **more)


def finding_of(
    code: str, severity: Severity, message: str, showing: Sequence["Call"], among: Sequence["Call"], **more: Any
) -> Finding:
    """A finding that some calls of one route show, among those that could have. Repeats count only if alone."""
    workloads, modes = {call.row.workload for call in showing}, {call.stream for call in showing}
    calls = [call for call in showing if not call.repeat] or showing
    among = [call for call in among if not call.repeat] or among
    # Streaming is named as the cause only where the same workloads also ran the other way.
    if any(call.stream not in modes and call.row.workload in workloads for call in among):
        more, among = more | {"stream": calls[0].stream}, [call for call in among if call.stream in modes]
    more |= {"count": len(calls), "of": len(among), "workloads": tuple(sorted(workloads))}
    return finding_in(code, calls[0].route, severity, message, [call.row.id for call in showing], **more)


def rank(findings: Iterable[Finding]) -> list[Finding]:
    """Losses first, then the most expensive, then named faults before bare paths, then the most frequent.

    What a probe shows and no workload would meet comes after all that one would.
    """
    return sorted(
        findings,
        key=lambda f: (
            f.severity == "info",
            bool(f.probes) and not f.workloads,
            SEVERITIES.index(f.severity),
            -(f.monthly_usd or 0),
            f.code in ("field_lost", "type_changed"),
            -(f.count or 0),
        ),
    )
