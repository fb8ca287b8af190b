"""Messages stream events, the form in which every answer travels inside the sandbox."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import orjson

from capkit.sandbox.errors import Json
from capkit.sandbox.prompt import to_json

PIECE_CHARS = 40
MAX_PIECES = 80  # a block; past it the pieces grow, so that a very long answer stays quick
_ENDING = ("stop_reason", "stop_sequence", "stop_details")
_FINAL_USAGE = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")


def events_of(message: Json) -> Iterator[Json]:
    """A finished message as the events that would have streamed it."""
    usage = message["usage"]
    late = {name: usage[name] for name in ("output_tokens_details", "server_tool_use") if name in usage}
    early = {name: value for name, value in usage.items() if name not in late} | {"output_tokens": 1}
    yield {"type": "message_start", "message": {**message, "content": [], **dict.fromkeys(_ENDING), "usage": early}}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        start, deltas = _split(block)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    final = {name: usage[name] for name in _FINAL_USAGE if name in usage} | late
    yield {"type": "message_delta", "delta": {name: message.get(name) for name in _ENDING}, "usage": final}
    yield {"type": "message_stop"}


def _split(block: Json) -> tuple[Json, list[Json]]:
    """A block as its empty start and the deltas that fill it."""
    kind = block["type"]
    if "input" in block:
        return {**block, "input": {}}, _pieces("input_json_delta", "partial_json", to_json(block["input"]))
    if kind not in ("text", "thinking"):
        return block, []
    start, deltas = {**block, kind: ""}, _pieces(f"{kind}_delta", kind, block[kind])
    if "signature" in block:
        start["signature"] = ""
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
    if block.get("citations"):
        start["citations"] = []
        deltas[:0] = [{"type": "citations_delta", "citation": citation} for citation in block["citations"]]
    return start, deltas


def _pieces(kind: str, field: str, text: str) -> list[Json]:
    size = max(PIECE_CHARS, len(text) // MAX_PIECES + 1)
    return [{"type": kind, field: text[start : start + size]} for start in range(0, len(text), size)]


def absorb(message: Json, event: Json) -> None:
    """Grow a message by one event."""
    kind = event["type"]
    if kind == "message_start":
        message.update(event["message"], content=[], usage=dict(event["message"].get("usage") or {}))
    elif kind == "content_block_start":
        message["content"].append(dict(event["content_block"]))
    elif kind == "content_block_delta":
        block = message["content"][-1]
        for field, piece in event["delta"].items():
            if field == "citation":
                block["citations"] = [*(block.get("citations") or []), piece]
            elif field != "type":
                block[field] = block.get(field, "") + piece
    elif kind == "content_block_stop" and "partial_json" in (block := message["content"][-1]):
        with suppress(orjson.JSONDecodeError):  # arguments that do not parse stay as they came
            block["input"] = orjson.loads(block["partial_json"] or "{}")
            del block["partial_json"]
    elif kind == "message_delta":
        message.update(event["delta"])
        message["usage"].update(event.get("usage") or {})


def arguments_of(block: Json) -> str:
    """A tool call's arguments as JSON text."""
    return block.get("partial_json") or to_json(block["input"])


def encode(events: Iterable[Json | str]) -> bytes:
    """Server-sent events. Those with a type are named after it, as Messages and Responses do."""
    lines = []
    for event in events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        lines.append(f"{name}data: {event if isinstance(event, str) else to_json(event)}\n\n")
    return "".join(lines).encode()
