"""The provider's prompt cache, written from the documented rules and sharing no code with what measures it."""

import re
from itertools import pairwise
from typing import NamedTuple

import orjson
import xxhash

from capkit.sandbox.requests import CHARS_PER_TOKEN, THINKING, Part, cache_rule, inner_blocks
from capkit.sandbox.serving import Json, Refused

MAX_BREAKPOINTS = 4
LOOK_BACK = 20  # blocks at Anthropic, message endings at OpenAI
_MAX_ENTRIES = 200_000
_ANTHROPIC_LIFETIMES_S = {"5m": 300, "1h": 3600}
_OPENAI_LIFETIMES_S = {"30m": 1800, "12h": 43_200}
_RETENTIONS_S = {"in_memory": 300, "24h": 1800}  # 24 hours is the most; half an hour is typical

# In both tables the first match wins.
_MINIMUM_TOKENS = [
    (re.compile(r"opus-5|(sonnet|haiku)-5[-.][5-9]|fable|mythos"), 512),
    (re.compile(r"opus-4[-.]7|haiku-3[-.]5|3[-.]5-haiku|3-haiku|gemini-2[-.]5"), 2048),
    (re.compile(r"opus-4[-.][56]|haiku-4[-.]5|gemini-[3-9]"), 4096),
    (re.compile(""), 1024),
]
# The tokens in a step, and the retentions that the model has, its default first.
_STEPS = [
    (re.compile(r"gpt-5\.5"), 2048, ("24h",)),
    (
        re.compile(r"gpt-(4\.1|5(-codex)?|5\.1(-codex(-max|-mini)?|-chat-latest)?|5\.[24])(-\d{4}-\d\d-\d\d)?$"),
        128,
        ("24h", "in_memory"),
    ),
    (re.compile(""), 128, ("in_memory",)),
]


class CacheUse(NamedTuple):
    """What one request reads and writes. `entries` maps each prefix to be stored to its lifetime."""

    read_tokens: int
    short_write_tokens: int
    long_write_tokens: int
    entries: dict[int, int]


class _Prefix(NamedTuple):
    digest: int
    tokens: int


class _Breakpoints(NamedTuple):
    """Where a request meets the cache, by the index of the part that ends each prefix."""

    writes: dict[int, int]  # the lifetime of each, in seconds
    searches: list[list[int]]  # each runs from the longest prefix to the shortest, and stops at its first hit
    long_ttl_s: int  # the lifetime that costs more to write


