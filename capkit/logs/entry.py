"""A log entry with its fields found but not yet interpreted, and the reasons for which one cannot be replayed."""

from collections.abc import Iterable
from typing import Any

import orjson
from msgspec import Struct

from capkit.files import MAX_NESTING, loose_values

NO_REQUEST = "the log holds no request body"
RESULT_ONLY = "a batch result whose request was not given"
MASKED = "LiteLLM masked the messages (turn_off_message_logging is set)"
ASSET_CUT = "Helicone stored an image apart from the request"
CUT_BY_LITELLM = "LiteLLM cut long strings (raise MAX_STRING_LENGTH_PROMPT_IN_DB)"
IMAGE_CUT = "LiteLLM cut an inline image or file (set MAX_BASE64_LENGTH_FOR_LOGGING=0)"
CUT_BY_LOGGER = "LiteLLM cut the messages to fit the logging service (use its spend logs)"
SYSTEM_UNLOGGED = "LiteLLM's payload does not show whether a Messages call had `system` blocks (use its spend logs)"
TOOLS_UNLOGGED = "the spend log holds the messages but not the tools (it needs `proxy_server_request`)"
REWRITTEN = "LiteLLM's payload holds the request half translated (use its spend logs)"
TRACE = "a tracing tool's account of the call, not the body that was sent"
ELSEWHERE = "the body is stored elsewhere (download Bedrock's data/ folders; export Helicone with --include-body)"
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

# What loggers leave in a request that they did not store whole.
_SCARS = {
    CUT_BY_LITELLM: b"litellm_truncated",
    CUT_BY_LOGGER: b"...truncated by litellm",
    IMAGE_CUT: b";base64,[base64_data truncated",
    MASKED: b'"redacted-by-litellm"',
    ASSET_CUT: b'"<helicone-asset-id key=',
}


class Entry(Struct, gc=False):
    """Each field is as the log gave it, so it may be of any type."""

    id: Any = None
    api: Any = None
    url: Any = None
    request: Any = None
    requests: Any = None  # a body per route, where the log is itself a sample
    headers: Any = None
    response: Any = None  # a body, its JSON text, stream text or a list of events
    counters: Any = None  # holds the usage where the response does not
    model: Any = None
    alias: Any = None
    host: Any = None
    time: Any = None
    workload: Any = None
    conversation: Any = None
    step: Any = None
    status: Any = None
    error: Any = None
    ttft_s: Any = None
    ttft_ms: Any = None
    cost_usd: Any = None
    retries: Any = None
    fallback: Any = None
    response_cached: Any = None
    simulated: Any = None
    weight: Any = None
    problem: str | None = None
    unique_id: bool = False  # the logger never gives two calls the same id and time


def damage(request: Any, reasons: Iterable[str] = _SCARS) -> str | None:
    """Why a request is no longer whole, if a logger left its mark. Each reason costs a search of the whole text."""
    try:
        data = orjson.dumps(request)
    except orjson.JSONEncodeError:
        return TOO_DEEP
    return next((reason for reason in reasons if _SCARS[reason] in data), None)


def parsed(value: Any) -> Any:
    """The JSON held in a string, which Python may have written with NaN in it. Anything else comes back as it is."""
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        if not value.startswith(("{", "[")):
            return value
    try:
        ((_, held),) = loose_values(value.encode())
    except ValueError:
        return value
    return held
