"""`capkit record`: a pass-through on loopback that writes each call to a log. It holds no key, and stores none."""

import asyncio
import codecs
import logging
import os
import re
import signal
import stat
import sys
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson
from aiohttp import web
from yarl import URL

from capkit.apis import api_of_url
from capkit.apis.clouds import PROVIDERS, Provider, provider_at
from capkit.apis.http import MASK, is_credential, is_stored_answer, replayable_headers
from capkit.apis.requests import is_request
from capkit.apis.streams import read_stream
from capkit.apis.values import Body, as_dict, dicts, words
from capkit.errors import CapkitError
from capkit.files import MAX_LINE_BYTES, OWNER_ONLY, loose_values, too_deep
from capkit.text import counted

LOOPBACK = "127.0.0.1"
OWN_VARIABLE = "CAPKIT_RECORD_URL"  # for an application whose SDK has no variable

_SILENT = logging.Logger("capkit record", logging.CRITICAL)
_LOCAL_NAMES = (LOOPBACK, "localhost")
_GRACE_S = 1.0  # for the calls that are under way when the recorder stops
_CONNECT_S = 30.0
_LEAST_SECRET_CHARS = 8  # masking a placeholder such as `test` would damage the prompts that hold that word
# These describe one connection, or an encoding that the recorder has undone.
_NOT_PASSED_ON = words(
    "host connection keep-alive proxy-authorization proxy-connection te trailer transfer-encoding upgrade expect "
    "content-length content-encoding accept-encoding alt-svc"
)


class Upstream(NamedTuple):
    """Where one port's calls go."""

    base: URL
    vendor: Provider | None  # None for any other host, such as a gateway

    def url_for(self, path_and_query: str) -> URL:
        """Anthropic's SDKs put `/v1` in the path and OpenAI's in the base URL, so a base that has it serves both."""
        base = str(self.base).rstrip("/")
        is_doubled = base.endswith("/v1") and path_and_query.startswith("/v1/")
        return URL(base + (path_and_query.removeprefix("/v1") if is_doubled else path_and_query), encoded=True)

    def variables(self, local_url: str) -> dict[str, str]:
        """The variables that would send an SDK's calls here."""
        path = self.base.path.rstrip("/")
        version = "/v1" if not path or path.endswith("/v1") else ""
        names = filter(None, [self.vendor.variable]) if self.vendor else ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL")
        return {name: local_url + version * (name == "OPENAI_BASE_URL") for name in names}

    def is_sent_anothers_key(self, secrets: Sequence[str]) -> bool:
        """Whether a key plainly belongs to another vendor. A gateway may be given anyone's."""
        others = [
            one.key_start
            for one in PROVIDERS
            if one.key_start and self.vendor and one.key_start != self.vendor.key_start
        ]
        return any(re.match(start, secret) for start in others for secret in secrets)


def parse_upstream(text: str) -> Upstream:
    """Check a base URL. The message never repeats it, since it may hold a key."""
    try:
        base = URL(text.strip())
    except ValueError:
        base = URL()
    if base.scheme not in ("http", "https") or not base.host:
        raise CapkitError("--upstream must be a base URL, such as https://api.anthropic.com.")
    if base.user or base.password or base.query_string or base.fragment:
        raise CapkitError("--upstream may hold no login and no query. The application sends its own key.")
    host = base.host.rstrip(".")
    if re.fullmatch(r"bedrock-runtime.+\.amazonaws\.com", host):
        raise CapkitError("Bedrock's calls are signed for its own host. Switch on its invocation logs, and read those.")
    vendor = provider_at(host)
    if vendor and base.scheme == "http":
        raise CapkitError(f"--upstream would send keys to {host} unencrypted. Write https://.")
    return Upstream(base, vendor)


def sdk_variables(local_urls: Mapping[Upstream, str]) -> dict[str, str]:
    """Each SDK's base URL. A vendor's own host comes before a gateway, and an SDK that two could serve gets neither."""
    chosen: dict[str, str] = {}
    taken: set[str] = set()
    for own_hosts in (True, False):
        offers = [one.variables(url) for one, url in local_urls.items() if bool(one.vendor) == own_hosts]
        uses = Counter(name for offer in offers for name in offer)
        chosen |= {
            name: url for offer in offers for name, url in offer.items() if uses[name] == 1 and name not in taken
        }
        taken |= uses.keys()
    return chosen


