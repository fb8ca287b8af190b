"""What known paths mean, so that a value can be followed from one API to another.

Two live calls share no text, id or signature, so equal values alone cannot tell lost from moved. This table only
labels: a path that it does not know has no role, and is compared all the same.

A pattern is a path with each list index replaced by the item's kind, as in `.content[thinking].signature`.
"""

import re
from functools import lru_cache

from capkit.apis.answers import ENDINGS, SIGNATURE_KEY
from capkit.apis.api import SEALED_TYPES
from capkit.apis.values import words

# Keys under which the user's own data begins. Each such value is one leaf, so its keys never reach a path.
_USER_DATA = (
    "args arguments input_schema inputSchema parameters parametersJsonSchema properties schema responseSchema "
    "responseJsonSchema json parsed structuredContent structured_content response metadata requestMetadata variables "
    "promptVariables labels attributes input_examples logit_bias"
)
_EITHER = (dict, list)
REQUEST_WHOLES: dict[str, tuple[type, ...]] = {**dict.fromkeys(_USER_DATA.split(), _EITHER), "input": (dict,)}
ANSWER_WHOLES = REQUEST_WHOLES | dict.fromkeys(
    ("input", "tools", "instructions", "logprobs", "logprobsResult", "token_ids", "prompt_token_ids"), _EITHER
)

# Values that a shareable table may show. Any other string is the user's or the gateway's text.
ENUMERATIONS = frozenset(ENDINGS) | words(
    "assistant user system developer model tool message function text response chat.completion incomplete "
    "in_progress auto default standard standard_only priority flex batch scale on_demand none any required enabled "
    "disabled adaptive minimal low medium high xhigh max ephemeral 5m 30m 1h 12h 24h in_memory global us "
    "not_available json_schema json_object other"
)

# Gemini and Converse name a block's kind by its key.
_KIND_KEYS = (
    "functionCall functionResponse toolUse toolResult toolCall toolResponse reasoningContent citationsContent "
    "executableCode codeExecutionResult inlineData cachePoint thought text"
)

# The part of the answer that a path belongs to. A model chooses anew on each call whether to produce each of them.
_FEATURES = {
    None: r"\.usage|\.tool_usage|^\.(reasoning|text|tool_choice|timings)\b",
    "citation": r"\.(citations?|annotations|citationMetadata|groundingMetadata)\b|^\.search_results",
    "server_tool": r"\[(server_tool_use|mcp_\w+|\w+_tool_result|(\w+_search|code_interpreter|image_generation)_\w+"
    r"|executableCode|codeExecutionResult|toolCall|toolResponse|toolResult)\]"
    r"|\.(web_search_(results|calls)|tool_results|executed_tools|urlContextMetadata)\b"
    r"|content_blocks\[\]\.delta\.(id|name|input|tool_use_id|content)\b",
    "tool_call": r"\[(tool_use|function_call|custom_tool_call|functionCall|toolUse)\]|\.(tool_calls|function_call)\b",
    "reasoning": r"\[(\w*thinking|reasoning[.\w]*|thought|reasoningContent)\]"
    r"|\.(reasoning(_content|_details|_text|_items)?|thinking(_blocks)?)\b|content_blocks\[\]\.delta\.data",
    "text": r"\[(text|output_text|message|refusal|citationsContent)\]|message\.(content|refusal)\b|\.delta\.text$",
}
_FEATURE_RULES = [(feature, re.compile(rule)) for feature, rule in _FEATURES.items()]


def _by_name(**roles: str) -> dict[str, str]:
    """Turn role="name name" into a look-up by name."""
    return {name: role for role, names in roles.items() for name in names.split()}


