"""Turn a log's entry into a call, in the same terms whatever wrote the log."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

import orjson

from capkit.apis import APIS, api_of_url, response_api
from capkit.apis.answers import is_error
from capkit.apis.http import replayable_headers
from capkit.apis.requests import certain_api, is_request, is_streamed, model_of, request_api, standalone
from capkit.apis.streams import read_stream
from capkit.apis.usage import Usage, at_tier_asked
from capkit.apis.values import Body, as_dict, as_text
from capkit.calls import Call, Row
from capkit.errors import CapkitError
from capkit.files import parse_time
from capkit.logs.counts import DAILY, Input, counters_of, read_counters, was_cache_added, with_strays
from capkit.logs.entry import NO_REQUEST, Entry, parsed
from capkit.logs.names import WorkloadNamer, digest, shareable_id, shareable_label, shown_model

_MAX_WEIGHT = 1e12
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_FAILURES = frozenset({"error", "errored", "failed", "failure", "timeout"})
_NOT_A_CONVERSATION = ("/embeddings", "/moderations", "/count_tokens", "/input_tokens", ":counttokens", "/speech")
# Arguments of an SDK's method that are no part of the body. Some hold credentials.
_CLIENT_OPTIONS = frozenset(
    {"api_key", "api_base", "base_url", "headers", "extra_headers", "extra_query", "extra_body", "timeout", "betas"}
)


def interpret(entry: Entry, where: str, position: int, namer: WorkloadNamer) -> Call | None:
    """Turn an entry's fields into a call. None if it went to an endpoint that is not a conversation.

    Counts that cannot be trusted are left out, and `entry.doubt` says why.
    """
    api, host, other_endpoint = _endpoint(entry.url) if isinstance(entry.url, str) else (None, None, False)
    if entry.api is not None and (named := str(entry.api).lower()) in APIS:
        api = named
    if entry.host is not None:
        host = _endpoint(str(entry.host) if "//" in str(entry.host) else f"//{entry.host}")[1] or host
    response = _response(entry.response)
    request, headers = entry.request, entry.headers
    if request is None:
        api = api or response_api(response) or ""
    else:
        # A gateway may answer in another API than it was asked in, so the response only settles a tie.
        api = api or certain_api(request) or _tie(request, response_api(response))
        if not _CLIENT_OPTIONS.isdisjoint(request):
            request, headers = _without_client_options(request, headers)
        if not isinstance(request.get("model", ""), str):
            request = {key: value for key, value in request.items() if key != "model"}
        if "model" not in request or "anthropic_version" in request or api == "gemini":
            request, implied = standalone(api, request, unquote(str(entry.url)))
            headers = as_dict(headers) | implied
            if not model_of(request) and as_text(entry.model):
                request = {"model": entry.model, **request}
    model = (request and model_of(request)) or as_text(entry.model) or as_text(as_dict(response).get("model"))
    if other_endpoint or (model and "embed" in model):
        return None
    usage = entry.usage or _usage(entry, response)
    # Most entries lack most fields. Asking first is what keeps a log of short lines quick.
    row = Row(
        id=shareable_id(entry.id, position),
        api=api,
        request=request or {},
        workload=shareable_label("workload", name) if (name := _name(entry.workload)) else namer.name(model, request),
        conversation=digest("conversation", name) if (name := _name(entry.conversation)) else None,
        timestamp_s=_time_s(entry.time, where),
        headers=replayable_headers(as_dict(headers)) if headers else {},
        requests=_bodies(entry.requests) if entry.requests else {},
        weight=min(_number(entry.weight) or 1.0, _MAX_WEIGHT) if entry.weight else 1.0,
    )
    status, failed = _status(entry.status) if entry.status is not None else (None, False)
    return Call(
        row=row,
        route=_route(host, api, model),
        api=api,
        stream=is_streamed(row.request),
        model=model,
        status=status,
        error="failed" if failed or entry.error or (response and is_error(response)) else None,
        body=response,
        usage=at_tier_asked(usage, request, response) if request else usage,
        started_s=row.timestamp_s,
        ttft_s=None if entry.ttft_s is None and entry.ttft_ms is None else _ttft_s(entry),
        charged_usd=(entry.cost_usd and _number(entry.cost_usd)) or usage.reported_cost_usd,
        route_retries=int(_number(entry.retries) or 0) if entry.retries else 0,
        fallback=_is_true(entry.fallback),
        response_cached=_is_true(entry.response_cached),
        where=where,
        id_hash=None if entry.id is None else hash(str(entry.id)),
        host=host,
        alias=as_text(entry.alias),
        step=shareable_label("step", name) if entry.step is not None and (name := _name(entry.step)) else None,
        problem=entry.problem or (NO_REQUEST if request is None else None),
        simulated=_is_true(entry.simulated),
    )


def _usage(entry: Entry, response: Body | None) -> Usage:
    """The response's counts, or else the entry's own. An answer in an API that capkit does not read has none."""
    if response:
        usage, entry.doubt = read_counters(response)
        if usage.input_tokens is not None or (entry.doubt and response_api(response)):
            return usage
    fields = as_dict(entry.counters)
    counters = counters_of(fields)
    usage, doubt = with_strays(read_counters(fields), counters, fields, Input.AS_SPELT)
    entry.cache_added = was_cache_added(usage, counters)
    if entry.request is None and isinstance(entry.time, str) and _DATE.fullmatch(entry.time):
        usage, doubt = Usage(), DAILY
    # With no request either, a call without counts would be read for nothing.
    entry.doubt = doubt or (entry.doubt if usage.input_tokens is None and entry.request is None else None)
    return usage


@lru_cache(maxsize=1024)
def _route(host: str | None, api: str, model: str | None) -> str:
    return " ".join(filter(None, (host and shareable_label("host", host), api, shown_model(model))))


def _bodies(by_route: Any) -> dict[str, Body]:
    return {route: body for route, body in as_dict(by_route).items() if is_request(body)}


def _status(logged: Any) -> tuple[int | None, bool]:
    """The HTTP status, if it is one, and whether it says that the call failed."""
    if isinstance(code := parsed(logged), int | float):
        return int(code), not 200 <= code < 300
    return None, str(code).lower() in _FAILURES


def _ttft_s(entry: Entry) -> float | None:
    return _number(entry.ttft_s) if (ttft_ms := _number(entry.ttft_ms)) is None else ttft_ms / 1000


@lru_cache(maxsize=1024)
def _endpoint(url: str) -> tuple[str | None, str | None, bool]:
    """The API and host of a URL, and whether it serves something other than conversations."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None, None, False
    return api_of_url(url), parts.hostname, parts.path.lower().endswith(_NOT_A_CONVERSATION)


