"""A provider that caches and bills by the published rules. It answers Claude in Messages, and other models in Chat."""

import json
import random
import re
import time
from typing import NamedTuple

from simulated.answers import answer, chat_usage, messages_usage

CLAUDE, OLDER_GPT, NEWER_GPT = "claude-sonnet-4-6", "gpt-4.1", "gpt-6"
PRICES = {  # USD per million tokens
    CLAUDE: {"input": 3.0, "output": 15.0, "cache_read": 0.3, "cache_write": 3.75, "cache_write_1h": 6.0},
    OLDER_GPT: {"input": 2.0, "output": 8.0, "cache_read": 0.5, "cache_write": 2.0, "cache_write_1h": 2.0},
    NEWER_GPT: {"input": 1.2, "output": 9.6, "cache_read": 0.12, "cache_write": 1.5, "cache_write_1h": 3.0},
}
CHARACTERS_PER_TOKEN = 4
OUTPUT_TOKENS = 50
LOOK_BACK = 20
STEP_TOKENS = 128
HOUR_S = 3600
NEWER_GPT_TTL_S = 1800
MIN_TOKENS = {"claude-haiku-4-5": 4096, "claude-fable-5-1": 512}  # 1,024 for the rest
ATTRIBUTION = re.compile(r"x-anthropic-billing-header:[^\n]*")


class Block(NamedTuple):
    role: str
    text: str
    marker: dict | None
    ends_message: bool


class Prefix(NamedTuple):
    key: int
    tokens: int


class Provider:
    """Call it with a request. `eviction` is the chance that a call finds all of its entries gone."""

    def __init__(self, clock=time.monotonic, eviction=0.0, seed=0, short_ttl_s=300):
        self.clock, self.eviction, self.short_ttl_s = clock, eviction, short_ttl_s
        self.random = random.Random(seed)
        self.entries = {}  # by a prefix's key: when it was last used, and its lifetime
        self.calls = 0
        self.bill_usd = 0.0

    def __call__(self, request, cache=0):
        """Answer from one of any number of separate caches."""
        self.calls += 1
        model, blocks = request["model"], _blocks(request)
        family = _family(model)
        rule = {CLAUDE: self._by_marker, OLDER_GPT: self._by_step, NEWER_GPT: self._by_boundary}[family]
        tried, stored = rule(request, blocks, hash((model, cache)))
        read, written, long = self._read_and_write(tried, stored, MIN_TOKENS.get(model, 1024))

        prompt = sum(len(block.text) for block in blocks) // CHARACTERS_PER_TOKEN
        plain = prompt - read - written
        output = min(OUTPUT_TOKENS, request.get("max_tokens", request.get("max_completion_tokens", OUTPUT_TOKENS)))
        billed = {"input": plain, "cache_read": read, "cache_write": written - long, "cache_write_1h": long}
        self.bill_usd += cost_usd(billed | {"output": output}, PRICES[family])
        if family == CLAUDE:
            usage = messages_usage(plain, read, written, output, long)
        else:
            usage = chat_usage(prompt, read, written if family == NEWER_GPT else None, output)
        return answer(model, usage, "Yes." * output)

    def _read_and_write(self, tried, stored, min_tokens):
        """Read the longest live prefix of those tried, and store the others: tokens read, written, written for long."""
        now_s = self.clock()
        evicted = self.random.random() < self.eviction
        live = {}
        for prefix in tried:
            used_s, ttl_s = self.entries.get(prefix.key, (now_s, 0))
            if now_s - used_s < ttl_s and not evicted:
                live[prefix] = ttl_s
            else:
                self.entries.pop(prefix.key, None)
        hit = max(live, key=lambda prefix: prefix.tokens, default=None)
        read = hit.tokens if hit else 0
        stored = {prefix: ttl_s for prefix, ttl_s in stored.items() if prefix.tokens >= min_tokens}
        for prefix in [*stored, hit] if hit else stored:
            self.entries[prefix.key] = (now_s, live.get(prefix) or stored[prefix])
        end = max([read, *(prefix.tokens for prefix in stored)])
        long_end = max([read, *(prefix.tokens for prefix, ttl_s in stored.items() if ttl_s == HOUR_S)])
        return read, end - read, long_end - read

    # Each rule gives the prefixes that a request tries to read, and those that it stores, with their lifetimes.

    def _by_marker(self, request, blocks, root):
        prefixes = _prefixes(blocks, root)
        markers = {place: block.marker for place, block in enumerate(blocks) if block.marker}
        if "cache_control" in request:
            markers.setdefault(len(blocks) - 1, request["cache_control"])
        tried = [prefix for place in markers for prefix in prefixes[: place + 1][-LOOK_BACK:]]
        return tried, {
            prefixes[place]: HOUR_S if marker.get("ttl") == "1h" else self.short_ttl_s
            for place, marker in markers.items()
        }

    def _by_step(self, request, blocks, root):
        text, step = "".join(block.text for block in blocks), STEP_TOKENS * CHARACTERS_PER_TOKEN
        steps = [Block("", text[end - step : end], None, False) for end in range(step, len(text) + 1, step)]
        prefixes = _prefixes(steps, root)
        return prefixes, dict.fromkeys(prefixes, self.short_ttl_s)

    def _by_boundary(self, request, blocks, root):
        placed = list(zip(blocks, _prefixes(blocks, root), strict=True))
        tried = stored = [prefix for block, prefix in placed if block.marker and "mode" in block.marker]
        if request.get("prompt_cache_options", {}).get("mode") != "explicit":
            opening = [prefix for block, prefix in placed if block.role == "opening"][-1:]
            endings = [prefix for block, prefix in placed if block.ends_message]
            stored = stored + opening + endings[-1:]
            tried = stored + endings[-1 - LOOK_BACK :]
        return tried, dict.fromkeys(stored, NEWER_GPT_TTL_S)


def cost_usd(tokens, prices):
    return sum(count * prices[kind] for kind, count in tokens.items()) / 1e6


def parts(content):
    """A system prompt or a message's content as a list of blocks."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or [])


def _family(model):
    if model.startswith("claude"):
        return CLAUDE
    return NEWER_GPT if model.startswith(("gpt-5.6", "gpt-6")) else OLDER_GPT


def _blocks(request):
    """The prompt in the order that it is cached: tools, the opening system prompt, and messages."""
    messages = list(request["messages"])
    system = parts(request.get("system"))
    while messages and messages[0]["role"] in ("system", "developer"):
        system += parts(messages.pop(0)["content"])
    if system and ATTRIBUTION.fullmatch(system[0]["text"]):
        del system[0]
    groups = [("tools", request.get("tools", [])), ("opening", system)]
    groups += [(message["role"], parts(message.get("content")) + message.get("tool_calls", [])) for message in messages]
    return [
        _block(role, part, ends_message=number == len(group))
        for role, group in groups
        for number, part in enumerate(group, 1)
    ]


def _block(role, part, ends_message):
    bare = dict(part)
    marker = bare.pop("cache_control", None) or bare.pop("prompt_cache_breakpoint", None)
    return Block(role, bare.get("text") or bare.get("thinking") or json.dumps(bare), marker, ends_message)


def _prefixes(blocks, key):
    prefixes, characters = [], 0
    for block in blocks:
        key, characters = hash((key, block.role, block.text)), characters + len(block.text)
        prefixes.append(Prefix(key, characters // CHARACTERS_PER_TOKEN))
    return prefixes
