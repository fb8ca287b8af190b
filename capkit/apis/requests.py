"""What a request body is, asks for and may set in motion."""

import re
from typing import Any

import orjson

from capkit.apis import APIS, LIVE_APIS
from capkit.apis.api import DOCUMENT_TYPES, IMAGE_TYPES, MARKERS, SEALED_TYPES, SIGNED_ID, SYSTEM_ROLES
from capkit.apis.gemini import camel, listed
from capkit.apis.values import Body, as_dict, dicts, parsed, words

_ONLY_MESSAGES = frozenset(
    {"system", "stop_sequences", "anthropic_version", "mcp_servers", "output_config", "container"}
)
_ONLY_CHAT = frozenset(
    {"max_completion_tokens", "response_format", "reasoning_effort", "stream_options", "stop", "n", "seed", "user"}
    | {"parallel_tool_calls", "functions", "frequency_penalty", "presence_penalty", "logprobs", "prompt_cache_key"}
)
_ONLY_CONVERSE = frozenset({"inferenceConfig", "toolConfig", "modelId", "additionalModelRequestFields"})
_BLOCK_APIS = {
    **dict.fromkeys(("tool_use", "tool_result", "image", "document", "redacted_thinking"), "messages"),
    **dict.fromkeys(("image_url", "input_audio", "file"), "chat"),
}
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens")
# Where Gemini and Converse keep their settings. A model's own fields go past Converse unread.
_SETTING_TABLES = ("generationConfig", "generation_config", "inferenceConfig", "additionalModelRequestFields")
# Keys of blocks without a type, whose size says nothing of their tokens.
_UNSIZED_KEYS = words("inlineData inline_data fileData file_data image document video audio")
_GEMINI_CLIENT_TOOLS = words("functionDeclarations computerUse")
# What refers to something that one account has stored with the provider.
_STORED_FIELDS = words("previous_response_id prompt cachedContent cached_content promptVariables guardrailConfig")
_STORED_IN_PARTS = words("file_id s3Location vector_store_ids fileSearch file_search")
_STORED_FILE = re.compile(r"gs://|https://generativelanguage\.googleapis\.com/|files/")
_FEATURES = {
    **dict.fromkeys(MARKERS, "markers"),
    **dict.fromkeys(IMAGE_TYPES, "images"),
    **dict.fromkeys(DOCUMENT_TYPES, "documents"),
}
# Tools that the caller runs. Any other type runs at the provider, which may charge a fee and add input.
_CLIENT_TOOLS = re.compile(
    r"function|custom|namespace|bash|text_editor|computer|browser_toolset|wait_|memory|local_shell|apply_patch"
)
_NESTING = words("content toolResult functionResponse function_response")  # blocks that hold blocks
_USES_WITHOUT_LIMIT = 20
_LIFETIME_HOLDERS = (*MARKERS, "prompt_cache_options")
_UNSIZED = DOCUMENT_TYPES | {"item_reference", "input_audio", "video_url", "container_upload"}
_IMAGE_TOKENS = 50_000  # the most expensive is gpt-4o-mini, at 48,169 for eight tiles

_MODEL_IN_URL = re.compile(r"/(?:models?|deployments)/(.+?)(?::[a-z]+$|/(?:invoke|converse|chat/))", re.IGNORECASE)
_STREAMING_URL = re.compile(r"[-:]stream[a-z]*$", re.IGNORECASE)


def is_request(body: Any) -> bool:
    """Whether a value has the outline of a request in any known API."""
    return isinstance(body, dict) and (
        isinstance(body.get("messages"), list)
        or isinstance(body.get("contents"), list | dict | str)
        or isinstance(body.get("input"), list | str)
        or isinstance(body.get("prompt"), dict)
        or "previous_response_id" in body
    )


