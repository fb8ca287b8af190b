"""Bedrock's Converse to Anthropic's Messages, and back. They have the same blocks under other names."""

import re
from base64 import b64decode, b64encode
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

from capkit.apis.translate.fields import (
    MARKER,
    SCHEMA_NAME,
    Json,
    Untranslatable,
    as_parts,
    no_spelling,
    note_others,
    pick,
    refuse_fields,
    renamed,
)

_SETTINGS = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}
_MODELS_OWN = ("thinking", "top_k")  # go in additionalModelRequestFields
_EXTRA = "additionalModelRequestFields"
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9()\[\] -]|(?<= ) ")  # of documents, which must each have their own
_BLOCK = "messages[].content[]"


def converse_to_messages(request: Json, lost: set[str]) -> Json:
    """The Messages body for a Converse request."""
    refuse_fields(request, ("promptVariables",))
    settings, extra, tools = (request.get(key) or {} for key in ("inferenceConfig", _EXTRA, "toolConfig"))
    parts = (
        "modelId",
        "model",
        "stream",
        "system",
        "messages",
        "inferenceConfig",
        "toolConfig",
        "outputConfig",
        _EXTRA,
    )
    note_others(request, parts, "", lost)
    note_others(settings, _SETTINGS, "inferenceConfig", lost)
    # Claude takes `reasoning_config` for its thinking, and other models for an effort.
    meant = "thinking" if isinstance(extra.get("reasoning_config"), dict) else "reasoning_effort"
    extra = {meant if key == "reasoning_config" else key: value for key, value in extra.items()}
    note_others(extra, (*_MODELS_OWN, "reasoning_effort", "output_config"), _EXTRA, lost)
    output = renamed(extra, {"reasoning_effort": "effort"}) | (extra.get("output_config") or {})
    output |= _output_config(request.get("outputConfig") or {})
    fields = {
        "model": request.get("modelId") or request.get("model"),
        "system": _blocks(request.get("system") or [], lost) or None,
        "messages": [{"role": turn["role"], "content": _blocks(turn["content"], lost)} for turn in request["messages"]],
        "tools": _blocks(tools.get("tools") or [], lost) or None,
        "tool_choice": next(({"type": kind} | named for kind, named in (tools.get("toolChoice") or {}).items()), None),
        "output_config": output or None,
        "stream": request.get("stream"),
    }
    return pick(fields, fields) | renamed(settings, _SETTINGS) | pick(extra, _MODELS_OWN)


def _output_config(config: Json) -> Json:
    if not (shape := config.get("textFormat")):
        return pick(config, ("effort",))
    schema = orjson.loads(shape["structure"]["jsonSchema"]["schema"])
    return pick(config, ("effort",)) | {"format": {"type": "json_schema", "schema": schema}}


def _blocks(source: list[Json], lost: set[str]) -> list[Json]:
    """Blocks or tools. A cache point becomes a marker on the one before it."""
    blocks: list[Json] = []
    for block in source:
        [(kind, value)] = block.items()
        if kind != "cachePoint":
            blocks.append(_block(kind, value, lost))
        elif blocks:
            blocks[-1]["cache_control"] = {"type": "ephemeral"} | pick(value, ("ttl",))
        else:
            lost.add(f"{_BLOCK}.cachePoint")
    return blocks


def _block(kind: str, value: Any, lost: set[str]) -> Json:
    match kind, value:
        case "text", _:
            return {"type": "text", "text": value}
        case "json", _:
            return {"type": "text", "text": orjson.dumps(value).decode()}
        case "toolSpec", _:
            return pick(value, ("name", "description", "strict")) | {"input_schema": value["inputSchema"]["json"]}
        case "toolUse", _ if value.get("type") in (None, "tool_use"):
            return {"type": "tool_use", "id": value["toolUseId"], "name": value["name"], "input": value["input"]}
        case "toolResult", _:
            failed = {"is_error": True} if value.get("status") == "error" else {}
            content = _blocks(value["content"], lost)
            return {"type": "tool_result", "tool_use_id": value["toolUseId"], "content": content} | failed
        case "reasoningContent", {"reasoningText": thought}:
            return {"type": "thinking", "thinking": thought["text"]} | pick(thought, ("signature",))
        case "reasoningContent", {"redactedContent": data}:
            return {"type": "redacted_thinking", "data": data}
        case "image", {"source": {"bytes": data}}:
            return {
                "type": "image",
                "source": {"type": "base64", "media_type": f"image/{value['format']}", "data": data},
            }
        case "document", {"format": "pdf", "source": {"bytes": data}}:
            return _document(value, {"type": "base64", "media_type": "application/pdf", "data": data})
        case "document", {"source": {"text": text}}:
            return _document(value, {"type": "text", "media_type": "text/plain", "data": text})
        case "document", {"format": "txt", "source": {"bytes": data}}:
            return _document(value, {"type": "text", "media_type": "text/plain", "data": b64decode(data).decode()})
    raise no_spelling("a block or tool", kind)


