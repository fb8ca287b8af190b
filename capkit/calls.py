"""The two records that runs, logs, contracts and probes share: a row to send, and a call that was made."""

from typing import Any

import orjson
from msgspec import Raw, Struct, field, json

from capkit.apis.answers import read_answer
from capkit.apis.http import served_model
from capkit.apis.prompt import Request
from capkit.apis.requests import model_of, request_api
from capkit.apis.usage import Usage
from capkit.apis.values import Body

DEFAULT_WORKLOAD = "default"

CallKey = tuple[str, str, int]  # row id, route, repeat


class Row(Struct, frozen=True):
    """One request and what is known about it. Large parts of `request` are shared between rows: never change it.

    A run folder keeps a hash of these fields, so adding one needs a new format.
    """

    id: str
    api: str
    request: Body  # empty where a log holds none
    workload: str = DEFAULT_WORKLOAD
    conversation: str | None = None
    timestamp_s: float | None = None
    headers: dict[str, str] = {}  # only version and beta headers
    requests: dict[str, Body] = {}  # a body per route, sent in place of a translation
    responses: dict[str, Any] = {}  # a recorded body or stream text per route; the first is the baseline
    weight: float = 1.0  # the production calls that this row stands for
    only_routes: tuple[str, ...] = ()  # empty: every route

    def __repr__(self) -> str:
        return f"<Row {self.id} of {self.workload}>"

    def response(self, route: str) -> Any:
        """The body or stream text recorded for a route, which `responses` may hold still encoded."""
        held = self.responses.get(route)
        return json.decode(held) if isinstance(held, Raw) else held

    def request_for(self, route: str) -> Body:
        """The request for a route, before any translation."""
        return self.requests.get(route, self.request)

    def parsed(self, route: str = "") -> Request:
        """That request, as a cache sees it."""
        own = self.requests.get(route)
        return Request(request_api(own), own, model_of(self.request)) if own else Request(self.api, self.request)


class Call(Struct, frozen=True, kw_only=True, gc=False):
    """One request on one route, replayed or logged, and what came back. None means that nothing says."""

    row: Row
    route: str  # of a logged call: its host, API and model
    repeat: int = 0
    api: str
    stream: bool = False
    model: str | None = None  # as sent
    status: int | None = 200
    error: str | None = None  # a short kind that is safe to share; None if the call succeeded
    attempts: int = 1  # without those that a rate limit turned away,
    rate_limited: int = 0  # which are counted here
    headers: dict[str, str] = {}  # of the response
    body: Body | None = None  # parsed, or assembled from the stream
    usage: Usage = field(default_factory=Usage)
    started_s: float | None = None  # epoch seconds
    ttft_s: float | None = None  # to the first content; an unstreamed answer brings it all at total_s
    total_s: float | None = None
    content_events: int = 0
    last_content_s: float | None = None
    breaches: tuple[str, ...] = ()  # of its API's envelope and rules for a stream, in words that are safe to share

    # What the route says of the call.
    charged_usd: float | None = None
    route_retries: int = 0
    fallback: bool = False
    response_cached: bool = False  # a stored answer came back, and no model was called

    # Of a replayed call.
    tagged: bool = False
    resume: int = 0  # how often the run had been resumed
    offset: int | None = None  # of its line in calls.jsonl

    # Of a logged call.
    where: str = ""  # the file and line
    id_hash: int | None = None  # of its id as logged; the row's id is one that is safe to share
    host: str | None = None
    alias: str | None = None  # what the gateway that wrote the log calls the model
    step: str | None = None
    problem: str | None = None  # why the request is missing or not whole
    simulated: bool = False

    def __repr__(self) -> str:
        return f"<Call of {self.row.id} on {self.route}: {self.error or 'answered'}>"

    @property
    def key(self) -> CallKey:
        """What tells this call from the run's others."""
        return self.row.id, self.route, self.repeat

    @property
    def request(self) -> Body:
        """The row's request for this route, before any translation."""
        return self.row.request_for(self.route)

    def whole_request(self) -> Request | None:
        """The request as a cache sees it; None if it was not recorded whole, or is nested too deeply to read."""
        request = self.row.parsed(self.route)
        try:
            return None if self.problem or not request.prefixes else request
        except (orjson.JSONEncodeError, RecursionError):
            return None

    @property
    def answered_by(self) -> str | None:
        """The model that a gateway's header, or else the answer, names."""
        return served_model(self.headers) or (
            model_of(self.body) or read_answer(self.body).model if self.body else None
        )

    @property
    def spread_s(self) -> float:
        """The time from a stream's first content to its last."""
        return (self.last_content_s or 0) - (self.ttft_s or 0)
