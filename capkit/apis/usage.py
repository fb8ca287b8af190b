"""Token counts from a response body, in one convention whatever the API, vendor or gateway."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from capkit.apis.models import model_facts
from capkit.apis.values import as_dict, dicts

MAX_TOKENS = 10**12  # a count above this is junk, not a count
TEMPLATE_TOKENS = 64  # a server reads up to about this much of its own chat template even when cold
# Service tiers at the list price. Any other needs a price of its own.
_USUAL_TIERS = (
    "auto",
    "default",
    "standard",
    "standard_only",
    "on_demand",
    "provisioned",
    "scale",
    "reserved",
    "provisioned_throughput",
)
_TIER_FIELDS = ("speed", "service_tier", "serviceTier", "trafficType", "performanceConfig")
_TIER_KEYS = frozenset({*_TIER_FIELDS, "inference_geo"})
_TIER_NAME = re.compile(r"[a-z_-]{1,20}")

# What Usage.problem can hold.
NOT_A_COUNT = "a counter is negative or not a whole number"
CACHE_OUTSIDE_INPUT = "cached tokens are left out of the prompt count, which this API defines as including them"
CACHE_EXCEEDS_INPUT = "more tokens are cached than the prompt and the total hold"
REASONING_EXCEEDS_OUTPUT = "reasoning tokens are left out of the output count and the total"
TOTAL_TOO_SMALL = "the total is smaller than its parts"
COUNTERS_DISAGREE = "two counters for the same tokens disagree"
PROBLEMS = (
    NOT_A_COUNT,
    CACHE_OUTSIDE_INPUT,
    CACHE_EXCEEDS_INPUT,
    REASONING_EXCEEDS_OUTPUT,
    TOTAL_TOO_SMALL,
    COUNTERS_DISAGREE,
)
RECOVERABLE = (CACHE_OUTSIDE_INPUT, COUNTERS_DISAGREE)  # the total shows what was meant: only the convention is off

# Spellings in order of authority: an API's own nested counter wins over a copy that a gateway put beside it.
_NESTED_READS = ("cached_tokens", "cached_read_tokens")
_NESTED_WRITES = (
    "cache_write_tokens",
    "cache_creation_tokens",
    "cached_write_tokens",
    "cache_creation_input_tokens",
    "created_cache_tokens",
)
_READS = (
    "cache_read_input_tokens",
    "cacheReadInputTokens",
    "cacheReadInputTokenCount",
    "prompt_cache_hit_tokens",
    "num_cached_tokens",
    "cached_tokens",
)
_WRITES = ("cache_creation_input_tokens", "cacheWriteInputTokens", "cacheWriteInputTokenCount")
_SHORT_WRITES = ("ephemeral_5m_input_tokens", "ttl_30m_tokens")
_LONG_WRITES = ("ephemeral_1h_input_tokens", "ephemeral_24h_input_tokens", "ttl_12h_tokens")
_NOTHING: dict[str, Any] = {}


class Usage(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What a response says it used. None means not reported, which is not zero."""

    input_tokens: int | None = None  # including cache reads and writes
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None  # of every lifetime
    output_tokens: int | None = None  # including reasoning
    long_write_tokens: int | None = None  # the writes made at the longer lifetime (1 hour; 12 hours on Responses)
    reasoning_tokens: int | None = None
    audio_input_tokens: int = 0  # these three are parts of the input and the output, with rates of their own
    audio_output_tokens: int = 0
    image_output_tokens: int = 0
    server_tool_uses: int = 0  # web searches, which carry a fee each
    server_work: bool = False  # server tools or extra passes added input that the request did not hold
    premiums: tuple[str, ...] = ()  # the service tier and region, where they are not at the list price
    reported_cost_usd: float | None = None
    problem: str | None = None  # how the counters contradict one another

    @property
    def cached_share(self) -> float | None:
        """The share of input read from the cache."""
        if not self.input_tokens or self.cache_read_tokens is None:
            return None
        return self.cache_read_tokens / self.input_tokens


