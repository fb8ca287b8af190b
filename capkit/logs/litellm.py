"""LiteLLM's two records of a call: the StandardLoggingPayload that callbacks get, and the SpendLogs row."""

from typing import Any

from capkit.apis import api_of_url
from capkit.apis.answers import read_answer
from capkit.apis.requests import is_request
from capkit.apis.values import Body, as_dict, dicts, first_dict, words
from capkit.files import parse_time
from capkit.logs import entry
from capkit.logs.entry import Entry, damage, parsed

# The columns of a spend log that are read, for a table whose headings have lost their case.
COLUMNS = words(
    "request_id call_type startTime completionStartTime spend total_tokens model model_group custom_llm_provider "
    "api_base metadata cache_hit request_tags messages response proxy_server_request session_id status"
)
_PASS_THROUGH = "pass_through_endpoint"
_APIS = {
    **dict.fromkeys(("completion", "acompletion"), "chat"),
    **dict.fromkeys(("responses", "aresponses"), "responses"),
    **dict.fromkeys(("anthropic_messages", "aanthropic_messages"), "messages"),
}
_MASK = "REDACTED_BY_LITELM"  # sic
_PROXY_FIELDS = frozenset(
    {"proxy_server_request", "secret_fields", "provider_specific_header", "guardrails", "tags", "cache", "caching"}
    | {"fallbacks", "num_retries", "max_retries", "api_version", "headers"}
)


def is_litellm(value: Body) -> bool:
    """Whether an entry has the fields of either record. An export may leave out any of the others."""
    if "startTime" in value and ("call_type" in value or "spend" in value or "response_cost" in value):
        return True
    return "proxy_server_request" in value or ("model_parameters" in value and "messages" in value)


def read_litellm(value: Body) -> Entry | None:
    """Read either record. None for embeddings, images and other calls that are not a conversation."""
    call_type = str(value.get("call_type") or "").strip().lower()
    api = _APIS.get(call_type) or api_of_url(call_type)
    if api is None and call_type not in ("", _PASS_THROUGH):
        return None
    metadata, model = as_dict(parsed(value.get("metadata"))), _provider_model(value)
    stored = parsed(value.get("proxy_server_request"))
    if stored or "spend" in value:
        sent = as_dict(parsed(as_dict(stored).get("body"))) or as_dict(stored)
        client = as_dict(sent.get("litellm_metadata") or sent.get("metadata"))
        request, problem = _stored_request(sent, value)
        problem = damage(request or stored, (entry.CUT_BY_LITELLM, entry.MASKED)) or problem
    else:
        client = as_dict(metadata.get("requester_metadata"))
        request, problem = _rebuilt_request(api, value)
        cut = entry.CUT_BY_LOGGER if isinstance(value.get("messages"), str) else entry.IMAGE_CUT
        problem = damage(request, (cut, entry.CUT_BY_LITELLM, entry.MASKED)) or problem
    whole = is_request(request)
    if whole and model:
        request["model"] = model  # the client named an alias, which only this proxy knows
    # Not every row of a failure says so, but it has neither tokens nor an answer.
    unanswered = value.get("total_tokens") == 0 and not parsed(value.get("response")) and not value.get("spend")
    failed = value.get("status") == "failure" or unanswered
    usage = metadata.get("usage_object") or as_dict(metadata.get("additional_usage_values")) | value
    return Entry(
        id=value.get("request_id") or value.get("id"),
        api=api,
        host=value.get("api_base"),
        request=request if whole else None,
        headers=client.get("headers") or as_dict(stored).get("headers"),
        response=value.get("response"),
        counters=None if failed else usage,  # a failure is logged with zeros
        model=model,
        alias=value.get("model_group"),
        time=value.get("startTime"),
        workload=_label("workload", value, client, metadata),
        step=_label("step", value, client, metadata),
        conversation=value.get("session_id") or client.get("session_id"),
        status=as_dict(metadata.get("error_information") or value.get("error_information")).get("error_code"),
        error=failed,
        ttft_s=_ttft_s(value) if value.get("stream") or request.get("stream") else None,
        cost_usd=value.get("response_cost", value.get("spend")),
        retries=metadata.get("attempted_retries"),
        fallback=metadata.get("attempted_fallbacks"),
        response_cached=value.get("cache_hit"),
        problem=problem,
        unique_id=True,
    )


