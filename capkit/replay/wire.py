"""Make one attempt at one call, over HTTP or through the user's function, and keep what came back."""

import asyncio
import codecs
import inspect
import os
import re
import ssl
import time
from base64 import b64encode
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from concurrent.futures import Executor
from functools import partial
from itertools import accumulate
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson
from msgspec import Struct
from msgspec.json import encode as encode_json
from msgspec.structs import replace
from yarl import URL

from capkit.apis.converse import as_event
from capkit.apis.http import (
    MASK,
    default_headers,
    is_credential,
    is_sendable,
    key_headers,
    useful_headers,
)
from capkit.apis.values import as_dict
from capkit.config import Replay, Route, load_function
from capkit.config.routes import FromEnv
from capkit.errors import CapkitError
from capkit.replay.prepare import Survey
from capkit.replay.sign_in import SignIn, library
from capkit.runs.records import Exchange

MAX_RESPONSE_BYTES = 64 * 2**20
_KEPT_OF_OVERSIZED_BYTES = 2**16
# Blanking a few characters or a plain word, such as a provider's name, would damage answers that contain them.
_NO_SECRET = re.compile(r".{0,5}|[a-z]{6,11}|\w{6,7}")


class Endpoint(Struct, frozen=True):
    """One address of a route, with its secrets filled in. It is never stored or shown."""

    route: Route
    defaults: dict[str, str]
    headers: dict[str, str]  # these win over a row's own
    secrets: tuple[str, ...]
    proxy: str | None
    function: Callable[..., Any] | None
    sign_in: SignIn | None
    urls: dict[tuple[str | None, bool], URL] = {}  # by model and streaming, as they are needed

    def __repr__(self) -> str:
        return "<Endpoint>"


Endpoints = dict[tuple[str, str], Endpoint]  # by route and `for` table


def endpoints_of(routes: dict[str, Route], surveyed: Survey) -> Endpoints:
    """Resolve the variables, proxy, function and sign-in of each address in use, so that a missing one fails early."""
    endpoints = {
        (name, table): _endpoint_of(name, routes[name].tables[table])
        for name, table in surveyed.tables
        if name in routes
    }
    if any(
        one.route.sending.streams_frames and not one.function
        for key, one in endpoints.items()
        if key in surveyed.streamed
    ):
        library("botocore.eventstream")
    # A gateway can echo the key that it uses upstream, which may be another route's. JSON may escape its slashes.
    known = {secret for endpoint in endpoints.values() for secret in endpoint.secrets}
    secrets = sorted(known | {secret.replace("/", "\\/") for secret in known}, key=len, reverse=True)
    return {key: replace(endpoint, secrets=tuple(secrets)) for key, endpoint in endpoints.items()}


def _endpoint_of(name: str, route: Route) -> Endpoint:
    headers: dict[str, str] = {}
    secrets = []
    if route.key_env:
        secrets.append(_variable(route.key_env, name))
        headers |= key_headers([route.key_header] if route.key_header else route.sending.key_headers, secrets[0])
    for header, value in route.headers.items():
        text = _variable(value.env, name) if isinstance(value, FromEnv) else str(value)
        if not is_sendable(text):
            raise CapkitError(f"[routes.{name}]: the header `{header}` may hold only ASCII, on one line.")
        headers[header.lower()] = text.lower() if isinstance(value, bool) else text
        if isinstance(value, FromEnv) or is_credential(header):
            secrets += [text, text.rpartition(" ")[2]]
    url = urlsplit(route.url)
    if url.username is not None:
        login = f"{unquote(url.username)}:{unquote(url.password or '')}"
        headers.setdefault("authorization", f"Basic {b64encode(login.encode()).decode()}")
        secrets += [b64encode(login.encode()).decode(), unquote(url.password or url.username)]
    secrets += [value for key, value in parse_qsl(url.query) if "version" not in key and key != "alt"]
    proxies = {} if route.simulated or route.call or proxy_bypass(route.host) else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy and proxy.startswith("socks"):
        raise CapkitError(f"Route `{name}` would use a SOCKS proxy. Set an HTTP one, or add its host to NO_PROXY.")
    if sign_in := SignIn(route) if route.sign_in else None:
        try:
            sign_in.headers(route.url, {}, b"")
        except CapkitError as error:
            raise CapkitError(f"Route `{name}`: {str(error).rstrip('.')}. Nothing was sent.") from None
    return Endpoint(
        route=route,
        defaults={"content-type": "application/json"}
        | (default_headers(route.api) if route.call else route.sending.headers),
        headers=headers,
        secrets=tuple(secret for secret in secrets if not _NO_SECRET.fullmatch(secret)),
        proxy=f"http://{proxy}" if proxy and "://" not in proxy else proxy,
        function=load_function(route.call) if route.call else None,
        sign_in=sign_in,
    )


