"""Token counts as loggers spell them. Where a count cannot be read for certain, it is not read at all."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from capkit.apis import response_api
from capkit.apis.usage import CACHE_EXCEEDS_INPUT, MAX_TOKENS, NOT_A_COUNT, TEMPLATE_TOKENS, Usage, premiums, read_usage
from capkit.apis.values import Body, words
from capkit.logs.entry import parsed

UNKNOWN = "capkit does not know the token counter `{}`. Give it a provider's spelling, or remove it"
UNCLEAR = (
    "nothing shows whether `{}` includes the cached tokens. Name it `prompt_tokens` if it does, "
    "and `uncached_input_tokens` if not"
)
MIXED = (
    "the input is too small to include the cached tokens on some lines and not on others, so nothing shows what it "
    "counts. Name it `uncached_input_tokens` if it never includes them, or add `total_tokens`"
)
DAILY = "the time is a date alone, so the counts may add up a day's calls. Export each call, with its time of day"
SEVERAL = "the counts add up several calls (`{}`), which hides the pauses between them. Export one row for each call"

# A counter's name is read as a set of words, so that case, order and punctuation do not matter.
_WORD = re.compile(r"\d+[a-zA-Z]?(?![a-z])|[A-Z]?[a-z]+|[A-Z]+")
_FILLER = words(
    "gen ai llm anthropic response usage metadata attributes details token tokens tok count num native used ephemeral"
)
_INPUT, _OUTPUT = words("input prompt in"), words("output completion out candidates generation")
_NO_COUNT = words(
    "max maximum min limit remaining budget window estimated estimate time first ms s sec second seconds per latency "
    "duration rate ratio share percent pct cost costs usd price savings discount ttl id ids key size "
    "bytes age at timestamp expires"
)
_SPELLINGS = {
    "total": "total",
    "uncached": "uncached, non cached, no cache, cache miss",
    "read": "cached, cached content, cache read, cached read, cache hit",
    "write": "cache write, cached write, cache creation, created cache",
    "short": "5m, cache creation 5m, cache write 5m",
    "long": "1h, cache creation 1h, cache write 1h",
    "reasoning": "reasoning, thinking",
    "thoughts": "thoughts",  # Gemini's, which are not part of its output count
    "audio": "audio",
    "image": "image",
    "part": "text, video, modality, accepted prediction, rejected prediction",
    "calls": "requests, request, api requests, model requests, total requests, calls, call",
}
_KINDS = {words(spelling): kind for kind, spellings in _SPELLINGS.items() for spelling in spellings.split(",")}
_BESIDE_OTHER_FIELDS = re.compile(
    r"tok(en|$)|cache.?(read|write|creation)|(num|api|total)\w*(requests|calls)$|(request|call).?count"
    r"|^usage(.?details)?\W",
    re.I,
)
_HOLDERS = ("usage", "Usage", "usageMetadata", "usage_metadata", "token_usage", "tokenUsage", "tokens")
# What `read_usage` is sure to read right without a second look.
_PROVIDERS_OWN = words(
    "prompt_tokens completion_tokens input_tokens output_tokens total_tokens inputTokens outputTokens totalTokens "
    "cache_read_input_tokens cache_creation_input_tokens cache_creation cacheReadInputTokens cacheWriteInputTokens "
    "cacheDetails prompt_tokens_details completion_tokens_details input_tokens_details output_tokens_details "
    "cacheReadInputTokenCount cacheWriteInputTokenCount promptTokenCount cachedContentTokenCount candidatesTokenCount "
    "thoughtsTokenCount toolUsePromptTokenCount totalTokenCount promptTokensDetails cacheTokensDetails "
    "candidatesTokensDetails toolUsePromptTokensDetails"
)


class Input(Enum):
    """What a format's count of input means."""

    WITH_CACHE = auto()
    WITHOUT_CACHE = auto()
    USUALLY_WITH_CACHE = auto()  # by its specification, which not every writer follows
    AS_SPELT = auto()


Counted = tuple[Usage, str | None]  # a call's counts, and why they are missing if they could not be trusted


