"""Read a request: its model's rules, the Messages form of OpenAI's APIs, and the parts of its prompt."""

import base64
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
import orjson

from capkit.apis.api import SYSTEM_ROLES
from capkit.apis.translate import Untranslatable, translate
from capkit.apis.translate.fields import REQUEST_FIELDS, pick
from capkit.sandbox.serving import Json, Refused

CacheRule = Literal["anthropic", "openai", "steps"]

_CLAUDE_MODELS = re.compile(r"claude|anthropic|opus|sonnet|haiku|fable|mythos", re.IGNORECASE)
_BREAKPOINT_GPT_MODELS = re.compile(r"gpt-(5\.[6-9]|[6-9])", re.IGNORECASE)
_STEP_MODELS = re.compile(r"gpt|\bo\d|gemini|deepseek|grok", re.IGNORECASE)
SIGNING_MODELS = re.compile(r"gemini-[3-9]")  # they sign every step that calls a function, and want that back


def cache_rule(request: Json) -> CacheRule:
    """How the model caches: at Anthropic's markers, at OpenAI's breakpoints, or automatically in steps.

    An unknown model caches in steps in the APIs that have a cache key, and otherwise at markers.
    """
    model = request["model"]
    if _CLAUDE_MODELS.search(model):
        return "anthropic"
    if _BREAKPOINT_GPT_MODELS.search(model):
        return "openai"
    return "steps" if "prompt_cache_key" in request or _STEP_MODELS.search(model) else "anthropic"


# OpenAI's APIs as Messages

