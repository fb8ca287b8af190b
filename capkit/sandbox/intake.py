"""Read a request in any API as a Messages request, the one form that the provider and the gateway work on."""

import base64
from typing import Any

import orjson

from capkit.apis.translate import Untranslatable, translate
from capkit.apis.translate.chat import REQUEST_FIELDS
from capkit.apis.translate.fields import pick
from capkit.sandbox.chat import THINKING, without
from capkit.sandbox.errors import Json, Refused
from capkit.sandbox.prompt import to_json

MAX_OUTPUT_TOKENS = 64_000
_SHARED = (
    *("model", "stream", "temperature", "top_p", "top_k", "parallel_tool_calls", "thinking", "cache_control"),
    *("user", "safety_identifier", "service_tier"),
)
# Any field that is neither shared nor respelt goes upstream as it came.
_RESPELT = (
    *REQUEST_FIELDS,
    "stop",
    "input",
    "instructions",
    "max_output_tokens",
    "text",
    "store",
    "include",
    "metadata",
)


def as_messages(api: str, body: Json) -> Json:
    """The request that a faithful gateway would send upstream."""
    if api == "messages":
        return body
    try:
        chat = body | {"messages": list(map(_in_order, body["messages"]))} if api == "chat" else _as_chat(body)
        request, _ = translate(chat, "chat", "messages", MAX_OUTPUT_TOKENS)
    except Untranslatable as error:
        raise Refused(error.reason) from None
    return without(body, (*_SHARED, *_RESPELT)) | request


def as_understood(api: str, body: Json) -> Json:
    """The request as the provider reads it. It takes all that its own APIs allow, if only as opaque text."""
    if api == "messages":
        return body
    try:
        request = as_messages(api, body)
    except Refused:
        chat = body if api == "chat" else _as_chat(body)
        turns = [{"role": "user", "content": to_json(message)} for message in chat["messages"]]
        limit = chat.get("max_completion_tokens") or chat.get("max_tokens") or MAX_OUTPUT_TOKENS
        request = {"model": body["model"], "max_tokens": limit, "messages": turns, "stream": body.get("stream")}
    if "effort" in request.get("output_config", ()):  # in these APIs effort alone turns reasoning on
        request.setdefault("thinking", {"type": "adaptive"})
    return request | {"prompt_cache_key": body.get("prompt_cache_key")}


def _in_order(message: Json) -> Json:
    """A Chat message with its thinking back between its texts, if the client returned the gateway's note of that."""
    blocks = (message.get("provider_specific_fields") or {}).get("content_blocks")
    if not blocks or any(block["type"] not in (*THINKING, "text", "tool_use") for block in blocks):
        return message
    return message | {"content": [block for block in blocks if block["type"] != "tool_use"], "thinking_blocks": None}


def _as_chat(body: Json) -> Json:
    """A Responses request as a Chat request."""
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    items = body.get("input") or []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        message = _message(item)
        if message["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":
            for field in ("content", "tool_calls"):  # the items of one turn
                messages[-1][field] = messages[-1].get(field, []) + message.get(field, [])
        else:
            messages.append(message)
    functions = [tool for tool in body.get("tools") or [] if tool.get("type") == "function"]
    choice = body.get("tool_choice")
    shape = (body.get("text") or {}).get("format") or {"type": "text"}
    return pick(body, _SHARED) | {
        "messages": messages,
        "max_tokens": body.get("max_output_tokens"),
        "tools": [
            {"type": "function", "function": tool | {"strict": tool.get("strict") or None}} for tool in functions
        ],
        "tool_choice": {"function": choice} if isinstance(choice, dict) and "name" in choice else choice,
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "response_format": {"type": shape["type"], "json_schema": shape},
    }


def _message(item: Json) -> Json:
    kind = item.get("type") or "message"
    marker = {"cache_control": item.get("cache_control")}
    if kind == "message":
        content = item["content"]
        if isinstance(content, str) and item["role"] == "assistant":
            content = [{"type": "text", "text": content}]
        return {"role": item["role"], "content": _content(content)}
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        return {"role": "assistant", "tool_calls": [{"id": item["call_id"], "function": function, **marker}]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item["call_id"], "content": _content(item["output"]), **marker}
    if kind == "reasoning":
        return {"role": "assistant", "content": _thinking(item.get("encrypted_content"))}
    return {"role": "user", "content": to_json(item)}


def _thinking(sealed: str | None) -> list[Json]:
    """The blocks that a gateway packed into a reasoning item, or the provider's own sealed reasoning."""
    if not sealed:
        return []
    return orjson.loads(sealed) if sealed.startswith("[") else [{"type": "redacted_thinking", "data": sealed}]


def _content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [_part(part) | pick(part, ("cache_control", "prompt_cache_breakpoint")) for part in content]


def _part(part: Json) -> Json:
    """A Responses content part as a Chat one."""
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    data = part.get("file_data") or part.get("file_url") or ""
    if not data.startswith("data:text/"):
        return {"type": "file", "file": {"filename": part.get("filename"), "file_data": data}}
    text = base64.b64decode(data.partition(",")[2]).decode(errors="replace")
    source = {"type": "text", "media_type": "text/plain", "data": text}
    return {"type": "document", "source": source, "title": part.get("filename")}
