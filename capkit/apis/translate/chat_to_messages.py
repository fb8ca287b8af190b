"""Chat Completions, with the extensions that gateways accept, to Anthropic Messages."""

import re
from typing import Any

import msgspec

from capkit.apis.api import SYSTEM_ROLES, THINKING_TYPES
from capkit.apis.translate.fields import (
    FILE_NAME,
    MARKER,
    MESSAGE_FIELDS,
    PART,
    REFUSED_FIELDS,
    REQUEST_FIELDS,
    ROLES,
    SAMPLING,
    SCHEMA_NAME,
    THINKING_FIELDS,
    Json,
    Untranslatable,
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

_SAME = ("stream", *SAMPLING, *MARKER)
_RESPELT = ("thinking", "stop", "user", "safety_identifier", "service_tier")
_SERVICE_TIER = {"auto": "auto", "default": "standard_only"}
_TOOL_CHOICE = {"auto": "auto", "required": "any", "any": "any", "none": "none"}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_NOT_IN_IDS = re.compile(r"[^a-zA-Z0-9_-]")


def chat_to_messages(request: Json, lost: set[str]) -> Json:
    """The Messages body for a Chat request."""
    refuse_fields(request, REFUSED_FIELDS)
    note_others(request, (*REQUEST_FIELDS, *_SAME, *_RESPELT), "", lost)
    body: Json = pick(request | {"max_tokens": limit_of(request)}, ("model", "max_tokens"))
    body |= _prompt(request["messages"], lost) | pick(request, _SAME)
    if body.get("temperature", 0) > 1:  # Chat's scale runs to 2 and Messages' to 1.
        del body["temperature"]
        lost.add("temperature")
    if request.get("tools"):
        body["tools"] = [_tool(tool, lost) for tool in request["tools"]]
        body |= _tool_choice(request, lost)
    return body | _settings(request, lost)


def _prompt(source: list[Json], lost: set[str]) -> Json:
    """Leading system messages become `system`; a later one keeps its place, and so the cache before it."""
    system: list[Any] = []
    messages: list[Json] = []
    after_tool = False
    for message in source:
        note_others(message, (*MESSAGE_FIELDS, *THINKING_FIELDS), "messages[]", lost)
        role = message["role"]
        content = _content(message, lost)
        if not content:
            lost.add("messages[]")  # Messages rejects an empty turn.
            continue
        if role in SYSTEM_ROLES and not messages:
            system.append(content)
        elif role in SYSTEM_ROLES:
            messages.append({"role": "system", "content": content})
        elif after_tool and role != "assistant":
            messages[-1]["content"] += as_parts(content)
        else:
            messages.append({"role": "user" if role == "tool" else role, "content": content})
        after_tool = role == "tool"
    if len(system) > 1:
        system = [[block for content in system for block in as_parts(content)]]
    return {"system": system[0], "messages": messages} if system else {"messages": messages}


def _content(message: Json, lost: set[str]) -> str | list[Json]:
    role, content = message["role"], message.get("content")
    if role not in ROLES:
        raise no_spelling("a role", role)
    blocks = [_block(part, lost) for part in as_parts(content) if part["type"] != "text" or part["text"]]
    if role == "tool":
        result = {"type": "tool_result", "tool_use_id": _tool_id(message["tool_call_id"], lost)}
        return [result | {"content": content if isinstance(content, str) else blocks} | pick(message, MARKER)]
    thinking = signed_thinking(message, lost)
    calls = [_tool_use(call, lost) for call in message.get("tool_calls") or ()]
    if isinstance(content, str) and not (thinking or calls or message.get("cache_control")):
        return content
    return thinking + mark_last(blocks + calls, message)


def _block(part: Json, lost: set[str]) -> Json:
    kind = part["type"]
    if kind in ("document", *THINKING_TYPES):
        return part
    block: Json
    if kind == "text":
        block = {"type": "text", "text": part["text"]}
    elif kind == "image_url":
        image = {"url": part[kind]} if isinstance(part[kind], str) else part[kind]
        note_others(image, ("url",), f"{PART}.image_url", lost)
        block = {"type": "image", "source": _source(image["url"])}
    elif kind == "file" and part[kind].get("file_data"):
        note_others(part[kind], ("file_data", "filename"), f"{PART}.file", lost)
        block = {"type": "document", "source": _source(part[kind]["file_data"])}
        if part[kind].get("filename") not in (None, FILE_NAME):
            block["title"] = part[kind]["filename"]
    else:
        raise no_spelling("a content part", kind)
    note_others(part, ("type", kind, "prompt_cache_breakpoint", *MARKER), PART, lost)
    if marker := part.get("prompt_cache_breakpoint"):
        note_others(marker, ("mode",), f"{PART}.prompt_cache_breakpoint", lost)
        block["cache_control"] = {"type": "ephemeral"}
    return block | pick(part, MARKER)


def _source(url: str) -> Json:
    if url.startswith(("http://", "https://")):
        return {"type": "url", "url": url}
    header, is_base64, data = url.partition(";base64,")
    media_type = header.removeprefix("data:").partition(";")[0]
    if not is_base64 or not media_type.startswith(("image/", "application/pdf")):
        raise Untranslatable("Messages takes an attachment only as a web address, or as a base64 image or PDF")
    return {"type": "base64", "media_type": media_type, "data": data}


def _tool_use(call: Json, lost: set[str]) -> Json:
    function = function_of(call, ("name", "arguments"), "messages[].tool_calls[]", lost)
    arguments = function.get("arguments") or {}
    try:
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise Untranslatable("a tool call's arguments are not a JSON object, which Messages requires")
    block = {"type": "tool_use", "id": _tool_id(call["id"], lost), "name": function["name"], "input": arguments}
    return block | pick(function, MARKER)


def _tool_id(call_id: str, lost: set[str]) -> str:
    allowed, replaced = _NOT_IN_IDS.subn("_", call_id)
    if replaced:
        lost.add("messages[].tool_calls[].id")
    return allowed


def _tool(tool: Json, lost: set[str]) -> Json:
    function = function_of(tool, ("name", "description", "parameters", "strict"), "tools[]", lost)
    schema = {"input_schema": function.get("parameters") or {"type": "object", "properties": {}}}
    return pick(function, ("name", "description")) | schema | pick(function, ("strict", *MARKER))


def _tool_choice(request: Json, lost: set[str]) -> Json:
    asked, parallel = request.get("tool_choice"), request.get("parallel_tool_calls")
    choice: Json = {}
    if isinstance(asked, dict) and "function" in asked:
        choice = {"type": "tool", "name": asked["function"]["name"]}
    elif isinstance(asked, str) and asked in _TOOL_CHOICE:
        choice = {"type": _TOOL_CHOICE[asked]}
    elif asked is not None:
        lost.add("tool_choice")
    if parallel is not None and asked != "none":
        choice = (choice or {"type": "auto"}) | {"disable_parallel_tool_use": not parallel}
    return {"tool_choice": choice} if choice else {}


def _settings(request: Json, lost: set[str]) -> Json:
    """Thinking, effort, structured output, stop sequences, user id and service tier."""
    stop, tier = request.get("stop"), request.get("service_tier")
    user = request.get("user") or request.get("safety_identifier")
    if request.get("safety_identifier") not in (None, user):
        lost.add("safety_identifier")
    if tier and tier not in _SERVICE_TIER:
        lost.add("service_tier")
    thinking, effort = _reasoning(request, lost)
    output = {"effort": effort, "format": _format(request.get("response_format") or {"type": "text"}, lost)}
    fields = {
        "thinking": thinking,
        "output_config": pick(output, output) or None,
        "stop_sequences": ([stop] if isinstance(stop, str) else stop) if stop else None,
        "metadata": {"user_id": user} if user else None,
        "service_tier": _SERVICE_TIER.get(tier or ""),
    }
    return pick(fields, fields)


def _reasoning(request: Json, lost: set[str]) -> tuple[Json | None, str | None]:
    """The thinking setting and the effort, from `thinking`, `reasoning_effort` or OpenRouter's `reasoning`."""
    thinking, reasoning = request.get("thinking"), request.get("reasoning") or {}
    note_others(reasoning, ("effort", "max_tokens", "enabled"), "reasoning", lost)
    effort = request.get("reasoning_effort") or reasoning.get("effort")
    effort = "low" if effort == "minimal" else effort
    if effort not in (None, "none", *_EFFORTS):
        lost.add("reasoning_effort" if request.get("reasoning_effort") else "reasoning.effort")
    if thinking is None:
        if effort == "none" or reasoning.get("enabled") is False:
            thinking = {"type": "disabled"}
        elif reasoning.get("max_tokens"):
            thinking = {"type": "enabled", "budget_tokens": reasoning["max_tokens"]}
        elif reasoning.get("enabled") or effort:  # gateways turn thinking on when an effort is set
            thinking = {"type": "adaptive"}
    elif thinking["type"] == "enabled" and "budget_tokens" not in thinking:
        note_others(thinking, ("type",), "thinking", lost)
        thinking = {"type": "adaptive"}  # Other vendors' "on, as long as it takes".
    return thinking, effort if effort in _EFFORTS else None


def _format(shape: Json, lost: set[str]) -> Json | None:
    if shape["type"] != "json_schema":
        if shape["type"] != "text":
            lost.add("response_format")
        return None
    schema = shape["json_schema"]
    handled = ("schema", "strict", "name") if schema.get("name") == SCHEMA_NAME else ("schema", "strict")
    note_others(shape, ("type", "json_schema"), "response_format", lost)
    note_others(schema, handled, "response_format.json_schema", lost)
    return {"type": "json_schema", "schema": schema["schema"]}