def _variable(variable: str, route: str) -> str:
    value = os.environ.get(variable, "").strip()
    # Someone may have pasted a key where its variable's name belongs.
    shown = f"`{variable}`" if variable.isupper() or len(variable) < 20 else "that it names"
    if not value:
        raise CapkitError(f"Route `{route}` needs the environment variable {shown}, which is not set. Export it first.")
    if not is_sendable(value):
        raise CapkitError(
            f"Route `{route}`: the variable {shown} holds a line break or a stray character. Set it again."
        )
    return value


def open_session(endpoints: Iterable[Endpoint], settings: Replay) -> aiohttp.ClientSession:
    """A client that trusts the usual CA variables, keeps no cookies and reads no .netrc."""
    context: ssl.SSLContext | bool = True
    if any(endpoint.route.url.startswith("https") for endpoint in endpoints):
        context = ssl.create_default_context()  # reads SSL_CERT_FILE and SSL_CERT_DIR itself
        for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
            try:
                if bundle := os.environ.get(variable):
                    context.load_verify_locations(**{"capath" if os.path.isdir(bundle) else "cafile": bundle})
            except OSError:
                raise CapkitError(f"{variable} does not name a file of certificates. Fix or unset it.") from None
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=context),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=min(30, settings.timeout_s)),
        max_field_size=2**16,
    )


class _Reply:
    """The pieces of a response, and when each arrived."""

    def __init__(self) -> None:
        self.chunks: list[bytes] = []
        self.times_s: list[float] = []
        self.size_bytes = 0
        self.start = time.perf_counter()

    def add(self, chunk: bytes) -> None:
        self.times_s.append(time.perf_counter() - self.start)
        self.chunks.append(chunk)
        self.size_bytes += len(chunk)
        if self.size_bytes > MAX_RESPONSE_BYTES:
            raise OverflowError


async def attempt(
    exchange: Exchange,
    endpoint: Endpoint,
    headers: dict[str, str],
    data: bytes,
    session: aiohttp.ClientSession,
    threads: Executor,
    settings: Replay,
) -> None:
    """Send `data` once, and fill in `exchange`."""
    headers = endpoint.defaults | headers | endpoint.headers
    exchange.status, exchange.failure, exchange.headers, exchange.started_s = None, None, {}, time.time()
    url = URL() if endpoint.function else _address(endpoint, exchange.model, exchange.stream)
    reply, secrets = _Reply(), endpoint.secrets
    try:
        async with asyncio.timeout(settings.timeout_s):
            if endpoint.sign_in:
                sign = partial(endpoint.sign_in.headers, str(url), headers, data)
                signed = await asyncio.get_running_loop().run_in_executor(threads, sign)
                secrets += tuple(value.rpartition(" ")[2] for name, value in signed.items() if is_credential(name))
                headers, reply, exchange.started_s = headers | signed, _Reply(), time.time()
            if endpoint.function:
                await _call(exchange, endpoint.function, headers, data, reply, threads)
            else:
                await _post(exchange, url, endpoint.proxy, headers, data, reply, session, settings.stall_s)
    except CapkitError as error:
        exchange.failure, reply.chunks = "connection_failed", [str(error).rstrip(".").encode()]
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
        exchange.failure = "connection_failed"
        reply.chunks = [_connection_problem(error).encode()]
    except TimeoutError:
        exchange.failure = "timeout"
    except OverflowError:
        exchange.failure = "too_large"
        reply.chunks = [b"".join(reply.chunks)[:_KEPT_OF_OVERSIZED_BYTES]]
    except (aiohttp.ClientError, OSError):
        exchange.failure = "disconnected"
    exchange.total_s = round(time.perf_counter() - reply.start, 6)
    _keep(exchange, reply, secrets)


def _address(endpoint: Endpoint, model: str | None, stream: bool) -> URL:
    """A call's URL without its login. What is escaped in it stays so, since AWS signs the path as it is sent."""
    if (model, stream) not in endpoint.urls:
        url = endpoint.route.url_for(model, stream)
        path = quote(urlsplit(url).path, "/%:@;,=+$&!*'()")
        endpoint.urls[model, stream] = URL(url).with_user(None).with_path(path, encoded=True, keep_query=True)
    return endpoint.urls[model, stream]


