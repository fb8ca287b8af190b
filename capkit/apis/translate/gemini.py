"""Gemini's generateContent to Chat Completions as gateways take it, and back."""

from collections import defaultdict, deque
from itertools import groupby
from typing import Any

import orjson

from capkit.apis.api import SIGNED_ID, SYSTEM_ROLES
from capkit.apis.gemini import camel, listed
from capkit.apis.translate.fields import (
    FILE_NAME,
    MARKER,
    MESSAGE_FIELDS,
    PART,
    REFUSED_FIELDS,
    SCHEMA_NAME,
    Json,
    Untranslatable,
    as_parts,
    function_of,
    limit_of,
    no_spelling,
    note_others,
    pick,
    refuse_fields,
    renamed,
)
from capkit.apis.values import as_dict, parsed

_SETTINGS = {
    "maxOutputTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "stopSequences": "stop",
    "seed": "seed",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
}
_FORMAT = ("responseMimeType", "responseJsonSchema", "responseSchema")
_MODES = {"AUTO": "auto", "ANY": "required", "NONE": "none"}
_PART = "contents[].parts[]"
_RESULT = "output"  # the key under which Google asks for a function's result


def gemini_to_chat(request: Json, lost: set[str]) -> Json:
    """The Chat body for a Gemini request."""
    request = camel(request)
    refuse_fields(request, ("cachedContent",))
    parts = ("model", "stream", "contents", "systemInstruction", "tools", "toolConfig", "generationConfig")
    note_others(request, parts, "", lost)
    messages: list[Json] = []
    if system := request.get("systemInstruction"):
        messages += _messages({"parts": _parts_of(system), "role": "system"}, defaultdict(deque), 0, lost)
    unanswered: dict[str, deque[str]] = defaultdict(deque)
    # Chat wants a turn's calls in one message, and their results straight after it.
    for number, (role, turns) in enumerate(
        groupby(listed(request["contents"]), lambda turn: as_dict(turn).get("role"))
    ):
        each = [_parts_of(turn) for turn in turns]
        for own in [[part for one in each for part in one]] if role == "model" else each:
            messages += _messages({"parts": own, "role": role}, unanswered, number, lost)
    body = pick(request, ("model",)) | {"messages": messages} | _settings(camel(request.get("generationConfig")), lost)
    if tools := [tool for entry in listed(request.get("tools")) for tool in _tools(camel(entry), lost)]:
        body |= {"tools": tools} | _tool_choice(camel(request.get("toolConfig")), lost)
    return body | {"stream": True, "stream_options": {"include_usage": True}} if request.get("stream") else body


def _parts_of(content: Any) -> list[Json]:
    return [{"text": content}] if isinstance(content, str) else [camel(part) for part in listed(content["parts"])]


def _messages(turn: Json, unanswered: dict[str, deque[str]], number: int, lost: set[str]) -> list[Json]:
    """One turn, after a tool message for each result in it. Gemini may pair calls and results by name alone."""
    results, content, thoughts, signatures, calls = [], [], [], [], list[Json]()
    for part in turn["parts"]:
        if call := part.get("functionCall"):
            unanswered[call["name"]].append(call_id := call.get("id") or f"call_{number}_{len(calls)}")
            calls.append(_tool_call(call_id, call, part.get("thoughtSignature")))
            continue
        if part.get("thoughtSignature"):
            signatures.append(part["thoughtSignature"])
        if result := part.get("functionResponse"):
            refuse_fields(result, ("parts",))
            waiting = unanswered[result["name"]]
            call_id = result["id"] if result.get("id") in waiting else waiting[0]
            waiting.remove(call_id)
            results.append(
                {"role": "tool", "tool_call_id": call_id, "content": orjson.dumps(result["response"]).decode()}
            )
        elif part.get("thought"):
            thoughts.append(part.get("text") or "")
        elif part.get("text") != "" and part.keys() - {"thoughtSignature"}:
            content.append(_content_part(part, lost))
    role = {"model": "assistant", "system": "system"}.get(turn["role"], "user")
    is_text = len(content) == 1 and content[0]["type"] == "text"
    message = {"role": role, "content": content[0]["text"] if is_text else content or None}
    beside = {
        "reasoning_content": "".join(thoughts) or None,
        "tool_calls": calls or None,
        "provider_specific_fields": {"thought_signatures": signatures} if signatures else None,
    }
    return [*results, message | pick(beside, beside)] if content or calls else results


