"""Get scores, by running tasks or by reading results, together with the rule that stood when they began."""

from pathlib import Path
from typing import Any

import msgspec
import pandas as pd
from msgspec import Struct

from capkit.checks import response_cache_findings
from capkit.config import Config
from capkit.errors import CapkitError
from capkit.evals.results import Files, Source, read_results
from capkit.evals.rule import Registration, in_force_at, parse_registrations, stamp
from capkit.evals.tasks import grade_run, read_tasks
from capkit.files import StrPath, parse_time
from capkit.findings import Finding
from capkit.runs import Run
from capkit.runs.folder import PLAN, default_folder, holds_run, private_folder

MAX_RUNS = 100


class Scores(Struct, frozen=True):
    """Trials, and where they came from."""

    trials: pd.DataFrame
    folder: Path
    began_s: float  # when the first call was made, as far as is known
    dated: bool  # False: `began_s` is only when a file was last saved
    in_force: Registration | None
    run: Run | None = None
    sources: list[Source] = []
    findings: list[Finding] = []

    @property
    def simulated(self) -> bool:
        """Whether the sandbox gave the answers."""
        return self.run is not None and self.run.simulated


def run_tasks(path: Path, runs: Any, config: Config, registered: list[Registration], run_dir: StrPath | None) -> Scores:
    """Send each task `runs` times down each route, untagged. The rule goes into the plan before the first call."""
    from capkit.replay import send  # reading results needs no HTTP client

    if not str(runs).isdecimal() or not 1 <= int(runs) <= MAX_RUNS:
        raise CapkitError(f"`runs` must be a whole number from 1 to {MAX_RUNS}.")
    tasks = read_tasks(path, config)
    rule = stamp(config)
    notes = {"rules": msgspec.to_builtins([rule] if rule else []), "answer_key": tasks.answer_key}
    run = send(tasks.sample, config, run_dir, kind="eval", runs=int(runs), repeat=False, tag=False, notes=notes)
    assert run.path is not None
    findings = response_cache_findings(run)
    trials = grade_run(run, tasks, {finding.route for finding in findings if finding.severity == "loss"})
    if run.plan.recorded:  # the answers are older than the plan
        began_s = path.stat().st_mtime
        in_force = in_force_at(registered, began_s)
    else:
        began_s = parse_time(run.plan.created)
        in_force = next(iter(parse_registrations(run.plan.notes.get("rules", []), run.path / PLAN)), None)
    if run.plan.notes.get("answer_key") != tasks.answer_key:
        message = "Graders or expected answers were changed after the first call, when answers could be seen."
        remedy = "Say so when you share the result, or run the eval afresh."
        findings.append(Finding("eval_regraded", run.baseline, "review", message, remedy=remedy))
    return Scores(trials, run.path, began_s, not run.plan.recorded, in_force, run, [], findings)


def read_scores(files: Files, config: Config, registered: list[Registration], run_dir: StrPath | None) -> Scores:
    """Read results that were made elsewhere. Only a rule that was registered can have come before them."""
    if holds_run(run_dir):
        raise CapkitError(f"{run_dir} holds a run of its own, whose summary would be replaced. Name a new run_dir.")
    trials, sources = read_results(files, config.eval)
    first = min(sources, key=lambda source: source.made_s)
    folder = private_folder(run_dir) if run_dir else default_folder("eval", [source.sha256 for source in sources])
    dated = all(source.dated for source in sources)
    return Scores(trials, folder, first.made_s, dated, in_force_at(registered, first.made_s), sources=sources)