async def _post(
    exchange: Exchange,
    url: URL,
    proxy: str | None,
    headers: dict[str, str],
    data: bytes,
    reply: _Reply,
    session: aiohttp.ClientSession,
    stall_s: float,
) -> None:
    # An unstreamed answer is silent until it is complete, so only a stream can stall.
    timeout = aiohttp.ClientTimeout(
        sock_connect=session.timeout.sock_connect, sock_read=stall_s if exchange.stream else None
    )
    # Redirects are never followed: the key would go with them.
    async with session.post(
        url, data=data, headers=headers, proxy=proxy, allow_redirects=False, timeout=timeout
    ) as response:
        exchange.status = response.status
        is_framed = response.headers.get("content-type", "").startswith("application/vnd.amazon.eventstream")
        frames = library("botocore.eventstream").EventStreamBuffer() if is_framed else None
        try:
            while chunk := await response.content.readany():
                for piece in [chunk] if frames is None else _events_in(frames, chunk):
                    reply.add(piece)
        finally:
            useful = useful_headers(response.headers).items()
            exchange.headers = {name: value.encode(errors="replace").decode() for name, value in useful}


def _events_in(frames: Any, chunk: bytes) -> Iterator[bytes]:
    """The AWS frames that a chunk completes, as server-sent events. A damaged one ends the call, as in the SDK."""
    frames.add_data(chunk)
    try:
        yield from (as_event(frame.headers, frame.payload) for frame in frames)
    except library("botocore.eventstream").ParserError:
        raise ConnectionError from None


def _connection_problem(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted; name your CA's file in SSL_CERT_FILE"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; check whether it speaks http or https"
    if isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        return "the proxy did not connect; check HTTPS_PROXY, HTTP_PROXY and NO_PROXY"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name is unknown; check base_url"
    return "the connection was refused or timed out; check base_url and that the server is running"


async def _call(
    exchange: Exchange,
    function: Callable[..., Any],
    headers: dict[str, str],
    data: bytes,
    reply: _Reply,
    threads: Executor,
) -> None:
    """Call the user's function, which returns a body, or stream text, or yields a stream's events."""
    extra = {"headers": headers} if "headers" in inspect.signature(function).parameters else {}
    in_thread = asyncio.get_running_loop().run_in_executor
    try:
        result = await in_thread(threads, lambda: function(orjson.loads(data), **extra))
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, dict | str | bytes) or hasattr(result, "model_dump"):
            reply.add(_as_bytes(result))
        elif isinstance(result, AsyncIterable):
            async for event in result:
                reply.add(_as_event(event))
        else:
            events = iter(result)
            while (event := await in_thread(threads, next, events, None)) is not None:
                reply.add(_as_event(event))
        exchange.status = 200
    except Exception as error:
        if reply.size_bytes > MAX_RESPONSE_BYTES:
            raise
        # The message is dropped: it may hold a key that capkit does not know and so cannot blank.
        reply.chunks = reply.chunks or [type(error).__name__.encode()]
        response = getattr(error, "response", None)
        aws = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        status = (
            getattr(error, "status_code", None) or getattr(response, "status_code", None) or aws.get("HTTPStatusCode")
        )
        if isinstance(status, int) and status >= 400:
            exchange.status = status
            exchange.headers = useful_headers(getattr(response, "headers", None) or aws.get("HTTPHeaders", {}))
        else:
            exchange.failure = "function_raised"


def _as_bytes(value: Any) -> bytes:
    if hasattr(value, "model_dump"):  # an SDK's object: keep only what the server sent
        value = value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return value if isinstance(value, bytes) else value.encode() if isinstance(value, str) else encode_json(value)


def _as_event(event: Any) -> bytes:
    if isinstance(event, dict) and isinstance(wrapped := as_dict(event.get("chunk")).get("bytes"), bytes):
        event = orjson.loads(wrapped)  # as boto3 gives the events of InvokeModel
    return _as_bytes(event) if isinstance(event, str | bytes) else b"data: " + _as_bytes(event) + b"\n\n"


def _keep(exchange: Exchange, reply: _Reply, secrets: tuple[str, ...]) -> None:
    """Decode the reply, with any echo of a secret blanked at its own length so that offsets hold."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    pieces = [decode(chunk) for chunk in reply.chunks]
    text = "".join(pieces) + decode(b"", True)
    if "\ufffd" in text and text.encode() != b"".join(reply.chunks) and exchange.status == 200:
        exchange.failure = exchange.failure or "invalid_utf8"
    for secret in secrets:
        text = text.replace(secret, "*" * len(secret))
        exchange.headers = {name: value.replace(secret, MASK) for name, value in exchange.headers.items()}
    exchange.text = text
    timed = len(pieces) == len(reply.times_s) and (exchange.stream or len(pieces) > 1)
    exchange.chunk_ends = list(accumulate(map(len, pieces))) if timed else []
    exchange.chunk_times_s = [round(time_s, 5) for time_s in reply.times_s] if timed else []