@lru_cache(maxsize=4096)
def counter_kind(name: str) -> str | None:
    """What a field counts: a key of `_SPELLINGS`, `input`, `output` or `unknown`. None if it counts no tokens."""
    spelt = frozenset(word.lower() for word in _WORD.findall(re.sub(r"(?<=[a-z])token", "_token", name)))
    if spelt & _NO_COUNT:
        return None
    side = "input" if spelt & _INPUT else "output" if spelt & _OUTPUT else None
    if not (rest := spelt - _FILLER - _INPUT - _OUTPUT):
        return side or ("total" if "tokens" in spelt else None)
    kind = _KINDS.get(frozenset(word for word in rest if not ("modality" in rest and word.isdecimal())))
    if kind in ("audio", "image", "part"):
        return f"{kind} {side}"
    if kind and not (side and kind in ("total", "calls")):  # `total_input_tokens` may be a running total
        return kind
    return "unknown" if side or re.search(r"tok(en|\b)|cache", name, re.I) else None


@lru_cache(maxsize=1024)
def counter_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Which of an entry's own fields may count tokens. Beside other fields, `input` is more likely the prompt."""
    return tuple(name for name in names if _BESIDE_OTHER_FIELDS.search(name) and counter_kind(name))


@lru_cache(maxsize=1024)
def _is_providers_own(names: tuple[str, ...]) -> bool:
    return all(name in _PROVIDERS_OWN for name in names if counter_kind(name))


def counters_of(holder: Body) -> Body:
    """The usage object of a response or an entry, or else the counters among its own fields."""
    for name in _HOLDERS:
        if name in holder and type(usage := parsed(holder[name])) is dict and usage:
            return usage
    return {name: holder[name] for name in counter_names(tuple(holder))}


def read_counters(holder: Body) -> Counted:
    """The counts in a response, or in an entry of no particular format."""
    counters, usage = counters_of(holder), read_usage(holder)
    # A detail in another spelling may count the cache, but not where its usual one is there too.
    has_details = "prompt_tokens_details" in counters or "input_tokens_details" in counters
    is_complete = usage.cache_read_tokens is not None or (usage.input_tokens is not None and not has_details)
    if not counters or (is_complete and _is_providers_own(tuple(counters))):
        return usage, None
    spelt, doubt = read_counts(counters, Input.AS_SPELT)
    if doubt or usage.input_tokens is None:
        return spelt, doubt
    # The reader of responses knows each provider's conventions, so it stands unless it overlooked a counter.
    reads, writes = spelt.cache_read_tokens or 0, spelt.cache_write_tokens or 0
    overlooked = (reads and not usage.cache_read_tokens) or (writes and not usage.cache_write_tokens)
    is_providers = response_api(holder) or _is_providers_own(tuple(counters))
    return usage if is_providers and not overlooked else spelt, None


def with_strays(counted: Counted, counters: Body, entry: Body, meaning: Input) -> Counted:
    """The counts, with any count of cached tokens that stands elsewhere in the entry. An unknown one is a doubt."""
    usage = counted[0]
    if usage.input_tokens is None or None not in (usage.cache_read_tokens, usage.cache_write_tokens):
        return counted
    lacks = {"unknown": usage.cache_read_tokens, "read": usage.cache_read_tokens, "write": usage.cache_write_tokens}
    fields = flattened(entry)
    strays = {
        name: count
        for name, kind in _cache_names(tuple(fields))
        if lacks.get(kind, 0) is None and isinstance(count := parsed(fields[name]), int | float)
        # A smaller number is a flag or a count of hits, and an equal one is a copy.
        if count > TEMPLATE_TOKENS and count not in lacks.values()
    }
    return read_counts(counters | strays, meaning) if strays else counted


def was_cache_added(usage: Usage, counters: Body) -> bool | None:
    """Whether the cached tokens were added to the logged input. None if there are none, or a total settled it."""
    if not (usage.cache_read_tokens or usage.cache_write_tokens):
        return None
    logged = {counter_kind(name): count for name, count in counters.items()}
    return parsed(logged["input"]) != usage.input_tokens if "input" in logged and "total" not in logged else None


@lru_cache(maxsize=1024)
def _cache_names(names: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(name, kind) for name in names if "cache" in name.lower() and (kind := counter_kind(name))]


