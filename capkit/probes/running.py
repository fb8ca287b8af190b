"""Start a probe run, resume one, or only analyse it again."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace

from capkit.config import Config
from capkit.errors import CapkitError
from capkit.files import StrPath
from capkit.probes.analysis import Probed, analyse
from capkit.probes.manifest import Manifest, load_manifest, plan_probes
from capkit.probes.records import Extras
from capkit.probes.stages import send_live
from capkit.probes.wire import send_wire
from capkit.runs import RouteInfo, Run, default_folder, private_folder
from capkit.runs.folder import PLAN
from capkit.sample import Sample, read_sample


def run_probes(config: Config, sample: StrPath | None = None, run_dir: StrPath | None = None) -> Probed:
    """Measure the matrix: by the wire test if `[probe] upstream_port` is set or there are no routes, else live.

    A `sample` names the model to probe, and the wire test also follows its rows. A finished run sends nothing.
    """
    rows = read_sample(str(sample), next((route.api for route in config.routes.values()), None)) if sample else None
    planned = plan_probes(config, rows)
    if run_dir and Path(str(run_dir), PLAN).exists():
        raise CapkitError(f"{run_dir} holds another notebook's run. Name a new run_dir.")
    folder = (
        private_folder(run_dir) if run_dir else default_folder("probe", (planned.fingerprint, planned.sample_sha256))
    )
    with _locked(folder):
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
        return analyse(folder, manifest, config, runs)


def _send(manifest: Manifest, folder: Path, config: Config, sample: Sample | None) -> tuple[Config, dict[str, Run]]:
    if manifest.method == "wire":
        return send_wire(manifest, folder, config, sample)
    with ExitStack() as stack:
        if not config.routes:
            from capkit.sandbox import stand_in  # starts servers, which real routes do without

            config = replace(config, routes=stack.enter_context(stand_in(config.sandbox)))
        return config, send_live(manifest, private_folder(folder), config)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        with FileLock(folder / ".lock", timeout=0, mode=0o600):
            yield
    except Timeout:
        raise CapkitError(f"{folder} is in use by another process. Wait for it, or name another run_dir.") from None


def _refuse_changes(folder: Path, stored: Manifest, planned: Manifest, config: Config) -> None:
    """A finished run can be analysed again with neither its config nor its sample."""
    changed = []
    if stored.fingerprint != planned.fingerprint and not (stored.complete and config == Config()):
        changed.append("the routes or [probe]")
    if stored.sample_sha256 != planned.sample_sha256 and not (stored.complete and not planned.sample_sha256):
        changed.append("the sample")
    if changed:
        raise CapkitError(
            f"{folder} holds another run: {' and '.join(changed)} changed since it began, and mixing the two would "
            "spoil both. Undo the change, or name a new run_dir."
        )
