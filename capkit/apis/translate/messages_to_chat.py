"""Anthropic Messages to Chat Completions, with the extensions that gateways accept for Anthropic's features."""

import msgspec

from capkit.apis.api import THINKING_TYPES
from capkit.apis.translate.fields import (
    FILE_NAME,
    MARKER,
    SAMPLING,
    SCHEMA_NAME,
    Json,
    no_spelling,
    note_others,
    pick,
    refuse_fields,
)

_SAME = ("max_tokens", "stream", "thinking", *SAMPLING, *MARKER)
_RESPELT = ("model", "system", "messages", "tools", "tool_choice", "stop_sequences", "metadata", "output_config")
_SERVICE_TIER = {"auto": "auto", "standard_only": "default"}
_TOOL_CHOICE = {"auto": "auto", "any": "required", "none": "none"}
_BLOCK = "messages[].content[]"
# Chat keeps each kind of block in a field of its own, so it can express only this order within a turn.
_RANK = {"tool_result": 0, "thinking": 0, "redacted_thinking": 0, "tool_use": 2}


def messages_to_chat(request: Json, lost: set[str]) -> Json:
    """The Chat body for a Messages request."""
    refuse_fields(request, ("mcp_servers",))
    if request.get("output_format"):  # The spelling of structured output while it was in beta.
        output = {"format": request["output_format"]} | (request.get("output_config") or {})
        request = request | {"output_config": output, "output_format": None}
    note_others(request, (*_SAME, *_RESPELT, "service_tier"), "", lost)
    messages = []
    if request.get("system"):
        messages.append({"role": "system", "content": _content(request["system"], "system[]", lost)})
    for message in request["messages"]:
        messages += _turn(message, lost)
    body = pick(request, ("model",)) | {"messages": messages} | pick(request, _SAME)
    if request.get("tools"):
        body["tools"] = [_tool(tool, lost) for tool in request["tools"]]
    if request.get("tool_choice"):
        body |= _tool_choice(request["tool_choice"], lost)
    if request.get("stream"):
        body["stream_options"] = {"include_usage": True}
    return body | _settings(request, lost)


def thinking_as_reasoning(body: Json, lost: set[str]) -> None:
    """Respell a new Chat body as OpenRouter documents. One body cannot serve all: LiteLLM forwards unknown fields."""
    if thinking := body.pop("thinking", None):
        note_others(thinking, ("type", "budget_tokens"), "thinking", lost)
        budget, enabled = thinking.get("budget_tokens"), thinking["type"] != "disabled"
        body["reasoning"] = {"max_tokens": budget} if budget else {"enabled": enabled}
        effort = body.pop("reasoning_effort", None)
        if effort and enabled and not budget:
            body["reasoning"]["effort"] = effort
        elif effort:
            lost.add("output_config.effort")  # There an effort turns thinking on, and stands in place of a budget.
    for message in body["messages"]:
        if blocks := message.pop("thinking_blocks", None):
            del message["content_blocks"]
            message["reasoning_details"] = [_detail(block, index) for index, block in enumerate(blocks)]


def _detail(block: Json, index: int) -> Json:
    if block["type"] == "redacted_thinking":
        fields = {"type": "reasoning.encrypted", "data": block["data"]}
    else:
        fields = {"type": "reasoning.text", "text": block["thinking"]} | pick(block, ("signature",))
    return fields | {"format": "anthropic-claude-v1", "index": index}


def _turn(message: Json, lost: set[str]) -> list[Json]:
    """One message, preceded by a tool message for each result that it holds."""
    note_others(message, ("role", "content"), "messages[]", lost)
    role, blocks = message["role"], message["content"]
    if isinstance(blocks, str):
        return [{"role": role, "content": blocks}]
    ranks = [_RANK.get(block["type"], 1) for block in blocks]
    if ranks != sorted(ranks):
        lost.add("messages[].content")
    if role == "assistant":
        return [_assistant(blocks, lost)]
    turn = [_tool_message(block, lost) for block in blocks if block["type"] == "tool_result"]
    parts = [_part(block, _BLOCK, lost) for block in blocks if block["type"] != "tool_result"]
    return [*turn, {"role": role, "content": parts}] if parts or not turn else turn


