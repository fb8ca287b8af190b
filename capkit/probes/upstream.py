"""The recording upstream: serve it, make sure that it alone answers, store what it saw, and match that with calls."""

import base64
import io
import os
import re
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import orjson
import zstandard
from aiohttp import web
from msgspec.structs import replace

from capkit.apis.answers import read_answer
from capkit.apis.asked import Asked, promised
from capkit.apis.corpus import corpus_of
from capkit.apis.http import MASK, is_credential, replayable_headers
from capkit.apis.streams import read_stream
from capkit.apis.values import as_dict, parsed
from capkit.calls import Call, CallKey
from capkit.config import Config, Route
from capkit.errors import CapkitError
from capkit.files import OWNER_ONLY
from capkit.probes.habits import EVENTS, SCRIPT, scripted_answer, undefined_values
from capkit.probes.trials import PLAIN, Upstream
from capkit.replay.refusals import reason
from capkit.runs import Run, private_folder
from capkit.sandbox import Exchange, Provider, serve_gateway, simulated_route
from capkit.sandbox.answers import encode
from capkit.sandbox.endpoints import endpoint_of
from capkit.sandbox.serving import Refused, error_body, in_background, listening

Scripts = dict[str, tuple[bool, ...]]
Watch = Callable[[Call], None] | None

UPSTREAM = "upstream.jsonl.zst"
# What makes a gateway fall back, and enough ordinary calls to meet a second deployment behind the same name.
BEFORE_SAMPLE: Scripts = dict.fromkeys(("429", "529", "400", "refusal"), PLAIN) | {
    f"hello{n}": (False, True) for n in range(4)
}
_KEY_REFUSED = (401, 402, 403)  # never by the recording upstream; a gateway's own guardrail may use the last two
_ANSWERED = (None, "not_an_answer")  # a 200 in a shape that capkit does not know also came from somewhere
_STAMP = re.compile(rb"rcpt[0-9a-f]{16}")
_TAG = re.compile(rb"\[capkit \d{12}\]")
_SCRIPT = b"SANDBOX:"
_FILES = {"/pixel.png": ("png", "image/png"), "/shell.pdf": ("pdf", "application/pdf")}
_RECENT = 2048  # answers; twice the most that can be in flight
_WINDOW_LOG = 24  # 16 MB, within which a repeated prefix is stored once


class Record(msgspec.Struct, frozen=True):
    """One exchange. `request` stays unparsed until it is needed."""

    stamp: str
    api: str
    headers: dict[str, str]
    status: int
    response: str
    request: msgspec.Raw
    of_sample: bool

    def read(self) -> Upstream:
        """Parse both sides."""
        arrived = Asked(self.api, as_dict(orjson.loads(bytes(self.request))), self.headers)
        return Upstream(arrived, self.status, _body(self.response))


def _body(response: str) -> Any:
    return as_dict(parsed(response)) or read_stream(response).body


def stamp_of(call: Call) -> str | None:
    """The stamp that the recording upstream put into this answer."""
    match = _STAMP.search(orjson.dumps(call.body))
    return match[0].decode() if match else None


def _tag_of(call: Call) -> bytes | None:
    match = _TAG.search(orjson.dumps(call.request))
    return match[0] if match else None