def _document(document: Json, source: Json) -> Json:
    return {"type": "document", "source": source, "title": document["name"]} | pick(document, ("citations", "context"))


def messages_to_converse(request: Json, lost: set[str]) -> Json:
    """The Converse body for a Messages request."""
    refuse_fields(request, ("mcp_servers",))
    parts = ("model", "stream", "system", "messages", "tools", "tool_choice", "output_config", *MARKER)
    note_others(request, (*parts, *_SETTINGS.values(), *_MODELS_OWN), "", lost)
    if any(turn["role"] == "system" for turn in request["messages"]):
        raise Untranslatable("Converse has no system message in mid-conversation")
    turns = [{"role": turn["role"], "content": _content(turn["content"], lost)} for turn in request["messages"]]
    if request.get("cache_control") and "cachePoint" not in turns[-1]["content"][-1]:
        turns[-1]["content"].append(_cache_point(request))
    output = request.get("output_config") or {}
    config = pick(output, ("effort",))
    if shape := output.get("format"):
        schema = {"name": SCHEMA_NAME, "schema": orjson.dumps(shape["schema"]).decode()}
        config["textFormat"] = {"type": "json_schema", "structure": {"jsonSchema": schema}}
    fields = {
        "modelId": request.get("model"),
        "system": _content(request.get("system"), lost),
        "messages": turns,
        "inferenceConfig": renamed(request, {ours: theirs for theirs, ours in _SETTINGS.items()}),
        "toolConfig": request.get("tools") and _tool_config(request, lost),
        _EXTRA: pick(request, _MODELS_OWN),
        "outputConfig": config,
        "stream": request.get("stream"),
    }
    return {name: value for name, value in fields.items() if value}


def _tool_config(request: Json, lost: set[str]) -> Json:
    choice = request.get("tool_choice") or {}
    if choice.get("type") == "none":
        raise Untranslatable("Converse cannot forbid tool calls")
    note_others(choice, ("type", "name"), "tool_choice", lost)
    chosen = {"toolChoice": {choice["type"]: pick(choice, ("name",))}} if choice else {}
    return {"tools": _content(request["tools"], lost)} | chosen


def _content(content: Any, lost: set[str]) -> list[Json]:
    blocks = []
    for block in as_parts(content):
        blocks.append(_converse_block(block, lost))
        if block.get("cache_control"):
            blocks.append(_cache_point(block))
    return blocks


def _cache_point(marked: Json) -> Json:
    return {"cachePoint": {"type": "default"} | pick(marked["cache_control"], ("ttl",))}


def _converse_block(block: Json, lost: set[str]) -> Json:
    match block:
        case {"input_schema": schema}:
            note_others(block, ("type", "name", "description", "strict", "input_schema", *MARKER), "tools[]", lost)
            named = {key: block[key] for key in ("name", "description", "strict") if block.get(key)}
            return {"toolSpec": named | {"inputSchema": {"json": schema}}}
        case {"type": "text", "text": text}:
            note_others(block, ("type", "text", *MARKER), _BLOCK, lost)
            return {"text": text}
        case {"type": "tool_use"}:
            return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}
        case {"type": "tool_result"}:
            inner = as_parts(block.get("content"))
            if any(part.get("cache_control") for part in inner):
                lost.add(f"{_BLOCK}.content[].cache_control")
            result = {"toolUseId": block["tool_use_id"], "content": [_converse_block(part, lost) for part in inner]}
            return {"toolResult": result | {"status": "error"} if block.get("is_error") else result}
        case {"type": "thinking", "thinking": text}:
            return {"reasoningContent": {"reasoningText": {"text": text} | pick(block, ("signature",))}}
        case {"type": "redacted_thinking", "data": data}:
            return {"reasoningContent": {"redactedContent": data}}
        case {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}:
            return {"image": {"format": media_type.removeprefix("image/"), "source": {"bytes": data}}}
        case {"type": "document", "source": {"type": "base64" | "text" as kind, "data": data}}:
            data = data if kind == "base64" else b64encode(data.encode()).decode()
            name = (
                _NOT_IN_NAMES.sub("-", block.get("title") or "") or f"document-{xxh3_64_hexdigest(data.encode())[:8]}"
            )
            document = {"format": "pdf" if kind == "base64" else "txt", "name": name, "source": {"bytes": data}}
            return {"document": document | pick(block, ("citations", "context"))}
    raise no_spelling("a block or tool", block.get("type"))