class Log:
    """A file that only its owner can read. Each call is one write, so that a kill leaves the earlier ones whole."""

    def __init__(self, path: Path) -> None:
        self.path, self.calls, self.lost = path, 0, 0
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(path) and not stat.S_ISREG(path.lstat().st_mode):
                raise CapkitError(f"{path}: not an ordinary file. Name a file for the log, such as calls.jsonl.")
            self._file = open(os.open(path, flags, OWNER_ONLY), "r+b", buffering=0)  # noqa: SIM115 (see `close`)
            path.chmod(OWNER_ONLY)
            if self._file.seek(0, os.SEEK_END):
                _tell(f"{path} holds earlier calls, and these are added to them.")
                self._file.seek(-1, os.SEEK_END)
                if self._file.read(1) != b"\n":
                    self._file.write(b"\n")
        except OSError as error:
            raise CapkitError(f"{path}: cannot be written ({error.strerror}). Name another place.") from None

    def add(self, entry: Body) -> None:
        """Append a call, or count it as lost. The application gets its answer either way."""
        line = orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
        with suppress(OSError):
            if len(line) <= MAX_LINE_BYTES:
                if (written := self._file.write(line)) == len(line):
                    self.calls += 1
                    return
                self._file.truncate(self._file.tell() - written)
        self.lost += 1

    def close(self) -> None:
        """Close the file."""
        self._file.close()


class _Exchange:
    """One call as it passes."""

    def __init__(self, request: web.Request, sent: bytes, url: URL) -> None:
        self._request, self._sent, self._url = request, sent, url
        self._started_s, self._clock_s = time.time(), time.perf_counter()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pieces: list[str] = []
        self._ends, self._arrivals_s = [0], [0.0]  # the length of the answer after each piece, and when that came
        self.answer: aiohttp.ClientResponse | None = None

    def receive(self, data: bytes) -> None:
        if self._ends[-1] <= MAX_LINE_BYTES:
            self._pieces.append(text := self._decoder.decode(data))
            self._ends.append(self._ends[-1] + len(text))
            self._arrivals_s.append(time.perf_counter() - self._clock_s)

    def entry(self) -> Body | None:
        """The line for the log. None if this was no call to a model."""
        request, body = self._request, _json_value(self._sent)
        if not (request.method == "POST" and api_of_url(self._url.path) and is_request(body)):
            return None
        # A refusal of a key may quote a part of it.
        is_read = self.answer and self.answer.status not in (401, 403)
        stream = read_stream("".join(self._pieces) if is_read else "")
        first_s = self._arrivals_s[bisect_left(self._ends, stream.content_ends[0])] if stream.content_ends else None
        entry = {
            "timestamp": round(self._started_s, 3),
            "host": self._url.host,
            "url": request.path,  # the upstream's own path and any query may hold a key
            "workload": request.headers.get("x-capkit-workload"),
            "step": request.headers.get("x-capkit-step"),
            "conversation": request.headers.get("x-capkit-conversation"),
            "headers": replayable_headers({name: request.headers.getall(name) for name in request.headers}) or None,
            "request": body,
            "status": self.answer and self.answer.status,
            "response": stream.body or None,
            "error": None if stream.finished else "no whole answer",
            "response_cached": is_stored_answer(_lowered(self.answer.headers)) or None if self.answer else None,
            "ttft_s": first_s and round(first_s, 4),
        }
        entry = {name: value for name, value in entry.items() if value is not None}
        return _masked(entry, _secrets(request, body))


def _json_value(data: bytes) -> Any:
    with suppress(ValueError):
        ((_, value),) = loose_values(data)
        return None if too_deep(value) else value
    return None


def _lowered(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items()}


