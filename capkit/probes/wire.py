"""Run the wire test: serve the recording upstream, and make sure that it alone answers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

import orjson
from msgspec.structs import replace

from capkit.apis.requests import model_of
from capkit.calls import Row
from capkit.config import Config, Route
from capkit.config.sections import Traffic
from capkit.errors import CapkitError
from capkit.notebook import tell
from capkit.probes.manifest import SAMPLE, Manifest
from capkit.probes.records import PLAIN
from capkit.probes.rows import LARGEST_MINIMUM_TOKENS
from capkit.probes.stages import Scripts, Watch, plain_rows, send_probes, send_stage, with_settings
from capkit.probes.upstream import Recorder, recording
from capkit.replay import send
from capkit.replay.refusals import reason
from capkit.runs import Call, Run, private_folder
from capkit.sample import Sample

_BOTH: tuple[bool, ...] = (False, True)
# What makes a gateway fall back, and enough ordinary calls to meet a second deployment behind the same name.
_BEFORE_SAMPLE: Scripts = dict.fromkeys(("429", "529", "400", "refusal"), PLAIN) | {
    f"hello{n}": _BOTH for n in range(4)
}
_KEY_REFUSED = (401, 402, 403)  # never by the recording upstream; a gateway's own guardrail may use the last two
_ANSWERED = (None, "not_an_answer")  # a 200 in a shape that capkit does not know also came from somewhere


def send_wire(manifest: Manifest, folder: Path, config: Config, sample: Sample | None) -> tuple[Config, dict[str, Run]]:
    """Send canaries, probes and then the sample. Returns the config with the routes that were used, and the stages."""
    with _upstream(config, folder, sample.rows[0].api if sample else None) as (used, recorder, url):
        tell(f"Wire test: the recording upstream is at {url}. Nothing is charged.")
        # Nothing is charged, so there is no price to ask for and no cap to reach.
        routes = {name: replace(route, simulated=True) for name, route in used.routes.items()}
        free = with_settings(replace(used, routes=routes), max_usd=None)
        # Any model behind an alias must cache the long prompts. A retry tells a hiccup from a refusal.
        long = Traffic(min_cache_tokens=LARGEST_MINIMUM_TOKENS)
        exact = with_settings(replace(free, traffic=long), stream=None, retries=1)
        in_sample = _models_by_route(sample.rows if sample else [], list(routes), manifest.models[0])
        every = {route: manifest.models + models for route, models in in_sample.items()}

        canaries = _for_each_model({"hello": PLAIN}, every, exact, manifest.nonce)
        send_stage(
            canaries,
            with_settings(exact, concurrency=1),
            folder / "canary",
            watch=_guard(recorder, used, url, canary=True),
        )
        guard = _guard(recorder, used, url, canary=False)
        runs = send_probes(manifest, folder, exact, guard)
        if sample:
            baits = _for_each_model(_BEFORE_SAMPLE, in_sample, exact, manifest.nonce)
            send_stage(baits, with_settings(exact, retries=0), folder / "guard", watch=guard)
            recorder.in_sample = True
            rows = [replace(row, responses={}) for row in sample.rows]
            runs[SAMPLE] = send(
                replace(sample, rows=rows), free, folder / SAMPLE, kind="probe", watch=guard, quiet=True
            )
    return used, runs


def _models_by_route(rows: list[Row], routes: list[str], default: str) -> dict[str, list[str]]:
    return {route: list(dict.fromkeys(model_of(row.request_for(route)) or default for row in rows)) for route in routes}


def _for_each_model(scripts: Scripts, models: dict[str, list[str]], config: Config, nonce: str) -> list[Row]:
    """Harmless rows for each route, under each model's name that it will be sent."""
    rows = plain_rows(scripts, list(dict.fromkeys(chain(*models.values()))), config, nonce)
    return [replace(row, only_routes=tuple(r for r in models if model_of(row.request) in models[r])) for row in rows]


@contextmanager
def _upstream(config: Config, folder: Path, sample_api: str | None) -> Iterator[tuple[Config, Recorder, str]]:
    """Serve the recording upstream as the baseline; with no routes, put the sandbox's gateway in front of it."""
    from capkit.sandbox import serve_gateway, serve_provider, simulated_route  # only the wire test starts servers

    settings, routes = config.probe, dict(config.routes)
    with ExitStack() as stack:
        recorder = stack.enter_context(recording(private_folder(folder)))
        pace = 1.0 if routes else config.sandbox.pace
        serving = serve_provider(settings.upstream_port or 0, settings.upstream_host, recorder.add, pace=pace)
        url = stack.enter_context(serving).url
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


def _guard(recorder: Recorder, config: Config, url: str, canary: bool) -> Watch:
    """A watch that stops everything at the first sign of another upstream."""

    def watch(call: Call) -> None:
        if recorder.error:
            raise recorder.error
        if call.error and canary:
            why = reason(call, orjson.dumps(call.body or {}).decode()) if call.status else "no answer."
            problem = f"failed its canary: {why} The gateway must be running, and know the model `{call.model}`."
        elif call.status == 401 or (call.status in _KEY_REFUSED and call.row.workload in _BEFORE_SAMPLE):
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