def _assistant(blocks: list[Json], lost: set[str]) -> Json:
    thinking, parts, calls = [], [], []
    for block in blocks:
        if block["type"] in THINKING_TYPES:
            thinking.append(block)
        elif block["type"] == "tool_use":
            calls.append(_tool_call(block, lost))
        else:
            parts.append(_part(block, _BLOCK, lost))
    message: Json = {"role": "assistant", "content": parts or None}
    if thinking:
        # LiteLLM reads the first field and Portkey the second, in place of `content`; each ignores the other's.
        message |= {"thinking_blocks": thinking, "content_blocks": thinking + parts}
    if calls:
        message["tool_calls"] = calls
    return message


def _tool_call(block: Json, lost: set[str]) -> Json:
    note_others(block, ("type", "id", "name", "input", *MARKER), _BLOCK, lost)
    function = {"name": block["name"], "arguments": msgspec.json.encode(block["input"]).decode()}
    return {"id": block["id"], "type": "function", "function": function} | pick(block, MARKER)


def _tool_message(block: Json, lost: set[str]) -> Json:
    note_others(block, ("type", "tool_use_id", "content", "is_error", *MARKER), _BLOCK, lost)
    if block.get("is_error"):
        lost.add(f"{_BLOCK}.is_error")
    content = _content(block.get("content") or "", f"{_BLOCK}.content[]", lost)
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content} | pick(block, MARKER)


def _content(content: str | list[Json], path: str, lost: set[str]) -> str | list[Json]:
    return content if isinstance(content, str) else [_part(block, path, lost) for block in content]


def _part(block: Json, path: str, lost: set[str]) -> Json:
    """A text, image or document block as a content part."""
    kind = block["type"]
    if kind == "text":
        note_others(block, ("type", "text", *MARKER), path, lost)
        return {"type": "text", "text": block["text"]} | pick(block, MARKER)
    if kind not in ("image", "document"):
        raise no_spelling("a content block", kind)
    source = block["source"]
    if source["type"] == "file":
        raise no_spelling("a source", "file")
    if kind == "document" and (source["type"] != "base64" or block.get("citations") or block.get("context")):
        return block  # Chat's file part cannot say any of this; gateways that support it take the block as it is.
    note_others(block, ("type", "source", "title", *MARKER), path, lost)
    note_others(source, ("type", "url", "media_type", "data"), f"{path}.source", lost)
    url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": url}} | pick(block, MARKER)
    file = {"filename": block.get("title") or FILE_NAME, "file_data": url}
    return {"type": "file", "file": file} | pick(block, MARKER)


def _tool(tool: Json, lost: set[str]) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise no_spelling("a tool", tool["type"])
    note_others(tool, ("type", "name", "description", "input_schema", "strict", *MARKER), "tools[]", lost)
    function = pick(tool, ("name", "description")) | {"parameters": tool["input_schema"]} | pick(tool, ("strict",))
    return {"type": "function", "function": function} | pick(tool, MARKER)


def _tool_choice(choice: Json, lost: set[str]) -> Json:
    note_others(choice, ("type", "name", "disable_parallel_tool_use"), "tool_choice", lost)
    fields: Json = {}
    if choice["type"] == "tool":
        fields["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    elif choice["type"] in _TOOL_CHOICE:
        fields["tool_choice"] = _TOOL_CHOICE[choice["type"]]
    else:
        lost.add("tool_choice.type")
    if choice.get("disable_parallel_tool_use") is not None:
        fields["parallel_tool_calls"] = not choice["disable_parallel_tool_use"]
    return fields


def _settings(request: Json, lost: set[str]) -> Json:
    """Stop sequences, user id, service tier, effort and structured output."""
    metadata, output = request.get("metadata") or {}, request.get("output_config") or {}
    if metadata.keys() - {"user_id"}:
        lost.add("metadata.*")  # These keys are the user's own words.
    note_others(output, ("effort", "format"), "output_config", lost)
    tier = request.get("service_tier")
    if tier and tier not in _SERVICE_TIER:
        lost.add("service_tier")
    fields = {
        "stop": request.get("stop_sequences") or None,
        "user": metadata.get("user_id"),
        "service_tier": _SERVICE_TIER.get(tier or ""),
        "reasoning_effort": output.get("effort"),
    }
    if shape := output.get("format"):
        note_others(shape, ("type", "schema"), "output_config.format", lost)
        schema = {"name": SCHEMA_NAME, "strict": True, "schema": shape["schema"]}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return pick(fields, fields)