def _tool_call(call_id: str, call: Json, signature: str | None) -> Json:
    function = {"name": call["name"], "arguments": orjson.dumps(call.get("args") or {}).decode()}
    # Google's own Chat endpoint reads the first field, and LiteLLM the second.
    signed = {"thought_signature": signature}
    extra = {"extra_content": {"google": signed}, "provider_specific_fields": signed} if signature else {}
    return {"id": call_id, "type": "function", "function": function} | extra


def _content_part(part: Json, lost: set[str]) -> Json:
    note_others(part, ("text", "thought", "thoughtSignature", "inlineData", "fileData"), _PART, lost)
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    media = camel(part.get("inlineData") or part.get("fileData"))
    kind = str(media.get("mimeType"))
    url = media.get("fileUri") or f"data:{kind};base64,{media.get('data')}"
    if kind.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    if kind == "application/pdf" and "data" in media:
        return {"type": "file", "file": {"filename": FILE_NAME, "file_data": url}}
    raise no_spelling("a part", min(part.keys() - {"thoughtSignature"}))


def _tools(entry: Json, lost: set[str]) -> list[Json]:
    if others := pick(entry, entry).keys() - {"functionDeclarations"}:
        raise no_spelling("a tool", min(others))
    tools = []
    for declared in map(camel, entry.get("functionDeclarations") or ()):
        fields = ("name", "description", "parameters", "parametersJsonSchema")
        note_others(declared, fields, "tools[].functionDeclarations[]", lost)
        schema = declared.get("parametersJsonSchema") or as_json_schema(declared.get("parameters"))
        function = pick(declared, ("name", "description")) | ({"parameters": schema} if schema else {})
        tools.append({"type": "function", "function": function})
    return tools


def as_json_schema(schema: Any) -> Any:
    """Gemini's own kind of schema as JSON Schema: it spells types in capitals, and null as a flag."""
    if not isinstance(schema, dict):
        return list(map(as_json_schema, schema)) if isinstance(schema, list) else schema
    schema = camel(schema)
    plain = {key: as_json_schema(item) if key in ("items", "anyOf") else item for key, item in schema.items()}
    if "properties" in schema:
        plain["properties"] = {name: as_json_schema(item) for name, item in schema["properties"].items()}
    if isinstance(kind := schema.get("type"), str):
        plain["type"] = [kind.lower(), "null"] if plain.pop("nullable", None) else kind.lower()
    return plain


def _tool_choice(config: Json, lost: set[str]) -> Json:
    note_others(config, ("functionCallingConfig",), "toolConfig", lost)
    calling = camel(config.get("functionCallingConfig"))
    mode, names = str(calling.get("mode") or "AUTO").upper(), calling.get("allowedFunctionNames") or []
    if mode == "ANY" and len(names) == 1:
        return {"tool_choice": {"type": "function", "function": {"name": names[0]}}}
    if names or mode not in _MODES:
        lost.add(f"toolConfig.functionCallingConfig.{'allowedFunctionNames' if names else 'mode'}")
    return {"tool_choice": _MODES[mode]} if "mode" in calling and mode in _MODES else {}


def _settings(config: Json, lost: set[str]) -> Json:
    modalities = {str(kind).upper() for kind in config.get("responseModalities") or ()}
    if modalities - {"TEXT"} or (config.get("candidateCount") or 1) > 1:
        raise Untranslatable("the route's API gives one answer of text a call, and generationConfig asks for more")
    handled = (*_SETTINGS, *_FORMAT, "thinkingConfig", "responseModalities", "candidateCount")
    note_others(config, handled, "generationConfig", lost)
    body, thinking = renamed(config, _SETTINGS), camel(config.get("thinkingConfig"))
    if schema := config.get("responseJsonSchema") or as_json_schema(config.get("responseSchema")):
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": SCHEMA_NAME, "schema": schema}}
    elif config.get("responseMimeType") == "application/json":
        body["response_format"] = {"type": "json_object"}
    if level := thinking.get("thinkingLevel"):
        body["reasoning_effort"] = level.lower()
    elif thinking.get("thinkingBudget") == 0:
        body["reasoning_effort"] = "none"
    elif thinking.get("thinkingBudget", -1) > 0:
        body["thinking"] = {"type": "enabled", "budget_tokens": thinking["thinkingBudget"]}
    elif thinking.get("includeThoughts") or thinking.get("thinkingBudget"):
        lost.add("generationConfig.thinkingConfig")
    return body


