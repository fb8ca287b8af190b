"""Chat Completions to OpenAI Responses; gateway extensions go along in the spelling that they have there."""

import msgspec

from capkit.apis.translate.fields import (
    FILE_NAME,
    MARKER,
    MESSAGE_FIELDS,
    PART,
    REFUSED_FIELDS,
    REQUEST_FIELDS,
    ROLES,
    SAMPLING,
    THINKING_FIELDS,
    Json,
    as_parts,
    function_of,
    limit_of,
    mark_last,
    no_spelling,
    note_others,
    pick,
    refuse_fields,
    signed_thinking,
)

_SAME = (
    *("stream", "parallel_tool_calls", "thinking", "user", "safety_identifier", "metadata", "moderation", "store"),
    *("service_tier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "top_logprobs"),
    *SAMPLING,
    *MARKER,
)
_PART_MARKERS = ("prompt_cache_breakpoint", *MARKER)


def chat_to_responses(request: Json, lost: set[str]) -> Json:
    """The Responses body for a Chat request."""
    refuse_fields(request, REFUSED_FIELDS)
    note_others(request, (*REQUEST_FIELDS, *_SAME, "verbosity", "logprobs"), "", lost)
    reasoning = request.get("reasoning") or {}
    note_others(reasoning, ("effort", "summary"), "reasoning", lost)
    effort = {"effort": request["reasoning_effort"]} if request.get("reasoning_effort") else {}
    fields = {
        "model": request.get("model"),
        "input": [item for message in request["messages"] for item in _items(message, lost)],
        "max_output_tokens": limit_of(request),
        "tools": [_tool(tool, lost) for tool in request.get("tools") or ()] or None,
        "tool_choice": _tool_choice(request.get("tool_choice"), lost),
        "reasoning": pick(reasoning, ("effort", "summary")) | effort or None,
        "text": _format(request.get("response_format"), lost) | pick(request, ("verbosity",)) or None,
        "include": ["message.output_text.logprobs"] if request.get("logprobs") else None,
        "store": False,  # Responses keeps every call unless told not to; Chat does not.
    }
    return pick(fields, fields) | pick(request, _SAME)


def _items(message: Json, lost: set[str]) -> list[Json]:
    """One message as input items: its reasoning, its content, then its tool calls."""
    note_others(message, (*MESSAGE_FIELDS, *THINKING_FIELDS), "messages[]", lost)
    role, content = message["role"], message.get("content")
    if role not in ROLES:
        raise no_spelling("a role", role)
    parts = [_part(part, role, lost) for part in as_parts(content)]
    if role == "tool":
        output = {"call_id": message["tool_call_id"], "output": content if isinstance(content, str) else parts}
        return [{"type": "function_call_output"} | output | pick(message, MARKER)]
    items: list[Json] = []
    if thinking := signed_thinking(message, lost):
        # Responses has one opaque field for reasoning, and LiteLLM keeps Anthropic's blocks there as JSON.
        items.append({"type": "reasoning", "summary": [], "encrypted_content": msgspec.json.encode(thinking).decode()})
    calls = [_function_call(call, lost) for call in message.get("tool_calls") or ()]
    if calls:
        calls = mark_last(calls, message)
    elif message.get("cache_control"):
        content = parts = mark_last(parts, message)
    if parts or not (items or calls):
        items.append({"role": role, "content": content if isinstance(content, str) else parts})
    return items + calls


def _part(part: Json, role: str, lost: set[str]) -> Json:
    kind = part["type"]
    fields: Json
    if kind == "text":
        fields = {"type": "output_text" if role == "assistant" else "input_text", "text": part["text"]}
    elif kind == "image_url":
        image = {"url": part[kind]} if isinstance(part[kind], str) else part[kind]
        note_others(image, ("url", "detail"), f"{PART}.image_url", lost)
        fields = {"type": "input_image", "image_url": image["url"], "detail": image.get("detail") or "auto"}
    elif kind == "file":
        note_others(part[kind], ("filename", "file_data", "file_id"), f"{PART}.file", lost)
        fields = {"type": "input_file"} | pick(part[kind], ("filename", "file_data", "file_id"))
        if fields.get("file_data", "").startswith(("http://", "https://")):
            fields["file_url"] = fields.pop("file_data")
    elif kind == "document":
        fields = _document(part, lost)
    else:
        raise no_spelling("a content part", kind)
    own = ("source", "title") if kind == "document" else (kind,)
    note_others(part, ("type", *own, *_PART_MARKERS), PART, lost)
    return fields | pick(part, _PART_MARKERS)


def _document(document: Json, lost: set[str]) -> Json:
    source = document["source"]
    if source["type"] == "text":
        # As a file it would reach Anthropic in base64, which is refused for anything but a PDF.
        note_others(pick(document, ("type", "title")), (), PART, lost)
        return {"type": "input_text", "text": source["data"]}
    if source["type"] == "url":
        file = {"filename": document.get("title"), "file_url": source["url"]}
    elif source["type"] == "base64":
        data = f"data:{source['media_type']};base64,{source['data']}"
        file = {"filename": document.get("title") or FILE_NAME, "file_data": data}
    else:
        raise no_spelling("a source", source["type"])
    return {"type": "input_file"} | pick(file, file)


def _function_call(call: Json, lost: set[str]) -> Json:
    function = function_of(call, ("name", "arguments"), "messages[].tool_calls[]", lost)
    return {"type": "function_call", "call_id": call["id"], "arguments": "{}"} | function


def _tool(tool: Json, lost: set[str]) -> Json:
    function = function_of(tool, ("name", "description", "parameters", "strict"), "tools[]", lost)
    # A tool is strict by default in Responses, and not in Chat.
    return {"type": "function"} | function | {"strict": function.get("strict", False)}


def _tool_choice(choice: str | Json | None, lost: set[str]) -> str | Json | None:
    if not isinstance(choice, dict):
        return "required" if choice == "any" else choice
    if "function" in choice:
        return {"type": "function", "name": choice["function"]["name"]}
    if allowed := choice.get("allowed_tools"):
        tools = [_tool_choice(tool, lost) for tool in allowed["tools"]]
        return {"type": "allowed_tools", "mode": allowed["mode"], "tools": tools}
    lost.add("tool_choice")
    return None


def _format(shape: Json | None, lost: set[str]) -> Json:
    if not shape:
        return {}
    note_others(shape, ("type", "json_schema"), "response_format", lost)
    return {"format": {"type": shape["type"]} | (shape.get("json_schema") or {})}
