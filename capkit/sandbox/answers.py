"""Write a Messages answer as it is or in OpenAI's APIs, whole or streamed.

A `native` answer is in OpenAI's own form. Any other is what a gateway that keeps every field would send.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import orjson

from capkit.apis.translate.fields import pick
from capkit.apis.values import as_dict
from capkit.sandbox.requests import THINKING, to_json, without
from capkit.sandbox.serving import Json, error_body


def body_for(api: str, message: Json, request: Json, native: bool) -> Json:
    """A Messages answer in the client's API."""
    if api == "messages":
        return message
    return _chat_body(message, native) if api == "chat" else _responses_body(message, request, native)


def stream_for(api: str, request: Json, native: bool) -> Callable[[Json], Iterable[Json | str]]:
    """A function from each Messages event, in order, to the client's events."""
    if api == "messages":
        return lambda event: [event]
    return (_ChatStream if api == "chat" else _ResponsesStream)(request, native).feed


# Messages events, the form in which every stream travels inside the sandbox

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


def apply_event(message: Json, event: Json) -> None:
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


def _arguments_of(block: Json) -> str:
    """A tool call's arguments as JSON text."""
    return block.get("partial_json") or to_json(block["input"])


def encode(events: Iterable[Json | str], newline: str = "\n") -> bytes:
    """Server-sent events. Those with a type are named after it, as Messages and Responses do."""
    lines = []
    for event in events:
        name = f"event: {event['type']}{newline}" if isinstance(event, dict) and "type" in event else ""
        lines.append(f"{name}data: {event if isinstance(event, str) else to_json(event)}{newline * 2}")
    return "".join(lines).encode()


# Chat Completions

_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_FINISH_REASONS["refusal"] = "content_filter"
_NATIVE_FINISH_REASONS = {**_FINISH_REASONS, "pause_turn": "stop", "model_context_window_exceeded": "length"}
_ENVELOPE = ("id", "type", "role", "model", "content", "stop_reason", "usage")
_COUNTERS = ("input_tokens", "output_tokens", "output_tokens_details", "cache_creation", "cache_write_tokens_details")
_PLAIN_ORDER = {"thinking": 0, "redacted_thinking": 0, "text": 1, "tool_use": 2}
_PLAIN_FIELDS = {"type", "text", "citations"}


def inclusive_counts(usage: Json) -> tuple[int, Json, Json]:
    """All input tokens, and the details of input and of output, as the OpenAI APIs count them."""
    read, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    cached = without({"cached_tokens": read, "cache_write_tokens": written}, ())
    reasoning = {"reasoning_tokens": (usage.get("output_tokens_details") or {}).get("thinking_tokens", 0)}
    return usage.get("input_tokens", 0) + (read or 0) + (written or 0), cached, reasoning


def unknown_fields(message: Json) -> Json:
    """The fields of a message that no API has today."""
    return without(message, (*_ENVELOPE, "stop_sequence", "stop_details", "context_management"))


def _extra_fields(message: Json) -> Json:
    """What the OpenAI shapes have no place for, under the names that gateways give it."""
    content = message["content"]
    fields = without(message, _ENVELOPE)
    if citations := [block["citations"] for block in content if block.get("citations")]:
        fields["citations"] = citations
    ranks = [_PLAIN_ORDER.get(block["type"], -1) for block in content]
    unusual_text = any(block["type"] == "text" and block.keys() - _PLAIN_FIELDS for block in content)
    if -1 in ranks or ranks != sorted(ranks) or unusual_text:
        fields["content_blocks"] = content
    return fields


def _chat_usage(usage: Json, native: bool) -> Json:
    """Usage with cached tokens inside the prompt count."""
    prompt, cached, reasoning = inclusive_counts(usage)
    output = usage.get("output_tokens", 0)
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    if native:
        unused = {"audio_tokens": 0, "accepted_prediction_tokens": 0, "rejected_prediction_tokens": 0}
        details = {**cached, "audio_tokens": 0}
        return {**counts, "prompt_tokens_details": details, "completion_tokens_details": reasoning | unused}
    if "cache_creation" in usage:
        cached["cache_creation_token_details"] = usage["cache_creation"]
    if cached:
        counts["prompt_tokens_details"] = cached
    return {**counts, "completion_tokens_details": reasoning, **without(usage, _COUNTERS)}


