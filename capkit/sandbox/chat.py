"""A Messages answer in Chat Completions form: as OpenAI sends it, or as a gateway that keeps everything would."""

import time
from collections.abc import Iterator

from capkit.apis.values import as_dict
from capkit.sandbox.errors import Json, error_body
from capkit.sandbox.events import absorb, arguments_of

THINKING = ("thinking", "redacted_thinking")
_FINISH = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_FINISH["refusal"] = "content_filter"
_NATIVE_FINISH = {**_FINISH, "pause_turn": "stop", "model_context_window_exceeded": "length"}
_ENVELOPE = ("id", "type", "role", "model", "content", "stop_reason", "usage")
_COUNTERS = ("input_tokens", "output_tokens", "output_tokens_details", "cache_creation")
_PLAIN_ORDER = {"thinking": 0, "redacted_thinking": 0, "text": 1, "tool_use": 2}
_PLAIN_FIELDS = {"type", "text", "citations"}


def without(fields: Json, names: tuple[str, ...]) -> Json:
    """The other fields, where they hold something."""
    return {name: value for name, value in fields.items() if name not in names and value is not None}


def inclusive_counts(usage: Json) -> tuple[int, Json, Json]:
    """All input tokens, and the details of input and of output, as the OpenAI APIs count them."""
    read, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    cached = without({"cached_tokens": read, "cache_write_tokens": written}, ())
    reasoning = {"reasoning_tokens": (usage.get("output_tokens_details") or {}).get("thinking_tokens", 0)}
    return usage.get("input_tokens", 0) + (read or 0) + (written or 0), cached, reasoning


def leftovers(message: Json) -> Json:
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


def chat_usage(usage: Json, native: bool) -> Json:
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


def chat_body(message: Json, native: bool) -> Json:
    """The unstreamed answer."""
    content = message["content"]
    text = "".join(block["text"] for block in content if block["type"] == "text")
    said: Json = {"role": "assistant", "content": text or None, "refusal": None, **_closing_fields(message, native)}
    if calls := [_tool_call(block, arguments_of(block), native) for block in content if block["type"] == "tool_use"]:
        said["tool_calls"] = calls
    if not native and (thoughts := [block for block in content if block["type"] in THINKING]):
        said["reasoning_content"] = "".join(str(block.get("thinking", "")) for block in thoughts)
        said["thinking_blocks"] = thoughts
    choice = {"index": 0, "message": said, "logprobs": None, **_finish(message, native)}
    usage = chat_usage(message["usage"], native)
    return {**_envelope(message, "chat.completion", native), "choices": [choice], "usage": usage}


def _envelope(message: Json, kind: str, native: bool) -> Json:
    identity = f"chatcmpl-{message['id'].removeprefix('msg_')}"
    fields = {"id": identity, "object": kind, "created": int(time.time()), "model": message["model"]}
    if native:
        fields |= {"service_tier": "default", "system_fingerprint": "fp_sandbox"}
        fields |= without(message, (*_ENVELOPE, "stop_sequence", "stop_details", "context_management"))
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
        return {"finish_reason": _NATIVE_FINISH.get(reason, reason)}
    return {"finish_reason": _FINISH.get(reason, reason), "native_finish_reason": reason}


def _closing_fields(message: Json, native: bool) -> Json:
    if native:
        return {"annotations": []}
    fields = leftovers(message)
    return {"provider_specific_fields": fields} if fields else {}


class ChatStream:
    """Turns Messages events into Chat chunks, one at a time."""

    def __init__(self, request: Json, native: bool) -> None:
        self.native = native
        self.wants_usage = bool(as_dict(request.get("stream_options")).get("include_usage"))
        self.message: Json = {}
        self.envelope: Json = {}

    def feed(self, event: Json) -> Iterator[Json | str]:
        """The chunks that say what this event said."""
        absorb(self.message, event)
        kind = event["type"]
        if kind == "message_start":
            self.envelope = _envelope(self.message, "chat.completion.chunk", self.native)
            yield self._chunk({"role": "assistant", "content": "", "refusal": None})
        elif kind in ("content_block_start", "content_block_delta"):
            if delta := self._delta(event.get("content_block") or event["delta"]):
                yield self._chunk(delta)
        elif kind == "message_delta":
            closing = {} if self.native else _closing_fields(self.message, self.native)
            yield self._chunk(closing, **_finish(self.message, self.native))
            if self.wants_usage:
                yield {**self.envelope, "choices": [], "usage": chat_usage(self.message["usage"], self.native)}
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
