"""A log entry with its fields found but not yet interpreted, and the reasons for which one cannot be replayed."""

import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson
from msgspec import Struct

from capkit.apis import values
from capkit.apis.usage import Usage
from capkit.files import MAX_NESTING, loose_values

NOT_A_CALL = "not a call to a chat model"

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
HIDDEN = "OpenInference hid a part of the request (see its OPENINFERENCE_HIDE_ and BASE64 settings)"
THINKING_CUT = "Claude Code blanked the earlier thinking in this body (its transcripts keep it)"
NOT_REBUILT = "the transcript lacks a part of the request"
ELSEWHERE = "the body is stored elsewhere (download Bedrock's data/ folders; export Helicone with --include-body)"
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

# What loggers leave in a request that they did not store whole.
_SCARS = {
    CUT_BY_LITELLM: b"litellm_truncated",
    CUT_BY_LOGGER: b"...truncated by litellm",
    IMAGE_CUT: b";base64,[base64_data truncated",
    MASKED: b'"redacted-by-litellm"',
    ASSET_CUT: b'"<helicone-asset-id key=',
    HIDDEN: b'__REDACTED__"',
    THINKING_CUT: b'"<REDACTED>"',
}
# A text that is merely "<REDACTED>" may be what an application sent.
_ANY_LOGGERS = tuple(reason for reason in _SCARS if reason not in (HIDDEN, THINKING_CUT))


class Span(Struct, gc=False):
    """Where a tracing tool's record stands among the others. What it does not say is empty."""

    trace: str
    id: str
    parent: str
    cache_names: tuple[str, ...] = ()  # its counters of cached tokens, if no total shows whether the input has those,
    with_cache_added: Usage | None = None  # and its counts if it has not


class Alike(Struct, gc=False):
    """More calls that differ from an entry's only in their ids and in `ALIKE_COLUMNS`."""

    ids: list[str]
    numbers: bytearray  # from `pack_alike`, one call's after another's


ALIKE_COLUMNS = (
    "time_s",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "long_write_tokens",
    "output_tokens",
)
pack_alike = struct.Struct(f"{len(ALIKE_COLUMNS)}d").pack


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
    key: Any = None  # equal in every record of this call, where its id and time are not
    span: Span | None = None
    usage: Usage | None = None  # where the format's reader has read the counts itself,
    doubt: str | None = None  # or why it could not
    cache_added: bool | None = None  # to its own count of input, where only a spelling or a size said whether to
    alike: Alike | None = None


Located = tuple[str, Any, Entry]  # where a call is, its JSON and its fields


def damage(request: Any, reasons: Iterable[str] = _ANY_LOGGERS) -> str | None:
    """Why a request is no longer whole, if a logger left its mark. Each reason costs a search of the whole text."""
    try:
        data = orjson.dumps(request)
    except orjson.JSONEncodeError:
        return TOO_DEEP
    # CPython searches for such short texts nearly twice as quickly backwards.
    return next((reason for reason in reasons if data.rfind(_SCARS[reason]) >= 0), None)


def parsed(value: Any) -> Any:
    """The JSON held in a string, which Python may have written with NaN in it. Anything else comes back as it is."""
    if type(value) is not str:
        return value
    if (held := values.parsed(value)) is value and value.startswith(("{", "[")):
        with suppress(ValueError):
            ((_, held),) = loose_values(value.encode())
    return held


def inside(value: Any, keys: Iterable[str]) -> Any:
    """What some keys or indices lead to, through JSON that is held as text too. None if they lead nowhere."""
    for key in keys:
        value = parsed(value)
        is_item = isinstance(value, list) and key.isdecimal() and int(key) < len(value)
        value = value[int(key)] if is_item else values.as_dict(value).get(key)
    return value
