"""Send the probes, a stage at a time. Each stage is one ordinary send, so it resumes and keeps to the cap."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from capkit.calls import Row
from capkit.config import Config
from capkit.notebook import tell
from capkit.probes import prompts
from capkit.probes.evidence import gather
from capkit.probes.judge_cache import EXPIRY_WAIT_S
from capkit.probes.manifest import Manifest
from capkit.probes.records import PLAIN, Probe, unverified
from capkit.probes.rows import first_rows, later_rows
from capkit.replay import send
from capkit.runs import Call, Run

Scripts = dict[str, tuple[bool, ...]]
Watch = Callable[[Call], None] | None

# Probes bear their own tags, and their failures are evidence.
send_stage = partial(send, kind="probe", repeat=False, tag=False, expect_errors=True, quiet=True)


def with_settings(config: Config, **settings: int | None) -> Config:
    """A copy with other values under [replay]."""
    return replace(config, replay=replace(config.replay, **settings))


def plain_rows(scripts: Scripts, models: list[str], config: Config, nonce: str) -> list[Row]:
    """Harmless calls that fill no cell: for each name, that script (or none, for `hello`), streamed or not."""

    def probe(name: str, streams: tuple[bool, ...]) -> Probe:
        request = prompts.ask(prompts.echo(), 32) if name.startswith("hello") else prompts.scripted(name)
        return Probe(name, lambda _: [request], lambda *_: unverified(""), streams)

    return first_rows([probe(name, streams) for name, streams in scripts.items()], models, config, nonce)


def send_probes(
    manifest: Manifest, folder: Path, config: Config, watch: Watch = None, spent_usd: float = 0.0
) -> dict[str, Run]:
    """Send every stage, or as many as the cap allows, and return them by name."""
    probes, wire = manifest.probes, manifest.method == "wire"
    runs: dict[str, Run] = {}
    following = [
        p for p in probes if (p.then or p.later) and (p.wait_s < EXPIRY_WAIT_S or config.probe.wait_for_expiry)
    ]
    for stage in ("first", "timed", "second", "last"):
        if stage == "second":
            seen = gather(runs.values(), {}, {})
            rows = later_rows(following, manifest.models, config, manifest.nonce, seen)
            waits_s = {probe.capability: probe.wait_s for probe in following}
            steps = [(trial, step.call) for (trial, _), steps in seen.items() for step in steps]
            _wait_until(max(((c.started_s or 0) + waits_s.get(t.capability, 0) for t, c in steps), default=0))
        else:
            rows = first_rows([p for p in probes if p.stage == stage], manifest.models, config, manifest.nonce)
        if rows:
            so_far_usd = spent_usd + sum(run.spent_usd for run in runs.values())
            settings = with_settings(config, retries=0) if wire and stage == "last" else config  # scripted failures
            runs[stage] = send_stage(
                rows, settings, folder / stage, watch=watch, spent_usd=so_far_usd, quiet=wire or bool(runs)
            )
            if runs[stage].stopped:
                break
    return runs


def send_live(manifest: Manifest, folder: Path, config: Config) -> dict[str, Run]:
    """Greet each route first, so that a wrong key, URL or model stops the run before the long prompts are paid for."""
    config = with_settings(config, stream=None)
    rows = plain_rows({"hello": PLAIN}, manifest.models, config, manifest.nonce)
    hello = send_stage(rows, config, folder / "hello", expect_errors=False)
    return {"hello": hello} | ({} if hello.stopped else send_probes(manifest, folder, config, None, hello.spent_usd))


def _wait_until(moment_s: float) -> None:
    wait_s = moment_s - time.time()
    if wait_s > 10:
        tell(f"Waiting {wait_s:.0f} seconds, until a five-minute entry would have expired.")
    time.sleep(max(wait_s, 0))