def _provider_model(value: Body) -> str | None:
    """The model as its provider names it."""
    model, provider = value.get("model"), value.get("custom_llm_provider")
    if not isinstance(model, str):
        return None
    return model.removeprefix(f"{provider}/") if provider else model.removeprefix("anthropic/").removeprefix("openai/")


def _rebuilt_request(api: str | None, payload: Body) -> tuple[Body, str | None]:
    """Put a payload's messages and parameters together again, and say if that cannot give what the client sent."""
    messages, parameters = parsed(payload.get("messages")), as_dict(parsed(payload.get("model_parameters")))
    first = first_dict(messages)
    if payload.get("call_type") == _PASS_THROUGH:  # the whole body, as the text of one message
        return as_dict(parsed(first.get("content"))), None
    prompt = {"input": payload.get("messages")} if api == "responses" else {"messages": messages}
    request = {"model": payload.get("model"), **prompt}
    request |= {key: item for key, item in parameters.items() if item is not None and key not in _PROXY_FIELDS}
    if api is None:
        return request, None
    if api == "chat":
        translated = any("input_schema" in tool for tool in dicts(request.get("tools")))
        return request, entry.REWRITTEN if translated else None
    if api == "responses":
        translated = "choices" in as_dict(payload.get("response")) and not _upstream_is(api, payload)
        return request, entry.REWRITTEN if translated else None
    if not _upstream_is(api, payload) and "claude" not in str(payload.get("model")):
        return request, entry.REWRITTEN
    if first.get("role") == "system" and isinstance(messages, list):
        return request | {"system": first.get("content"), "messages": messages[1:]}, None
    # Only a plain string is logged, so there is no telling a request with system blocks from one with none.
    return request, None if "system" in request else entry.SYSTEM_UNLOGGED


def _upstream_is(api: str, payload: Body) -> bool:
    return api_of_url(str(payload.get("api_base"))) == api


def _stored_request(stored: Body, row: Body) -> tuple[Body, str | None]:
    """A spend log's request as the client sent it. The proxy adds its own fields and masks those named like keys."""
    request = {
        key: item
        for key, item in stored.items()
        if key not in _PROXY_FIELDS and not key.startswith(("litellm_", "_litellm_")) and item != _MASK
    }
    if "litellm_metadata" not in stored and "user_api_key_hash" in as_dict(stored.get("metadata")):
        del request["metadata"]
    if stored.get("_litellm_strip_stream_usage"):
        request.pop("stream_options", None)
    if is_request(request) or not (messages := dicts(parsed(row.get("messages")))):
        return request, None
    # Some rows keep the messages in a column of their own.
    calls_tools = read_answer(parsed(row.get("response"))).tool_calls or any(m.get("tool_calls") for m in messages)
    return request | {"messages": messages}, entry.TOOLS_UNLOGGED if calls_tools and not stored else None


def _label(name: str, value: Body, client: Body, metadata: Body) -> Any:
    """A name that the client gave in its metadata or as a `name:value` tag. Other tags often name customers."""
    if given := client.get(name) or as_dict(metadata.get("spend_logs_metadata")).get(name):
        return given
    tags = parsed(value.get("request_tags"))
    for tag in tags if isinstance(tags, list) else ():
        if isinstance(tag, str) and tag.startswith(f"{name}:"):
            return tag.partition(":")[2]
    return None


def _ttft_s(value: Body) -> float | None:
    try:
        return parse_time(value.get("completionStartTime")) - parse_time(value.get("startTime"))
    except ValueError:
        return None
