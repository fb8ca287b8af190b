"""A request as the prompt cache sees it: an ordered list of blocks, some of them marked."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
from xxhash import xxh3_64_intdigest

from capkit.apis.names import BLOCK_MARKERS, SYSTEM_ROLES, TTLS_S

SEGMENTS = ("tools", "system", "messages")  # in the order that providers cache them
# Keys whose values are still the API's own wrapping, in which order means nothing and a marker may sit.
_ENVELOPES = frozenset(
    {"content", "output", "function", "tool_calls", "thinking_blocks", "source", "toolSpec", "toolUse"}
)
_MESSAGE_ENVELOPE = frozenset({"role", "content", "parts", "type", *BLOCK_MARKERS})


class Block(NamedTuple):
    """One tool, system block or piece of a message."""

    segment: str  # one of SEGMENTS
    path: str  # in DeepDiff's notation
    role: str
    digest: int  # of role and content; markers and the order of envelope keys do not count
    size_bytes: int
    ttl_s: int | None  # the lifetime asked for, where a cache marker ends this block
    value: Any  # the request's own object: a string or a dict

    @property
    def text(self) -> str | None:
        """The block's text, if it is plain text."""
        return _plain_text(self.value)


def prompt_blocks(api: str, request: dict[str, Any]) -> list[Block]:
    """The prompt in the order that providers cache it: tools, system, messages."""
    blocks: list[Block] = []
    for segment, path, role, value in _pieces(api, request):
        if isinstance(value, dict) and "cachePoint" in value:
            _mark_last(blocks, value["cachePoint"] or {})
        elif segment == "marker":
            _mark_last(blocks, value)
        else:
            text = _plain_text(value)
            markers: list[int] = []
            data = orjson.dumps(_bare(value, markers)) if text is None else text.encode()
            ttl_s = _marker_ttl_s(value) or (markers[-1] if markers else None)
            digest = xxh3_64_intdigest(data, xxh3_64_intdigest(role.encode()))
            blocks.append(Block(segment, path, role, digest, len(data), ttl_s, value))
    _mark_last(blocks, request.get("cache_control"))
    return blocks


def common_start(one: str, other: str) -> int:
    """How many characters two texts start with in common."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: not one.startswith(other[:length]))


def without_marker(value: Any) -> Any:
    """A block's value without a Messages marker of its own."""
    return {key: item for key, item in value.items() if key != "cache_control"} if isinstance(value, dict) else value


def _pieces(api: str, request: dict[str, Any]) -> Iterator[tuple[str, str, str, Any]]:
    """Yield (segment, path, role, value). The segment `marker` stands for a marker on a whole message."""
    config = request.get("toolConfig")
    if api == "converse" and isinstance(config, dict):
        yield from _each("tools", "root['toolConfig']['tools']", "tool", config.get("tools"))
    for key in ("tools", "functions"):
        yield from _each("tools", f"root['{key}']", "tool", request.get(key))
    for key in ("system", "instructions", "systemInstruction", "system_instruction"):
        yield from _each("system", f"root['{key}']", "system", request.get(key))
    key = {"responses": "input", "gemini": "contents"}.get(api, "messages")
    messages = request.get(key)
    if not isinstance(messages, list):
        yield from _each("messages", f"root['{key}']", "user", messages)
        return
    segment = "system"
    for index, message in enumerate(messages):
        path = f"root['{key}'][{index}]"
        role = message.get("role") if isinstance(message, dict) else None
        if role not in SYSTEM_ROLES:
            segment = "messages"
        if not isinstance(role, str):
            yield segment, path, "item", message
            continue
        content = "parts" if "parts" in message else "content"
        yield from _each(segment, f"{path}['{content}']", role, message.get(content))
        if not _MESSAGE_ENVELOPE.issuperset(message):
            # Tool calls, their ids and reasoning sit beside the content in Chat.
            rest = {name: value for name, value in message.items() if value and name not in _MESSAGE_ENVELOPE}
            if rest:
                yield segment, path, role, rest
        if "cache_control" in message:
            yield "marker", path, role, message["cache_control"]


def _each(segment: str, path: str, role: str, value: Any) -> list[tuple[str, str, str, Any]]:
    if isinstance(value, list):
        return [(segment, f"{path}[{index}]", role, item) for index, item in enumerate(value)]
    return [(segment, path, role, value)] if value else []


def _plain_text(value: Any) -> str | None:
    """A string and a text block that holds it are the same prompt."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and isinstance(value.get("text"), str):
        return value["text"] if all(key in ("type", "text") or key in BLOCK_MARKERS for key in value) else None
    return None


def _bare(value: Any, markers: list[int]) -> Any:
    """Drop markers (noting their lifetimes) and sort envelope keys. Schemas and arguments keep their order."""
    if isinstance(value, list):
        return [_bare(item, markers) for item in value]
    if not isinstance(value, dict):
        return value
    bare = {
        key: _bare(value[key], markers) if key in _ENVELOPES else value[key]
        for key in sorted(value)
        if key not in BLOCK_MARKERS
    }
    if ttl_s := _marker_ttl_s(value):
        markers.append(ttl_s)
    return bare


def _marker_ttl_s(block: Any) -> int | None:
    if not isinstance(block, dict):
        return None
    return _ttl_s(block.get("cache_control")) or _ttl_s(block.get("prompt_cache_breakpoint"), "30m")


def _ttl_s(marker: Any, default: str = "5m") -> int | None:
    return TTLS_S.get(str(marker.get("ttl")), TTLS_S[default]) if isinstance(marker, dict) else None


def _mark_last(blocks: list[Block], marker: Any) -> None:
    if blocks and blocks[-1].ttl_s is None and (ttl_s := _ttl_s(marker)):
        blocks[-1] = blocks[-1]._replace(ttl_s=ttl_s)