def read_usage(body: Any) -> Usage:
    """Read the counts of a response body in any known API. Junk gives unknown counts, never an error."""
    if not isinstance(body, dict):
        return Usage()
    if gemini := _member(body, "usageMetadata"):
        return _read_gemini(gemini, _searches(body))
    usage = _member(body, "usage") or _member(_member(body, "x_groq"), "usage") or body
    details = _member(usage, "prompt_tokens_details") or _member(usage, "input_tokens_details")
    junk: list[str] = []
    prompt = _first(usage, ("prompt_tokens", "input_tokens", "inputTokens"), junk)
    output = _first(usage, ("completion_tokens", "output_tokens", "outputTokens"), junk)
    total = _first(usage, ("total_tokens", "totalTokens"), junk)
    reads = _counts(details, _NESTED_READS, junk) + _counts(usage, _READS, junk)
    writes = _counts(details, _NESTED_WRITES, junk) + _counts(usage, _WRITES, junk)
    reads = reads or _counts(_member(body, "timings"), ("cache_n",), junk)
    output_details = _member(usage, "completion_tokens_details") or _member(usage, "output_tokens_details")
    reasoning = _first(output_details, ("reasoning_tokens", "thinking_tokens"), junk)

    # Tokens that the total holds beyond prompt and output tell the conventions apart where names cannot.
    surplus = None if not total or prompt is None or output is None else total - prompt - output
    read, write = reads[0] if reads else None, writes[0] if writes else None
    if surplus and surplus == max(reads, default=0) + max(writes, default=0):
        read, write = max(reads, default=None), max(writes, default=None)
    short, long = _write_split(usage, details, junk)
    if write is None and long is not None:
        write = short + long

    problem = None
    if prompt is not None:
        inclusive = "prompt_tokens" in usage or "input_tokens_details" in usage
        added, problem = _outside_prompt(prompt, read or 0, write or 0, surplus, reasoning or 0, inclusive)
        if surplus and surplus == details.get("audio_tokens") and not added:
            added = surplus
        prompt += added
        if surplus and surplus > 0:
            surplus = max(0, surplus - added)
    if output is not None and surplus and surplus > 0:
        output += surplus  # thinking that shows only in the total, or beside the output count
    elif output is not None and reasoning and reasoning > 1.05 * output + 2:  # some hosts only estimate reasoning
        output, problem = output + reasoning, problem or REASONING_EXCEEDS_OUTPUT
    elif surplus and surplus < 0:
        problem = problem or TOTAL_TOO_SMALL
    if {*reads} - {0, read} or len({*writes} - {0}) > 1:
        problem = problem or COUNTERS_DISAGREE
    if long is not None and long > (write or 0):
        long, problem = write, problem or COUNTERS_DISAGREE
    elif long is not None and short + long < (write or 0):
        long = None  # a split that covers only part of the writes says nothing about the rest

    searches, server_work = _server_tools(body, usage)
    counted = Usage(
        input_tokens=prompt,
        cache_read_tokens=read,
        cache_write_tokens=write,
        output_tokens=output,
        long_write_tokens=long,
        reasoning_tokens=reasoning,
        audio_input_tokens=_first(details, ("audio_tokens",), []) or 0,
        audio_output_tokens=_first(output_details, ("audio_tokens",), []) or 0,
        image_output_tokens=_first(output_details, ("image_tokens",), []) or 0,
        server_tool_uses=searches,
        server_work=server_work,
        premiums=premiums(usage) or premiums(body),
        reported_cost_usd=_reported_cost_usd(usage),
        problem=NOT_A_COUNT if junk else problem,
    )
    return _with_extra_passes(counted, usage["iterations"]) if isinstance(usage.get("iterations"), list) else counted


