"""What the converters share. They note a dropped field in `lost` as a dotted path, such as `messages[].name`."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from capkit.apis.api import SYSTEM_ROLES, THINKING_TYPES
from capkit.errors import CapkitError

Json = dict[str, Any]

MARKER = ("cache_control",)
SAMPLING = ("temperature", "top_p", "top_k")
# Chat requires these two names and Messages has none, so they are made up one way and recognised the other.
SCHEMA_NAME = "response"
FILE_NAME = "document.pdf"

_API_WORD = re.compile(r"[A-Za-z_]{1,40}(\d{1,2})?(_\d{8})?")

MESSAGE_FIELDS = ("role", "content", "tool_calls", "tool_call_id", *MARKER)
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
THINKING_FIELDS = ("thinking_blocks", "content_blocks", "reasoning_details")
# Handled by both converters. Stream options only ask Chat for the usage that the other APIs always send.
REQUEST_FIELDS = (
    *("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("reasoning", "max_tokens", "max_completion_tokens", "n", "stream_options"),
)
REFUSED_FIELDS = ("functions", "web_search_options", "audio")
PART = "messages[].content[]"


class Untranslatable(CapkitError):
    """The request cannot be put to the other API without changing what it asks."""

    def __init__(self, reason: str) -> None:
        super().__init__(f'{reason}; give the row a body for that route under "requests"')
        self.reason = reason


def no_spelling(what: str, kind: object) -> Untranslatable:
    """The refusal for a block, tool or role that the target lacks."""
    return Untranslatable(f"{what} of type {_api_word(kind)} has no common spelling in the route's API")


def refuse_fields(request: Json, names: Collection[str]) -> None:
    """Refuse a request that uses one of these fields, or asks for several answers."""
    for name in names:
        if request.get(name) not in (None, []):
            raise Untranslatable(f"{name} has no common spelling in the route's API")
    if request.get("n") not in (None, 1):
        raise Untranslatable("the route's API gives one answer a call, and n asks for more")


def pick(source: Json, names: Collection[str]) -> Json:
    """The named fields that are set."""
    return {name: source[name] for name in names if source.get(name) is not None}


def renamed(source: Json, names: Mapping[str, str]) -> Json:
    """The named fields that are set, under their new names."""
    return {new: source[old] for old, new in names.items() if source.get(old) is not None}


def note_others(source: Json, handled: Collection[str], path: str, lost: set[str]) -> None:
    """List every field of `source` that is set and was not handled."""
    for name, value in source.items():
        if name not in handled and value is not None and value != []:
            lost.add(f"{path}.{_api_word(name)}".lstrip("."))


def as_parts(content: Any) -> list[Json]:
    """Message content as a list of blocks; empty text gives none, since Messages rejects an empty block."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content or ())


def mark_last(blocks: list[Json], message: Json) -> list[Json]:
    """Move a Chat message's own cache marker to the block that ends it."""
    if not blocks or message.get("cache_control") is None:
        return blocks
    return [*blocks[:-1], pick(message, MARKER) | blocks[-1]]


def public_path(dotted: str) -> str:
    """A dotted path in the notation of the diff tables."""
    return "root" + re.sub(r"\.?([\w*]+)", r"['\1']", dotted).replace("[]", "[*]")


def dotted_path(public: str) -> str:
    """The inverse of `public_path`."""
    return re.sub(r"\['([\w*]+)'\]", r".\1", public).replace("[*]", "[]").removeprefix("root.")


def _api_word(name: object) -> str:
    """A field or type name, or `*` where it looks like the user's data rather than an API's word."""
    word = name.replace(":", "_") if isinstance(name, str) else ""
    return word if _API_WORD.fullmatch(word) else "*"


def limit_of(request: Json) -> int | None:
    """The output limit under either of its names."""
    limit: int | None = request.get("max_completion_tokens")
    return request.get("max_tokens") if limit is None else limit


def signed_thinking(message: Json, lost: set[str]) -> list[Json]:
    """A message's thinking as Messages blocks, from LiteLLM's, Portkey's or OpenRouter's field."""
    blocks = message.get("content_blocks") or ()
    thinking = [block for block in blocks if block["type"] in THINKING_TYPES]
    if any(block["type"] not in (*THINKING_TYPES, "text", "tool_use") for block in blocks):
        lost.add("messages[].content_blocks")
    if thinking := message.get("thinking_blocks") or thinking:
        return thinking
    for detail in message.get("reasoning_details") or ():
        anthropic = (detail.get("format") or "anthropic").startswith("anthropic")
        if anthropic and detail.get("signature"):
            thinking.append({"type": "thinking", "thinking": detail.get("text") or "", **pick(detail, ("signature",))})
        elif anthropic and detail.get("data"):
            thinking.append({"type": "redacted_thinking", "data": detail["data"]})
        else:
            lost.add("messages[].reasoning_details")
    return thinking


def function_of(entry: Json, fields: tuple[str, ...], path: str, lost: set[str]) -> Json:
    """The function in a tool or a tool call, with its cache marker from either level."""
    if entry.get("type") not in (None, "function"):
        raise no_spelling("a tool", entry["type"])
    function = entry["function"]
    note_others(entry, ("type", "function", "id", "index", *MARKER), path, lost)
    note_others(function, (*fields, *MARKER), f"{path}.function", lost)
    return pick(function, (*fields, *MARKER)) | pick(entry, MARKER)