THINKING = ("thinking", "redacted_thinking")
MAX_OUTPUT_TOKENS = 64_000
_SHARED = (
    *("model", "stream", "temperature", "top_p", "top_k", "parallel_tool_calls", "thinking", "cache_control"),
    *("user", "safety_identifier", "service_tier"),
)
# Any field that is neither shared nor translated goes upstream as it came.
_TRANSLATED = (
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


def without(fields: Json, names: tuple[str, ...]) -> Json:
    """The other fields, where they hold something."""
    return {name: value for name, value in fields.items() if name not in names and value is not None}


def as_messages(api: str, body: Json) -> Json:
    """The request that a faithful gateway would send upstream. Raises `Untranslatable` if there is none."""
    if api == "messages":
        return body
    chat = body | {"messages": list(map(_restore_block_order, body["messages"]))} if api == "chat" else _as_chat(body)
    if cache_rule(body) == "openai":
        chat["messages"] = list(map(_keep_breakpoint_lifetimes, chat["messages"]))
        if api == "chat" and _asks_for_12h(chat):
            raise Refused("A prompt cache ttl of '12h' is supported only in the Responses API.")
    request, _ = translate(chat, "chat", "messages", MAX_OUTPUT_TOKENS)
    return without(body, (*_SHARED, *_TRANSLATED)) | request


def as_provider_reads(api: str, body: Json) -> Json:
    """The request as the provider reads it. It takes all that its own APIs allow, if only as opaque text."""
    if api == "messages":
        return body
    try:
        request = as_messages(api, body)
    except Untranslatable:
        request = _as_opaque_text(body if api == "chat" else _as_chat(body))
        request |= pick(body, ("prompt_cache_options", "prompt_cache_retention"))
    if "effort" in request.get("output_config", ()):  # in these APIs effort alone turns reasoning on
        request.setdefault("thinking", {"type": "adaptive"})
    return request | {"prompt_cache_key": body.get("prompt_cache_key")}


def _as_opaque_text(chat: Json) -> Json:
    """A Messages request in which each Chat message is its own JSON text."""
    system: list[Json] = []
    turns: list[Json] = []
    for message in chat["messages"]:
        if message.get("role") in SYSTEM_ROLES and not turns:
            system += blocks_of(to_json(message))
        else:
            turns.append({"role": "user", "content": to_json(message)})
    limit = chat.get("max_completion_tokens") or chat.get("max_tokens") or MAX_OUTPUT_TOKENS
    return pick(chat, ("model", "stream")) | {"max_tokens": limit, "system": system, "messages": turns}


def _keep_breakpoint_lifetimes(message: Json) -> Json:
    """A Chat message in which a breakpoint with a lifetime of its own is a marker, since translation drops it."""
    if not isinstance(message.get("content"), list):
        return message
    parts = []
    for part in message["content"]:
        ttl = (part.get("prompt_cache_breakpoint") or {}).get("ttl")
        parts.append(part | {"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else part)
    return message | {"content": parts}


def _asks_for_12h(chat: Json) -> bool:
    parts = [part for message in chat["messages"] for part in blocks_of(message.get("content"))]
    settings = [chat.get("prompt_cache_options"), *(part.get("prompt_cache_breakpoint") for part in parts)]
    return any(setting and setting.get("ttl") == "12h" for setting in settings)


def _restore_block_order(message: Json) -> Json:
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


def _thinking(encrypted: str | None) -> list[Json]:
    """The blocks that a gateway packed into a reasoning item, or the provider's own encrypted reasoning."""
    if not encrypted:
        return []
    return orjson.loads(encrypted) if encrypted.startswith("[") else [{"type": "redacted_thinking", "data": encrypted}]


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
    return media_block("text/plain", data.partition(",")[2]) | {"title": part.get("filename")}


def media_block(media_type: str, data: str) -> Json:
    """The block for a file in base64. The model can read one that is text."""
    if media_type.startswith("text/"):
        text = base64.b64decode(data).decode(errors="replace")
        return {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}}
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "image" if media_type.startswith("image/") else "document", "source": source}


# The parts of a prompt

CHARS_PER_TOKEN = 4
MEDIA_TOKENS = 1200  # an image or PDF is billed by what it shows, not by the length of its base64
_ATTRIBUTION = re.compile(r"x-anthropic-billing-header:.*\s*")  # one line: more is other text merged into it


class Part(msgspec.Struct, frozen=True):
    """One cacheable block. `turn` is its message's index, and `key` what the cache compares."""

    segment: str
    turn: int
    role: str
    block: Json
    text: str
    key: bytes
    tokens: int
    marker: Json | None

    @property
    def kind(self) -> str:
        """The block's type."""
        return self.block.get("type") or "custom"


def count_tokens(text: str) -> int:
    """Tokens in a text, at a flat rate."""
    return -(-len(text) // CHARS_PER_TOKEN)


def to_json(value: Any) -> str:
    """Compact JSON text."""
    return orjson.dumps(value).decode()


def blocks_of(content: Any) -> list[Json]:
    """Content as a list of blocks; a string is one text block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def all_blocks(request: Json) -> Iterator[tuple[str, int, str, Json]]:
    """Segment, turn, role and block, for everything in the prompt, in cache order."""
    for tool in request.get("tools") or []:
        yield "tools", -1, "system", tool
    for block in blocks_of(request.get("system")):
        yield "system", -1, "system", block
    for turn, message in enumerate(request["messages"]):
        for block in blocks_of(message.get("content")):
            yield "messages", turn, message["role"], block


def inner_blocks(block: Json) -> list[Json]:
    """The blocks inside a tool result."""
    return blocks_of(block.get("content")) if block.get("type") == "tool_result" else []


def read_parts(request: Json) -> list[Part]:
    """The parts of the prompt that reach the model, in cache order."""
    parts = []
    for segment, turn, role, block in all_blocks(_without_attribution(request)):
        text, key, tokens = _read_tool(block) if segment == "tools" else _read_block(block)
        markers = (holder.get("cache_control") for holder in (block, *inner_blocks(block)))
        parts.append(Part(segment, turn, role, block, text, key, tokens, next(filter(None, markers), None)))
    return parts


def _without_attribution(request: Json) -> Json:
    """Anthropic strips Claude Code's attribution line if it is the first system block, and a block of its own."""
    system = request.get("system")
    is_first = system and isinstance(system, list) and _ATTRIBUTION.fullmatch(system[0].get("text", ""))
    return request | {"system": request["system"][1:]} if is_first and cache_rule(request) == "anthropic" else request


def _read_tool(tool: Json) -> tuple[str, bytes, int]:
    # The order of a tool's own fields is envelope; the order inside its schema is prompt.
    shown = orjson.dumps([tool.get("name"), tool.get("description") or "", tool.get("input_schema")])
    return "", shown + (b"strict" if tool.get("strict") else b""), len(shown) // CHARS_PER_TOKEN


def _read_block(block: Json) -> tuple[str, bytes, int]:
    """What the model can read of a block, what the cache compares, and the tokens billed."""
    kind, source = block.get("type"), block.get("source")
    if kind in ("text", "thinking"):
        text = block[kind]
    elif kind == "tool_use":
        text = block["name"] + to_json(block.get("input"))
    elif kind in ("tool_result", "search_result"):
        return _read_nested(block.get("content"))
    elif kind == "document" and isinstance(source, dict) and source.get("type") in ("text", "content"):
        return _read_nested(source.get("data") or source.get("content"))
    elif kind in ("image", "document"):
        return "", orjson.dumps(source), MEDIA_TOKENS
    else:
        text = to_json({name: value for name, value in block.items() if name != "cache_control"})
    return text, text.encode(), count_tokens(text)


def _read_nested(content: Any) -> tuple[str, bytes, int]:
    read = [_read_block(block) for block in blocks_of(content)]
    return "\n".join(each[0] for each in read), b"\0".join(each[1] for each in read), sum(each[2] for each in read)