def premiums(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """The specially priced service levels and regions that a request, a response or its usage names."""
    if fields.keys().isdisjoint(_TIER_KEYS):
        return ()
    tiers: dict[str, None] = {}
    for value in filter(None, map(fields.get, _TIER_FIELDS)):
        given = next(iter(value.values())) if isinstance(value, dict) else value
        if given and type(given) is str:
            name = given.lower().removeprefix("on_demand_")
            if name not in _USUAL_TIERS and not name.endswith("unspecified"):
                tiers[name if _TIER_NAME.fullmatch(name) else "other"] = None
    return (*tiers, "us") if fields.get("inference_geo") == "us" else tuple(tiers)


def at_tier_asked(usage: Usage, request: Mapping[str, Any], response: Any) -> Usage:
    """The usage at the request's service tier, if the response names none. Gateways often drop that field."""
    if usage.premiums or not (asked := premiums(request)):
        return usage
    response = as_dict(response)
    places = (response, _member(response, "usage"), _member(response, "usageMetadata"))
    named = any(fields.get(key) for fields in places for key in _TIER_KEYS & request.keys())
    return usage if named else msgspec.structs.replace(usage, premiums=asked)


def charged_usd(usage: Usage, headers: Mapping[str, str]) -> float | None:
    """What a route says a call cost, before any margin or discount that it discloses."""
    stated = {name.partition("response-cost")[2]: value for name, value in headers.items() if "response-cost" in name}
    for ending in ("-original", ""):
        try:
            # A gateway that has no price for a model, or not yet for a stream, sends zero here.
            if usd := _money(float(stated.get(ending, 0))):
                return usd
        except (TypeError, ValueError):
            continue
    return usage.reported_cost_usd


def _outside_prompt(
    prompt: int, read: int, write: int, surplus: int | None, reasoning: int, inclusive: bool
) -> tuple[int, str | None]:
    """How many cached tokens the prompt count leaves out, and the contradiction in that, if any."""
    # An explicit cache that is made and used in one call is reported as both written and read.
    cached = read if read == write and inclusive and surplus == 0 else read + write
    if not cached:
        return 0, None
    if surplus and surplus != reasoning:
        for outside in (cached, write, read):
            if outside and outside in (surplus, surplus - reasoning) and cached - outside <= prompt:
                return outside, CACHE_OUTSIDE_INPUT if inclusive else None
    if cached > prompt:
        return cached, None if not inclusive else CACHE_OUTSIDE_INPUT if surplus is None else CACHE_EXCEEDS_INPUT
    return (0 if inclusive or surplus == 0 else cached), None


def _write_split(usage: dict[str, Any], details: dict[str, Any], junk: list[str]) -> tuple[int, int | None]:
    """Tokens written at the usual and at the longer lifetime; the second is None where there is no split."""
    if isinstance(entries := usage.get("cacheDetails"), list) and entries:
        sizes = [(e.get("ttl"), _first(e, ("inputTokens",), junk) or 0) for e in entries if isinstance(e, dict)]
        return sum(n for ttl, n in sizes if ttl == "5m"), sum(n for ttl, n in sizes if ttl != "5m")
    split = (
        _member(usage, "cache_creation")
        or _member(details, "cache_creation_token_details")
        or _member(details, "cache_write_tokens_details")
        or _member(details, "cache_creation")
    )
    if not split:
        return 0, None
    short, long = _counts(split, _SHORT_WRITES, junk), _counts(split, _LONG_WRITES, junk)
    return sum(short), sum(long) if short or long else None


def _with_extra_passes(counted: Usage, iterations: list[Any]) -> Usage:
    """Add compaction and advisor passes, which are billed but absent from the top-level counts."""
    extra = [
        read_usage({key: value for key, value in entry.items() if key not in ("iterations", "usage", "x_groq")})
        for entry in iterations
        if isinstance(entry, dict) and entry.get("type") in ("compaction", "advisor_message")
    ]
    if not extra or counted.input_tokens is None:
        return counted
    sums = {
        name: sum(getattr(one, name) or 0 for one in (counted, *extra) if one.input_tokens is not None)
        for name in ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "long_write_tokens")
        if getattr(counted, name) is not None
    }
    return msgspec.structs.replace(counted, server_work=True, **sums)


