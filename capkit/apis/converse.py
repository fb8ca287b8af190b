"""Bedrock's Converse API, and the events in which Bedrock wraps any model's stream."""

from base64 import b64decode
from typing import Any

import orjson

from capkit.apis.api import Api, Assembled, Choice, Event, Sending, texts_of, tool_call_of
from capkit.apis.values import Body, append_text, as_dict, dicts, index_of, joined, list_at, overwrite, parsed, words

_EVENTS = words("messageStart contentBlockStart contentBlockDelta messageStop")


def _read(body: Body) -> Choice:
    """Read a Bedrock Converse response."""
    blocks = dicts(as_dict(as_dict(body.get("output")).get("message")).get("content"))
    texts = []
    for block in blocks:
        texts += [block.get("text"), *texts_of(as_dict(block.get("citationsContent")).get("content"))]
    used = [use for use in dicts([block.get("toolUse") for block in blocks]) if use.get("type") != "server_tool_use"]
    calls = [tool_call_of(use.get("toolUseId"), use.get("name"), use.get("input")) for use in used]
    return Choice(blocks, texts, calls, body.get("stopReason"))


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


def as_event(headers: dict[str, Any], payload: bytes) -> bytes:
    """One of AWS's frames as a server-sent event, which is how a run stores every stream."""
    fields = as_dict(parsed(payload.decode(errors="replace")))
    if headers.get(":message-type", "event") == "event":
        event = unframed({"type": str(headers.get(":event-type")), "payload": fields})
    else:
        event = {"error": fields | {"type": headers.get(":exception-type") or headers.get(":error-code")}}
    name = f"event: {event['type']}\n" if str(event.get("type")).isidentifier() and "type" in event else ""
    return name.encode() + b"data: " + orjson.dumps(event) + b"\n\n"


def _assemble(events: list[Event]) -> Assembled:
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


def _hand_back(answer: Body, results: dict[str, str], reasoning: bool) -> list[Body]:
    blocks = [block for block in _read(answer).region if reasoning or "reasoningContent" not in block]
    replies = [{"toolResult": {"toolUseId": call, "content": [{"text": result}]}} for call, result in results.items()]
    return [{"role": "assistant", "content": blocks}, *([{"role": "user", "content": replies}] if replies else [])]


API = Api(
    name="converse",
    url_pattern=r"/converse(-stream)?$",
    turns_key="messages",
    model_key="modelId",
    is_answer=lambda body: "stopReason" in body or "message" in as_dict(body.get("output")),
    names_tool_calls=True,
    interleaves_reasoning=True,
    is_event=lambda event: not _EVENTS.isdisjoint(event),
    sending=Sending(
        endpoint="/model/{model}/converse",
        stream_endpoint="/model/{model}/converse-stream",
        in_url=("model", "stream"),
        streams_frames=True,
        only_at="bedrock",
        usual_model="us.anthropic.claude-sonnet-4-6",
        text_type=None,
        limit_key=lambda model: "inferenceConfig.maxTokens",
        counts_cache_apart=True,
        hand_back=_hand_back,
    ),
    read_answer=_read,
    assemble=_assemble,
)
