"""One logged call, in the same terms whatever wrote the log."""

from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

import orjson
from msgspec import Struct

from capkit.apis.answers import is_error, response_api
from capkit.apis.http import replayable_headers
from capkit.apis.outline import standalone
from capkit.apis.requests import APIS, Body, api_of_url, certain_api, model_of, request_api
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


class Logged(Struct, frozen=True, gc=False):
    """What a log says about one call. None means that it does not say."""

    id: str  # shareable, as are `workload`, `conversation` and `step`; two calls may have the same
    where: str
    api: str | None = None
    request: Body | None = None
    response: Body | None = None  # assembled, if it was logged as a stream
    usage: Usage = _NO_USAGE
    model: str | None = None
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
    response, failed = _response(entry.response) if answers else (None, is_error(entry.response))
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
    status = None
    if entry.status is not None:
        status = int(code) if (code := _number(entry.status, signed=True)) is not None else None
        failed = failed or (not 200 <= status < 300 if status is not None else str(entry.status).lower() in _FAILURES)
    workload, step = _name(entry.workload), _name(entry.step)
    ttft_ms = _number(entry.ttft_ms)
    return Logged(
        shareable_id(entry.id, position),
        where,
        api,
        request,
        response,
        usage,
        model,
        host,
        _time_s(entry.time, where),
        shareable_label("workload", workload) if workload else namer.name(model, request),
        digest("conversation", conversation) if (conversation := _name(entry.conversation)) else None,
        shareable_label("step", step) if step else None,
        replayable_headers(headers) if headers and isinstance(headers, dict) else {},
        status,
        failed or bool(entry.error),
        _number(entry.ttft_s) if ttft_ms is None else ttft_ms / 1000,
        _number(entry.cost_usd),
        int(_number(entry.retries) or 0),
        _is_true(entry.fallback),
        _is_true(entry.response_cached),
        entry.problem or (NO_REQUEST if request is None else None),
        _is_true(entry.simulated),
        min(_number(entry.weight) or 1.0, _MAX_WEIGHT),
    )


@lru_cache(maxsize=1024)
def _endpoint(url: str) -> tuple[str | None, str | None, bool]:
    """The API and host of a URL, and whether it serves something other than conversations."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None, None, False
    return api_of_url(url), parts.hostname, parts.path.lower().endswith(_NOT_A_CONVERSATION)


def _tie(request: Body, answered_in: str | None) -> str:
    return answered_in if answered_in in ("messages", "chat") and answered_in else request_api(request)


def _without_client_options(request: Body, headers: Any) -> tuple[Body, Body]:
    headers = as_dict(headers) | as_dict(request.get("headers")) | as_dict(request.get("extra_headers"))
    if request.get("betas"):
        headers["anthropic-beta"] = request["betas"]
    merged = request | as_dict(request.get("extra_body"))
    return {key: value for key, value in merged.items() if key not in _CLIENT_OPTIONS}, headers


def _response(logged: Any) -> tuple[Body | None, bool]:
    """The response as a body, and whether it reports a failure."""
    body = parsed(logged)
    if isinstance(body, list):
        try:
            body = "".join(f"data: {orjson.dumps(parsed(event)).decode()}\n\n" for event in body)
        except orjson.JSONEncodeError:
            return None, False
    if isinstance(body, str):
        body = read_stream(body).body
    return (body, is_error(body)) if body and isinstance(body, dict) else (None, False)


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


def _number(value: Any, signed: bool = False) -> float | None:
    if value is None:
        return None
    number = parsed(value)
    return float(number) if isinstance(number, int | float) and (signed or number >= 0) else None


def _is_true(value: Any) -> bool:
    # Database exports write truth as text.
    return bool(value) and str(value).lower() not in ("false", "none", "null", "no", "f", "0")