def certain_api(body: Body) -> str | None:
    """The API that a body is written in, or None where it is valid as both Messages and Chat."""
    if "messages" not in body:
        return "gemini" if "contents" in body else "responses"
    if not _ONLY_CONVERSE.isdisjoint(body):
        return "converse"
    messages = dicts(body["messages"])
    for block in dicts(messages[0].get("content")) if messages else ():
        if "type" not in block:
            return "converse"
    for tool in dicts(body.get("tools")):
        if "function" in tool or "input_schema" in tool:
            return "chat" if "function" in tool else "messages"
    if "system" in body:
        return "messages"
    if messages and messages[0].get("role") in SYSTEM_ROLES:
        return "chat"
    if body.keys() & _ONLY_CHAT or any(m.get("role") == "tool" or "tool_calls" in m for m in messages):
        return "chat"
    for message in messages:
        for block in dicts(message.get("content")):
            if api := "messages" if "signature" in block else _BLOCK_APIS.get(str(block.get("type"))):
                return api
    if body.keys() & _ONLY_MESSAGES or any("name" in tool for tool in dicts(body.get("tools"))):
        return "messages"
    return None if "max_tokens" in body else "chat"


def request_api(body: Body) -> str:
    """The API that a body is written in; the model's name settles a tie."""
    return certain_api(body) or ("messages" if str(body.get("model")).startswith("claude") else "chat")


def model_of(body: Body) -> str | None:
    """The model that a request names."""
    model = body.get("model") or body.get("modelId")
    return model if isinstance(model, str) else None


def is_streamed(body: Body) -> bool:
    """Whether a request asks for a stream."""
    return body.get("stream") is True


def stream_reports_usage(api: str, body: Body) -> bool:
    """Whether a stream owes its usage, which some APIs send only when asked to."""
    option = LIVE_APIS[api].usage_option if api in LIVE_APIS else None
    return not option or bool(as_dict(body.get("stream_options")).get(option))


def _settings(body: Body) -> Body:
    """A request's settings at one level, whichever table its API keeps them in."""
    settings = body
    for key in _SETTING_TABLES:
        if key in body:
            settings = settings | camel(body[key]) | as_dict(body[key])
    return settings


def output_limit(body: Body) -> int | None:
    """The most output tokens that a request allows for one answer."""
    limits = map(_settings(body).get, _OUTPUT_LIMITS)
    return max((int(limit) for limit in limits if isinstance(limit, int | float) and limit >= 0), default=None)


def must_think(body: Body) -> bool:
    """Whether a request gives the model a thinking budget, with which every new turn begins by thinking."""
    return as_dict(_settings(body).get("thinking")).get("type") == "enabled"


def answers_asked(body: Body) -> int:
    """How many answers one call generates and bills."""
    count = body.get("n") or _settings(body).get("candidateCount")
    return max(int(count), 1) if isinstance(count := parsed(count), int | float) else 1  # Google takes it as text too


def turns_of(body: Body) -> list[Any]:
    """A request's messages or input items."""
    turns = body.get("messages") or body.get("input") or body.get("contents")
    return turns if isinstance(turns, list) else [turns] if isinstance(turns, dict) else []


def without_plain_turns(body: Body) -> Body:
    """A copy without the turns that are only a role and a text, which a long conversation is slow to walk through."""
    return body | {key: _not_plain(body[key]) for key in ("messages", "input") if type(body.get(key)) is list}


def _not_plain(turns: list[Any]) -> list[Body]:
    return [turn for turn in turns if type(turn) is dict and (len(turn) != 2 or type(turn.get("content")) is not str)]


def _parts(body: Body) -> list[Body]:
    """Every message or input item that is more than a role and a text, and the blocks and tool calls inside it."""
    parts = []
    system = body.get("systemInstruction") or body.get("system_instruction")
    for message in _not_plain([system, *turns_of(body)] if system else turns_of(body)):
        parts.append(message)
        for key, value in message.items():
            if type(value) is list or key == "parts":
                for block in dicts(listed(value)):
                    parts += [block, *_inner(block)] if not _NESTING.isdisjoint(block) else [block]
    return parts


def _inner(block: Body) -> list[Body]:
    result = (
        as_dict(block.get("toolResult") or block.get("functionResponse") or block.get("function_response")) or block
    )
    return dicts(result.get("content") or result.get("parts"))


def has_signed_reasoning(body: Body) -> bool:
    """Whether the history carries reasoning that the provider signed or encrypted."""
    return any(
        part.get("signature")
        or part.get("thoughtSignature")
        or part.get("thought_signature")
        or "reasoningContent" in part
        or "extra_content" in part
        or part.get("type") in SEALED_TYPES
        or (part.get("type") == "reasoning" and part.get("encrypted_content"))
        or SIGNED_ID in str(part.get("id", ""))
        for part in _parts(body)
    )


