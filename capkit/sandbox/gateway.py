"""The stand-in gateway: every API in front of a Messages upstream, losing nothing until a fault is switched on."""

import asyncio
import random
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import aiohttp
import orjson
import xxhash
from aiohttp import web

from capkit.apis.http import is_credential
from capkit.apis.translate import Untranslatable
from capkit.sandbox.endpoints import OPENAI_APIS, UNKNOWN, Endpoint, endpoint_of
from capkit.sandbox.faults import EDITS, AnswerEditor
from capkit.sandbox.serving import MALFORMED, Json, Refused, hang_up, listening, open_stream

HOSTS = 16
ADDED_LATENCY_S = 0.02
_MAX_STORED = 10_000
_HOP_HEADERS = {"host", "connection", "content-length", "content-encoding", "transfer-encoding", "accept-encoding"}
_HOP_HEADERS |= {"date", "server", "content-type", "keep-alive", "expect"}


@asynccontextmanager
async def gateway(upstream_url: str, on: frozenset[str], host: str, port: int, direct_api: str) -> AsyncIterator[str]:
    """Serve on the running loop and give the root URL. The provider is taken to be one whose API is `direct_api`."""
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        relay = _Relay(session, f"{upstream_url.rstrip('/')}/v1/messages", on, direct_api)
        async with listening(relay.handle, host, port) as url:
            yield url


class _Relay:
    """One gateway's switches, connections and stored answers."""

    def __init__(self, session: aiohttp.ClientSession, url: str, on: frozenset[str], direct_api: str) -> None:
        self.session, self.url, self.on = session, url, on
        self.native = direct_api in OPENAI_APIS  # then it mirrors the provider's own answers in those APIs
        self.lenient = direct_api not in ("messages", "converse")  # then requests need no form that Claude takes
        self.edits = [edit for name, edit in EDITS.items() if name in on]
        self.stored: dict[int, list[bytes]] = {}

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        """Relay one HTTP request."""
        endpoint = endpoint_of(http)
        try:
            if endpoint is None:
                raise Refused("Not found", 404)
            return await self._relay(http, endpoint)
        except Refused as refusal:
            return _error(endpoint or UNKNOWN, refusal.status, refusal.error, {})

    async def _relay(self, http: web.BaseRequest, endpoint: Endpoint) -> web.StreamResponse:
        raw, api = await http.read(), endpoint.api
        try:
            body = endpoint.read(raw)
            request = endpoint.as_messages(body, self.lenient)
            editor = AnswerEditor(self.on, api, str(request["model"]))
            key = _prompt_key(request) if "response-cached" in self.on else 0
            for edit in self.edits:
                edit(request)
            headers, labels = self._headers(http, request)
        except Untranslatable as untranslatable:
            raise Refused(untranslatable.reason) from None
        except MALFORMED:
            raise Refused(f"The body is not a valid {api} request.") from None
        if "latency-added" in self.on:
            await asyncio.sleep(ADDED_LATENCY_S)
        if key in self.stored:
            return await self._answer(http, endpoint, body, editor, labels, _replayed(self.stored[key]))
        data = orjson.dumps(request) if self.on or api != "messages" or endpoint.cloud else raw
        try:
            async with self.session.post(self.url, data=data, headers=headers, allow_redirects=False) as upstream:
                labels = _end_to_end(upstream.headers.items()) | labels
                if upstream.status != 200:
                    return _error(endpoint, upstream.status, orjson.loads(await upstream.read())["error"], labels)
                return await self._answer(http, endpoint, body, editor, labels, self._payloads(upstream, key))
        except (aiohttp.ClientError, *MALFORMED):
            raise Refused("The upstream did not give a whole answer.", 502) from None

    def _headers(self, http: web.BaseRequest, request: Json) -> tuple[dict[str, str], dict[str, str]]:
        """The headers for the upstream, and the gateway's own for the client."""
        sent = _end_to_end(http.headers.items()) | {"content-type": "application/json", "via": "1.1 sandbox"}
        sent.setdefault("anthropic-version", "2023-06-01")
        betas = sent.pop("anthropic-beta", "") if self.on & {"beta-dropped", "beta-in-body"} else ""
        if "beta-dropped" in self.on:
            request.pop("anthropic_beta", None)  # where Bedrock takes them
        elif betas:
            request["anthropic_beta"] = [beta.strip() for beta in betas.split(",")]
        # The provider keeps a cache for each key, as separate hosts would.
        host = random.randrange(HOSTS) if "affinity-lost" in self.on else 0
        if self.on & {"affinity-lost", "own-account"}:
            sent["x-api-key"] = f"host-{host}"
        labels = {"x-litellm-model-name": f"anthropic/{request['model']}", "x-litellm-model-id": f"host-{host}"}
        return sent, labels

    async def _payloads(self, upstream: aiohttp.ClientResponse, key: int) -> AsyncIterator[list[bytes]]:
        """The JSON texts of an answer, as they arrive: one for a body, or those of each read of a stream."""
        received: list[bytes] = []
        if upstream.content_type != "text/event-stream":
            received.append(await upstream.read())
            yield received
        else:
            rest = b""
            async for chunk in upstream.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                batch = [line[5:] for line in lines if line.startswith(b"data:")]
                received += batch
                yield batch
        if key and len(self.stored) < _MAX_STORED:
            self.stored[key] = received

    async def _answer(
        self,
        http: web.BaseRequest,
        endpoint: Endpoint,
        body: Json,
        editor: AnswerEditor,
        headers: dict[str, str],
        payloads: AsyncIterator[list[bytes]],
    ) -> web.StreamResponse:
        if not body.get("stream"):
            (text,) = [text async for batch in payloads for text in batch]
            answer = editor.outgoing(endpoint.whole(editor.whole(orjson.loads(text)), body, self.native))
            return web.Response(body=orjson.dumps(answer), headers=headers, content_type="application/json")
        feed = endpoint.feed(body, self.native)

        def render(events: Iterable[Json]) -> bytes:
            return endpoint.encode(editor.outgoing(each) for event in events for each in feed(event))

        response = await open_stream(http, headers, endpoint.stream_type)
        held, broken = bytearray(), False
        try:
            async for batch in payloads:
                held += render(each for text in batch for each in editor.event(orjson.loads(text)))
                if held and "stream-buffered" not in self.on:
                    await response.write(bytes(held))
                    held.clear()
        except (aiohttp.ClientError, *MALFORMED):
            broken = True
        if "stream-failure-masked" in self.on:
            held += render(editor.normal_ending())
        await response.write(bytes(held))
        if broken and "stream-failure-masked" not in self.on:
            await hang_up(http)
        return response


def _error(endpoint: Endpoint, status: int, error: Json, labels: dict[str, str]) -> web.Response:
    status, body, headers = endpoint.error(status, error)
    return web.json_response(body, status=status, headers=labels | headers)


def _end_to_end(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The headers that a proxy passes on: neither those of one connection nor credentials."""
    kept: dict[str, str] = {}
    for name, value in ((name.lower(), value) for name, value in headers):
        if name not in _HOP_HEADERS and not is_credential(name):
            kept[name] = f"{kept[name]},{value}" if name in kept else value
    return kept


def _prompt_key(request: Json) -> int:
    """What a careless response cache keys on: the prompt, and none of the settings."""
    fields = [request.get(name) for name in ("model", "tools", "system", "messages")]
    return xxhash.xxh3_64_intdigest(orjson.dumps([*fields, bool(request.get("stream"))]))


async def _replayed(payloads: list[bytes]) -> AsyncIterator[list[bytes]]:
    yield payloads