_FRAMING = _by_name(framing="type object role index format thought status closed phase modality")
_ROLES: dict[str | None, dict[str, str]] = {
    "text": _FRAMING | _by_name(text="text content refusal", id="id"),
    "reasoning": _FRAMING
    | _by_name(reasoning="thinking text summary reasoning reasoning_content reasoning_text", id="id"),
    "tool_call": _FRAMING
    | _by_name(tool_id="id call_id toolUseId", tool_name="name", tool_arguments="input args arguments"),
    "citation": _by_name(
        framing="type",
        citation_source="url uri source file_id filename document_index search_result_index citations",
        citation_title="title document_title",
        citation_span="cited_text content text snippet start_index end_index start_char_index end_char_index "
        "start_page_number end_page_number start_block_index end_block_index startIndex endIndex",
    ),
    "server_tool": _by_name(
        framing="type status index",
        server_id="id tool_use_id call_id",
        server_name="name",
        server_input="input arguments query queries code",
    ),
    None: _by_name(
        framing="type object role index modality",
        time="created created_at completed_at createTime expires_at latencyMs",
        native_stop_reason="native_finish_reason finish_reason finishReason stop_reason stopReason",
        stop_sequence="stop_sequence",
        service_tier="service_tier serviceTier trafficType",
        input_tokens="input_tokens prompt_tokens promptTokenCount inputTokens",
        output_tokens="output_tokens completion_tokens candidatesTokenCount outputTokens",
        total_tokens="total_tokens totalTokenCount totalTokens",
        reasoning_tokens="reasoning_tokens thinking_tokens thoughtsTokenCount",
        cache_read="cache_read_input_tokens cached_tokens cached_read_tokens cachedContentTokenCount "
        "cacheReadInputTokens cacheReadInputTokenCount prompt_cache_hit_tokens num_cached_tokens",
        cache_write="cache_creation_input_tokens cache_write_tokens cache_creation_tokens cached_write_tokens "
        "cacheWriteInputTokens cacheWriteInputTokenCount",
        cache_write_short="ephemeral_5m_input_tokens ttl_30m_tokens",
        cache_write_long="ephemeral_1h_input_tokens ttl_12h_tokens",
        cost="cost cost_in_usd_ticks total_cost",
        searches="web_search_requests num_requests web_search_calls",
        detail="system_fingerprint inference_geo avgLogprobs finishMessage request_id padding obfuscation p seed",
    ),
}
_ROOT_ROLES = _by_name(
    id="id responseId",
    model="model modelVersion",
    stop_reason="status stop_reason stopReason",
    # Responses repeats the request's settings in its answer.
    echo="background billing conversation frequency_penalty instructions max_output_tokens max_tool_calls metadata "
    "parallel_tool_calls presence_penalty previous_response_id prompt prompt_cache_key prompt_cache_options "
    "prompt_cache_retention reasoning safety_identifier store temperature text tool_choice tools top_logprobs top_p "
    "truncation user",
    detail="tool_usage timings time_info latency_checkpoint metrics",
)
_PATTERN_ROLES = {
    ".choices[].finish_reason": "stop_reason",
    ".candidates[].finishReason": "stop_reason",
    ".promptFeedback.blockReason": "stop_reason",
    ".incomplete_details.reason": "stop_reason",
    ".choices[].stop_reason": "stop_sequence",  # vLLM
    ".serviceTier.type": "service_tier",
}
_OTHER_USAGE = re.compile(
    r"^\.usage.*([dD]etails|iterations|server_tool_use|_time$|audio|num_s|_miss_|toolUsePrompt|cost|is_byok|speed)"
)
_REQUEST_ROLES = _by_name(
    framing="type role index status",
    text="text content system instructions input output thinking reasoning_content",
    output_limit="max_tokens max_completion_tokens max_output_tokens maxTokens maxOutputTokens",
    stop_sequence="stop stop_sequences stopSequences",
    tool_schema="input_schema inputSchema parameters",
    tool_arguments="args arguments",
    tool_id="id call_id tool_call_id tool_use_id toolUseId",
    tool_name="name",
    tool_description="description",
    tool_choice="tool_choice",
    strict="strict",
    effort="effort reasoning_effort",
    output_schema="schema responseSchema responseJsonSchema",
    parallel_tools="parallel_tool_calls disable_parallel_tool_use",
    user="user metadata safety_identifier",
    cache_ttl="ttl",
)
USAGE_ROLES = words(
    "input_tokens output_tokens total_tokens reasoning_tokens cache_read cache_write cache_write_short "
    "cache_write_long searches cost usage"
)
# Where Responses gives a reason for stopping, its status no longer is one.
OVERRULED = {".status": ".incomplete_details.reason"}
_ASKED_BY = {
    "reasoning": r"thinking|reasoning|effort|^include",
    "citation": r"citations|web_search|^include",
    "server_tool": r"^tools\b|web_search|mcp_servers|container|^include",
    "tool_call": r"^tools$|tool_choice|parallel",
    "stop_reason": r"^stop|^max_",
    "stop_sequence": r"^stop",
}
# Every key that this table knows. Such a key is a field name even if a prompt or a tool has the same word.
FIELD_NAMES = frozenset(
    [
        *(key for keys in (*_ROLES.values(), _ROOT_ROLES, _REQUEST_ROLES) for key in keys),
        *ANSWER_WHOLES,
        *re.findall(r"(?<!\\)\b[A-Za-z_]{4,}", " ".join([*_FEATURES.values(), *_PATTERN_ROLES, _KIND_KEYS])),
        *words("messages parts function delta data signature encrypted_content cache_control cache_creation"),
        *words("usageMetadata prompt_tokens_details completion_tokens_details input_tokens_details"),
        *words("output_tokens_details thinking_blocks reasoning_details reasoning_items"),
    ]
)
BLOCK_LISTS = (".content", ".output", ".candidates[].content.parts", ".output.message.content")