def features(body: Body) -> frozenset[str]:
    """Which of tools, thinking, markers, images, documents and streaming a request uses."""
    tools, system, settings = body.get("tools"), body.get("system"), _settings(body)
    signs = {"cache_control"} if "cache_control" in body else set()
    for part in _parts(body) + dicts(tools) + dicts(system):
        if len(part) == 2 and "role" in part:  # most parts of a log: a plain message
            continue
        signs.update(part)
        signs.add(str(part.get("type")))
    used = {_FEATURES[sign] for sign in signs if sign in _FEATURES}
    if tools or body.get("toolConfig") or body.get("functions"):
        used.add("tools")
    thinks = as_dict(settings.get("thinking")).get("type") not in (None, "disabled")
    if thinks or any(map(settings.get, ("reasoning", "reasoning_effort", "reasoning_config", "thinkingConfig"))):
        used.add("thinking")
    if is_streamed(body):
        used.add("streaming")
    return frozenset(used)


def side_effect(body: Body) -> str | None:
    """Why sending this request again could act in the real world or spend past the cap, if it could."""
    tools = dicts(body.get("tools"))
    if body.get("mcp_servers") or any(
        str(tool.get("type")).startswith("mcp") or "mcpServers" in camel(tool) for tool in tools
    ):
        return "lets the provider call a remote MCP server"
    if body.get("conversation"):
        return "writes to a stored conversation"
    containers = [body.get("container"), *(tool.get("container") for tool in tools)]
    containers += [as_dict(tool.get("environment")).get("container_id") for tool in tools]
    if any(isinstance(c, str) or (isinstance(c, dict) and c.get("id")) for c in containers):
        return "runs code in a stored container"
    if body.get("fallbacks") or body.get("models") or any(tool.get("model") for tool in tools):
        return "lets the provider call another model, at prices that the cap does not know"
    if any(tool.get("type") == "image_generation" for tool in tools):
        return "lets the provider draw images, at prices that the cap does not know"
    return None


def stored_state(body: Body) -> str | None:
    """The field by which a request leans on something that one account has stored with the provider, if it does."""
    if field := next((key for key in _STORED_FIELDS if body.get(key)), None):
        return field
    if as_dict(body.get("thread")).get("previous_message_id"):
        return "previous_message_id"
    for part in _parts(body) + dicts(body.get("tools")):
        if part.get("type") == "item_reference" or (
            part.get("type") == "reasoning" and part.get("id") and not part.get("encrypted_content")
        ):
            return "an item's id"
        inner = [value for key, value in part.items() if type(value) is dict and key not in ("input", "input_schema")]
        for fields in (part, *inner, *(as_dict(value.get("source")) for value in inner)):
            if field := next((key for key in _STORED_IN_PARTS.intersection(fields) if fields[key]), None):
                return field
            if _STORED_FILE.match(str(fields.get("fileUri") or fields.get("file_uri") or "")):
                return "fileUri"
    return None


def media_asked(body: Body) -> set[str]:
    """The kinds of token, other than text, that a request sends or asks for."""
    modalities = listed(body.get("modalities") or _settings(body).get("responseModalities"))
    asked = {f"{kind}_output" for kind in ("audio", "image") if kind in (str(one).lower() for one in modalities)}
    return asked | {"audio_input"} if any(map(_has_sound, _parts(body))) else asked


def _has_sound(part: Body) -> bool:
    fields = camel(part)
    kind = str(camel(fields.get("inlineData") or fields.get("fileData")).get("mimeType"))
    return (
        part.get("type") in ("input_audio", "audio_url")
        or bool(part.get("audio"))
        or kind.startswith(("audio/", "video/"))
    )


def _runs_at_provider(tool: Body) -> bool:
    if "type" in tool or "name" in tool or "function" in tool:
        return not _CLIENT_TOOLS.match(str(tool.get("type") or "custom"))
    return bool(camel(tool).keys() - _GEMINI_CLIENT_TOOLS - {"toolSpec", "cachePoint"})


