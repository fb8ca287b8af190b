"""Assemble an Anthropic Messages stream."""

from typing import Any

from capkit.apis.streams.pieces import Assembled, Event, append_text, index_of, joined, list_at, overwrite
from capkit.apis.values import as_dict, dicts, parsed


def assemble(events: list[Event]) -> Assembled:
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
