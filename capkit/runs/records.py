"""What a run folder stores, and the call that analysis reads from it."""

from bisect import bisect_left
from importlib.metadata import version
from typing import Any

import orjson
from msgspec import Struct, field

from capkit.apis import APIS, response_api
from capkit.apis.answers import is_answered, is_error
from capkit.apis.http import fell_back, gateway_retries, is_stored_answer
from capkit.apis.streams import read_stream
from capkit.apis.usage import at_tier_asked, charged_usd, read_usage
from capkit.apis.values import Body
from capkit.calls import Call, CallKey, Row
from capkit.files import FORMAT, now_text, too_deep
from capkit.prices import Rates

Spans = list[tuple[int, int]]  # (offset, length) pieces of bodies.bin
PriceBook = dict[str, dict[str, Rates | None]]  # by route, then by model as sent

_WRONG_FORM = {
    True: ("one body comes where a stream was asked for",),
    False: ("a stream comes where none was asked for",),
}


class RouteInfo(Struct, frozen=True):
    """What may be shared about a route."""

    api: str
    host: str
    url: str
    simulated: bool = False
    fingerprint: str = ""  # of everything that decides what is sent where
    tables: dict[str, "RouteInfo"] = {}  # the address for each pattern of models, where there are several


class Plan(Struct, frozen=True, kw_only=True):
    """plan.json: what the run set out to do."""

    format: int = FORMAT
    kind: str
    created: str = field(default_factory=now_text)
    version: str = field(default_factory=lambda: version("capkit"))
    nonce: str = ""  # the route tags derive from it
    sample_name: str = ""
    sample_path: str = ""
    sample_sha256: str = ""
    redaction: str = ""  # a sentence on whether the sample was redacted, and of what
    rows_sha256: str
    routes: dict[str, RouteInfo]
    settings: dict[str, Any] = {}
    calls: int
    recorded: bool = False  # the sample brought its own responses
    prices: PriceBook = {}
    prices_fingerprint: str = ""  # of the config's prices
    skipped: dict[str, int] = {}  # rows, by reason
    not_carried: dict[str, dict[str, int]] = {}  # rows, by route and by field that capkit dropped
    added: dict[str, int] = {}  # rows, by what capkit changed in them
    notes: dict[str, Any] = {}

    @property
    def simulated(self) -> bool:
        """Whether the sandbox stands in for any route."""
        return any(route.simulated for route in self.routes.values())


class Exchange(Struct, omit_defaults=True):
    """One line of calls.jsonl: a call's last attempt, as it arrived."""

    row: str
    route: str
    repeat: int = 0
    resume: int = field(default=0, name="sitting")  # how often the run had been resumed
    model: str | None = None
    stream: bool = False
    tagged: bool = False
    sent: Spans = []
    api: str | None = None  # None: the route's
    attempts: list[int | str] = []  # each attempt's status, or how it failed
    status: int | None = None
    failure: str | None = None  # what went wrong below HTTP
    headers: dict[str, str] = {}
    started_s: float | None = None
    total_s: float | None = None
    chunk_ends: list[int] = []  # where in `text` each piece of a stream ended,
    chunk_times_s: list[float] = []  # and when it arrived
    text: str = ""


class Entry(Struct, omit_defaults=True):
    """One line of journal.jsonl."""

    usd: float = 0.0  # a call's worst case before it is sent, and the correction once its cost is known
    began: str | None = None  # at the first start, and at each resume
    stopped: str | None = None
    void: list[CallKey] = []  # calls that a broken route turned away, to be sent again
    prices: PriceBook | None = None  # after the config's prices changed
    prices_fingerprint: str = ""
    calls: int | None = None  # these two replace the plan's, after a later release skipped other rows
    skipped: dict[str, int] = {}


def read_call(exchange: Exchange, row: Row, api: str | None = None, offset: int | None = None) -> Call:
    """Interpret an exchange. With no `api`, the response's own shape names it."""
    body, error, content_ends, breaches = _read_body(exchange.text)
    if exchange.status and exchange.headers and exchange.stream != (content_ends is not None):
        breaches += _WRONG_FORM[exchange.stream]
    if api and body and not error and not APIS[api].is_answer(body):
        breaches = (f"the answer is in the form of the {response_api(body)} API, on a route that speaks {api}",)
    status = exchange.status
    if exchange.failure and not (exchange.failure == "disconnected" and error in (None, "stream_truncated")):
        error = exchange.failure
    elif status is not None and not 200 <= status < 300:
        error = f"http_{status}"
    times_s = (
        [exchange.total_s] if content_ends is None else _arrivals_s(exchange, content_ends[:1] + content_ends[-1:])
    )
    usage, headers = at_tier_asked(read_usage(body), row.request_for(exchange.route), body), exchange.headers
    limited = exchange.attempts[:-1].count(429)
    return Call(
        row=row,
        route=exchange.route,
        repeat=exchange.repeat,
        api=api or response_api(body) or row.api,
        stream=exchange.stream,
        model=exchange.model,
        status=status,
        error=error,
        attempts=len(exchange.attempts) - limited or 1,
        rate_limited=limited,
        headers=headers,
        body=body,
        usage=usage,
        started_s=exchange.started_s,
        ttft_s=times_s[0] if times_s and not error else None,
        total_s=exchange.total_s,
        content_events=1 if content_ends is None else len(content_ends),
        last_content_s=times_s[-1] if times_s and not error else None,
        breaches=() if error else breaches,
        charged_usd=charged_usd(usage, headers),
        route_retries=gateway_retries(headers),
        fallback=fell_back(headers),
        response_cached=is_stored_answer(headers),
        tagged=exchange.tagged,
        resume=exchange.resume,
        offset=offset,
    )


def _read_body(text: str) -> tuple[Body | None, str | None, list[int] | None, tuple[str, ...]]:
    """The body, what is wrong with it, where a stream's content events end, and the stream's breaches."""
    try:
        body = orjson.loads(text.removeprefix("\ufeff"))
    except orjson.JSONDecodeError:
        body = None
    content_ends = None
    breaches: tuple[str, ...] = ()
    if not isinstance(body, dict):
        stream = read_stream(text)
        body, content_ends, breaches = stream.body, stream.content_ends, stream.breaches
        if not body:
            return None, "invalid_json", None, ()
        if stream.error or not stream.finished:
            return body, "stream_error" if stream.error else "stream_truncated", content_ends, ()
    if too_deep(body):
        return None, "too_deep", None, ()
    error = "error_in_body" if is_error(body) else None if is_answered(body) else "not_an_answer"
    return body, error, content_ends, breaches


def _arrivals_s(exchange: Exchange, ends: list[int]) -> list[float | None]:
    times_s = exchange.chunk_times_s
    return [times_s[min(bisect_left(exchange.chunk_ends, end), len(times_s) - 1)] for end in ends] if times_s else []