def server_tool_uses(body: Body) -> int:
    """The most calls of provider-run tools that a request allows."""
    declared = listed(body.get("tools") or as_dict(body.get("toolConfig")).get("tools"))
    tools = list(filter(_runs_at_provider, dicts(declared)))
    limits = [tool.get("max_uses") or body.get("max_tool_calls") for tool in tools]
    if "web_search_options" in body or body.get("plugins") or body.get("mcp_servers"):
        limits.append(None)
    return sum(limit if isinstance(limit, int) else _USES_WITHOUT_LIMIT for limit in limits)


def most_input_tokens(body: Body, text_tokens: int) -> int | None:
    """A bound on the input, given one on the body's JSON. None where files, stored state or server tools add to it."""
    stored = any(map(body.get, ("conversation", *_STORED_FIELDS)))
    if stored or as_dict(body.get("thread")).get("previous_message_id") or server_tool_uses(body):
        return None
    images = []
    for part in _parts(body):
        kind = str(part.get("type"))
        if kind in IMAGE_TYPES:
            images.append(part)
        elif (kind in _UNSIZED and as_dict(part.get("source")).get("type") != "text") or (
            "type" not in part and not _UNSIZED_KEYS.isdisjoint(part)
        ):
            return None
    return text_tokens + sum(_IMAGE_TOKENS - len(orjson.dumps(image)) for image in images)


def asks_for_long_cache(body: Body) -> bool:
    """Whether any marker names a lifetime beyond the usual one."""
    tools = body.get("tools") or as_dict(body.get("toolConfig")).get("tools")
    parts = [body, *dicts(tools), *dicts(body.get("system")), *_parts(body)]
    markers = (part[key] for part in parts for key in _LIFETIME_HOLDERS if key in part)
    return any(as_dict(marker).get("ttl") not in (None, "5m", "30m") for marker in markers)


def stable_start(body: Body) -> tuple[list[Any], list[Any]]:
    """The tools, and the blocks of the system prompt."""
    tools = body.get("tools") or body.get("functions") or as_dict(body.get("toolConfig")).get("tools")
    system = body.get("system") or body.get("instructions")
    if "contents" in body:
        system = as_dict(body.get("systemInstruction") or body.get("system_instruction")).get("parts")
    blocks = system if isinstance(system, list) else [system] if system else []
    for turn in turns_of(body):
        if not isinstance(turn, dict) or turn.get("role") not in SYSTEM_ROLES:
            break
        content = turn.get("content")
        blocks = [*blocks, *content] if isinstance(content, list) else [*blocks, turn]
    return tools if isinstance(tools, list) else [], blocks


def opening_text(system: list[Any], length: int) -> str:
    """The first characters of a system prompt."""
    text = ""
    for block in system:
        piece = (block.get("text") or block.get("content")) if isinstance(block, dict) else block
        if isinstance(piece, str) and len(text := f"{text} {piece[:length]}") > length:
            break
    return text[:length]


def tool_names(tools: list[Any]) -> list[str]:
    """What each tool is called."""
    return [
        str(tool.get("name") or as_dict(tool.get("function") or tool.get("toolSpec")).get("name") or tool.get("type"))
        for tool in dicts(tools)
    ]


def standalone(api: str, body: Body, url: str) -> tuple[Body, dict[str, str]]:
    """Move into the body what Bedrock, Vertex and Azure put in the URL. Returns it with the headers that it implies."""
    path = url.partition("?")[0]
    if not model_of(body) and (named := _MODEL_IN_URL.search(path)):
        body = {APIS[api].model_key: named[1], **body}
    if _STREAMING_URL.search(path):
        body = body | {"stream": True}
    if api != "messages":
        return body, {}
    betas, version = body.get("anthropic_beta"), body.get("anthropic_version")
    headers = {"anthropic-beta": ",".join(map(str, betas))} if isinstance(betas, list) else {}
    if isinstance(version, str) and version[:1].isdecimal():  # any other is a cloud's name for the oldest version
        headers["anthropic-version"] = version
    return {key: value for key, value in body.items() if key not in ("anthropic_version", "anthropic_beta")}, headers
