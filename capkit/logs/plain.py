"""An application's own log of calls, in the spellings that people use. Batch requests and samples are such logs."""

import re
from functools import lru_cache
from typing import Any

from capkit.apis import response_api
from capkit.apis.requests import is_request
from capkit.apis.values import Body, as_dict, words
from capkit.files import plain_name
from capkit.logs.counts import has_counts
from capkit.logs.entry import Entry, parsed

# Compared in lower case without punctuation. The earlier spelling wins.
_SPELLINGS = {
    "id": "id customid requestid callid",
    "api": "api",
    "url": "url targeturl requesturl endpoint urlpath path",
    "request": "request requestbody requestjson req body params payload kwargs",
    "requests": "requests",
    "headers": "headers requestheaders",
    "response": "response responsebody responsejson responsesse responsetext responseevents resp res result completion",
    "responses": "responses",
    "model": "model modelid modelname",
    "host": "host baseurl apibase",
    "time": "timestamp timestamps timestampms starttime startedat ts datetime createdat created asctime time date "
    "loggedat",
    "workload": "workload workflow usecase",
    "conversation": "conversation conversationid sessionid session threadid",
    "step": "step stepname",
    "status": "statuscode httpstatus responsestatus status",
    "error": "error",
    "ttft_s": "ttfts",
    "ttft_ms": "ttftms",
    "cost_usd": "costusd cost",
    "retries": "retries retrycount",
    "fallback": "fallback fallbackused",
    "response_cached": "responsecached",
    "simulated": "simulated",
    "weight": "weight",
}
FIELD_NAMES = words(" ".join(_SPELLINGS.values()))
BODY_NAMES = words(f"{_SPELLINGS['request']} {_SPELLINGS['response']}")
# What else a logger adds when it writes its fields beside those of the request.
_NOTES = re.compile(
    r"usage.*|level(name)?|logger|event|message|msg|provider|choices|output|traceid|spanid|userid|ttft"
    r"|(latency|duration|elapsed).*|(prompt|completion|input|output|total|cache.*)tokens"
)
_ALSO_IN_REQUESTS = frozenset({"usage", "provider", "session_id", "user_id"})  # of some gateways
_SIGNS_OF_A_LOG = frozenset({"time", "response", "responses", "workload", "step", "status"})


@lru_cache(maxsize=1024)
def _layout(keys: tuple[str, ...]) -> tuple[list[tuple[str, str]], frozenset[str]]:
    """Which key holds each field, and which keys are no part of a request."""
    plain = {plain_name(key): key for key in keys}
    present = {name: [plain[word] for word in text.split() if word in plain] for name, text in _SPELLINGS.items()}
    fields = [(name, spelt[0]) for name, spelt in present.items() if spelt]
    notes = {key for name, spelt in present.items() if name != "model" for key in spelt}
    notes |= {key for word, key in plain.items() if _NOTES.fullmatch(word)}
    if not any(present[name] for name in _SIGNS_OF_A_LOG):
        notes -= _ALSO_IN_REQUESTS
    return fields, frozenset(notes)


def read_plain(value: Body) -> Entry | None:
    """Find the fields of a call. None if the entry is about something else."""
    spellings, notes = _layout(tuple(value))
    fields = {name: value[key] for name, key in spellings}
    if responses := fields.pop("responses", None):
        fields.setdefault("response", next(iter(responses.values()), None) if isinstance(responses, dict) else None)
    entry = Entry(**fields, counters=value)
    entry.request = sent = parsed(entry.request)
    if isinstance(sent, dict) and "body" in sent:
        entry.request, entry.headers = parsed(sent["body"]), sent.get("headers") or entry.headers
        entry.url = sent.get("url") or sent.get("path") or entry.url
        entry.time = sent.get("timestamp") or entry.time
    if isinstance(received := entry.response, dict) and ("body" in received or "body_raw" in received):
        entry.response = received.get("body") or received.get("body_raw")
        entry.status = received.get("status_code") or received.get("status") or entry.status
    if sent is not None and is_request(entry.request):
        return entry
    entry.request = None
    if entry.response is None and response_api(value):
        entry.response = value
        if "messages" not in value:
            return entry
    if is_request(value) and ("model" in value or not isinstance(value.get("input"), str)):
        entry.request = {key: item for key, item in value.items() if key not in notes} if notes else value
        if "conversation" in value and "messages" not in value:  # a field of the Responses API itself
            entry.request["conversation"] = value["conversation"]
        return entry
    return entry if has_counts(value) or _is_answer(entry.response) else None


def _is_answer(response: Any) -> bool:
    body = parsed(response)
    return bool(response_api(body)) or "usage" in as_dict(body) or (isinstance(body, str) and "data:" in body[:500])
