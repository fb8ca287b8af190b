"""The `capkit` command. Each subcommand imports what it needs when it runs, so that all of them start quickly."""

import io
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import asdict, replace

from capkit.cli.audit import audit
from capkit.errors import CapkitError
from capkit.text import printable

_PATH = click.Path(path_type=Path)


class _CouldNotRun(click.ClickException):
    exit_code = 2  # 1 is kept for a check that ran and failed


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CapkitError as error:
            raise _CouldNotRun(str(error)) from None


@click.group(cls=_Commands)
@click.version_option(package_name="capkit")
def main() -> None:
    """Measure what an LLM gateway silently loses, and what that costs a month."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a letter of a path or a workload
        sys.stdout.reconfigure(errors="backslashreplace")


main.add_command(audit)


@main.command("init")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option(
    "--upgrade", is_flag=True, help="Replace the notebooks with this release's, keeping a copy of each that differs."
)
def init_folder(folder: Path, upgrade: bool) -> None:
    """Put the notebooks and example inputs into FOLDER. Nothing is lost."""
    from capkit.cli.init import copy_starter, upgrade_notebooks

    for line in upgrade_notebooks(folder) if upgrade else copy_starter(folder):
        click.echo(line)


@main.command()
@click.argument("logs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The sample.")
@click.option("-n", "--size", type=click.IntRange(min=1), default=500, show_default=True, help="The most rows to keep.")
@click.option("--seed", default=0, show_default=True, help="The same logs and seed give the same sample.")
@click.option("--workload-field", metavar="PATH", help="The field that names the workload, such as metadata.app.")
@click.option("--workload", "workloads", metavar="NAME", multiple=True, help="Keep only this one. May be repeated.")
@click.option(
    "--model", "models", metavar="PATTERN", multiple=True, help="Keep only these: 'claude-*'. May be repeated."
)
@click.option("--redact", "patterns", metavar="REGEX", multiple=True, help="Replace this too. May be repeated.")
@click.option("--no-redact", is_flag=True, help="Keep personal data and credentials that are inside prompts.")
def sample(
    logs: tuple[Path, ...],
    output: Path,
    size: int,
    seed: int,
    workload_field: str | None,
    workloads: tuple[str, ...],
    models: tuple[str, ...],
    patterns: tuple[str, ...],
    no_redact: bool,
) -> None:
    """Turn production LOGS into a redacted sample for replay.ipynb.

    A log is a file, a folder or - for standard input: your application's JSON Lines, what `capkit record` wrote,
    or an export from a gateway, a cloud, a tracing tool or a coding agent, as JSON or CSV.
    """
    from capkit.logs.coverage import describe
    from capkit.logs.sampling import sample_logs

    if patterns and no_redact:
        raise CapkitError("--redact and --no-redact contradict each other. Pass one of them.")
    try:
        compiled = [re.compile(pattern) for pattern in patterns]
    except re.error as error:
        raise CapkitError(f"--redact: not a regular expression ({error}). Put \\ before ( [ * + ? as text.") from None
    coverage = sample_logs(
        logs,
        output,
        size=size,
        seed=seed,
        redact=not no_redact,
        patterns=compiled,
        workload_field=workload_field,
        workloads=workloads,
        models=models,
    )
    click.echo("\n".join(describe(coverage, output)))
    click.echo(f'\nNext: papermill replay.ipynb out.ipynb -p sample "{output}"')


@main.command("plan")
@click.argument("sample", type=_PATH)
@click.option("--config", metavar="FILE", type=_PATH, help="By default capkit.toml, if there is one.")
def show_plan(sample: Path, config: Path | None) -> None:
    """Check the config, its keys and SAMPLE, and show what a replay would send where. Sends nothing."""
    from capkit.cli.plan import describe_plan
    from capkit.config import load_config
    from capkit.sample import read_sample

    settings = load_config(config)
    click.echo("\n".join(describe_plan(read_sample(sample, settings.baseline_api), settings)))


@main.command(context_settings={"allow_interspersed_args": False})
@click.option("--upstream", "upstreams", metavar="URL", multiple=True, required=True, help="May be repeated.")
@click.option("-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The log.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Of the first upstream. Default: a free one.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def record(upstreams: tuple[str, ...], output: Path, port: int, command: tuple[str, ...]) -> None:
    """Pass calls on to a provider or gateway, and add each to a log. No key is stored.

    With `-- COMMAND`, runs it with its SDKs pointed at the recorder, and exits as it does.
    """
    from capkit.recorder import record_calls

    raise SystemExit(record_calls(upstreams, output, port, command))


@main.command()
@click.argument("notebook")
@click.option("-o", "--output", metavar="FILE", help="Where to write it; by default beside the notebook.")
def report(notebook: str, output: str | None) -> None:
    """Turn an executed NOTEBOOK into one shareable HTML file."""
    from capkit.report import write_report

    click.echo(write_report(notebook, output))


@main.command()
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path), required=False)
def register(config: Path | None) -> None:
    """Hash and date the [rule] in CONFIG (by default capkit.toml), before you run an eval with another tool."""
    from capkit.config import DEFAULT_NAME, load_config
    from capkit.evals import rule

    config = config or Path(DEFAULT_NAME)
    entry = rule.stamp(load_config(config))
    if entry is None:
        raise CapkitError(f"{config} has no [rule]. Add one, with at least `margin_points = 5`.")
    path = rule.register_path(config)
    entry = rule.register(entry, path)
    click.echo(f"Rule {entry.sha256[:12]} stands since {entry.registered_at}. Commit {path}, so others can check that.")


@main.command()
@click.argument("before")
@click.argument("after")
def compare(before: str, after: str) -> None:
    """Show what changed between two replays or two probe runs (folders or summary.json files).

    Exits with 1 if a loss is new, or a probe's cell regressed.
    """
    from capkit.cli.compare import compare_replays, replay_folder
    from capkit.runs.folder import PROBE_MANIFEST

    if any(folders := [replay_folder(before), replay_folder(after)]):
        if any(Path(one, PROBE_MANIFEST).exists() for one in (before, after)):
            raise CapkitError(f"Of {before} and {after}, one is a replay and one is a probe run. Compare like runs.")
        lines, is_worse = compare_replays(folders[0] or Path(before), folders[1] or Path(after))
        click.echo("\n".join(map(printable, lines)))
        raise SystemExit(int(is_worse))
    from capkit.probes.matrix import KINDS, compare_runs

    changes = compare_runs(before, after)
    for kind, old, new in changes:
        if cell := new or old:
            levels = " -> ".join(one.level for one in (old, new) if one)
            where = f"{cell.route} {cell.model} {cell.capability}{' (streamed)' if cell.stream else ''}"
            line = f"{kind:<12}{where}: {levels}. {cell.evidence}"
            click.echo(printable(line))
    counts = Counter(change.kind for change in changes)
    click.echo(", ".join(f"{counts[kind]} {kind}" for kind in KINDS if counts[kind]) or "No cell changed.")
    if counts["regressed"]:
        raise SystemExit(1)


@main.command()
@click.argument("run_dir", type=_PATH)
@click.argument("code")
@click.option("-o", "--output", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder.")
@click.option("--config", metavar="FILE", type=_PATH, help="For the route's headers. By default capkit.toml, if any.")
def repro(run_dir: Path, code: str, output: Path, config: Path | None) -> None:
    """Write a curl script for each finding with this CODE in RUN_DIR, a probe run or a replay. Sends nothing.

    A script holds a synthetic request, and none of your text or keys.
    """
    from capkit.config import load_config
    from capkit.probes.repro import write_reproductions

    with _crashes_as_errors():
        for line in write_reproductions(run_dir, code, output, load_config(config)):
            click.echo(printable(line))


def _source_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options that describe a run, under the names of the fields of `Source`."""
    options = [
        click.option("--route", help="Of a run folder. Default: the second of two for a check, otherwise the first."),
        click.option("--run-id", help="A name for this run, such as the CI job's number."),
        click.option("--pricing-source", help="Your own price list, if you do not use capkit's."),
        click.option("--pricing-version", help="That list's version, as read for this run."),
        click.option("--pricing-checked-at", help="When it was read."),
        click.option("--group", "effective_group", help="The account group that this run was billed to."),
        click.option("--config", type=_PATH, help="For [prices] and [traffic]. Default: capkit.toml, if there is one."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _print_json(value: Any) -> None:
    """Print a record as UTF-8, whatever the console's encoding."""
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


@contextmanager
def _crashes_as_errors() -> Iterator[None]:
    """Python ends a crash with exit code 1, which here means a failed gate. The message might quote a prompt."""
    try:
        yield
    except CapkitError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise CapkitError(f"Stopped without a result by {type(error).__name__} in {place}.") from None


@main.command()
@click.argument("runs", type=_PATH, nargs=-1, required=True)
@click.option("-o", "--out", type=_PATH, help="The contract to write. Default: print it.")
@click.option("--workflow", help="Its name. If the runs hold a workload of that name, only those calls count.")
@click.option("--owner", help="The team that reviews its changes.")
@_source_options
def draft(runs: tuple[Path, ...], out: Path | None, workflow: str | None, owner: str | None, **run: Any) -> None:
    """Propose a cache contract from good RUNS: logs of calls, run folders or run records."""
    from capkit.contracts.draft import draft_contract
    from capkit.contracts.record import Source
    from capkit.files import FORMAT, write_json

    if out and out.exists():
        raise CapkitError(f"{out} exists, and a draft never replaces a contract. Name a new file.")
    with _crashes_as_errors():
        contract, notes = draft_contract([Source(path, **run) for path in runs], workflow, owner)
    stored = msgspec.to_builtins(contract) | {"format": FORMAT}
    if out:
        write_json(out, stored)
        notes.append(
            f"Wrote {out}, with a minimum of {contract.minimum_cached_input_ratio}. {contract.threshold_reason}"
        )
    else:
        _print_json(stored)
    for note in notes:
        click.echo(note, err=True)


@main.command()
@click.argument("contract", type=_PATH)
@click.argument("candidate", type=_PATH)
@click.option("--baseline", type=_PATH, required=True, help="The baseline to replace, or to make.")
@click.option("--reason", help="Why the baseline changes. Required.")
@click.option("--expected-effect", help="What should happen to the cache. Required.")
@click.option("--approved-by", "--approver", help="Who answers for it. Required.")
@click.option("--rollback-signal", help="What would show that it was a mistake. Required.")
@click.option("--change", type=_PATH, help="A baseline change record, in place of those four.")
@_source_options
def bless(contract: Path, candidate: Path, baseline: Path, change: Path | None, **options: Any) -> None:
    """Make CANDIDATE the baseline of CONTRACT, keep the one before it, and print the change record."""
    from capkit import contracts
    from capkit.contracts.compare import details
    from capkit.contracts.record import Change, Source, read_change

    given = {name: text for name in contracts.STATEMENTS if (text := options.pop(name))}
    with _crashes_as_errors():
        wanted = replace(read_change(change) if change else Change(), **given)
        made, issues = contracts.bless(contract, Source(candidate, **options), baseline, wanted)
    _print_json({name: value for name, value in asdict(made).items() if name != "replaced"})
    for issue in issues:
        click.echo(f"Blessed, but still outside the contract: {details(issue)}", err=True)


@main.command()
@click.argument("contract", type=_PATH)
@click.argument("candidate", type=_PATH)
@click.option("--baseline", type=_PATH, help="The file that `capkit bless` wrote.")
@click.option("--mode", default="enforce", show_default=True, help="observe, review or enforce.")
@click.option("--out", type=_PATH, help="The folder for the evidence. Default: a new one under runs/.")
@_source_options
def check(contract: Path, candidate: Path, baseline: Path | None, mode: str, out: Path | None, **run: Any) -> None:
    """Check CANDIDATE (a run record, a run folder or a log of calls) against CONTRACT, and print the report.

    The exit code is 1 for a fail under `enforce`, 2 if the check could not run, and otherwise 0.
    """
    from capkit import contracts
    from capkit.contracts.record import Source

    with _crashes_as_errors():
        result = contracts.check(contract, Source(candidate, **run), baseline, mode, out)
        _print_json(result.report)
        click.echo(f"{result.report.verdict}: {result.report.next_action} Evidence: {result.folder}", err=True)
    if result.baseline is None and result.report.mode == "enforce":
        raise CapkitError(f"{baseline or '--baseline'}: {contracts.FIRST_BASELINE}")
    if result.report.blocked:
        raise SystemExit(1)
