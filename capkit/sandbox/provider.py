"""The simulated provider: five APIs over HTTP, with a record of each exchange if wanted."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable
from random import Random

import msgspec
import orjson
from aiohttp import web

from capkit.apis.http import MASK, is_credential
from capkit.sandbox import model
from capkit.sandbox.answers import MAX_PIECES, PIECE_CHARS, encode, events_of
from capkit.sandbox.caching import CacheUse, PromptCache
from capkit.sandbox.endpoints import UNKNOWN, Endpoint, account_of, endpoint_of
from capkit.sandbox.requests import CHARS_PER_TOKEN, cache_rule, read_parts
from capkit.sandbox.serving import MALFORMED, Json, Refused, hang_up, open_stream

FIRST_TOKEN_S = 0.001
UNCACHED_TOKEN_S = 0.5e-6
PIECE_S = 0.003
_FAILURES = {"400": (400, "Bad request"), "429": (429, "Rate limit exceeded"), "529": (529, "Overloaded")}
_MIDWAY_ERROR = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
_MAYBE_SECRET = re.compile("key|token", re.IGNORECASE)


class Exchange(msgspec.Struct, frozen=True):
    """One request as it arrived, credentials masked, and the answer as it left. `stamp` is in every good answer.

    A stream in AWS's binary frames is recorded as server-sent events. `model` and `stream` are None unless the URL
    gives them in place of the body.
    """

    path: str
    headers: list[tuple[str, str]]
    raw: bytes
    api: str | None
    status: int
    response: str
    stamp: str
    model: str | None = None
    stream: bool | None = None


class _Answer(msgspec.Struct, frozen=True):
    """What to send: its pieces after a wait, and then an orderly end or a dropped connection."""

    pieces: list[bytes]
    status: int = 200
    stream: bool = False
    cut: bool = False
    wait_s: float = 0.0
    cache_use: CacheUse | None = None
    events: list[Json | str] = []


class Provider:
    """The state of one simulated provider. `exchanges` fills when `record` is True."""

    def __init__(self, record: bool | Callable[[Exchange], None], clock: Callable[[], float], pace: float) -> None:
        self.url = ""
        self.exchanges: list[Exchange] = []
        self._record = self.exchanges.append if record is True else record or None
        self._clock, self._pace = clock, pace
        self._cache = PromptCache()
        self._rng = Random()
        self._asked: Counter[float] = Counter()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer one HTTP request."""
        started_s, raw, served = self._clock(), await request.read(), endpoint_of(request)
        endpoint = served or UNKNOWN
        api = endpoint.api
        stamp = f"{'rcpt' if self._record else '01Sb'}{self._rng.getrandbits(64):016x}"
        id_header = "request-id" if api == "messages" else "x-request-id"
        headers = {"x-amzn-requestid" if endpoint.cloud == "aws" else id_header: f"req_{stamp}"}
        try:
            answer = self._answer(request, served, raw, stamp, started_s)
        except (Refused, *MALFORMED) as error:
            refusal = error if isinstance(error, Refused) else Refused(f"The body is not a valid {api} request.")
            status, error_body, error_headers = endpoint.error(refusal.status, refusal.error)
            answer = _Answer([orjson.dumps(error_body)], status)
            headers |= error_headers
            headers |= {"retry-after": "1"} if refusal.status in (429, 529) else {}
        if self._record:
            framed = answer.stream and endpoint.cloud == "aws"
            sent = (encode(answer.events) if framed else b"".join(answer.pieces)).decode(errors="replace")
            path = request.path + (f"?{MASK}" if request.query_string else "")
            arrived = (path, _masked(request), raw, api if served else None)
            self._record(Exchange(*arrived, answer.status, sent, stamp, endpoint.model, endpoint.stream))
        await self._pause(answer.wait_s)
        if answer.cache_use:
            self._cache.store(answer.cache_use, started_s)  # only now, so that concurrent cold requests all write
        if not (answer.stream or answer.cut):
            (body,) = answer.pieces
            return web.Response(body=body, status=answer.status, headers=headers, content_type="application/json")
        response = await open_stream(request, headers, endpoint.stream_type if answer.stream else "application/json")
        for index, piece in enumerate(answer.pieces):
            await self._pause(PIECE_S if index else 0)
            await response.write(piece)
        if answer.cut:
            await hang_up(request)
        return response

    async def _pause(self, seconds: float) -> None:
        if seconds * self._pace:
            await asyncio.sleep(seconds * self._pace)

    def _answer(
        self, http: web.BaseRequest, endpoint: Endpoint | None, raw: bytes, stamp: str, now_s: float
    ) -> _Answer:
        if endpoint is None or http.method != "POST":
            raise Refused("Not found. POST to a path that docs/sandbox.md lists, such as /v1/messages.", 404)
        body = endpoint.read(raw)
        request = endpoint.as_messages(body, lenient=True)
        parts = read_parts(request)
        betas = ",".join([*http.headers.getall("anthropic-beta", []), *request.get("anthropic_beta", [])])
        scripts = model.read_scripts(parts)
        caller = http.headers.get("via", "")
        task = model.Task(request, parts, re.findall(r"[\w-]+", betas), scripts, stamp, caller, self._asked)
        model.check(task)
        if failure := next((_FAILURES[word] for word in scripts if word in _FAILURES), None):
            raise Refused(failure[1], failure[0])
        if "stream-error" in scripts and not body.get("stream"):
            raise Refused("Internal server error", 500)
        cache_use = self._cache.look_up(request, parts, account_of(http), now_s)
        message = _message(task, model.reply_to(task, self._rng), cache_use, stamped=bool(self._record))
        uncached = sum(part.tokens for part in parts) - cache_use.read_tokens
        wait_s = FIRST_TOKEN_S + uncached * UNCACHED_TOKEN_S
        cut = "cut" in scripts
        if body.get("stream"):
            groups = _stream(endpoint, message, body, scripts)
            events = [event for group in groups for event in group]
            return _Answer(list(map(endpoint.encode, groups)), 200, True, cut, wait_s, cache_use, events)
        # The time that streaming it would have taken.
        wait_s += PIECE_S * min(message["usage"]["output_tokens"] * CHARS_PER_TOKEN / PIECE_CHARS, MAX_PIECES)
        text = orjson.dumps(endpoint.whole(message, body, native=True))
        return _Answer([text[: len(text) // 2] if cut else text], 200, False, cut, wait_s, cache_use)


def _masked(request: web.BaseRequest) -> list[tuple[str, str]]:
    return [
        (name, MASK if is_credential(name) or _MAYBE_SECRET.search(name) else value)
        for name, value in request.headers.items()
    ]


def _stamp(content: list[Json], stamp: str) -> None:
    """Put the stamp where a gateway that mints its own ids cannot lose it: in the arguments, or ending the text."""
    calls = [block for block in content if block["type"] == "tool_use"]
    for call in calls:
        call["input"] = {**call["input"], "receipt": stamp}
    if not calls:
        if not (texts := [block for block in content if block["type"] == "text"]):
            content.append({"type": "text", "text": ""})
        (texts or content)[-1]["text"] += f" {stamp}"


def _cache_counters(request: Json, cache_use: CacheUse) -> Json:
    """The cache counters of a Messages usage. OpenAI's lifetimes have no place there, so they keep their own names."""
    rule, short, long = cache_rule(request), cache_use.short_write_tokens, cache_use.long_write_tokens
    if rule == "steps" and "prompt_cache_key" in request:  # in their own APIs these models report no writes
        return {"cache_read_input_tokens": cache_use.read_tokens}
    totals = {"cache_creation_input_tokens": short + long, "cache_read_input_tokens": cache_use.read_tokens}
    if rule == "openai":
        return totals | {"cache_write_tokens_details": {"ttl_30m_tokens": short, "ttl_12h_tokens": long}}
    return totals | {"cache_creation": {"ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": long}}


def _message(task: model.Task, reply: model.Reply, cache_use: CacheUse, stamped: bool) -> Json:
    """The Messages body for a reply."""
    content, written = reply.content, cache_use.short_write_tokens + cache_use.long_write_tokens
    if stamped:
        _stamp(content, task.stamp)
    usage: Json = {
        "input_tokens": sum(part.tokens for part in task.parts)
        + model.FRAMING_TOKENS
        - cache_use.read_tokens
        - written,
        **_cache_counters(task.request, cache_use),
        "output_tokens": reply.output_tokens,
        "output_tokens_details": {"thinking_tokens": reply.thinking_tokens},
        "service_tier": "standard",
        "inference_geo": "global",
    }
    if any(block["type"] == "web_search_tool_result" for block in content):
        usage["server_tool_use"] = {"web_search_requests": 1, "web_fetch_requests": 0}
    message = {
        "model": task.request["model"],
        "id": f"msg_{task.stamp}",
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": reply.stop_reason,
        "stop_sequence": reply.stop_sequence,
        "stop_details": None,
        "usage": usage,
    }
    if task.request.get("context_management"):
        message["context_management"] = {"applied_edits": []}
    if "unknown-field" in task.scripts:
        message["future_field"] = {"note": "a field from a later version of the API"}
    return message


def _stream(endpoint: Endpoint, message: Json, body: Json, scripts: list[str]) -> list[list[Json | str]]:
    """The stream's events, split before each piece of content but the first."""
    events = list(events_of(message))
    deltas = [index for index, event in enumerate(events) if event["type"] == "content_block_delta"]
    if "cut" in scripts or "stream-error" in scripts:
        deltas = deltas[: (len(deltas) + 1) // 2]
        events = events[: max(deltas, default=0) + 1] + [_MIDWAY_ERROR] * ("stream-error" in scripts)
    feed, starts = endpoint.feed(body, native=True), [0, *deltas[1:]]
    return [
        [each for event in events[start:end] for each in feed(event)]
        for start, end in zip(starts, [*starts[1:], len(events)], strict=True)
    ]
