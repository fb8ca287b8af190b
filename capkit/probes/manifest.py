"""probe.json: what a probe run set out to do, and which of its sends are done."""

import secrets
from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field

from capkit.apis import LIVE_APIS
from capkit.apis.requests import model_of
from capkit.config import Config
from capkit.errors import CapkitError, suggest
from capkit.files import FORMAT, OWNER_ONLY, now_text, read_record, write_json
from capkit.probes.capabilities import CAPABILITIES
from capkit.probes.live_probes import LIVE_PROBES
from capkit.probes.records import Extras, Probe
from capkit.probes.wire_probes import WIRE_PROBES
from capkit.runs import RouteInfo
from capkit.runs.folder import fingerprint
from capkit.sample import Sample

MANIFEST = "probe.json"
SAMPLE = "sample"  # the stage that holds the user's own rows


class Manifest(Struct, frozen=True, kw_only=True):
    """A probe run. Each stage is an ordinary run folder."""

    format: int = FORMAT
    created: str = field(default_factory=now_text)
    method: Literal["live", "wire"]
    fingerprint: str  # of everything that decides what is sent where
    models: list[str]
    capabilities: list[str]
    sample_name: str = ""
    sample_sha256: str = ""
    nonce: str = field(default_factory=lambda: secrets.token_hex(8))
    routes: dict[str, RouteInfo] = {}
    extras: dict[str, Extras] = {}  # by route
    stages: list[str] = []
    complete: bool = False

    @property
    def probes(self) -> list[Probe]:
        """The chosen probes of this method."""
        every = WIRE_PROBES if self.method == "wire" else LIVE_PROBES
        return [probe for probe in every if probe.capability in self.capabilities]

    def evidence(self, folder: Path) -> Path:
        """Where the stages are."""
        return folder / self.method

    def save(self, folder: Path) -> None:
        """Write it atomically."""
        write_json(folder / MANIFEST, msgspec.to_builtins(self), OWNER_ONLY)


def plan_probes(config: Config, sample: Sample | None) -> Manifest:
    """Check the config, and settle the method, the models and the capabilities."""
    settings = config.probe
    for name in settings.capabilities:
        if name not in CAPABILITIES:
            raise CapkitError(
                f"{config.path} (probe.capabilities): unknown name `{name}`. {suggest(name, CAPABILITIES)}"
            )
    wire = bool(settings.upstream_port) or not (config.routes or settings.live)
    if not wire and len(config.routes) == 1:
        raise CapkitError(
            f"{config.path}: live probes compare routes, and there is only one. Add the direct route before it, "
            "or set `upstream_port` under [probe] for the wire test."
        )
    models = list(dict.fromkeys(settings.models)) or [_usual_model(config, sample, wire)]
    for name, route in config.routes.items():
        if route.model and len(models) > 1:
            raise CapkitError(
                f"[routes.{name}] sets one `model`, but [probe] names {len(models)}. Map them in `models`."
            )
    routes = {name: route.identity() for name, route in config.routes.items()}
    return Manifest(
        method="wire" if wire else "live",
        fingerprint=fingerprint([routes or config.sandbox, settings]),
        models=models,
        capabilities=[name for name in CAPABILITIES if name in (settings.capabilities or CAPABILITIES)],
        sample_name=sample.name if sample else "",
        sample_sha256=sample.sha256 if sample else "",
    )


def _usual_model(config: Config, sample: Sample | None, wire: bool) -> str:
    """The sample's commonest model, one that the routes name, or else a usual one for the baseline's API."""
    routes = list(config.routes.values())
    counts = Counter(model_of(row.request) for row in (sample.rows if sample else ()))
    named = [model for model, _ in counts.most_common()]
    named += [*(route.model for route in routes[:1]), *(model for route in routes for model in route.models)]
    # On the wire any model is free, and a Messages model has the most to lose.
    return next(filter(None, named), LIVE_APIS[routes[0].api if routes and not wire else "messages"].usual_model)


def load_manifest(folder: Path) -> Manifest | None:
    """The manifest of a folder that holds a probe run."""
    path = folder / MANIFEST
    return read_record(path, Manifest) if path.exists() else None
