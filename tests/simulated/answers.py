"""Answers and their usage as the Messages and Chat APIs spell them, whole or streamed."""

import json
from uuid import uuid4


def messages_usage(plain=10, read=0, written=0, output=50, long=None):
    """`long` is the part of `written` that is kept for an hour; without it the split is not reported."""
    usage = {"input_tokens": plain, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    if long is not None:
        usage["cache_creation"] = {"ephemeral_5m_input_tokens": written - long, "ephemeral_1h_input_tokens": long}
    return usage | {"output_tokens": output}


def chat_usage(prompt, read=None, written=None, output=50):
    """`prompt` includes the cached tokens. A count of None is not reported."""
    counts = {"cached_tokens": read, "cache_write_tokens": written}
    details = {name: count for name, count in counts.items() if count is not None}
    usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return usage | ({"prompt_tokens_details": details} if details else {})


def answer(model, usage, text="Noted. " * 28):
    """A whole answer, in the API that its usage is spelt in."""
    envelope = {"id": uuid4().hex, "model": model, "usage": usage}
    if "prompt_tokens" in usage:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return envelope | {"object": "chat.completion", "choices": [choice]}
    content = [{"type": "text", "text": text}]
    return envelope | {"type": "message", "role": "assistant", "content": content, "stop_reason": "end_turn"}


def as_stream(request, whole):
    """The text of the stream that delivers a whole answer."""
    if "choices" in whole:
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in _chunks(request, whole)) + "data: [DONE]\n\n"
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _events(whole))


def _chunks(request, whole):
    envelope = {"id": whole["id"], "object": "chat.completion.chunk", "model": whole["model"]}
    yield envelope | {"choices": [{"index": 0, "delta": whole["choices"][0]["message"], "finish_reason": None}]}
    yield envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    if request.get("stream_options", {}).get("include_usage"):
        yield envelope | {"choices": [], "usage": whole["usage"]}


def _events(whole):
    text = whole["content"][0]["text"]
    output = {name: count for name, count in whole["usage"].items() if name == "output_tokens"}
    yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": output}
    yield {"type": "message_stop"}
