"""The provider's prompt cache, written from the documented rules and sharing no code with what measures it."""

import re

import msgspec
import orjson
import xxhash

from capkit.sandbox.errors import Json, Refused
from capkit.sandbox.prompt import CHARS_PER_TOKEN, Part, inner_blocks, lifetime_s

MAX_BREAKPOINTS = 4
LOOK_BACK = 20
STEP_TOKENS = 128
SHORT_S, LONG_S = 300, 3600
_MAX_ENTRIES = 200_000

# The first match wins; every other model needs 1,024 tokens.
_MINIMUM_TOKENS = [
    (re.compile(r"opus-5|(sonnet|haiku)-5[-.][5-9]|fable|mythos"), 512),
    (re.compile(r"opus-4[-.]7|haiku-3[-.]5|3[-.]5-haiku|3-haiku"), 2048),
    (re.compile(r"opus-4[-.][56]|haiku-4[-.]5"), 4096),
]
_MARKER_MODELS = re.compile(r"claude|anthropic|opus|sonnet|haiku", re.IGNORECASE)
_AUTOMATIC_MODELS = re.compile(r"gpt|\bo\d|gemini|deepseek|grok", re.IGNORECASE)


class Visit(msgspec.Struct, frozen=True):
    """What one request read and writes. `entries` maps each prefix to be stored to its lifetime."""

    read_tokens: int
    short_write_tokens: int
    long_write_tokens: int
    entries: dict[int, int]


def minimum_tokens(model: str) -> int:
    """The shortest prefix that a model caches."""
    return next((tokens for pattern, tokens in _MINIMUM_TOKENS if pattern.search(model)), 1024)


def caches_automatically(request: Json) -> bool:
    """Whether the model needs no markers. An unknown one needs none in the APIs that have a cache key."""
    model = request["model"]
    return not _MARKER_MODELS.search(model) and ("prompt_cache_key" in request or bool(_AUTOMATIC_MODELS.search(model)))


class PromptCache:
    """Prefix digests, each with its expiry time and lifetime."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[float, int]] = {}

    def visit(self, request: Json, parts: list[Part], account: str, now_s: float) -> Visit:
        """Look a request up. Nothing becomes readable until `store`."""
        chain = xxhash.xxh3_64(orjson.dumps([account, request["model"], request.get("prompt_cache_key")]))
        if caches_automatically(request):
            return self._visit_steps(chain, parts, now_s)
        return self._visit_breakpoints(chain, request, parts, now_s)

    def store(self, visit: Visit, started_s: float) -> None:
        """Make a request's entries readable. Lifetimes run from the start of the request."""
        for digest, ttl_s in visit.entries.items():
            self._entries.pop(digest, None)  # keeps the dict in order of last use
            self._entries[digest] = (started_s + ttl_s, ttl_s)
        if len(self._entries) > _MAX_ENTRIES:
            self._entries = dict(list(self._entries.items())[_MAX_ENTRIES // 2 :])

    def _live_ttl_s(self, digest: int, now_s: float) -> int | None:
        expires_s, ttl_s = self._entries.get(digest, (now_s, 0))
        return ttl_s if now_s < expires_s else None

    def _visit_steps(self, chain: xxhash.xxh3_64, parts: list[Part], now_s: float) -> Visit:
        """Automatic caching: the longest prefix seen before, in whole steps, with no charge for writing."""
        prompt = memoryview(b"".join(part.key for part in parts))
        step_bytes = STEP_TOKENS * CHARS_PER_TOKEN
        steps = min(len(prompt) // step_bytes, sum(part.tokens for part in parts) // STEP_TOKENS)
        digests = []
        for start in range(0, steps * step_bytes, step_bytes):
            chain.update(prompt[start : start + step_bytes])
            digests.append(chain.intdigest())
        first = 1024 // STEP_TOKENS
        hit = next((step for step in range(steps, first - 1, -1) if self._live_ttl_s(digests[step - 1], now_s)), 0)
        return Visit(hit * STEP_TOKENS, 0, 0, dict.fromkeys(digests[first - 1 :], SHORT_S))

    def _visit_breakpoints(self, chain: xxhash.xxh3_64, request: Json, parts: list[Part], now_s: float) -> Visit:
        """Explicit caching: entries are written only at markers, and found by looking back from one."""
        breakpoints = _breakpoints(request, parts)
        if not breakpoints:
            return Visit(0, 0, 0, {})
        prefixes = _prefixes(chain, request, parts)
        minimum = minimum_tokens(request["model"])
        entries, read, ends = {}, 0, {SHORT_S: 0, LONG_S: 0}
        for index, ttl_s in breakpoints.items():
            own_digest, own_tokens, own_position = prefixes[index]
            if own_tokens < minimum:
                continue
            entries[own_digest], ends[ttl_s] = ttl_s, own_tokens
            for digest, tokens, position in prefixes[index::-1]:
                if own_position - position >= LOOK_BACK:
                    break
                if live_ttl_s := self._live_ttl_s(digest, now_s):
                    entries[digest], read = live_ttl_s, max(read, tokens)  # a read restarts the entry's own clock
                    break
        long_end = max(read, ends[LONG_S])
        return Visit(read, max(ends[SHORT_S] - long_end, 0), long_end - read, entries)


def _breakpoints(request: Json, parts: list[Part]) -> dict[int, int]:
    """The lifetime asked for at each marked part. A top-level marker lands on the last block that can hold one."""
    marked = {index: part.ttl_s for index, part in enumerate(parts) if part.ttl_s}
    if ttl_s := lifetime_s(request):
        holders = [index for index, part in enumerate(parts) if "thinking" not in part.kind]
        marked = dict(sorted((dict.fromkeys(holders[-1:], ttl_s) | marked).items()))
    if len(marked) > MAX_BREAKPOINTS:
        raise Refused(f"A maximum of {MAX_BREAKPOINTS} blocks with cache_control may be provided. Found {len(marked)}.")
    if list(marked.values()) != sorted(marked.values(), reverse=True):
        raise Refused("A cache_control block with ttl='1h' must not come after one with ttl='5m'.")
    return marked


def _prefixes(chain: xxhash.xxh3_64, request: Json, parts: list[Part]) -> list[tuple[int, int, int]]:
    """Digest, tokens and look-back position of the prompt up to and including each part."""
    blocks = [block for part in parts for block in (part.block, *inner_blocks(part.block))]
    choice = request.get("tool_choice") or {}
    # Settings outside the prompt that invalidate it from one segment on.
    settings = {
        "system": [request.get("speed"), any(block.get("citations") == {"enabled": True} for block in blocks)],
        "messages": [
            [choice.get("type", "auto"), choice.get("name"), bool(choice.get("disable_parallel_tool_use"))],
            any(block.get("type") == "image" for block in blocks),
            request.get("thinking"),
            (request.get("output_config") or {}).get("effort"),
        ],
    }
    prefixes, tokens, position, previous_kind = [], 0, 0, ""
    for part in parts:
        if part.segment != "tools" and "system" in settings:
            chain.update(orjson.dumps(settings.pop("system")))
        if part.segment in settings:
            chain.update(orjson.dumps(settings.pop(part.segment), option=orjson.OPT_SORT_KEYS))
        chain.update(f"\0{part.segment}\0{part.role}\0".encode())
        chain.update(part.key)
        tokens += part.tokens
        position += not (part.kind == previous_kind and part.kind in ("tool_use", "tool_result"))  # a run counts once
        previous_kind = part.kind
        prefixes.append((chain.intdigest(), tokens, position))
    return prefixes
