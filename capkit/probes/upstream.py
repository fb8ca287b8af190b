"""The recording upstream: serve it, make sure that it alone answers, store what it saw, and match that with calls."""

import base64
import glob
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

from capkit.apis import APIS
from capkit.apis.answers import read_answer
from capkit.apis.asked import Asked, constraints_of
from capkit.apis.corpus import corpus_of
from capkit.apis.corpus.keyed import KEYED
from capkit.apis.http import MASK, default_headers, is_credential, replayable_headers
from capkit.apis.requests import model_of
from capkit.apis.streams import read_stream
from capkit.apis.values import as_dict, first_dict, parsed
from capkit.calls import Call, CallKey
from capkit.config import Config, Route
from capkit.config.routes import OWN_KEYS
from capkit.errors import CapkitError
from capkit.files import OWNER_ONLY
from capkit.probes.emulation import SCRIPT, scripted_reply, undefined_values
from capkit.probes.trials import PLAIN, Upstream
from capkit.replay.refusals import reason
from capkit.runs import Run, private_folder
from capkit.sandbox import Exchange, Provider, serve_gateway, simulated_route
from capkit.sandbox.endpoints import endpoint_of
from capkit.sandbox.serving import Refused, in_background, listening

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
_KEPT = ("model", "models", "body", "prices")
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
        body = as_dict(orjson.loads(bytes(self.request)))
        implied = default_headers(self.api) if "anthropic_version" in body else {}  # a cloud takes it in the body
        arrived = Asked(self.api, body, implied | self.headers)
        return Upstream(arrived, self.status, _body(self.response))


def _body(response: str) -> Any:
    whole = parsed(response)
    return as_dict(whole) or first_dict(whole) or read_stream(response).body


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
        in_url = {APIS[exchange.api].model_key: exchange.model, "stream": exchange.stream}
        body = _masked(as_dict(parsed(exchange.raw.decode(errors="replace"))))
        request = msgspec.Raw(orjson.dumps(body | {name: value for name, value in in_url.items() if value}))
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
        if http.path in _FILES:
            slot, media_type = _FILES[http.path]
            return web.Response(body=base64.b64decode(corpus_of("chat")["slots"][slot]), content_type=media_type)
        if self.in_sample or not endpoint or not (body := as_dict(parsed(raw.decode(errors="replace")))):
            return await provider.handle(http)
        stamp, status, headers = f"rcpt{secrets.token_hex(8)}", 200, dict[str, str]()
        body = body | {"model": endpoint.model or body.get("model"), "stream": endpoint.stream or body.get("stream")}
        if fields := undefined_values(endpoint.api, body):
            refusal = Refused(f"{fields[0]}: the API does not define this value")
            status, error, headers = endpoint.error(400, refusal.error)
            data = stored = orjson.dumps(error)
        elif script := SCRIPT.search(raw):
            data, stored = scripted_reply(endpoint, script, body, stamp)
            self._scripted.update(_TAG.findall(raw))
        else:
            return await provider.handle(http)
        arrived = (http.path, list(http.headers.items()), raw, endpoint.api)
        self.add(Exchange(*arrived, status, stored.decode(), stamp, endpoint.model, endpoint.stream))
        kind = endpoint.stream_type if body["stream"] and status == 200 else "application/json"
        return web.Response(body=data, status=status, headers=headers, content_type=kind)

    def issued(self, call: Call) -> bool:
        """Whether this very upstream stamped the answer."""
        return stamp_of(call) in self.apis

    def could_have_made(self, call: Call) -> bool:
        """Whether the answer bears a stamp, however old, or is what is left of one without the part that bore it."""
        if stamp_of(call) or _tag_of(call) in self._scripted:
            return True
        answer, request = read_answer(call.body), call.row.request
        # The stamp goes only with the end of a stream that a script cut, or with a tool call that the gateway dropped.
        losable = _SCRIPT in orjson.dumps(request) or constraints_of(request).tools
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
            named = {pattern: replace(own, body={}, prices={}) for pattern, own in route.tables.items()}
            routes = {"upstream" if name == "direct" else "direct": _in_place_of(named, own_url), name: route}
        else:
            name, route = next(iter(routes.items()))
            routes[name] = _in_place_of(route.tables, own_url)
        yield replace(config, routes=routes), recorder, url


def _in_place_of(tables: dict[str, Route], url: str) -> Route:
    """The tables' APIs, models, fields and prices, without their addresses, keys or headers."""
    return simulated(
        {
            pattern: replace(simulated_route(url, own.api), **{key: getattr(own, key) for key in _KEPT})
            for pattern, own in tables.items()
        }
    )


def simulated(tables: dict[str, Route]) -> Route:
    """One route with these addresses, at none of which anything is charged."""
    if list(tables) == [OWN_KEYS]:
        return replace(tables[OWN_KEYS], simulated=True)
    overrides: dict[str, dict[str, Any]] = {}
    for pattern, own in tables.items():
        overrides.setdefault(pattern or "*", msgspec.to_builtins(own))
    return Route(api="messages", simulated=True, overrides=overrides)  # without an address, it takes no rows itself


def in_providers_apis(stand_in: Route, apis: dict[str, str]) -> Route:
    """A baseline that was made from the gateway's route, but in Gemini or Converse for the models that arrive so."""
    own = {
        glob.escape(model): replace(served, api=api)
        for model, api in apis.items()
        if api in KEYED and (served := stand_in.serving(model))
    }
    url = str(stand_in.first.base_url).removesuffix("/v1")
    return _in_place_of(own | {k: v for k, v in stand_in.tables.items() if k not in own}, url) if own else stand_in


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
        route = config.routes[call.route]
        address = route.serving(model_of(call.row.request)) or route.first
        raise CapkitError(
            f"The wire test stopped: route `{call.route}` ({address.public_url}) {problem}\n"
            f"Point every deployment of that model at {url} (Anthropic, Bedrock), {url}/v1 (OpenAI) or {url}/v1beta "
            "(Gemini), with a dummy key, and turn the gateway's fallbacks off. No further call was started."
        )

    return watch
