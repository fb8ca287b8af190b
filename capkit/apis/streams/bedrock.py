"""Bedrock's streams, once decoded to a list of events: Converse's own, or a model's inside `chunk` events."""

from base64 import b64decode
from typing import Any

from capkit.apis.streams.pieces import Assembled, Event, append_text, index_of, joined, list_at, overwrite
from capkit.apis.values import as_dict, parsed, words

EVENTS = words("messageStart contentBlockStart contentBlockDelta messageStop")


def unframed(event: dict[str, Any]) -> dict[str, Any]:
    """Return an event without its frame and padding. Any other API's event comes back as it is."""
    if isinstance(event.get("payload"), dict) and isinstance(event.get("type"), str):
        event = {event["type"]: {key: value for key, value in event["payload"].items() if key != "p"}}
    if len(event) != 1:
        return event
    [(name, fields)] = event.items()
    if name.endswith("Exception"):
        return {"error": as_dict(fields) | {"type": name}}
    if name == "chunk":
        try:
            return as_dict(parsed(b64decode(str(as_dict(fields).get("bytes"))).decode()))
        except ValueError:
            return {}
    return event


def assemble(events: list[Event]) -> Assembled:
    """Fold Converse events into one response."""
    body: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    content_ends = []
    for event, end in events:
        overwrite(body, as_dict(event.get("messageStop") or event.get("metadata")))
        if update := as_dict(event.get("contentBlockStart") or event.get("contentBlockDelta")):
            block = blocks.setdefault(index_of(update, "contentBlockIndex", 0), {})
            overwrite(block, as_dict(update.get("start")))
            for kind, value in as_dict(update.get("delta")).items():
                _apply(block, kind, value)
            if "delta" in update:
                content_ends.append(end)
    content = [_whole(joined(blocks[index])) for index in sorted(blocks)]
    body["output"] = {"message": {"role": "assistant", "content": content}}
    return body, bool(body.get("stopReason")), content_ends


def _apply(block: dict[str, Any], kind: str, value: Any) -> None:
    """Add one field of a delta to its block."""
    if kind == "citation":
        list_at(block, "citations").append(value)
    elif isinstance(value, str):
        append_text(block, kind, value)
    elif isinstance(value, list):  # a tool's result
        block[kind] = as_dict(block.get(kind))
        list_at(block[kind], "content").extend(value)
    elif isinstance(value, dict):
        block[kind] = as_dict(block.get(kind))
        for key, piece in value.items():
            _apply(block[kind], key, piece)
    else:
        block[kind] = value


def _whole(block: dict[str, Any]) -> dict[str, Any]:
    """Return a block in the shape that it has unstreamed."""
    if use := as_dict(block.get("toolUse")):
        use["input"] = parsed(use.get("input") or "{}")
    if (thought := as_dict(block.get("reasoningContent"))) and "redactedContent" not in thought:
        block["reasoningContent"] = {"reasoningText": thought}
    if "citations" in block:
        content = [{"text": block.pop("text")}] if "text" in block else []
        block["citationsContent"] = {"citations": block.pop("citations"), "content": content}
    return block
