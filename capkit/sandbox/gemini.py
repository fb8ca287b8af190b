"""Google's generateContent: a request in Messages form, and a Messages answer in Gemini's."""

import re
from collections.abc import Iterator
from typing import Any

from capkit.sandbox.answers import apply_event, inclusive_counts, unknown_fields
from capkit.sandbox.requests import MAX_OUTPUT_TOKENS, SIGNING_MODELS, THINKING, media_block, to_json, without
from capkit.sandbox.serving import Json, Refused

# Requests

_CALLERS_OWN = ("args", "response", "parametersJsonSchema", "responseJsonSchema", "default", "example", "labels")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength")  # 64-bit, so they may come as strings
# Some of Google's clients send an enum as its number.
_TYPES = dict(enumerate(("string", "number", "integer", "boolean", "array", "object", "null"), start=1))
_TOOL_CHOICES = {"ANY": "any", "2": "any", "NONE": "none", "3": "none"}
_STANDARD_BASE64 = str.maketrans("-_", "+/")  # Google takes either alphabet, and its SDK sends the other


def as_messages(body: Json) -> Json:
    """The request in Messages form."""
    body = _camel_case(body)
    config, contents = body.get("generationConfig", {}), _listed(body.get("contents"))
    if not contents:
        raise Refused("* GenerateContentRequest.contents: contents is not specified")
    if SIGNING_MODELS.search(body["model"]):
        _require_signatures(contents)
    thinking, effort = _thinking(config.get("thinkingConfig", {}))
    request = {
        "model": body["model"],
        "stream": body["stream"],
        "max_tokens": config.get("maxOutputTokens", MAX_OUTPUT_TOKENS),
        "temperature": config.get("temperature"),
        "top_p": config.get("topP"),
        "top_k": config.get("topK"),
        "stop_sequences": config.get("stopSequences"),
        "thinking": thinking,
        "output_config": without({"effort": effort, "format": _output_format(config)}, ()) or None,
        "tools": [tool for group in _listed(body.get("tools")) for tool in _tools(group)] or None,
        "tool_choice": _tool_choice(body.get("toolConfig", {}).get("functionCallingConfig", {})),
        "system": _blocks(body.get("systemInstruction", {})) or None,
        "messages": [
            {"role": "assistant" if content.get("role") == "model" else "user", "content": _blocks(content)}
            for content in contents
        ],
    }
    return without(request, ()) | {"prompt_cache_key": None}  # the field's presence makes any model cache in steps


def _camel_case(value: Any) -> Any:
    """Google's own fields in one spelling and without nulls. Names that the caller chose are kept."""
    if isinstance(value, list):
        return [_camel_case(each) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {}
    for spelt, inner in without(value, ()).items():
        name = re.sub("_([a-z])", lambda match: match[1].upper(), spelt)
        if name == "properties":
            fields[name] = {own: _camel_case(schema) for own, schema in inner.items()}
        else:
            fields[name] = inner if name in _CALLERS_OWN else _camel_case(inner)
    return fields


def _listed(value: Any) -> list[Any]:
    """A repeated field, for which Google also takes a single object."""
    return [value] if isinstance(value, dict) else value or []


def _require_signatures(contents: list[Json]) -> None:
    """Since the user's last text, the first function call of each step must come back with its signature."""
    for content in reversed(contents):
        parts = _listed(content.get("parts"))
        if content.get("role") != "model" and any("text" in part for part in parts):
            return
        calls = [part for part in parts if "functionCall" in part]
        if calls and not any(part.get("thoughtSignature") for part in parts):
            raise Refused("Function call is missing a thought_signature in functionCall parts.")


def _thinking(config: Json) -> tuple[Json | None, str | None]:
    """The thinking setting and the effort."""
    budget, level = config.get("thinkingBudget", -1), config.get("thinkingLevel")
    if not config or budget == 0:
        return None, None
    setting: Json = {"type": "enabled", "budget_tokens": budget} if budget > 0 else {"type": "adaptive"}
    return setting | ({} if config.get("includeThoughts") else {"display": "omitted"}), level and level.lower()


def _json_schema(schema: Json) -> Json:
    """Google's dialect of OpenAPI as JSON Schema."""
    converted = without(schema, ("propertyOrdering",))
    for name, value in converted.items():
        if name == "type":
            converted[name] = _TYPES.get(value) or value.lower()
        elif name in _COUNTS:
            converted[name] = int(value)
        elif name == "items":
            converted[name] = _json_schema(value)
        elif name == "anyOf":
            converted[name] = [_json_schema(each) for each in value]
        elif name == "properties":
            converted[name] = {own: _json_schema(each) for own, each in value.items()}
    return converted


def _output_format(config: Json) -> Json | None:
    if config.get("responseMimeType") != "application/json":
        return None
    schema = config.get("responseJsonSchema") or _json_schema(config.get("responseSchema", {"type": "object"}))
    return {"type": "json_schema", "schema": schema}


def _tools(group: Json) -> Iterator[Json]:
    for function in _listed(group.get("functionDeclarations")):
        schema = function.get("parametersJsonSchema") or _json_schema(function.get("parameters", {"type": "object"}))
        yield {"name": function["name"], "description": function.get("description", ""), "input_schema": schema}
    yield from ({"type": name, "name": name} for name in without(group, ("functionDeclarations",)))


def _tool_choice(config: Json) -> Json | None:
    kind, names = _TOOL_CHOICES.get(str(config.get("mode", "AUTO")).upper()), config.get("allowedFunctionNames", [])
    if kind == "any" and len(names) == 1:
        return {"type": "tool", "name": names[0]}
    return {"type": kind} if kind else None


def _blocks(content: Json) -> list[Json]:
    """A turn's blocks. Its thoughts are only summaries, and count if any of its parts has a signature."""
    parts = _listed(content.get("parts"))
    blocks = [_block(part) for part in parts if not part.get("thought") and part.get("text") != ""]
    if not (signature := next(filter(None, (part.get("thoughtSignature") for part in parts)), None)):
        return blocks
    thoughts = "".join(part.get("text", "") for part in parts if part.get("thought"))
    return [{"type": "thinking", "thinking": thoughts, "signature": signature.translate(_STANDARD_BASE64)}, *blocks]


def _block(part: Json) -> Json:
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    if call := part.get("functionCall"):
        named = {"id": call.get("id", call["name"]), "name": call["name"]}
        return {"type": "tool_use", **named, "input": call.get("args", {})}
    if result := part.get("functionResponse"):
        content = [{"type": "text", "text": to_json(result.get("response", {}))}, *_blocks(result)]
        return {"type": "tool_result", "tool_use_id": result.get("id", result["name"]), "content": content}
    if inline := part.get("inlineData"):
        return media_block(inline["mimeType"], inline["data"].translate(_STANDARD_BASE64))
    if file := part.get("fileData"):
        kind = "image" if file.get("mimeType", "").startswith("image/") else "document"
        return {"type": kind, "source": {"type": "url", "url": file["fileUri"]}}
    return {"type": "part", **part}


# Answers

_FINISH_REASONS = dict.fromkeys(("max_tokens", "length", "model_context_window_exceeded"), "MAX_TOKENS")
_FINISH_REASONS["refusal"] = "SAFETY"
_STATUSES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}