def _chat_body(message: Json, native: bool) -> Json:
    """The unstreamed answer."""
    content = message["content"]
    text = "".join(block["text"] for block in content if block["type"] == "text")
    turn: Json = {"role": "assistant", "content": text or None, "refusal": None, **_closing_fields(message, native)}
    if calls := [_tool_call(block, _arguments_of(block), native) for block in content if block["type"] == "tool_use"]:
        turn["tool_calls"] = calls
    if not native and (thoughts := [block for block in content if block["type"] in THINKING]):
        turn["reasoning_content"] = "".join(str(block.get("thinking", "")) for block in thoughts)
        turn["thinking_blocks"] = thoughts
    choice = {"index": 0, "message": turn, "logprobs": None, **_finish(message, native)}
    usage = _chat_usage(message["usage"], native)
    return {**_chat_envelope(message, "chat.completion", native), "choices": [choice], "usage": usage}


def _chat_envelope(message: Json, kind: str, native: bool) -> Json:
    identity = f"chatcmpl-{message['id'].removeprefix('msg_')}"
    fields = {"id": identity, "object": kind, "created": int(time.time()), "model": message["model"]}
    if native:
        fields |= {"service_tier": "default", "system_fingerprint": "fp_sandbox"}
        fields |= unknown_fields(message)
    return fields


def _tool_call(block: Json, arguments: str, native: bool) -> Json:
    function = {"name": block["name"], "arguments": arguments}
    if native:
        return {"id": block["id"].replace("toolu_", "call_"), "type": "function", "function": function}
    others = without(block, ("type", "id", "name", "input", "partial_json"))
    return {"id": block["id"], "type": "function", "function": function, **others}


def _finish(message: Json, native: bool) -> Json:
    reason = message["stop_reason"]
    if native:
        return {"finish_reason": _NATIVE_FINISH_REASONS.get(reason, reason)}
    return {"finish_reason": _FINISH_REASONS.get(reason, reason), "native_finish_reason": reason}


def _closing_fields(message: Json, native: bool) -> Json:
    if native:
        return {"annotations": []}
    fields = _extra_fields(message)
    return {"provider_specific_fields": fields} if fields else {}


class _ChatStream:
    """Turns Messages events into Chat chunks, one at a time."""

    def __init__(self, request: Json, native: bool) -> None:
        self.native = native
        self.wants_usage = bool(as_dict(request.get("stream_options")).get("include_usage"))
        self.message: Json = {}
        self.envelope: Json = {}

    def feed(self, event: Json) -> Iterator[Json | str]:
        """The Chat chunks for one Messages event."""
        apply_event(self.message, event)
        kind = event["type"]
        if kind == "message_start":
            self.envelope = _chat_envelope(self.message, "chat.completion.chunk", self.native)
            yield self._chunk({"role": "assistant", "content": "", "refusal": None})
        elif kind in ("content_block_start", "content_block_delta"):
            if delta := self._delta(event.get("content_block") or event["delta"]):
                yield self._chunk(delta)
        elif kind == "message_delta":
            closing = {} if self.native else _closing_fields(self.message, self.native)
            yield self._chunk(closing, **_finish(self.message, self.native))
            if self.wants_usage:
                yield {**self.envelope, "choices": [], "usage": _chat_usage(self.message["usage"], self.native)}
        elif kind == "message_stop":
            yield "[DONE]"
        elif kind == "error":
            yield error_body("chat", event["error"])

    def _chunk(self, delta: Json, **finish: str) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **finish}
        return {**self.envelope, "choices": [choice]}

    def _delta(self, piece: Json) -> Json:
        """The delta for a block's start or for one piece of it."""
        content = self.message["content"]
        block = content[-1]
        if block["type"] == "text":
            return {"content": piece["text"]} if piece.get("text") else {}
        if block["type"] == "tool_use":
            index = sum(each["type"] == "tool_use" for each in content) - 1
            if "partial_json" in piece:
                return {"tool_calls": [{"index": index, "function": {"arguments": piece["partial_json"]}}]}
            return {"tool_calls": [{"index": index, **_tool_call(block, "", self.native)}]}
        if block["type"] in THINKING and not self.native:
            index = sum(each["type"] in THINKING for each in content) - 1
            thought = {**piece, "type": block["type"], "index": index}
            return {"reasoning_content": piece.get("thinking", ""), "thinking_blocks": [thought]}
        return {}


