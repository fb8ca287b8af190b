"""A Messages request as the simulated provider sees it: parts in cache order, with token counts."""

from collections.abc import Iterator
from typing import Any

import msgspec
import orjson

from capkit.sandbox.errors import Json, Refused

CHARS_PER_TOKEN = 4
MEDIA_TOKENS = 1200  # an image or PDF is billed by what it shows, not by the length of its base64
_LIFETIMES_S = {"5m": 300, "1h": 3600}


class Part(msgspec.Struct, frozen=True):
    """One cacheable block. `turn` is its message's index, `key` what the cache compares, `ttl_s` its marker."""

    segment: str
    turn: int
    role: str
    block: Json
    text: str
    key: bytes
    tokens: int
    ttl_s: int | None

    @property
    def kind(self) -> str:
        """The block's type."""
        return self.block.get("type") or "custom"


def count_tokens(text: str) -> int:
    """Tokens in a text, at a flat rate."""
    return -(-len(text) // CHARS_PER_TOKEN)


def to_json(value: Any) -> str:
    """Compact JSON text."""
    return orjson.dumps(value).decode()


def blocks_of(content: Any) -> list[Json]:
    """Content as a list of blocks; a string is one text block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def all_blocks(request: Json) -> Iterator[tuple[str, int, str, Json]]:
    """Segment, turn, role and block, for everything in the prompt, in cache order."""
    for tool in request.get("tools") or []:
        yield "tools", -1, "system", tool
    for block in blocks_of(request.get("system")):
        yield "system", -1, "system", block
    for turn, message in enumerate(request["messages"]):
        for block in blocks_of(message.get("content")):
            yield "messages", turn, message["role"], block


def inner_blocks(block: Json) -> list[Json]:
    """The blocks inside a tool result."""
    return blocks_of(block.get("content")) if block.get("type") == "tool_result" else []


def lifetime_s(holder: Json) -> int | None:
    """The lifetime that a block's or a request's own marker asks for."""
    marker = holder.get("cache_control")
    if not marker:
        return None
    if (ttl := marker.get("ttl") or "5m") not in _LIFETIMES_S:
        raise Refused("cache_control.ttl: Input should be '5m' or '1h'")
    return _LIFETIMES_S[ttl]


def read_parts(request: Json) -> list[Part]:
    """The prompt's parts, in cache order."""
    parts = []
    for segment, turn, role, block in all_blocks(request):
        text, key, tokens = _read_tool(block) if segment == "tools" else _read_block(block)
        ttl_s = lifetime_s(block) or next(filter(None, map(lifetime_s, inner_blocks(block))), None)
        parts.append(Part(segment, turn, role, block, text, key, tokens, ttl_s))
    return parts


def _read_tool(tool: Json) -> tuple[str, bytes, int]:
    # The order of a tool's own fields is envelope; the order inside its schema is prompt.
    shown = orjson.dumps([tool.get("name"), tool.get("description") or "", tool.get("input_schema")])
    return "", shown + (b"strict" if tool.get("strict") else b""), len(shown) // CHARS_PER_TOKEN


def _read_block(block: Json) -> tuple[str, bytes, int]:
    """What the model can read of a block, what the cache compares, and the tokens billed."""
    kind, source = block.get("type"), block.get("source")
    if kind in ("text", "thinking"):
        text = block[kind]
    elif kind == "tool_use":
        text = block["name"] + to_json(block.get("input"))
    elif kind in ("tool_result", "search_result"):
        return _read_nested(block.get("content"))
    elif kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        return _read_nested(source.get("data") or source.get("content"))
    elif kind in ("image", "document"):
        return "", orjson.dumps(source), MEDIA_TOKENS
    else:
        text = to_json({name: value for name, value in block.items() if name != "cache_control"})
    return text, text.encode(), count_tokens(text)


def _read_nested(content: Any) -> tuple[str, bytes, int]:
    read = [_read_block(block) for block in blocks_of(content)]
    return "\n".join(each[0] for each in read), b"\0".join(each[1] for each in read), sum(each[2] for each in read)
