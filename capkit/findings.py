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

    def costing(self, monthly_usd: float | None) -> "Finding":
        """The finding with its cost in cents, if that is known."""
        is_known = monthly_usd is not None and not isnan(monthly_usd)
        return replace(self, monthly_usd=round(float(monthly_usd or 0), 2) + 0.0) if is_known else self


class Code(NamedTuple):
    """What is the same for every finding of one kind."""

    loses: str  # completes "gateway ...", for a loss
    remedy: str | None = None  # unless the finding has a better one
    parts: tuple[str, ...] = ()  # those of PARTS that it causes
    blocks: str | None = None  # the kind of loss, in a rule's `decline_on`, that it is
    hides: tuple[str, ...] = ()  # the kinds that could go unseen because of it


_KEEP_DIRECT = "Keep these workloads on a route that caches until it is fixed."
_CHECK_TTL = "Check that the route forwards the marker's `ttl`, and any beta header that goes with it."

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
    "cache_ttl_unverified": Code("may shorten the cache's lifetime", f"{_CHECK_TTL} The probe notebook tests it."),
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
        "miscounts tokens", "Do not bill or budget from this route's counts until they are fixed."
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
    "signature_lost": Code("loses signed reasoning", blocks="reasoning"),
    "signature_moved": Code("moves signatures"),
    "field_lost": Code("loses fields"),
    "type_changed": Code("changes the types of fields"),
    "value_changed": Code("changes values"),
    "stop_reason_collapsed": Code("hides why an answer ended"),
    "blocks_rearranged": Code("rearranges blocks"),
    "tool_id_rewritten": Code("rewrites tool-call ids"),
    "stream_buffered": Code("buffers streams"),
    "stream_truncated": Code("cuts streams short"),
    "model_changed": Code("answers with another model"),
    "response_cached": Code("returns stored answers", hides=("cache",)),
    "errors_higher": Code("fails more calls", hides=("cache", "reasoning")),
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
}


def finding_of(
    code: str, severity: Severity, message: str, calls: Sequence["Call"], among: Sequence["Call"], **more: Any
) -> Finding:
    """A finding that some calls of one route show, among those that could have. Repeats count only if nothing else does."""
    calls = [call for call in calls if not call.repeat] or calls
    among = [call for call in among if not call.repeat] or among
    workloads, modes = {call.row.workload for call in calls}, {call.stream for call in calls}
    # Streaming is named as the cause only where the same workloads also ran the other way.
    if any(call.stream not in modes and call.row.workload in workloads for call in among):
        more, among = more | {"stream": calls[0].stream}, [call for call in among if call.stream in modes]
    rows = tuple(dict.fromkeys(call.row.id for call in calls))
    fields = {"remedy": CODES[code].remedy, "examples": rows[:MAX_EXAMPLES], "workloads": tuple(sorted(workloads))}
    return Finding(code, calls[0].route, severity, message, len(calls), len(among), rows=rows, **fields | more)


def rank(findings: Iterable[Finding]) -> list[Finding]:
    """Losses first, then the most expensive, then named faults before bare paths, then the most frequent."""
    return sorted(
        findings,
        key=lambda f: (
            SEVERITIES.index(f.severity),
            -(f.monthly_usd or 0),
            f.code in ("field_lost", "type_changed"),
            -(f.count or 0),
        ),
    )