class PromptCache:
    """Prefix digests, each with its expiry time and lifetime."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[float, int]] = {}

    def look_up(self, request: Json, parts: list[Part], account: str, now_s: float) -> CacheUse:
        """What a request would read and write. Nothing becomes readable until `store`."""
        rule, model = cache_rule(request), request["model"]
        minimum_tokens = next(tokens for pattern, tokens in _MINIMUM_TOKENS if pattern.search(model))
        chain = xxhash.xxh3_64(orjson.dumps([account, model, request.get("prompt_cache_key")]))
        if rule == "steps":
            return self._look_up_steps(chain, request, parts, minimum_tokens, now_s)
        if rule == "openai":
            breakpoints, settings = _openai_breakpoints(request, parts), _openai_settings(request)
        else:
            breakpoints, settings = _anthropic_breakpoints(request, parts), _anthropic_settings(request, parts)
        if not breakpoints.writes:
            return CacheUse(0, 0, 0, {})
        return self._look_up_breakpoints(breakpoints, _prefixes(chain, settings, parts), minimum_tokens, now_s)

    def store(self, use: CacheUse, started_s: float) -> None:
        """Make a request's entries readable. Lifetimes run from the start of the request."""
        for digest, ttl_s in use.entries.items():
            self._entries.pop(digest, None)  # keeps the dict in order of last use
            self._entries[digest] = (started_s + ttl_s, ttl_s)
        if len(self._entries) > _MAX_ENTRIES:
            self._entries = dict(list(self._entries.items())[_MAX_ENTRIES // 2 :])

    def _live_ttl_s(self, digest: int, now_s: float) -> int | None:
        expires_s, ttl_s = self._entries.get(digest, (now_s, 0))
        return ttl_s if now_s < expires_s else None

    def _look_up_steps(
        self, chain: xxhash.xxh3_64, request: Json, parts: list[Part], minimum_tokens: int, now_s: float
    ) -> CacheUse:
        """Automatic caching: the longest prefix seen before, in whole steps, with no charge for writing."""
        step_tokens, retentions = next(row[1:] for row in _STEPS if row[0].search(request["model"]))
        asked = request.get("prompt_cache_retention")
        ttl_s = _RETENTIONS_S[asked if asked in retentions else retentions[0]]
        prompt = memoryview(b"".join(part.key for part in parts))
        cacheable_tokens = min(len(prompt) // CHARS_PER_TOKEN, sum(part.tokens for part in parts))
        chain.update(orjson.dumps(_openai_settings(request), option=orjson.OPT_SORT_KEYS))
        entries, read = {}, 0
        for start, end in pairwise(range(0, cacheable_tokens + 1, step_tokens)):
            chain.update(prompt[start * CHARS_PER_TOKEN : end * CHARS_PER_TOKEN])
            if end >= minimum_tokens:
                entries[digest := chain.intdigest()] = ttl_s
                read = end if self._live_ttl_s(digest, now_s) else read
        return CacheUse(read, 0, 0, entries)

    def _look_up_breakpoints(
        self, breakpoints: _Breakpoints, prefixes: list[_Prefix], minimum_tokens: int, now_s: float
    ) -> CacheUse:
        """Read the longest prefix that a search finds, and write from there to the last breakpoint."""
        writes = {prefixes[at]: ttl_s for at, ttl_s in breakpoints.writes.items()}
        writes = {prefix: ttl_s for prefix, ttl_s in writes.items() if prefix.tokens >= minimum_tokens}
        entries, read = {prefix.digest: ttl_s for prefix, ttl_s in writes.items()}, 0
        for search in breakpoints.searches:
            for digest, tokens in (prefixes[at] for at in search):
                if live_ttl_s := self._live_ttl_s(digest, now_s):
                    entries[digest], read = live_ttl_s, max(read, tokens)  # a read restarts the entry's own clock
                    break
        long_end = max([read, *(prefix.tokens for prefix, ttl_s in writes.items() if ttl_s == breakpoints.long_ttl_s)])
        end = max([read, *(prefix.tokens for prefix in writes)])
        return CacheUse(read, end - long_end, long_end - read, entries)


def _prefixes(chain: xxhash.xxh3_64, settings: Json, parts: list[Part]) -> list[_Prefix]:
    """The prompt up to and including each part. A change to a segment's `settings` invalidates it and all after it."""
    segments = ("tools", "system", "messages")
    prefixes, tokens, segment = [], 0, None
    for part in parts:
        if part.segment != segment:
            segment = part.segment
            in_force = [settings.get(name) for name in segments[: segments.index(segment) + 1]]
            chain.update(orjson.dumps(in_force, option=orjson.OPT_SORT_KEYS))
        chain.update(f"\0{part.segment}\0{part.role}\0".encode())
        chain.update(part.key)
        tokens += part.tokens
        prefixes.append(_Prefix(chain.intdigest(), tokens))
    return prefixes


def _lifetime_s(fields: Json, lifetimes_s: dict[str, int], path: str) -> int:
    """The `ttl` that those fields ask for; by default the shortest."""
    if (ttl := fields.get("ttl") or next(iter(lifetimes_s))) not in lifetimes_s:
        raise Refused(f"{path}.ttl: Input should be {' or '.join(map(repr, lifetimes_s))}")
    return lifetimes_s[ttl]


def _anthropic_breakpoints(request: Json, parts: list[Part]) -> _Breakpoints:
    """Entries are written only at markers, and found by looking back from one."""
    markers = {at: part.marker for at, part in enumerate(parts) if part.marker}
    holders = [at for at, part in enumerate(parts) if part.kind not in THINKING]
    if holders and (marker := request.get("cache_control")):  # it lands on the last block that can hold one
        markers.setdefault(holders[-1], marker)
    writes = {at: _lifetime_s(markers[at], _ANTHROPIC_LIFETIMES_S, "cache_control") for at in sorted(markers)}
    if len(writes) > MAX_BREAKPOINTS:
        raise Refused(f"A maximum of {MAX_BREAKPOINTS} blocks with cache_control may be provided. Found {len(writes)}.")
    if list(writes.values()) != sorted(writes.values(), reverse=True):
        raise Refused("A cache_control block with ttl='1h' must not come after one with ttl='5m'.")
    positions = [0]
    for previous, part in pairwise(parts):
        continues_run = part.kind == previous.kind and part.kind in ("tool_use", "tool_result")  # a run counts once
        positions.append(positions[-1] + (not continues_run))
    searches = [[at for at in range(end, -1, -1) if positions[end] - positions[at] < LOOK_BACK] for end in writes]
    return _Breakpoints(writes, searches, _ANTHROPIC_LIFETIMES_S["1h"])


def _anthropic_settings(request: Json, parts: list[Part]) -> Json:
    blocks = [block for part in parts for block in (part.block, *inner_blocks(part.block))]
    choice = request.get("tool_choice") or {}
    return {
        "system": [request.get("speed"), any(block.get("citations") == {"enabled": True} for block in blocks)],
        "messages": [
            [choice.get("type", "auto"), choice.get("name"), bool(choice.get("disable_parallel_tool_use"))],
            any(block.get("type") == "image" for block in blocks),
            request.get("thinking"),
            (request.get("output_config") or {}).get("effort"),
        ],
    }


def _openai_breakpoints(request: Json, parts: list[Part]) -> _Breakpoints:
    """GPT-5.6 and later. Markers are the explicit breakpoints, and implicit mode adds the ends of messages."""
    options = request.get("prompt_cache_options") or {}
    if (mode := options.get("mode") or "implicit") not in ("implicit", "explicit"):
        raise Refused("prompt_cache_options.mode: Input should be 'implicit' or 'explicit'")
    ttl_s = _lifetime_s(options, _OPENAI_LIFETIMES_S, "prompt_cache_options")
    explicit = [
        (at, _OPENAI_LIFETIMES_S.get(part.marker.get("ttl", ""), ttl_s)) for at, part in enumerate(parts) if part.marker
    ]
    search = [at for at, _ in (*explicit[:2], *explicit[-50:])]
    if mode == "explicit":
        writes = dict(explicit[-MAX_BREAKPOINTS:])
    else:
        # The system prompt's end is written too: measured calls read a shared one that has no breakpoint.
        system_end = [at for at, part in enumerate(parts) if part.segment == "system"][-1:]
        endings = _message_endings(parts)
        writes = dict.fromkeys(system_end + endings[-1:], ttl_s) | dict(explicit[1 - MAX_BREAKPOINTS :])
        search += system_end + endings[-1 - LOOK_BACK :]
    return _Breakpoints(writes, [sorted(search, reverse=True)], _OPENAI_LIFETIMES_S["12h"])


def _message_endings(parts: list[Part]) -> list[int]:
    """The parts that end a user message or a run of tool results. OpenAI counts no other message."""
    messages = [(part.turn, part.kind == "tool_result") for part in parts]
    pairs = enumerate(pairwise([*messages, None]))
    return [at for at, (message, following) in pairs if parts[at].role == "user" and message != following]


def _openai_settings(request: Json) -> Json:
    """A change to parallel tool calls, effort or the output schema invalidates the whole prompt."""
    one_call = bool((request.get("tool_choice") or {}).get("disable_parallel_tool_use"))
    return {"tools": [one_call, request.get("output_config") or {}]}