def error_body(status: int, message: str) -> Json:
    """An error as Google's APIs report it."""
    return {"error": {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}}


def body_for(message: Json) -> Json:
    """The unstreamed answer."""
    writer = Stream()
    parts = [part for block in message["content"] for part in writer.parts(block)]
    return _response(message, parts[:-1] + [writer.signed(part) for part in parts[-1:]])


def _response(message: Json, parts: list[Json]) -> Json:
    """A whole answer or one chunk. Only the last has a finish reason and more usage than the prompt's size."""
    candidate: Json = {"content": {**({"parts": parts} if parts else {}), "role": "model"}, "index": 0}
    usage = message["usage"]
    if reason := message["stop_reason"]:
        candidate["finishReason"] = _FINISH_REASONS.get(reason, "STOP")
    else:
        usage = {"input_tokens": inclusive_counts(usage)[0]}
    envelope = {"modelVersion": message["model"], "responseId": message["id"].removeprefix("msg_")}
    return {"candidates": [candidate], "usageMetadata": _usage(usage), **envelope, **unknown_fields(message)}


def _usage(usage: Json) -> Json:
    """The prompt count includes cached tokens, the answer's leaves out thoughts, and a zero is omitted."""
    prompt, cached, reasoning = inclusive_counts(usage)
    read, thoughts = cached.get("cached_tokens", 0), reasoning["reasoning_tokens"]
    output = usage.get("output_tokens", 0)
    counts = {
        "promptTokenCount": prompt,
        "candidatesTokenCount": output - thoughts,
        "totalTokenCount": prompt + output,
        "cachedContentTokenCount": read,
        "promptTokensDetails": prompt and [{"modality": "TEXT", "tokenCount": prompt}],
        "cacheTokensDetails": read and [{"modality": "TEXT", "tokenCount": read}],
        "thoughtsTokenCount": thoughts,
    }
    return {name: count for name, count in counts.items() if count}


class Stream:
    """Turns Messages events into Gemini chunks, one at a time."""

    def __init__(self) -> None:
        self.message: Json = {}
        self.signature = ""

    def feed(self, event: Json) -> Iterator[Json]:
        """The chunks for one Messages event. A function call is sent whole."""
        apply_event(self.message, event)
        kind, parts = event["type"], []
        if kind == "content_block_delta" and (block := self.message["content"][-1])["type"] != "tool_use":
            parts = self.parts(event["delta"] | {"type": block["type"]})
        elif kind == "content_block_stop" and (block := self.message["content"][-1])["type"] == "tool_use":
            parts = self.parts(block)
        elif kind == "message_delta":
            parts = [self.signed({"text": ""})]
        elif kind == "error":
            yield error_body(503, event["error"]["message"])
        if parts:
            yield _response(self.message, parts)

    def parts(self, block: Json) -> list[Json]:
        """The part for a block or a piece of one, if it has any."""
        if block["type"] in THINKING:
            self.signature = block.get("signature") or self.signature
            return [{"text": block["thinking"], "thought": True}] if block.get("thinking") else []
        if block["type"] == "tool_use":
            return [self.signed({"functionCall": {"name": block["name"], "args": block["input"], "id": block["id"]}})]
        return [{"text": block["text"]}] if block.get("text") else []

    def signed(self, part: Json) -> Json:
        """The part with the signature, unless that is sent. It goes on the first function call, or else at the end."""
        signature, self.signature = self.signature, ""
        return part | {"thoughtSignature": signature} if signature else part