# Responses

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
_DELTA_NAMES = {
    "text": ("output_text", "text"),
    "thinking": ("reasoning_summary_text", "text"),
    "tool_use": ("function_call_arguments", "arguments"),
}


def _responses_body(message: Json, request: Json, native: bool) -> Json:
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
        "usage": _responses_usage(message["usage"], native),
    }
    if native:
        return {**body, "service_tier": "default", **unknown_fields(message)}
    return {**body, "provider_specific_fields": {"native_finish_reason": ending, **_extra_fields(message)}}


def _responses_usage(usage: Json, native: bool) -> Json:
    prompt, cached, reasoning = inclusive_counts(usage)
    output = usage.get("output_tokens", 0)
    cached |= pick(usage, ("cache_write_tokens_details",))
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
    counted = (*counts, *_COUNTERS, "cache_read_input_tokens", "cache_creation_input_tokens")
    return counts | without(usage, counted)


def _item(block: Json, message_id: str, index: int, native: bool) -> Json | None:
    """The output item for a block, where the API has one."""
    kind, serial = block["type"], f"{message_id.removeprefix('msg_')}{index}"
    if kind == "text":
        part = {"type": "output_text", "annotations": [], "logprobs": [], "text": block["text"]}
        return {"id": f"msg_{serial}", "type": "message", "status": "completed", "content": [part], "role": "assistant"}
    if kind in THINKING:
        summary = [{"type": "summary_text", "text": str(block["thinking"])}] if block.get("thinking") else []
        encrypted = block.get("signature") or block.get("data")
        # A gateway packs the whole block, so that it can be rebuilt when the item comes back.
        packed = {"encrypted_content": encrypted if native else to_json([block])} if encrypted else {}
        return {"id": f"rs_{serial}", "type": "reasoning", "summary": summary, **packed}
    if kind == "tool_use":
        call_id = block["id"].replace("toolu_", "call_") if native else block["id"]
        others = {} if native else without(block, ("type", "id", "name", "input", "partial_json"))
        call = {"arguments": _arguments_of(block), "call_id": call_id, "name": block["name"], **others}
        return {"id": f"fc_{serial}", "type": "function_call", "status": "completed", **call}
    if kind == "server_tool_use":
        action = {"type": "search", **block["input"]}
        return {"id": f"ws_{serial}", "type": "web_search_call", "status": "completed", "action": action}
    return None


class _ResponsesStream:
    """Turns Messages events into Responses events, one at a time."""

    def __init__(self, request: Json, native: bool) -> None:
        self.request, self.native = request, native
        self.message: Json = {}
        self.sent_events = self.sent_items = 0

    def feed(self, event: Json) -> Iterator[Json | str]:
        """The Responses events for one Messages event."""
        apply_event(self.message, event)
        for name, fields in self._translate(event):
            yield {"type": f"response.{name}", "sequence_number": self.sent_events, **fields}
            self.sent_events += 1

    def _translate(self, event: Json) -> Iterator[tuple[str, Json]]:
        kind = event["type"]
        if kind.startswith("content_block"):
            yield from self._item_events(event)
        elif kind in ("message_start", "message_delta", "error") and self.message:
            body = _responses_body(self.message, self.request, self.native)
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
        name, field = _DELTA_NAMES.get(block["type"], ("", ""))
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
