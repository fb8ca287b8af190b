"""Start a probe run, resume one, or only analyse it again."""

import secrets
import shutil
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from capkit.config import Config
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.notebook import hides_errors
from capkit.probes.analysis import Probed, analyse
from capkit.probes.manifest import Manifest, load_manifest, plan_probes
from capkit.probes.records import Extras
from capkit.probes.stages import send_live
from capkit.probes.wire import send_wire
from capkit.runs import RouteInfo, Run, private_folder
from capkit.runs.folder import holds_run, locked, mark_finished, refuse_changed, run_folder
from capkit.sample import Sample, read_sample


@hides_errors
def run_probes(config: Config, sample: StrPath | None = None, run_dir: StrPath | None = None) -> Probed:
    """Measure the matrix: by the wire test if `[probe] upstream_port` is set or there are no routes, else live.

    A `sample` names the model to probe, and the wire test also follows its rows. A finished run sends nothing.
    """
    rows = read_sample(str(sample), config.baseline_api) if sample else None
    planned = plan_probes(config, rows)
    if holds_run(run_dir):
        raise CapkitError(f"{run_dir} holds another notebook's run. Name a new run_dir.")
    folder = run_folder(run_dir, "probe", (planned.fingerprint, planned.sample_sha256))
    with locked(folder):
        stored = load_manifest(folder)
        if stored:
            _refuse_changes(folder, stored, planned, config)
        if stored and stored.complete:
            return analyse(folder, stored, config)
        manifest = stored or planned
        if stored and stored.method == "wire":
            # It is free, and neither the upstream's cache nor its stamps outlive the process: start again.
            shutil.rmtree(stored.evidence(folder), ignore_errors=True)
            manifest = replace(stored, nonce=secrets.token_hex(8))
        manifest.save(folder)
        used, runs = _send(manifest, manifest.evidence(folder), config, rows)
        routes = {name: RouteInfo(r.api, r.host, r.public_url, r.simulated) for name, r in used.routes.items()}
        complete = not any(run.stopped for run in runs.values())
        extras = {name: Extras.of(route) for name, route in used.routes.items()}
        manifest = replace(manifest, routes=routes, extras=extras, stages=list(runs), complete=complete)
        manifest.save(folder)
        if complete:
            mark_finished(folder)
        return analyse(folder, manifest, config, runs)


def _send(manifest: Manifest, folder: Path, config: Config, sample: Sample | None) -> tuple[Config, dict[str, Run]]:
    if manifest.method == "wire":
        return send_wire(manifest, folder, config, sample)
    with ExitStack() as stack:
        if not config.routes:
            from capkit.sandbox import stand_in  # starts servers, which real routes do without

            config = replace(config, routes=stack.enter_context(stand_in(config.sandbox)))
        return config, send_live(manifest, private_folder(folder), config)


def _refuse_changes(folder: Path, stored: Manifest, planned: Manifest, config: Config) -> None:
    """A finished run can be analysed again with neither its config nor its sample."""
    changed = []
    if stored.fingerprint != planned.fingerprint and not (stored.complete and config == Config()):
        changed.append("the routes or [probe]")
    if stored.sample_sha256 != planned.sample_sha256 and not (stored.complete and not planned.sample_sha256):
        changed.append("the sample")
    refuse_changed(folder, " and ".join(changed))
