"""Amazon Bedrock: Converse to and from Messages form, and the binary frames of every Bedrock stream."""

import base64
import struct
import zlib
from collections.abc import Callable, Iterator

import orjson

from capkit.apis.translate.fields import pick
from capkit.sandbox.answers import apply_event, inclusive_counts, unknown_fields
from capkit.sandbox.requests import MAX_OUTPUT_TOKENS, media_block, to_json, without
from capkit.sandbox.serving import Json

# Converse requests

_TEXT_FORMATS = ("txt", "md", "csv", "html")


def as_messages(body: Json) -> Json:
    """The request in Messages form. Bedrock hands `additionalModelRequestFields` to the model as they are."""
    config, tool_config = body.get("inferenceConfig") or {}, body.get("toolConfig") or {}
    own = body.get("additionalModelRequestFields") or {}
    prompt: list[Json] = []

    def read(items: list[Json] | None, convert: Callable[[Json], Json]) -> list[Json]:
        """Convert the items. A cache point marks the block before it, which may be in an earlier list."""
        start = len(prompt)
        for item in items or []:
            if "cachePoint" in item:
                if prompt:
                    prompt[-1]["cache_control"] = {"type": "ephemeral", **pick(item["cachePoint"], ("ttl",))}
            elif "claude" in body["model"] or not _is_unsigned_reasoning(item):  # other makers sign none
                prompt.append(convert(item))
        return prompt[start:]

    thinking, effort = _thinking(own)
    output = {"effort": effort, "format": _output_format(body), **(own.get("output_config") or {})}
    request = {
        **without(own, ("reasoning_config", "reasoning_effort")),
        "model": body["model"],
        "stream": body["stream"],
        "max_tokens": config.get("maxTokens", MAX_OUTPUT_TOKENS),
        "temperature": config.get("temperature"),
        "top_p": config.get("topP"),
        "stop_sequences": config.get("stopSequences") or None,
        "thinking": thinking,
        "output_config": without(output, ()) or None,
        "tool_choice": _tool_choice(tool_config.get("toolChoice") or {}) | (own.get("tool_choice") or {}) or None,
        "tools": read(tool_config.get("tools"), _tool) or None,
        "system": read(body.get("system"), _block) or None,
        "messages": [{"role": turn["role"], "content": read(turn["content"], _block)} for turn in body["messages"]],
    }
    return without(request, ())


def _is_unsigned_reasoning(item: Json) -> bool:
    thought = (item.get("reasoningContent") or {}).get("reasoningText")
    return thought is not None and not thought.get("signature")


def _thinking(own: Json) -> tuple[Json | None, str | None]:
    """The thinking setting and the effort. Claude's is an object; other makers take a word."""
    setting = own.get("thinking") or own.get("reasoning_config") or own.get("reasoning_effort")
    return ({"type": "adaptive"}, setting) if isinstance(setting, str) else (setting, None)


def _output_format(body: Json) -> Json | None:
    if not (wanted := (body.get("outputConfig") or {}).get("textFormat")):
        return None
    return {"type": "json_schema", "schema": orjson.loads(wanted["structure"]["jsonSchema"]["schema"])}


def _tool_choice(choice: Json) -> Json:
    return next(({"type": kind, **fields} for kind, fields in choice.items()), {})


def _tool(item: Json) -> Json:
    if spec := item.get("toolSpec"):
        return pick(spec, ("name", "description", "strict")) | {"input_schema": spec["inputSchema"]["json"]}
    return {"type": "system_tool", "name": item["systemTool"]["name"]}


def _block(item: Json) -> Json:
    ((kind, value),) = item.items()
    if kind in ("text", "json"):
        return {"type": "text", "text": value if kind == "text" else to_json(value)}
    if kind == "citationsContent":
        return {"type": "text", "text": "".join(each["text"] for each in value["content"])}
    if kind == "toolUse":
        return {"type": "tool_use", "id": value["toolUseId"], "name": value["name"], "input": value["input"]}
    if kind == "toolResult":
        result = {"tool_use_id": value["toolUseId"], "content": [_block(each) for each in value["content"]]}
        return {"type": "tool_result", **result, **({"is_error": True} if value.get("status") == "error" else {})}
    if kind == "reasoningContent":
        if thought := value.get("reasoningText"):
            return {"type": "thinking", "thinking": thought["text"], "signature": thought.get("signature")}
        return {"type": "redacted_thinking", "data": value["redactedContent"]}
    if kind in ("image", "document", "video", "audio"):
        return _media(kind, value) | without({"title": value.get("name"), "citations": value.get("citations")}, ())
    return {"type": kind, **item}


