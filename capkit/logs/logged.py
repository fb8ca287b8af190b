"""One logged call, in the same terms whatever wrote the log."""

from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

import orjson
from msgspec import Struct

from capkit.apis.answers import is_error, response_api
from capkit.apis.http import replayable_headers
from capkit.apis.outline import standalone
from capkit.apis.requests import APIS, Body, api_of_url, certain_api, is_request, model_of, request_api
from capkit.apis.streams import read_stream
from capkit.apis.usage import Usage, read_usage
from capkit.apis.values import as_dict, as_text, parsed
from capkit.errors import CapkitError
from capkit.files import parse_time
from capkit.logs.entry import NO_REQUEST, Entry
from capkit.logs.names import WorkloadNamer, digest, shareable_id, shareable_label

_NO_USAGE = Usage()
_MAX_WEIGHT = 1e12
_FAILURES = frozenset({"error", "errored", "failed", "failure", "timeout"})
_NOT_A_CONVERSATION = ("/embeddings", "/moderations", "/count_tokens", "/input_tokens", ":counttokens", "/speech")
# Arguments of an SDK's method that are no part of the body. Some hold credentials.
_CLIENT_OPTIONS = frozenset(
    {"api_key", "api_base", "base_url", "headers", "extra_headers", "extra_query", "extra_body", "timeout", "betas"}
)


class Logged(Struct, gc=False):
    """What a log says about one call. None means that it does not say."""

    id: str  # shareable, as are `workload`, `conversation` and `step`; two calls may have the same
    where: str
    id_hash: int | None = None  # of the id as logged
    api: str | None = None
    request: Body | None = None
    requests: dict[str, Body] = {}  # a body per route, where the log is itself a sample
    response: Body | None = None  # assembled, if it was logged as a stream
    usage: Usage = _NO_USAGE
    model: str | None = None
    alias: str | None = None  # what the gateway that wrote the log calls the model
    host: str | None = None
    timestamp_s: float | None = None
    workload: str = "default"  # derived from the model and the start of the prompt, where the log names none
    conversation: str | None = None
    step: str | None = None
    headers: dict[str, str] = {}  # only version and beta headers
    status: int | None = None
    failed: bool = False  # by its status, or by an error in the entry or the response
    ttft_s: float | None = None
    cost_usd: float | None = None
    retries: int = 0
    fallback: bool = False
    response_cached: bool = False  # a stored answer came back, and no model was called
    problem: str | None = None  # why the request is missing or not whole
    simulated: bool = False
    weight: float = 1.0  # above 1 only where the log is itself a sample


def interpret(entry: Entry, where: str, position: int, namer: WorkloadNamer, answers: bool) -> Logged | None:
    """Turn an entry's fields into a call. None if it went to an endpoint that is not a conversation."""
    api, host, other_endpoint = _endpoint(entry.url) if isinstance(entry.url, str) else (None, None, False)
    if entry.api is not None and (named := str(entry.api).lower()) in APIS:
        api = named
    if entry.host is not None:
        host = _endpoint(str(entry.host) if "//" in str(entry.host) else f"//{entry.host}")[1] or host
    may_be_error = isinstance(entry.response, str) and '"error"' in entry.response[:100]
    response = _response(entry.response) if answers or may_be_error else None
    request, headers = entry.request, entry.headers
    if request is None:
        api = api or response_api(response)
    else:
        # A gateway may answer in another API than it was asked in, so the response only settles a tie.
        api = api or certain_api(request) or _tie(request, response_api(response or entry.response))
        if not _CLIENT_OPTIONS.isdisjoint(request):
            request, headers = _without_client_options(request, headers)
        if "model" not in request or "anthropic_version" in request:
            request, implied = standalone(api, request, unquote(str(entry.url)))
            headers = as_dict(headers) | implied
            if not model_of(request) and as_text(entry.model):
                request = {"model": entry.model, **request}
    model = (request and model_of(request)) or as_text(entry.model) or as_text(as_dict(response).get("model"))
    if other_endpoint or (model and "embed" in model):
        return None
    usage = _NO_USAGE
    if answers and (usage := read_usage(response)).input_tokens is None:
        usage = read_usage(entry.counters)
    call = Logged(
        id=shareable_id(entry.id, position),
        where=where,
        api=api,
        request=request,
        response=response,
        usage=usage,
        model=model,
        host=host,
        timestamp_s=_time_s(entry.time, where),
        workload=shareable_label("workload", name) if (name := _name(entry.workload)) else namer.name(model, request),
        failed=bool(entry.error) or (entry.response is not None and is_error(response or entry.response)),
        problem=entry.problem or (NO_REQUEST if request is None else None),
    )
    _add_details(call, entry, headers)
    return call


def _add_details(call: Logged, entry: Entry, headers: Any) -> None:
    """Fill in what most entries lack. Asking first is what keeps a log of short lines quick."""
    if entry.id is not None:
        call.id_hash = hash(str(entry.id))
    if entry.requests:
        call.requests = {route: body for route, body in as_dict(entry.requests).items() if is_request(body)}
    if entry.alias:
        call.alias = as_text(entry.alias)
    if entry.conversation is not None and (name := _name(entry.conversation)):
        call.conversation = digest("conversation", name)
    if entry.step is not None and (name := _name(entry.step)):
        call.step = shareable_label("step", name)
    if headers:
        call.headers = replayable_headers(as_dict(headers))
    if entry.status is not None:
        call.status = int(code) if isinstance(code := parsed(entry.status), int | float) else None
        call.failed |= str(code).lower() in _FAILURES if call.status is None else not 200 <= call.status < 300
    if entry.ttft_s is not None or entry.ttft_ms is not None:
        call.ttft_s = _number(entry.ttft_s) if (ttft_ms := _number(entry.ttft_ms)) is None else ttft_ms / 1000
    if entry.cost_usd is not None:
        call.cost_usd = _number(entry.cost_usd)
    if entry.retries or entry.fallback or entry.response_cached or entry.simulated or entry.weight:
        call.retries = int(_number(entry.retries) or 0)
        call.fallback, call.response_cached = _is_true(entry.fallback), _is_true(entry.response_cached)
        call.simulated = _is_true(entry.simulated)
        call.weight = min(_number(entry.weight) or 1.0, _MAX_WEIGHT)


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
    body = parsed(logged)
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