def _secrets(request: web.Request, body: Any = None) -> list[str]:
    """The credentials in a request, longest first. A body may hold some for a gateway or a remote tool."""
    body = as_dict(body)
    holders = [body, *dicts(body.get("mcp_servers")), *dicts(body.get("tools"))]
    fields = [*request.headers.items(), *request.query.items(), *(item for one in holders for item in one.items())]
    values = [value for name, value in fields if is_credential(name.replace("_", "-")) or name in ("sig", "code")]
    for name in ("headers", "extra_headers"):
        values += [item for one in holders for header, item in as_dict(one.get(name)).items() if is_credential(header)]
    secrets = {part for value in values if isinstance(value, str) for part in (value, value.rpartition(" ")[2])}
    return sorted((secret for secret in secrets if len(secret) >= _LEAST_SECRET_CHARS), key=len, reverse=True)


def _masked(value: Any, secrets: list[str]) -> Any:
    """JSON without those texts, wherever a prompt or an answer repeats them."""
    if isinstance(value, dict):
        return {_masked(name, secrets): _masked(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secrets) for item in value]
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, MASK)
    return value


def _passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    kept = ((name, value) for name, value in headers.items() if name.lower() not in _NOT_PASSED_ON)
    return [(name, value) for name, value in kept if not name.lower().startswith("x-capkit-")]


def _refusal(status: int, message: str) -> web.Response:
    """An error in a form that both Anthropic's and OpenAI's SDKs show."""
    error = {"type": "api_error", "message": f"capkit record: {message}"}
    return web.json_response({"type": "error", "error": error}, status=status)


async def _pass_on(request: web.Request, upstream: Upstream, session: aiohttp.ClientSession, log: Log) -> Any:
    """Send a request on, and its answer back as it arrives."""
    # A web page can post to loopback, or have its own name resolve to it.
    is_from_a_page = "origin" in request.headers or "sec-fetch-site" in request.headers
    if is_from_a_page or request.host.partition(":")[0].lower() not in _LOCAL_NAMES:
        return _refusal(403, f"only programs on this machine may call, at {LOOPBACK}.")
    if request.headers.get("upgrade", "").lower() == "websocket":
        return _refusal(426, "WebSockets are not recorded. Use HTTP.")
    if upstream.is_sent_anothers_key(_secrets(request)):
        return _refusal(403, f"this key is another vendor's, so it was not sent to {upstream.base.host}.")
    url, sent = upstream.url_for(request.rel_url.raw_path_qs), await request.read()
    exchange, response = _Exchange(request, sent, url), web.StreamResponse()
    headers = [*_passed_on(request.headers), ("Accept-Encoding", "identity")]  # a compressor may hold events back
    try:
        async with session.request(
            request.method, url, headers=headers, data=sent or None, allow_redirects=False, proxy=_proxy(url)
        ) as answer:
            exchange.answer = answer
            response.set_status(answer.status)
            response.headers.extend(_passed_on(answer.headers))
            if 300 <= answer.status < 400 and "location" in answer.headers:
                # An SDK would follow it with its key, and past the recorder.
                target, base = urljoin(str(url), answer.headers["location"]), str(upstream.url_for("/"))
                if not target.startswith(base):
                    return _refusal(502, f"{url.host} redirects elsewhere. If you trust that, make it the upstream.")
                response.headers["location"] = f"http://{request.host}/{target.removeprefix(base)}"
            await response.prepare(request)
            async for data in answer.content.iter_any():
                exchange.receive(data)
                await response.write(data)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if not response.prepared:
            return _refusal(502, f"no answer from {url.host} ({type(error).__name__}).")
        if request.transport:  # a clean ending would pass a cut answer off as whole
            request.transport.close()
    finally:  # before the answer ends, so that a client that has its answer finds it in the log
        if entry := exchange.entry():
            log.add(entry)
    return response


def _proxy(url: URL) -> str | None:
    """aiohttp's own way to find it would also add a login from .netrc."""
    proxy = None if url.host in _LOCAL_NAMES or proxy_bypass(str(url.host)) else getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