def _media(kind: str, value: Json) -> Json:
    source, form = value["source"], value.get("format")
    if "text" in source:
        return {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": source["text"]}}
    if "bytes" not in source:
        return {"type": "image" if kind == "image" else "document", "source": source}
    family = "text" if form in _TEXT_FORMATS else "application" if kind == "document" else kind
    return media_block(f"{family}/{form}", source["bytes"])


# Converse answers

_STOP_REASONS = {"refusal": "content_filtered", "pause_turn": "end_turn", "length": "max_tokens"}
ERROR_TYPES = {
    400: "ValidationException",
    404: "ResourceNotFoundException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
_LATENCY = {"latencyMs": 1}


def body_for(message: Json) -> Json:
    """The unstreamed answer."""
    content = [item for block in message["content"] if (item := _item(block))]
    output = {"message": {"role": "assistant", "content": content}}
    return {"output": output, **_ending(message), **_metadata(message)}


def _item(block: Json) -> Json | None:
    """The content block for a Messages one, where Converse has one."""
    kind = block["type"]
    if kind == "text":
        text = {"text": block["text"]}
        cited = [citation for each in block.get("citations") or [] if (citation := _citation(each))]
        return {"citationsContent": {"citations": cited, "content": [text]}} if cited else text
    if kind == "thinking":
        return {"reasoningContent": {"reasoningText": {"text": block["thinking"], **pick(block, ("signature",))}}}
    if kind == "redacted_thinking" and "data" in block:
        return {"reasoningContent": {"redactedContent": block["data"]}}
    if kind == "tool_use":
        return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}
    return None


def _citation(citation: Json) -> Json | None:
    if citation["type"] != "char_location":
        return None
    span = {"start": citation["start_char_index"], "end": citation["end_char_index"]}
    return {
        "title": citation["document_title"],
        "sourceContent": [{"text": citation["cited_text"]}],
        "location": {"documentChar": {"documentIndex": citation["document_index"], **span}},
    }


def _ending(message: Json) -> Json:
    reason = message["stop_reason"]
    return {"stopReason": _STOP_REASONS.get(reason, reason), **unknown_fields(message)}


def _metadata(message: Json) -> Json:
    """Usage, in which the input count leaves out the cache and the total includes it."""
    usage = message["usage"]
    split, output = usage.get("cache_creation") or {}, usage.get("output_tokens", 0)
    writes = {ttl: split.get(f"ephemeral_{ttl}_input_tokens") for ttl in ("1h", "5m")}
    counts = {
        "inputTokens": usage.get("input_tokens", 0),
        "outputTokens": output,
        "totalTokens": inclusive_counts(usage)[0] + output,
        "cacheReadInputTokens": usage.get("cache_read_input_tokens"),
        "cacheWriteInputTokens": usage.get("cache_creation_input_tokens"),
        "cacheDetails": [{"ttl": ttl, "inputTokens": tokens} for ttl, tokens in writes.items() if tokens] or None,
    }
    return {"usage": without(counts, ()), "metrics": _LATENCY}


class Stream:
    """Turns Messages events into Converse events, each an object with the event's name as its one key."""

    def __init__(self) -> None:
        self.message: Json = {}
        self.index = 0

    def feed(self, event: Json) -> Iterator[Json]:
        """The Converse events for one Messages event."""
        apply_event(self.message, event)
        kind = event["type"]
        if kind == "message_start":
            yield {"messageStart": {"role": "assistant"}}
        elif kind == "message_delta":
            yield {"messageStop": _ending(self.message)}
            yield {"metadata": _metadata(self.message)}
        elif kind == "error":
            yield _exception(event)
        elif kind.startswith("content_block") and (item := _item(self.message["content"][-1])):
            yield from self._block_events(event, item)

    def _block_events(self, event: Json, item: Json) -> Iterator[Json]:
        """Only a tool call has an event for its start."""
        at = {"contentBlockIndex": self.index}
        if event["type"] == "content_block_stop":
            self.index += 1
            yield {"contentBlockStop": at}
        elif event["type"] == "content_block_delta":
            if delta := _delta(event["delta"]):
                yield {"contentBlockDelta": at | {"delta": delta}}
        elif "toolUse" in item:
            yield {"contentBlockStart": at | {"start": {"toolUse": without(item["toolUse"], ("input",))}}}
        elif "redactedContent" in item.get("reasoningContent", ()):
            yield {"contentBlockDelta": at | {"delta": item}}


def _delta(delta: Json) -> Json:
    if "partial_json" in delta:
        return {"toolUse": {"input": delta["partial_json"]}}
    if "citation" in delta:
        return without({"citation": _citation(delta["citation"])}, ())
    if "text" in delta:
        return {"text": delta["text"]}
    return {"reasoningContent": without({"text": delta.get("thinking"), "signature": delta.get("signature")}, ())}


def _exception(event: Json) -> Json:
    return {"serviceUnavailableException": {"message": event["error"]["message"]}}


# Frames

_STRING_HEADER = 7


def chunk(event: Json) -> Json:
    """A Messages event as an event of InvokeModel's stream."""
    if event["type"] == "error":
        return _exception(event)
    return {"chunk": {"bytes": base64.b64encode(orjson.dumps(event)).decode()}}


def frame(event: Json) -> bytes:
    """An event in AWS's encoding: two lengths and their checksum, headers, payload, and a checksum of it all."""
    ((name, fields),) = event.items()
    kind = "exception" if name.endswith("Exception") else "event"
    named = {f":{kind}-type": name, ":content-type": "application/json", ":message-type": kind}
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH{len(text)}s", len(key), key.encode(), _STRING_HEADER, len(text), text.encode())
        for key, text in named.items()
    )
    payload = orjson.dumps(fields if kind == "exception" else fields | {"p": "abcdefgh"})  # Bedrock pads its events
    lengths = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    return _with_checksum(_with_checksum(lengths) + headers + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
