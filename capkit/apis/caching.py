"""How each family of models caches a prompt, and the ways in which a request asks for it."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec

from capkit.apis.models import model_name
from capkit.apis.names import MODEL_ROLES, TTLS_S
from capkit.apis.prompt import Block

USUAL_TTL_S = 300
LONG_TTL_S = 3600  # a lifetime of this or more is sold at the dearer write rate
TEMPLATE_TOKENS = 64  # a server reads up to about this much of its own chat template even when cold
BYTES_PER_TOKEN = 4  # of English text; for estimates where nothing was counted
SHORTEST_CACHED_BYTES = 1024 * BYTES_PER_TOKEN
_IMAGE_BYTES = 6000  # text that costs about as many tokens as an image


class CacheRule(msgspec.Struct, frozen=True):
    """What a provider documents about one family of models."""

    automatic: bool | None  # whether it caches unasked; None for a model that capkit does not know
    min_tokens: int  # a shorter prefix is silently left uncached
    ttl_s: int = USUAL_TTL_S  # the lifetime that applies unless another is asked for
    long_ttl_s: int | None = None  # the longer lifetime on offer
    refresh: bool = True  # whether a read restarts the lifetime
    any_prefix: bool = False  # whether it stores every prefix, rather than only those that end at a breakpoint
    documented: bool = True  # False where the lifetime or the refresh is capkit's assumption


# The first pattern that matches the start of a model's name applies. Names have dashes for dots.
_RULES = (
    (r"claude-(opus-4-[56]|haiku-4-5|4-[56]-opus|4-5-haiku)", CacheRule(False, 4096, long_ttl_s=3600)),
    (r"claude-(opus-4-7|3-5-haiku|3-haiku|haiku-3)", CacheRule(False, 2048, long_ttl_s=3600)),
    (r"claude-(opus-5|sonnet-5-[5-9]\b|haiku-5|fable|mythos)", CacheRule(False, 512, long_ttl_s=3600)),
    (r"claude", CacheRule(False, 1024, long_ttl_s=3600)),
    (r"gpt-(5-[6-9]\b|[6-9])", CacheRule(True, 1024, 1800, 43_200)),
    (r"gpt-(4o|4-1|5)|o[134]\b", CacheRule(True, 1024, any_prefix=True)),
    (r"gemini-2-5", CacheRule(True, 2048, refresh=False, any_prefix=True, documented=False)),
    (r"gemini-[3-9]", CacheRule(True, 4096, refresh=False, any_prefix=True, documented=False)),
    (r"deepseek-(chat|reasoner|v[3-9])", CacheRule(True, 1024, 3600, any_prefix=True, documented=False)),
)
_UNKNOWN = CacheRule(None, 1024, documented=False)

# Settings that are part of the cache key, with the first segment of the prompt that a change in them loses.
_KEY_SETTINGS = {
    "prompt_cache_key": "tools",
    "parallel_tool_calls": "tools",
    "response_format": "tools",
    "text": "tools",
    "verbosity": "tools",
    "cachedContent": "tools",
    "speed": "system",
    "tool_choice": "messages",
    "thinking": "messages",
    "reasoning": "messages",
    "reasoning_effort": "messages",
    "output_config": "messages",
}


@lru_cache(maxsize=1024)
def cache_rule(model: str | None) -> CacheRule:
    """The caching rule for a model."""
    name = model_name(model or "").replace(".", "-")
    return next((rule for pattern, rule in _RULES if re.match(pattern, name)), _UNKNOWN)


def way_of_asking(request: Mapping[str, Any], marked: bool) -> str | None:
    """How a request asks for caching in so many words: `marker`, `stored cache`, `cache key`, or not at all."""
    if marked:
        return "marker"
    if request.get("cachedContent"):
        return "stored cache"
    keyed = any(map(request.get, ("prompt_cache_options", "prompt_cache_key", "prompt_cache_retention")))
    return "cache key" if keyed and not caching_is_explicit(request) else None


def request_ttl_s(request: Mapping[str, Any]) -> int | None:
    """The lifetime that a request asks for as a whole, rather than on a marker."""
    options = request.get("prompt_cache_options")
    if isinstance(options, dict) and isinstance(options.get("ttl"), str):
        return TTLS_S.get(options["ttl"])
    # The provider promises only about half an hour of this retention.
    return 1800 if request.get("prompt_cache_retention") == "24h" else None


def caching_is_explicit(request: Mapping[str, Any]) -> bool:
    """Whether a request switches automatic caching off, leaving only its own markers."""
    options = request.get("prompt_cache_options")
    return isinstance(options, dict) and options.get("mode") == "explicit"


def text_bytes(block: Block) -> int:
    """A block's size as a stand-in for its tokens: an inline image counts for far less than its bytes."""
    if block.size_bytes > _IMAGE_BYTES and isinstance(block.value, dict):
        kind = str(block.value.get("type"))
        if "image" in kind or "image" in block.value or "inlineData" in block.value:
            return _IMAGE_BYTES
    return block.size_bytes


def is_answer(block: Block) -> bool:
    """Whether a block is part of an earlier answer by the model."""
    if block.role == "item" and isinstance(block.value, dict):
        return block.value.get("type") in ("reasoning", "function_call", "custom_tool_call")
    return block.role in MODEL_ROLES


def key_settings(request: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """The settings of a request that its cache entries depend on, as (name, first segment affected, value)."""
    return [(name, segment, request[name]) for name, segment in _KEY_SETTINGS.items() if name in request]


def upstream_host(body: Any, headers: Mapping[str, str]) -> str | None:
    """A gateway's label for the upstream that served a call, where it gives one. It may hold a secret."""
    if isinstance(body, dict) and isinstance(body.get("provider"), str):
        return str(body["provider"])
    for name, value in headers.items():
        if name.endswith(("-model-id", "-last-used-option-index", "-upstream", "-upstream-host")):
            return value
    return None