class Recorder:
    """Stores exchanges as they happen, and remembers enough to tell its own answers from others."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.apis: dict[str | None, str] = {}  # the API of each exchange, by its stamp
        self._scripted: set[bytes] = set()  # the tags of the requests that were answered from the corpus
        self._recent: deque[str] = deque(maxlen=_RECENT)
        self.in_sample = False  # set once the probes are done
        self.error: OSError | None = None

    def add(self, exchange: Exchange) -> None:
        """Take an exchange from the sandbox provider, on its thread."""
        if exchange.api is None:
            return
        headers: dict[str, str] = {}
        for name, value in exchange.headers:
            headers[name.lower()] = f"{headers[name.lower()]},{value}" if name.lower() in headers else value
        # A key can travel under any name, so only the values that are known to be harmless are kept.
        headers = dict.fromkeys(headers, MASK) | replayable_headers(headers)
        request = msgspec.Raw(orjson.dumps(_masked(as_dict(parsed(exchange.raw.decode(errors="replace"))))))
        self.apis[exchange.stamp] = exchange.api
        self._recent.append(exchange.response)
        record = Record(
            exchange.stamp, exchange.api, headers, exchange.status, exchange.response, request, self.in_sample
        )
        try:
            self._file.write(msgspec.json.encode(record) + b"\n")
        except OSError as error:
            self.error = error

    async def handle(self, provider: Provider, http: web.BaseRequest) -> web.StreamResponse:
        """Serve the corpus and its files, and leave the rest to the sandbox. The user's provider may define more."""
        raw, endpoint = await http.read(), endpoint_of(http)
        api = endpoint.api if endpoint and not endpoint.cloud else ""
        if http.path in _FILES:
            slot, media_type = _FILES[http.path]
            return web.Response(body=base64.b64decode(corpus_of("chat")["slots"][slot]), content_type=media_type)
        if self.in_sample or api not in EVENTS or not (body := as_dict(parsed(raw.decode(errors="replace")))):
            return await provider.handle(http)
        stamp, status, stream = f"rcpt{secrets.token_hex(8)}", 200, False
        if fields := undefined_values(api, body):
            status, data = (
                400,
                orjson.dumps(error_body(api, Refused(f"{fields[0]}: the API does not define this value").error)),
            )
        elif script := SCRIPT.search(raw):
            answer, stream = scripted_answer(api, script, body, stamp), bool(body.get("stream"))
            data = (
                b": keep-alive\n\n" * (api == "chat") + encode(EVENTS[api](answer, body))
                if stream
                else orjson.dumps(answer)
            )
            self._scripted.update(_TAG.findall(raw))
        else:
            return await provider.handle(http)
        self.add(Exchange(http.path, list(http.headers.items()), raw, api, status, data.decode(), stamp))
        return web.Response(
            body=data, status=status, content_type="text/event-stream" if stream else "application/json"
        )

    def issued(self, call: Call) -> bool:
        """Whether this very upstream stamped the answer."""
        return stamp_of(call) in self.apis

    def could_have_made(self, call: Call) -> bool:
        """Whether the answer bears a stamp, however old, or is what is left of one without the part that bore it."""
        if stamp_of(call) or _tag_of(call) in self._scripted:
            return True
        answer, request = read_answer(call.body), call.row.request
        # The stamp goes only with the end of a stream that a script cut, or with a tool call that the gateway dropped.
        losable = _SCRIPT in orjson.dumps(request) or promised(request).tools
        if not losable or answer.tool_calls or call.error:
            return False
        texts = (read_answer(_body(response)).text.strip() for response in reversed(self._recent.copy()))
        return any(text.startswith(answer.text.strip()) for text in texts)


def _masked(fields: dict[str, Any]) -> dict[str, Any]:
    """Blank credentials among a body's settings. Prompts and tools are in lists, and are left alone."""
    masked = dict(fields)
    for name, value in fields.items():
        if isinstance(value, dict) and name != "properties":
            masked[name] = _masked(value)
        elif isinstance(value, str) and is_credential(name.replace("_", "-")):
            masked[name] = MASK
    return masked


@contextmanager
def recording(folder: Path) -> Iterator[Recorder]:
    """Record into the folder, readable by its owner only."""
    settings = zstandard.ZstdCompressionParameters.from_level(1, window_log=_WINDOW_LOG, enable_ldm=True)
    try:
        with (
            open(folder / UPSTREAM, "wb", opener=partial(os.open, mode=OWNER_ONLY)) as file,
            zstandard.ZstdCompressor(compression_params=settings).stream_writer(file) as writer,
        ):
            recorder = Recorder(writer)
            yield recorder
            if recorder.error:
                raise recorder.error
    except OSError as error:
        raise CapkitError(f"{folder}: cannot be written ({error.strerror}). Free some space and run again.") from None


def records(folder: Path) -> Iterator[Record]:
    """Read the exchanges back, one at a time."""
    decode = msgspec.json.Decoder(Record).decode
    try:
        with open(folder / UPSTREAM, "rb") as file, zstandard.ZstdDecompressor().stream_reader(file) as reader:
            yield from map(decode, io.BufferedReader(reader, 2**20))
    except (OSError, zstandard.ZstdError, msgspec.DecodeError):
        raise CapkitError(
            f"{folder / UPSTREAM} is missing or damaged. Copy the whole folder, or start a new run."
        ) from None