def _read_gemini(usage: dict[str, Any], searches: int) -> Usage:
    """Gemini omits a count that is zero, and lists tool and thinking tokens beside their parents."""
    junk: list[str] = []
    prompt = _first(usage, ("promptTokenCount",), junk)
    if prompt is None:
        return Usage(problem=NOT_A_COUNT if junk else None)
    tools, read, answer, thoughts = (
        _first(usage, (name,), junk) or 0
        for name in ("toolUsePromptTokenCount", "cachedContentTokenCount", "candidatesTokenCount", "thoughtsTokenCount")
    )
    impossible = read > prompt + tools
    return Usage(
        input_tokens=prompt + tools + (read if impossible else 0),
        cache_read_tokens=read,
        output_tokens=answer + thoughts,
        reasoning_tokens=thoughts,
        audio_input_tokens=_of_modality(usage, "prompt", "AUDIO"),
        audio_output_tokens=_of_modality(usage, "candidates", "AUDIO"),
        image_output_tokens=_of_modality(usage, "candidates", "IMAGE"),
        server_tool_uses=searches,
        server_work=tools > 0,
        premiums=premiums(usage),
        problem=NOT_A_COUNT if junk else CACHE_EXCEEDS_INPUT if impossible else None,
    )


def _searches(body: dict[str, Any]) -> int:
    """The web searches that Gemini charges for, having grounded its answer in them."""
    queries = (_member(one, "groundingMetadata").get("webSearchQueries") for one in dicts(body.get("candidates")))
    count = sum(bool(query) for listed in queries if isinstance(listed, list) for query in listed)
    return min(count, 1) if count and model_facts(str(body.get("modelVersion"))).one_search_fee else count


def _of_modality(usage: dict[str, Any], part: str, modality: str) -> int:
    entries = dicts(usage.get(f"{part}TokensDetails"))
    return sum(_first(entry, ("tokenCount",), []) or 0 for entry in entries if entry.get("modality") == modality)


def _server_tools(body: dict[str, Any], usage: dict[str, Any]) -> tuple[int, bool]:
    """The number of web searches, and whether any tool ran at the provider."""
    used = _member(usage, "server_tool_use") or _member(usage, "server_tool_use_details")
    if used:
        return _first(used, ("web_search_requests",), []) or 0, any(used.values())
    if "output" not in body:
        return 0, False
    kinds = [item.get("type") for item in dicts(body["output"])]
    ran = any(kind in ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call") for kind in kinds)
    return kinds.count("web_search_call"), ran


def _reported_cost_usd(usage: dict[str, Any]) -> float | None:
    """The charge stated inside usage; with the customer's own key, the provider's charge is stated apart."""
    if "cost" not in usage and "cost_in_usd_ticks" not in usage:
        return None
    if (ticks := _money(usage.get("cost_in_usd_ticks"))) is not None:
        return ticks / 1e10
    cost = _money(_member(usage, "cost").get("total_cost", usage.get("cost")))
    if cost is not None and usage.get("is_byok"):
        upstream = _money(_member(usage, "cost_details").get("upstream_inference_cost"))
        return None if upstream is None else cost + upstream
    return cost


def _money(value: Any) -> float | None:
    """An amount that is a plausible number, or None."""
    return float(value) if type(value) in (int, float) and 0 <= value < 1e18 else None


def _member(parent: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A member that is an object, or an empty one."""
    return parent[name] if name in parent and isinstance(parent[name], dict) else _NOTHING


def _counts(parent: dict[str, Any], names: tuple[str, ...], junk: list[str]) -> list[int]:
    """The counts under these names, in order; names that hold something else are added to `junk`."""
    counts = []
    for name in names if parent else ():
        if name not in parent or (value := parent[name]) is None:
            continue
        if type(value) is int and 0 <= value <= MAX_TOKENS:  # nearly every count
            counts.append(value)
            continue
        if isinstance(value, str) and len(value) < 13 and value.isdecimal():
            value = int(value)
        if type(value) in (int, float) and 0 <= value <= MAX_TOKENS and value == int(value):
            counts.append(int(value))
        else:
            junk.append(name)
    return counts


def _first(parent: dict[str, Any], names: tuple[str, ...], junk: list[str]) -> int | None:
    """The first count under these names."""
    counts = _counts(parent, names, junk) if parent else None
    return counts[0] if counts else None
