"""Anthropic's Messages API."""

from typing import Any

from capkit.apis.api import THINKING_TYPES, Api, Assembled, Choice, Event, Sending, texts_of, tool_call_of
from capkit.apis.values import Body, append_text, as_dict, dicts, index_of, joined, list_at, overwrite, parsed


def _read(body: Body) -> Choice:
    """Read an Anthropic message."""
    content = body.get("content")
    calls = [
        tool_call_of(b.get("id"), b.get("name"), b.get("input")) for b in dicts(content) if b.get("type") == "tool_use"
    ]
    return Choice(content, texts_of(content), calls, body.get("stop_reason"))


def _assemble(events: list[Event]) -> Assembled:
    """Fold the events into one message."""
    body: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    content_ends, stopped = [], False
    for event, end in events:
        kind = event.get("type")
        if kind == "content_block_delta":
            block = blocks.setdefault(index_of(event, "index", len(blocks) - 1), {})
            if _apply(block, as_dict(event.get("delta"))):
                content_ends.append(end)
        elif kind == "content_block_start":
            block = as_dict(event.get("content_block"))
            # A start that reuses an index goes on filling the first block, as it does in the official client.
            overwrite(blocks.setdefault(index_of(event, "index", len(blocks)), {}), block)
            if block.get("text") or block.get("thinking") or block.get("input"):
                content_ends.append(end)
        elif kind == "message_start":
            overwrite(body, as_dict(event.get("message")))
            blocks.update(enumerate(dicts(body.get("content"))))
        elif kind in ("message_delta", "message_stop"):
            overwrite(body, as_dict(event.get("delta")))
            overwrite(body, event, skip=("type", "delta"))  # usage is cumulative, so it is never added up
            stopped = stopped or kind == "message_stop"
    for block in blocks.values():
        if arguments := joined(block.pop("partial_json", "")):
            block["input"] = parsed(arguments)
    body["content"] = [blocks[index] for index in sorted(blocks)]
    return body, stopped or bool(body.get("stop_reason")), content_ends


def _apply(block: dict[str, Any], delta: dict[str, Any]) -> bool:
    """Add a delta to its block, and say whether it carried content."""
    carried = False
    for key, value in delta.items():
        if key == "type":
            continue
        if key == "citation":
            list_at(block, "citations").append(value)
        elif isinstance(value, str) and key != "signature":
            append_text(block, key, value)
            carried = carried or bool(value)
        else:
            overwrite(block, {key: value})
    return carried


def _hand_back(answer: Body, results: dict[str, str], reasoning: bool) -> list[Body]:
    blocks = [block for block in dicts(answer.get("content")) if reasoning or block.get("type") not in THINKING_TYPES]
    replies = [{"type": "tool_result", "tool_use_id": call, "content": result} for call, result in results.items()]
    return [{"role": "assistant", "content": blocks}, *([{"role": "user", "content": replies}] if replies else [])]


API = Api(
    name="messages",
    url_pattern=r"/messages$|anthropic.*/invoke(-with-response-stream)?$|:(stream)?rawpredict$",
    turns_key="messages",
    is_answer=lambda body: body.get("type") == "message" or type(body.get("content")) is list or "stop_reason" in body,
    names_tool_calls=True,
    interleaves_reasoning=True,
    is_event=lambda event: str(event.get("type")).startswith(("message_", "content_block_")),
    sending=Sending(
        endpoint="/v1/messages",
        # Later versions reject `temperature`, so a body recorded without its version goes under the oldest.
        headers={"anthropic-version": "2023-06-01"},
        key_headers=("x-api-key",),
        usual_model="claude-sonnet-4-6",
        limit_key=lambda model: "max_tokens",
        needs_limit=True,
        counts_cache_apart=True,
        hand_back=_hand_back,
    ),
    read_answer=_read,
    assemble=_assemble,
)
