"""A Messages answer in Responses form: as OpenAI sends it, or as a gateway that keeps everything would."""

import time
from collections.abc import Iterator

from capkit.sandbox.chat import THINKING, inclusive_counts, leftovers, without
from capkit.sandbox.errors import Json
from capkit.sandbox.events import absorb, arguments_of
from capkit.sandbox.prompt import to_json

_COMPLETE = (None, "end_turn", "stop_sequence", "tool_use")
_REASONS = {"max_tokens": "max_output_tokens", "length": "max_output_tokens", "refusal": "content_filter"}
_NATIVE_REASONS = {**_REASONS, "model_context_window_exceeded": "max_output_tokens"}
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": {"effort": None, "summary": None},
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
    "truncation": "disabled",
}
# Event names for each kind of block: its growing part, and the field that the finished one fills.
_GROWING = {
    "text": ("output_text", "text"),
    "thinking": ("reasoning_summary_text", "text"),
    "tool_use": ("function_call_arguments", "arguments"),
}


def responses_body(message: Json, request: Json, native: bool) -> Json:
    """The unstreamed answer, which is also the last event of a stream."""
    ending = message["stop_reason"]
    reason = _NATIVE_REASONS.get(ending) if native else None if ending in _COMPLETE else _REASONS.get(ending, ending)
    items = [_item(block, message["id"], index, native) for index, block in enumerate(message["content"])]
    body = {
        "id": f"resp_{message['id'].removeprefix('msg_')}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "incomplete" if reason else "completed",
        "error": None,
        "incomplete_details": {"reason": reason} if reason else None,
        "model": message["model"],
        "output": [item for item in items if item],
        **{name: request.get(name, default) for name, default in _ECHOED.items()},
        "usage": _usage(message["usage"], native),
    }
    extra = leftovers(message)
    if native:
        unknown = without(extra, ("stop_sequence", "stop_details", "citations", "content_blocks", "context_management"))
        return {**body, "service_tier": "default", **unknown}
    return {**body, "provider_specific_fields": {"native_finish_reason": ending, **extra}}


def _usage(usage: Json, native: bool) -> Json:
    prompt, cached, reasoning = inclusive_counts(usage)
    output = usage.get("output_tokens", 0)
    counts = {
        "input_tokens": prompt,
        "input_tokens_details": {"cache_write_tokens": 0, **cached} if native else cached,
        "output_tokens": output,
        "output_tokens_details": reasoning,
        "total_tokens": prompt + output,
    }
    if native:
        return counts
    if "cache_creation" in usage:
        cached["cache_creation_token_details"] = usage["cache_creation"]
    counted = (*counts, "cache_creation", "cache_read_input_tokens", "cache_creation_input_tokens")
    return counts | without(usage, counted)


def _item(block: Json, message_id: str, index: int, native: bool) -> Json | None:
    """The output item for a block, where the API has one."""
    kind, serial = block["type"], f"{message_id.removeprefix('msg_')}{index}"
    if kind == "text":
        part = {"type": "output_text", "annotations": [], "logprobs": [], "text": block["text"]}
        return {"id": f"msg_{serial}", "type": "message", "status": "completed", "content": [part], "role": "assistant"}
    if kind in THINKING:
        summary = [{"type": "summary_text", "text": str(block["thinking"])}] if block.get("thinking") else []
        sealed = block.get("signature") or block.get("data")
        # A gateway packs the whole block, so that it can be rebuilt when the item comes back.
        packed = {"encrypted_content": sealed if native else to_json([block])} if sealed else {}
        return {"id": f"rs_{serial}", "type": "reasoning", "summary": summary, **packed}
    if kind == "tool_use":
        call_id = block["id"].replace("toolu_", "call_") if native else block["id"]
        others = {} if native else without(block, ("type", "id", "name", "input", "partial_json"))
        call = {"arguments": arguments_of(block), "call_id": call_id, "name": block["name"], **others}
        return {"id": f"fc_{serial}", "type": "function_call", "status": "completed", **call}
    if kind == "server_tool_use":
        action = {"type": "search", **block["input"]}
        return {"id": f"ws_{serial}", "type": "web_search_call", "status": "completed", "action": action}
    return None


class ResponsesStream:
    """Turns Messages events into Responses events, one at a time."""

    def __init__(self, request: Json, native: bool) -> None:
        self.request, self.native = request, native
        self.message: Json = {}
        self.sent_events = self.sent_items = 0

    def feed(self, event: Json) -> Iterator[Json | str]:
        """The events that say what this one said."""
        absorb(self.message, event)
        for name, fields in self._translate(event):
            yield {"type": f"response.{name}", "sequence_number": self.sent_events, **fields}
            self.sent_events += 1

    def _translate(self, event: Json) -> Iterator[tuple[str, Json]]:
        kind = event["type"]
        if kind.startswith("content_block"):
            yield from self._item_events(event)
        elif kind in ("message_start", "message_delta", "error") and self.message:
            body = responses_body(self.message, self.request, self.native)
            if kind == "message_start":
                body |= {"status": "in_progress", "usage": None}
                yield "created", {"response": body}
            elif kind == "error":
                error = {"code": "server_error", "message": event["error"].get("message")}
                body |= {"status": "failed", "error": error, "usage": None}
            yield body["status"], {"response": body}

    def _item_events(self, event: Json) -> Iterator[tuple[str, Json]]:
        content = self.message["content"]
        block = content[-1]
        if not (item := _item(block, self.message["id"], len(content) - 1, self.native)):
            return
        at: Json = {"item_id": item["id"], "output_index": self.sent_items}
        at |= {"text": {"content_index": 0}, "thinking": {"summary_index": 0}}.get(block["type"], {})
        name, field = _GROWING.get(block["type"], ("", ""))
        logprobs: Json = {"logprobs": []} if block["type"] == "text" else {}
        part_name = {"text": "content_part", "thinking": "reasoning_summary_part"}.get(block["type"])
        part = next(iter(item.get("content") or item.get("summary") or []), {"type": "summary_text", "text": ""})
        if event["type"] == "content_block_start":
            blank = {"status": "in_progress", "content": [], "arguments": ""}
            opened = item | {key: value for key, value in blank.items() if key in item}
            yield "output_item.added", {"output_index": self.sent_items, "item": opened}
            if part_name:
                yield f"{part_name}.added", {**at, "part": part}
        elif event["type"] == "content_block_delta":
            delta = event["delta"]
            if name and (piece := delta.get("text") or delta.get("thinking") or delta.get("partial_json")):
                yield f"{name}.delta", {**at, "delta": piece, **logprobs}
        else:
            if name:
                yield f"{name}.done", {**at, field: (part if part_name else item)[field], **logprobs}
            if part_name:
                yield f"{part_name}.done", {**at, "part": part}
            yield "output_item.done", {"output_index": self.sent_items, "item": item}
            self.sent_items += 1