@asynccontextmanager
async def recording(upstreams: Sequence[Upstream], log: Log, port: int = 0) -> AsyncIterator[dict[Upstream, str]]:
    """Listen on a port for each upstream, so that no call can reach another, and give their local URLs."""
    async with AsyncExitStack() as stack:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),  # how long to wait for more is the client's choice
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
        )
        await stack.enter_async_context(session)
        local_urls = {}
        for number, upstream in enumerate(upstreams):

            async def handle(request: web.Request, upstream: Upstream = upstream) -> Any:
                return await _pass_on(request, upstream, session, log)

            app = web.Application(client_max_size=MAX_LINE_BYTES)
            app.router.add_route("*", "/{path:.*}", handle)
            # aiohttp's own log of a malformed request would quote its headers.
            runner = web.AppRunner(
                app, access_log=None, logger=_SILENT, shutdown_timeout=_GRACE_S, handler_cancellation=True
            )
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            try:
                await web.TCPSite(runner, LOOPBACK, port and port + number, backlog=1024).start()
            except (OSError, OverflowError):
                raise CapkitError(f"Cannot listen on port {port + number}. Choose a free one with --port.") from None
            local_urls[upstream] = f"http://{LOOPBACK}:{runner.addresses[0][1]}"
        yield local_urls


def record_calls(upstream_urls: Sequence[str], path: Path, port: int = 0, command: Sequence[str] = ()) -> int:
    """Record until a command ends, or without one until a signal comes. Returns the exit code."""
    upstreams = list(dict.fromkeys(map(parse_upstream, upstream_urls)))
    if command and not port and sum(one.vendor is None for one in upstreams) > 1:
        raise CapkitError(
            "With two upstreams that are no vendor's own host, nothing says which SDK is meant for which. "
            "Pass --port, and set the application's base URLs yourself."
        )
    with closing(Log(path)) as log:
        code = asyncio.run(_record(upstreams, log, port, command))
    _tell(f"Recorded {counted(log.calls, 'call')} in {path}.")
    if log.lost:
        raise CapkitError(f"{path}: {counted(log.lost, 'call')} could not be written. Is the disk full?")
    if command and not log.calls:
        _tell("A base URL that the application sets itself wins over the variables above.")
    return code


async def _record(upstreams: list[Upstream], log: Log, port: int, command: Sequence[str]) -> int:
    signals: asyncio.Queue[int] = asyncio.Queue()
    with _queued(signals):
        async with recording(upstreams, log, port) as local_urls:
            variables = sdk_variables(local_urls)
            lines = [f"Recording {url} -> {upstream.base.origin()}" for upstream, url in local_urls.items()]
            _tell("\n".join(lines + [f"  {name}={url}" for name, url in variables.items()]))
            if command:
                return await _run(command, variables | {OWN_VARIABLE: local_urls[upstreams[0]]}, signals)
            await signals.get()
            return 0


async def _run(command: Sequence[str], variables: dict[str, str], signals: "asyncio.Queue[int]") -> int:
    """Run a command to its end, and return its exit code as a shell would."""
    # Through a proxy, the calls to loopback would take their keys off this machine unencrypted.
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt != "*":
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{LOOPBACK}" if exempt else LOOPBACK)
    try:
        child = await asyncio.create_subprocess_exec(*command, env=os.environ | variables)
    except OSError as error:
        raise CapkitError(f"`{command[0]}` cannot be run ({error.strerror}). Check the command after `--`.") from None

    async def relay() -> None:
        while number := await signals.get():
            if not (number == signal.SIGINT and os.isatty(0)):  # a terminal has sent it to the command too
                with suppress(ProcessLookupError, ValueError):
                    child.send_signal(number)

    relaying = asyncio.create_task(relay())
    code = await child.wait()
    relaying.cancel()
    return code if code >= 0 else 128 - code


@contextmanager
def _queued(signals: "asyncio.Queue[int]") -> Iterator[None]:
    """Turn the signals that end a program into items on a queue."""
    loop = asyncio.get_running_loop()

    def queue(number: int, frame: Any) -> None:
        loop.call_soon_threadsafe(signals.put_nowait, number)

    before = {number: signal.signal(number, queue) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _tell(text: str) -> None:
    """Standard output is the command's."""
    print(text, file=sys.stderr, flush=True)
