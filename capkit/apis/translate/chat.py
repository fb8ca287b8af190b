"""Reading the parts of a Chat request that have several spellings, for the two converters that start from one."""

from capkit.apis.names import SYSTEM_ROLES, THINKING_TYPES
from capkit.apis.translate.fields import MARKER, Json, no_spelling, note_others, pick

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