def read_counts(counters: Body, meaning: Input) -> Counted:
    """Read counters by their names. One that is spelt in two ways is never added up."""
    counts: dict[str, int] = {}
    names: dict[str, str] = {}
    unknown, problem = [], None
    for name, value in flattened(counters).items():
        if not (kind := counter_kind(name)) or value is None or isinstance(value, bool | list):
            continue
        count = parsed(value)
        if not (type(count) in (int, float) and 0 <= count <= MAX_TOKENS and count == int(count)):
            problem = problem if kind in ("unknown", "calls") else NOT_A_COUNT
        elif kind == "unknown":
            unknown += [name] * bool(count)
        elif kind.startswith("part"):
            counts[kind] = counts.get(kind, 0) + int(count)
        elif count > counts.get(kind, -1):
            counts[kind], names[kind] = int(count), name
    if counts.get("calls", 0) > 1:
        return _doubted(SEVERAL, names["calls"])
    if "short" in counts or "long" in counts:
        split = counts.get("short", 0) + counts.setdefault("long", 0)
        if split < counts.get("write", 0):
            del counts["long"]  # a split of only some writes says nothing about the rest
        counts["write"] = max(split, counts.get("write", 0))
    cached = counts.get("read", 0) + counts.get("write", 0)
    by_total = _by_total(counts, cached)
    # A counter is only a part of the others if it is listed as their detail, or the total leaves no room for it.
    for name in unknown:
        if "cache" in name.lower() or not (by_total or re.search("(input|prompt|output|completion).*details", name)):
            return _doubted(UNKNOWN, name)
    input_tokens, output_tokens = by_total or (counts.get("input"), counts.get("output"))
    if not by_total:
        if input_tokens is None and "uncached" in counts:
            input_tokens = counts["uncached"] + cached
        elif input_tokens is not None and cached:
            if (included := _includes_cache(meaning, names, input_tokens >= cached)) is None:
                return _doubted(UNCLEAR, names["input"])
            input_tokens += 0 if included else cached
        if output_tokens is not None:  # thinking may show only in the total
            beyond_input = counts.get("total", 0) - input_tokens if input_tokens is not None else 0
            output_tokens = max(output_tokens + counts.get("thoughts", 0), beyond_input)
    usage = Usage(
        input_tokens=input_tokens,
        cache_read_tokens=counts.get("read"),
        cache_write_tokens=counts.get("write"),
        output_tokens=output_tokens,
        long_write_tokens=counts.get("long"),
        reasoning_tokens=counts.get("reasoning", counts.get("thoughts")),
        audio_input_tokens=counts.get("audio input", 0),
        audio_output_tokens=counts.get("audio output", 0),
        image_output_tokens=counts.get("image output", 0),
        premiums=premiums(counters),
        problem=problem or (CACHE_EXCEEDS_INPUT if input_tokens is not None and cached > input_tokens else None),
    )
    return usage, None


def _by_total(counts: dict[str, int], cached: int) -> tuple[int, int] | None:
    """The whole input and output, if the total shows which of their parts the counters leave out."""
    if not (counts.get("total") and "input" in counts and "output" in counts):
        return None
    inputs, outputs = (sum(counts[kind] for kind in counts if kind.endswith(side)) for side in (" input", " output"))
    beside_output = counts.get("reasoning", 0) + counts.get("thoughts", 0) + outputs
    left_out = (0, cached, counts.get("read", 0), counts.get("write", 0), cached + inputs)
    # Langfuse takes the cache out of a count that may be without it already.
    for parts in (left_out, [2 * cached]):
        for output in (counts["output"], counts["output"] + beside_output):
            whole = counts["total"] - output
            if whole >= cached and any(counts["input"] == max(0, whole - part) for part in parts):
                return whole, output
    return None


def _includes_cache(meaning: Input, names: dict[str, str], has_room: bool) -> bool | None:
    """Whether the count of input includes the cache. None if neither arithmetic nor a vendor's spelling shows it."""
    if meaning is Input.WITH_CACHE:
        return True
    if meaning is Input.WITHOUT_CACHE or not has_room:
        return False
    spelling = " ".join(names.get(kind, "") for kind in ("input", "read", "write")).lower()
    if meaning is Input.USUALLY_WITH_CACHE or re.search("prompt|cached|details|gen_ai", spelling):
        return True
    return False if re.search("creation|(read|write).?input", spelling) else None


def _doubted(reason: str, name: str) -> Counted:
    return Usage(), reason.format(re.sub(r"[^\w. -]", "", name)[:60])


def flattened(fields: Body, prefix: str = "", levels: int = 4) -> Body:
    """Nested objects as one, with the keys that lead to each value joined by dots."""
    flat: Body = {}
    for name, value in fields.items():
        if type(value) is dict and levels:
            flat |= flattened(value, f"{prefix}{name}.", levels - 1)
        else:
            flat[prefix + name] = value
    return flat


def has_counts(entry: Body) -> bool:
    """Whether an entry counts a call's tokens, rather than only mentioning some."""
    kinds: set[Any] = set(map(counter_kind, flattened(counters_of(entry))))
    return not kinds.isdisjoint(("input", "output", "uncached")) or ("model" in entry and bool(kinds - {None, "calls"}))
