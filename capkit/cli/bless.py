"""`capkit bless`"""

from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict, replace

from capkit.cli._gate import PATH, crashes_as_errors, print_json, source_of, source_options
from capkit.contracts.baseline import REQUIRED, Change, bless, read_change
from capkit.contracts.report import details


@click.command("bless")
@click.argument("contract", type=PATH)
@click.argument("candidate", type=PATH)
@click.option("--baseline", type=PATH, required=True, help="The baseline to replace, or to make.")
@click.option("--reason", help="Why the baseline changes. Required.")
@click.option("--expected-effect", help="What should happen to the cache. Required.")
@click.option("--approved-by", "--approver", help="Who answers for it. Required.")
@click.option("--rollback-signal", help="What would show that it was a mistake. Required.")
@click.option("--change", type=PATH, help="A baseline change record, in place of those four.")
@source_options
def command(contract: Path, candidate: Path, baseline: Path, change: Path | None, **options: Any) -> None:
    """Make CANDIDATE the baseline of CONTRACT, keep the one before it, and print the change record."""
    given = {name: text for name in REQUIRED if (text := options.pop(name))}
    with crashes_as_errors():
        wanted = replace(read_change(change) if change else Change(), **given)
        made, issues = bless(contract, source_of(candidate, **options), baseline, wanted)
    print_json({name: value for name, value in asdict(made).items() if name != "replaced"})
    for issue in issues:
        click.echo(f"Blessed, but still outside the contract: {details(issue)}", err=True)