def by_stamp(calls: list[Call]) -> dict[str, Call]:
    """The call that each stamp was issued for. A later one with the same stamp got a stored answer."""
    matched: dict[str, Call] = {}
    for call in sorted(calls, key=lambda call: call.started_s or 0):
        if stamp := stamp_of(call):
            matched.setdefault(stamp, call)
    return matched


def match_upstream(runs: list[Run], folder: Path) -> dict[CallKey, Upstream]:
    """The provider's side of each call: matched by the answer's stamp, or for a failure by the prompt's tag."""
    calls = [call for run in runs for call in run.calls]
    stamped = by_stamp(calls)
    matched: dict[CallKey, Upstream] = {}
    unclaimed: dict[bytes | None, Record] = {}
    for record in takewhile(lambda record: not record.of_sample, records(folder)):
        if call := stamped.get(record.stamp):
            matched[call.key] = record.read()
        else:
            unclaimed |= dict.fromkeys(_TAG.findall(bytes(record.request)), record)
    for call in calls:
        if call.key not in matched and (last := unclaimed.get(_tag_of(call))):
            matched[call.key] = last.read()
    return matched


@contextmanager
def serve_upstream(config: Config, folder: Path, sample_api: str | None) -> Iterator[tuple[Config, Recorder, str]]:
    """Serve the recording upstream as the baseline; with no routes, put the sandbox's gateway in front of it."""
    settings, routes = config.probe, dict(config.routes)
    with ExitStack() as stack:
        recorder = stack.enter_context(recording(private_folder(folder)))
        pace = 1.0 if routes else config.sandbox.pace
        handle = partial(recorder.handle, Provider(recorder.add, time.monotonic, pace))
        url = stack.enter_context(in_background(listening(handle, settings.upstream_host, settings.upstream_port or 0)))
        own_url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        if not routes:
            gateway = stack.enter_context(serve_gateway(own_url, config.sandbox.faults))
            direct_api, gateway_api = config.sandbox.apis_for(sample_api)
            routes = {
                "direct": simulated_route(own_url, direct_api),
                "gateway": simulated_route(gateway.url, gateway_api),
            }
        elif len(routes) == 1:
            ((name, route),) = routes.items()
            stand_in = replace(simulated_route(own_url, route.api), model=route.model, models=route.models)
            routes = {"upstream" if name == "direct" else "direct": stand_in, name: route}
        else:
            name, route = next(iter(routes.items()))
            routes[name] = _in_place_of(route, simulated_route(own_url, route.api))
        yield replace(config, routes=routes), recorder, url


def _in_place_of(route: Route, stand_in: Route) -> Route:
    """The baseline's models, fields and prices, without its address, key or headers."""
    return replace(stand_in, model=route.model, models=route.models, body=route.body, prices=route.prices)


def guard(recorder: Recorder, config: Config, url: str, canary: bool) -> Watch:
    """A watch that stops everything at the first sign of another upstream."""

    def watch(call: Call) -> None:
        if recorder.error:
            raise recorder.error
        if call.error and canary:
            why = reason(call, orjson.dumps(call.body or {}).decode()) if call.status else "no answer."
            problem = f"failed its canary: {why} The gateway must be running, and know the model `{call.model}`."
        elif call.status == 401 or (call.status in _KEY_REFUSED and call.row.workload in BEFORE_SAMPLE):
            problem = f"began to answer HTTP {call.status}, as if it had tried another provider with its dummy key."
        elif call.error in _ANSWERED and not (recorder.issued(call) if canary else recorder.could_have_made(call)):
            problem = f"gave an answer for `{call.model}` that did not come from the recording upstream."
        else:
            return
        raise CapkitError(
            f"The wire test stopped: route `{call.route}` ({config.routes[call.route].public_url}) {problem}\n"
            f"Point every deployment of that model at {url} (Anthropic) or {url}/v1 (OpenAI), with a dummy key, and "
            "turn the gateway's fallbacks off. No further call was started."
        )

    return watch