def _tie(request: Body, answered_in: str | None) -> str:
    return str(answered_in) if answered_in in ("messages", "chat") else request_api(request)


def _without_client_options(request: Body, headers: Any) -> tuple[Body, Body]:
    headers = as_dict(headers) | as_dict(request.get("headers")) | as_dict(request.get("extra_headers"))
    if request.get("betas"):
        headers["anthropic-beta"] = request["betas"]
    merged = request | as_dict(request.get("extra_body"))
    return {key: value for key, value in merged.items() if key not in _CLIENT_OPTIONS}, headers


def _response(logged: Any) -> Body | None:
    """The response as a body, however it was logged."""
    if type(body := parsed(logged)) is dict:
        return body or None
    if isinstance(body, list):
        try:
            body = "".join(f"data: {orjson.dumps(parsed(event)).decode()}\n\n" for event in body)
        except orjson.JSONEncodeError:
            return None
    if isinstance(body, str):
        body = read_stream(body).body
    return as_dict(body) or None


def _time_s(value: Any, where: str) -> float | None:
    if value is None or value == "":
        return None
    try:
        return parse_time(value)
    except ValueError:
        raise CapkitError(
            f"{where}: the time is neither ISO 8601 text (2027-01-31T09:30:00Z) nor an epoch number. "
            "Export the log with one of these."
        ) from None


def _name(value: Any) -> str | None:
    return None if value is None or isinstance(value, dict | list) else str(value).strip()


def _number(value: Any) -> float | None:
    return float(number) if isinstance(number := parsed(value), int | float) and number >= 0 else None


def _is_true(value: Any) -> bool:
    # Database exports write truth as text.
    return bool(value) and str(value).lower() not in ("false", "none", "null", "no", "f", "0")
