"""A request as a prompt cache sees it: its blocks in order, the prefixes that they make, and its markers."""

from bisect import bisect_left
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any

import orjson
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from capkit.apis import APIS
from capkit.apis.api import BLOCK_MARKERS, DOCUMENT_TYPES, MODEL_ROLES, SYSTEM_ROLES, TTLS_S
from capkit.apis.models import model_facts
from capkit.apis.values import Body, as_dict
from capkit.groups import grouped

SEGMENTS = ("tools", "system", "messages")  # in the order that providers cache them
PLACES = ("tools", "system", "messages", "tool results", "top level")  # where a marker can sit
ATTRIBUTION = "x-anthropic-billing-header:"  # Anthropic drops a first system block that starts with this
BYTES_PER_TOKEN = 4  # of English text; for estimates where nothing was counted

_digest_of = attrgetter("digest")
_IMAGE_BYTES = 6000  # text that costs about as many tokens as an image
_PDF_BYTES_PER_TEXT_BYTE = 12  # a page is about 100 KB of base64, and 2,000 tokens
_RETENTIONS_S = {"in_memory": 300, "in-memory": 300, "24h": 1800}  # what each promises
# Keys whose values are still the API's own wrapping, in which order means nothing and a marker may sit.
_ENVELOPES = frozenset(
    {"content", "output", "function", "tool_calls", "thinking_blocks", "source", "toolSpec", "toolUse"}
)
_MESSAGE_ENVELOPE = frozenset({"role", "content", "parts", "type", *BLOCK_MARKERS})
_TEXT_ENVELOPE = frozenset({"type", "text", *BLOCK_MARKERS})
_TOOL_RESULT_KEYS = frozenset({"tool_use_id", "tool_call_id", "toolResult", "functionResponse"})
_MODEL_ITEMS = ("reasoning", "function_call", "custom_tool_call")
# Settings that are part of the cache key, with the first segment of the prompt that a change in them loses.
KEY_SETTINGS = {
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
_SETTINGS_BY_SEGMENT = grouped(KEY_SETTINGS, KEY_SETTINGS.__getitem__)


class Block(Struct, gc=False):
    """One tool, system block or piece of a message."""

    segment: str  # one of SEGMENTS
    path: str  # in DeepDiff's notation
    role: str
    digest: int  # of role and content; markers and the order of envelope keys do not count
    size_bytes: int
    ttl_s: int | None  # the lifetime asked for, where a cache marker ends this block
    value: Any  # the request's own object: a string or a dict
    text: str | None = None  # if it is plain text

    @property
    def kind(self) -> Any:
        """The block's `type`, if it has one."""
        return self.value.get("type") if isinstance(self.value, dict) else None

    @property
    def bare(self) -> Any:
        """Its value without markers."""
        return _bare(self.value, [])

    @property
    def content(self) -> str:
        """What its digest was taken of."""
        return orjson.dumps(self.bare).decode() if self.text is None else self.text

    def holding(self, content: str) -> "Block":
        """The same block, had it this content."""
        data = content.encode()
        digest = xxh3_64_intdigest(data, _role_digest(self.role))
        block = Block(self.segment, self.path, self.role, digest, len(data), self.ttl_s, self.value, content)
        if self.text is None:
            block.text = None
            with suppress(orjson.JSONDecodeError):
                block.value = orjson.loads(data)
        return block

    @property
    def text_bytes(self) -> int:
        """Its size as a stand-in for its tokens: an inline image or PDF counts for far less than its bytes."""
        if self.size_bytes <= _IMAGE_BYTES or not isinstance(self.value, dict):
            return self.size_bytes
        if "image" in str(self.kind) or "image" in self.value or "inlineData" in self.value:
            return _IMAGE_BYTES
        if str(self.kind) in DOCUMENT_TYPES and as_dict(self.value.get("source")).get("type") in (None, "base64"):
            return max(_IMAGE_BYTES, self.size_bytes // _PDF_BYTES_PER_TEXT_BYTE)
        return self.size_bytes

    @property
    def is_answer(self) -> bool:
        """Whether it is part of an earlier answer by the model."""
        return self.role in MODEL_ROLES or (self.role == "item" and self.kind in _MODEL_ITEMS)

    @property
    def is_tool_result(self) -> bool:
        """Whether a block of a message holds what a tool returned."""
        by_key = isinstance(self.value, dict) and not _TOOL_RESULT_KEYS.isdisjoint(self.value)
        return by_key or self.role == "tool" or str(self.kind).endswith("_output")


class Prefixes(Struct, gc=False):
    """The prefixes of one prompt. Item n of each list is for its first n blocks, so item 0 is the empty prefix."""

    digests: list[int]  # equal exactly where a provider's cache would match
    sizes: list[int]  # bytes of text
    tools: int  # how many blocks are tools,
    head: int  # how many are tools or the system prompt,
    earlier: int  # and how many the previous turn sent; 0 in a conversation's first
    marked: list[int]  # those that end in a marker
    attribution: int  # the digest of the block that Anthropic ignores, or 0
    later_system: int  # a digest of the system messages that come after the first user's, or 0


class Request:
    """A request body, parsed once and only as far as it is asked about. Never change the body."""

    def __init__(self, api: str, body: Body, model: str | None = None) -> None:
        self.api, self.body = api, body
        self.model = model or body.get("model") or body.get("modelId")
        # functools.cached_property takes a lock on Python 3.11, which a log of short prompts would notice.
        self._blocks: list[Block] | None = None
        self._prefixes: Prefixes | None = None

    def __repr__(self) -> str:
        return f"<Request in {self.api} with {len(self.blocks)} blocks>"

    def with_blocks(self, blocks: list[Block], body: Body | None = None) -> "Request":
        """The request with another prompt, which its body does not show, and perhaps with other settings."""
        other = Request(self.api, body or self.body, self.model)
        other._blocks = blocks
        return other

    @property
    def blocks(self) -> list[Block]:
        """The prompt in the order that providers cache it: tools, system, messages."""
        if self._blocks is None:
            self._blocks = self._read_blocks()
        return self._blocks

    @property
    def prefixes(self) -> Prefixes:
        """Every prefix that ends with a block. Model and settings count from the segment that they affect."""
        if self._prefixes is None:
            self._prefixes = self._chain()
        return self._prefixes

    def _read_blocks(self) -> list[Block]:
        blocks: list[Block] = []
        body = self.body
        if self.api == "converse" and "toolConfig" in body:
            _add(blocks, "tools", "root['toolConfig']['tools']", "tool", as_dict(body["toolConfig"]).get("tools"))
        for key in ("tools", "functions"):
            if key in body:
                _add(blocks, "tools", f"root['{key}']", "tool", body[key])
        for key in ("system", "instructions", "systemInstruction", "system_instruction"):
            if key in body:
                _add(blocks, "system", f"root['{key}']", "system", body[key])
        key = APIS[self.api].turns_key
        if isinstance(messages := body.get(key), list):
            _add_messages(blocks, key, messages)
        else:
            _add(blocks, "messages", f"root['{key}']", "user", messages)
        if "cache_control" in body:
            _mark_last(blocks, body["cache_control"])
        return blocks

    def _chain(self) -> Prefixes:
        blocks = self.blocks
        digest, size, segment = _role_digest(str(self.model)) >> 1, 0, ""
        digests, sizes, marked = [digest], [0], []
        tools = head = attribution = later_system = 0
        has_settings = not KEY_SETTINGS.keys().isdisjoint(self.body)
        for block in blocks:
            is_ignored = False
            if block.segment is not segment:
                segment = block.segment
                if has_settings and (settings := self.settings_up_to(segment)):
                    digest = hash((digest, *settings))
                is_ignored = segment == "system" and self._ignores(block)
            if segment != "messages":
                head = len(sizes)
                tools += segment == "tools"
            elif block.role in SYSTEM_ROLES:
                later_system = hash((later_system, block.digest))
            if is_ignored:
                attribution = block.digest >> 1
            else:
                digest = hash((digest, block.digest))
                size += block.size_bytes if block.text or block.size_bytes <= _IMAGE_BYTES else block.text_bytes
            if block.ttl_s:
                marked.append(len(sizes))
            digests.append(digest)
            sizes.append(size)
        return Prefixes(digests, sizes, tools, head, _sent_before(blocks), marked, attribution, later_system)

    def _ignores(self, first_system: Block) -> bool:
        return is_attribution(first_system.text) and model_facts(str(self.model)).ignores_attribution

    def turn_keys(self) -> tuple[int, int | None]:
        """A key for this turn of a conversation, and the key of the turn that it continues, if it has a history.

        Only messages count, so a conversation is followed even if its system prompt changes.
        """
        chain = self.prefixes
        said = tuple(map(_digest_of, self.blocks[chain.head :]))
        return hash(said), hash(said[: chain.earlier - chain.head]) if chain.earlier else None

    def shared_digest(self) -> int:
        """The prefix that other conversations may share: the marked tools and system prompt, or a marked document."""
        chain = self.prefixes
        in_head = [count for count in chain.marked if count <= chain.head]
        documents = [count for count in chain.marked if count < len(self.blocks)]
        return chain.digests[in_head[-1] if in_head else documents[0] if documents else chain.head]

    def marker_place(self, count: int) -> str:
        """Where the marker sits that ends the first `count` blocks."""
        block = self.blocks[count - 1]
        if count == len(self.blocks) and self.body.get("cache_control") and not _marker_ttl_s(block.value):
            return "top level"
        return "tool results" if block.segment == "messages" and block.is_tool_result else block.segment

    @property
    def ttl_s(self) -> int | None:
        """The lifetime that the request asks for as a whole, rather than on a marker."""
        if "prompt_cache_options" in self.body:
            return TTLS_S.get(str(as_dict(self.body["prompt_cache_options"]).get("ttl")))
        return _RETENTIONS_S.get(str(self.body.get("prompt_cache_retention")))

    @property
    def is_explicit(self) -> bool:
        """Whether it switches automatic caching off, leaving only its own markers."""
        return as_dict(self.body.get("prompt_cache_options")).get("mode") == "explicit"

    def settings_digest(self, segment: str | None = None) -> int:
        """A digest of the settings that the cache depends on, from one segment of the prompt onward or at all."""
        ordered = []
        for name in _SETTINGS_BY_SEGMENT[segment] if segment else KEY_SETTINGS:
            if name in self.body:
                value = self.body[name]
                # Two levels are envelope; anything deeper is a schema, whose key order counts.
                ordered.append((name, sorted(value.items()) if isinstance(value, dict) else value))
        return xxh3_64_intdigest(orjson.dumps(ordered))

    def settings_up_to(self, segment: str) -> list[int]:
        """Digests of the settings that count in a segment. None if it has none, so that they leave no trace."""
        reached = SEGMENTS[: SEGMENTS.index(segment) + 1]
        return [
            self.settings_digest(name)
            for name in reached
            if not self.body.keys().isdisjoint(_SETTINGS_BY_SEGMENT[name])
        ]


def is_attribution(text: Any) -> bool:
    """Whether a first system block is the one that Claude Code adds and Anthropic ignores."""
    return isinstance(text, str) and text.startswith(ATTRIBUTION) and "\n" not in text.rstrip()


def common_start(one: str, other: str) -> int:
    """How many characters two texts start with in common."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length]))


def _sent_before(blocks: list[Block]) -> int:
    """How many blocks come before the model's latest answer; none if it has not answered yet."""
    place = len(blocks) - 1
    while place >= 0 and not blocks[place].is_answer:
        place -= 1
    while place > 0 and blocks[place - 1].is_answer:
        place -= 1
    return max(place, 0)


def _add_messages(blocks: list[Block], key: str, messages: list[Any]) -> None:
    segment = "system"
    for index, message in enumerate(messages):
        role = message.get("role") if isinstance(message, dict) else None
        if role not in SYSTEM_ROLES:
            segment = "messages"
        if not isinstance(role, str):
            _add_one(blocks, segment, f"root['{key}'][{index}]", "item", message)
            continue
        content = "parts" if "parts" in message else "content"
        value, path = message.get(content), _content_path(key, index, content)
        if value and type(value) is str:  # most turns of a long conversation
            data = value.encode()
            blocks.append(
                Block(segment, path, role, xxh3_64_intdigest(data, _role_digest(role)), len(data), None, value, value)
            )
        else:
            _add(blocks, segment, path, role, value)
        if len(message) == 2 and content in message:
            continue
        # Tool calls, their ids and reasoning sit beside the content in Chat.
        if rest := {name: value for name, value in message.items() if value and name not in _MESSAGE_ENVELOPE}:
            _add_one(blocks, segment, f"root['{key}'][{index}]", role, rest)
        _mark_last(blocks, message.get("cache_control"))


def _add(blocks: list[Block], segment: str, path: str, role: str, value: Any) -> None:
    """Add a list of blocks, or one."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            _add_one(blocks, segment, f"{path}[{index}]", role, item)
    elif value:
        _add_one(blocks, segment, path, role, value)


def _add_one(blocks: list[Block], segment: str, path: str, role: str, value: Any) -> None:
    text, ttl_s = value, None
    if isinstance(value, dict):
        if "cachePoint" in value:
            return _mark_last(blocks, value["cachePoint"] or {})
        # A string and a text block that holds it are the same prompt.
        text = value.get("text") if _TEXT_ENVELOPE.issuperset(value) else None
        ttl_s = None if BLOCK_MARKERS.isdisjoint(value) else _marker_ttl_s(value)
    if isinstance(text, str):
        data = text.encode()
    else:
        inner_ttls_s: list[int] = []
        text, data = None, orjson.dumps(_bare(value, inner_ttls_s))
        ttl_s = inner_ttls_s[-1] if inner_ttls_s else None
    digest = xxh3_64_intdigest(data, _role_digest(role))
    blocks.append(Block(segment, path, role, digest, len(data), ttl_s, value, text))


@lru_cache(maxsize=4096)
def _content_path(key: str, index: int, content: str) -> str:
    return f"root['{key}'][{index}]['{content}']"


@lru_cache(maxsize=64)
def _role_digest(role: str) -> int:
    return xxh3_64_intdigest(role.encode())


def _bare(value: Any, markers: list[int]) -> Any:
    """Drop markers (noting their lifetimes) and sort envelope keys. Schemas and arguments keep their order."""
    if isinstance(value, list):
        return [_bare(item, markers) for item in value]
    if not isinstance(value, dict):
        return value
    bare = {}
    for key in sorted(value):
        if key not in BLOCK_MARKERS:
            bare[key] = _bare(value[key], markers) if key in _ENVELOPES else value[key]
    if len(bare) < len(value) and (ttl_s := _marker_ttl_s(value)):
        markers.append(ttl_s)
    return bare


def _marker_ttl_s(block: Any) -> int | None:
    if not isinstance(block, dict):
        return None
    return _ttl_s(block.get("cache_control")) or _ttl_s(block.get("prompt_cache_breakpoint"), "30m")


def _ttl_s(marker: Any, default: str = "5m") -> int | None:
    return TTLS_S.get(str(marker.get("ttl")), TTLS_S[default]) if isinstance(marker, dict) else None


def _mark_last(blocks: list[Block], marker: Any) -> None:
    if blocks and blocks[-1].ttl_s is None:
        blocks[-1].ttl_s = _ttl_s(marker)