def chat_to_gemini(request: Json, lost: set[str]) -> Json:
    """The Gemini body for a Chat request."""
    refuse_fields(request, REFUSED_FIELDS)
    handled = ("model", "messages", "stream", "stream_options", "tools", "tool_choice", "response_format", "n")
    limits = ("max_completion_tokens", "reasoning_effort", "thinking")
    note_others(request, (*handled, *limits, *_SETTINGS.values()), "", lost)
    system: list[Json] = []
    turns: list[Json] = []
    names: dict[str, str] = {}
    for message in request["messages"]:
        note_others(message, set(MESSAGE_FIELDS) - {*MARKER}, "messages[]", lost)
        role, parts = "model" if message["role"] == "assistant" else "user", _gemini_parts(message, names, lost)
        if message["role"] in SYSTEM_ROLES and not turns:
            system += parts
        elif message["role"] == "tool" and turns and "functionResponse" in turns[-1]["parts"][-1]:
            turns[-1]["parts"] += parts
        elif parts:
            turns.append({"role": role, "parts": parts})
        if message["role"] in SYSTEM_ROLES and turns:
            lost.add("messages[].role")
    declared = [_declaration(tool, lost) for tool in request.get("tools") or ()]
    fields = {
        "model": request.get("model"),
        "contents": turns,
        "systemInstruction": system and {"parts": system},
        "tools": declared and [{"functionDeclarations": declared}],
        "toolConfig": declared and _calling_config(request.get("tool_choice"), lost),
        "generationConfig": _generation_config(request),
        "stream": request.get("stream"),
    }
    return {name: value for name, value in fields.items() if value}


def _gemini_parts(message: Json, names: dict[str, str], lost: set[str]) -> list[Json]:
    parts = [_gemini_part(part, lost) for part in as_parts(message.get("content"))]
    if message["role"] == "tool":
        text = "".join(part["text"] for part in parts)
        response = as_dict(parsed(text)) or {_RESULT: text}
        return [{"functionResponse": {"name": names[message["tool_call_id"]], "response": response}}]
    for call in message.get("tool_calls") or ():
        names[call["id"]] = call["function"]["name"]
        used = {"name": names[call["id"]], "args": orjson.loads(call["function"].get("arguments") or "{}")}
        signed = as_dict(call.get("extra_content")).get("google") or call.get("provider_specific_fields") or {}
        signature = signed.get("thought_signature") or call["id"].partition(SIGNED_ID)[2]
        parts.append({"functionCall": used} | ({"thoughtSignature": signature} if signature else {}))
    return parts


def _gemini_part(part: Json, lost: set[str]) -> Json:
    note_others(part, ("type", part["type"]), PART, lost)
    match part:
        case {"type": "text", "text": text}:
            return {"text": text}
        case {"image_url": {"url": url}} | {"file": {"file_data": url}} if ";base64," in url:
            kind, _, data = url.removeprefix("data:").partition(";base64,")
            return {"inlineData": {"mimeType": kind, "data": data}}
    raise no_spelling("a content part", part["type"])


def _declaration(tool: Json, lost: set[str]) -> Json:
    function = function_of(tool, ("name", "description", "parameters"), "tools[]", lost)
    note_others(pick(function, MARKER), (), "tools[]", lost)
    return pick(function, ("name", "description")) | renamed(function, {"parameters": "parametersJsonSchema"})


def _calling_config(choice: Any, lost: set[str]) -> Json | None:
    if isinstance(choice, dict) and "function" in choice:
        return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [choice["function"]["name"]]}}
    mode = next((mode for mode, spelt in _MODES.items() if spelt == choice), None)
    if choice and not mode:
        lost.add("tool_choice")
    return {"functionCallingConfig": {"mode": mode}} if mode else None


def _generation_config(request: Json) -> Json:
    stop = request.get("stop")
    request = request | {"max_tokens": limit_of(request), "stop": [stop] if isinstance(stop, str) else stop}
    config = renamed(request, {ours: theirs for theirs, ours in _SETTINGS.items()})
    if (shape := request.get("response_format")) and shape["type"] != "text":
        config["responseMimeType"] = "application/json"
        config |= renamed(shape.get("json_schema") or {}, {"schema": "responseJsonSchema"})
    thinking, effort = request.get("thinking") or {}, request.get("reasoning_effort")
    if effort == "none" or thinking.get("type") == "disabled":
        config["thinkingConfig"] = {"thinkingBudget": 0}
    elif budget := thinking.get("budget_tokens"):
        config["thinkingConfig"] = {"thinkingBudget": budget, "includeThoughts": True}
    elif effort:
        config["thinkingConfig"] = {"thinkingLevel": effort, "includeThoughts": True}
    elif thinking:
        config["thinkingConfig"] = {"includeThoughts": True}
    return config
