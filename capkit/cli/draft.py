"""`capkit draft`"""

from pathlib import Path
from typing import Any

import click
import msgspec

from capkit.cli._gate import PATH, crashes_as_errors, print_json, source_of, source_options
from capkit.contracts.draft import draft_contract
from capkit.errors import CapkitError
from capkit.files import FORMAT, write_json


@click.command("draft")
@click.argument("runs", type=PATH, nargs=-1, required=True)
@click.option("-o", "--out", type=PATH, help="The contract to write. Default: print it.")
@click.option("--workflow", help="Its name. If the runs hold a workload of that name, only those calls count.")
@click.option("--owner", help="The team that reviews its changes.")
@source_options
def command(runs: tuple[Path, ...], out: Path | None, workflow: str | None, owner: str | None, **run: Any) -> None:
    """Propose a cache contract from good RUNS: logs of calls, run folders or run records."""
    if out and out.exists():
        raise CapkitError(f"{out} exists, and a draft never replaces a contract. Name a new file.")
    with crashes_as_errors():
        contract, notes = draft_contract([source_of(path, **run) for path in runs], workflow, owner)
    stored = msgspec.to_builtins(contract) | {"format": FORMAT}
    if out:
        write_json(out, stored)
        notes.append(
            f"Wrote {out}, with a minimum of {contract.minimum_cached_input_ratio}. {contract.threshold_reason}"
        )
    else:
        print_json(stored)
    for note in notes:
        click.echo(note, err=True)
