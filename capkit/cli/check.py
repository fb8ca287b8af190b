"""`capkit check`"""

from pathlib import Path
from typing import Any

import click

from capkit.cli._gate import PATH, crashes_as_errors, print_json, source_of, source_options
from capkit.contracts.gate import FIRST_BASELINE, MODES, check
from capkit.errors import CapkitError


@click.command("check")
@click.argument("contract", type=PATH)
@click.argument("candidate", type=PATH)
@click.option("--baseline", type=PATH, help="The file that `capkit bless` wrote.")
@click.option("--mode", type=click.Choice(MODES, case_sensitive=False), default="enforce", show_default=True)
@click.option("--out", type=PATH, help="The folder for the evidence. Default: a new one under runs/.")
@source_options
def command(contract: Path, candidate: Path, baseline: Path | None, mode: str, out: Path | None, **run: Any) -> None:
    """Check CANDIDATE (a run record, a run folder or a log of calls) against CONTRACT, and print the report.

    The exit code is 1 for a fail under `enforce`, 2 if the check could not run, and otherwise 0.
    """
    with crashes_as_errors():
        result = check(contract, source_of(candidate, **run), baseline, mode, out)
        print_json(result.report)
        click.echo(f"{result.report.verdict}: {result.report.next_action} Evidence: {result.folder}", err=True)
    if result.baseline is None and mode == "enforce":
        raise CapkitError(f"{baseline or '--baseline'}: {FIRST_BASELINE}")
    if result.report.blocked:
        raise SystemExit(1)