@lru_cache(maxsize=1024)
def kind_of(parent_key: str, keys: tuple[str, ...], named_type: str | None) -> str:
    """Name the kind of a list item, from its `type` or `role`, or else its keys."""
    if parent_key == "tool_calls":  # some servers leave out "type": "function"
        return ""
    return named_type or next((key for key in _KIND_KEYS.split() if key in keys), "")


@lru_cache(maxsize=8192)
def answer_label(pattern: str, key: str) -> tuple[str | None, str | None]:
    """Return the role and the feature of a path in a response; `key` is its last key."""
    feature = next((feature for feature, rule in _FEATURE_RULES if rule.search(pattern)), None)
    if key == "redactedContent" or (key == "data" and feature == "reasoning"):
        return "redacted" if SEALED_TYPES[1] not in pattern else "encrypted", "reasoning"
    if key == "encrypted_content" and feature == "reasoning":
        return "encrypted", "reasoning"
    if SIGNATURE_KEY.search(key):
        return "signature", "reasoning"
    if pattern == ".output[function_call].id":
        return "id", feature
    if feature:
        return _ROLES[feature].get(key, "server_tool" if feature == "server_tool" else None), feature
    root = re.split(r"[.\[]", pattern + ".")[1]
    role = _ROOT_ROLES.get(root)
    if role and (pattern == f".{root}" or role in ("echo", "detail")):
        return role, None
    if pattern in _PATTERN_ROLES:
        return _PATTERN_ROLES[pattern], None
    role = None if ".iterations[" in pattern else _ROLES[None].get(key)
    return role or ("usage" if _OTHER_USAGE.search(pattern) else None), None


@lru_cache(maxsize=8192)
def request_label(pattern: str, key: str) -> tuple[str | None, str | None]:
    """Return the role of a path in a request. Requests have no features, since nothing in them is left to chance."""
    if re.search(r"\.(cache_control|prompt_cache_breakpoint|cachePoint)\.(type|mode)$", pattern):
        return "cache_marker", None
    if pattern.endswith((".tool_choice.type", ".thinking.type")):
        return "tool_choice" if "tool_choice" in pattern else "thinking", None
    if pattern.endswith(("[function_call].id", "[message].id", "[reasoning].id", "format.name", "json_schema.name")):
        return "id", None
    if pattern.endswith("[tool_use].input"):
        return "tool_arguments", None
    return "signature" if SIGNATURE_KEY.search(key) else _REQUEST_ROLES.get(key), None


def asked_for_by(field: str, part: str, path: str) -> bool:
    """Say whether a request field, as a dotted path, could be what produces a part or a path of the answer."""
    if part != "citation" and field.startswith(("messages", "input")):
        return False  # a field of an earlier turn does not decide what the new answer holds
    name = field.rpartition(".")[2].strip("[]")
    return bool(re.search(_ASKED_BY.get(part, "$^"), field)) or (len(name) > 3 and name in path)
