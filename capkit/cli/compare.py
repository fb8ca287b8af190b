"""`capkit compare`"""

from collections import Counter

import click

from capkit.probes.compare import KINDS, compare_runs


@click.command("compare")
@click.argument("before")
@click.argument("after")
def command(before: str, after: str) -> None:
    """Show what changed between two probe runs (folders or summary.json files). Exits with 1 if any cell regressed."""
    changes = compare_runs(before, after)
    for kind, old, new in changes:
        if cell := new or old:
            levels = " -> ".join(one.level for one in (old, new) if one)
            where = f"{cell.route} {cell.model} {cell.capability}{' (streamed)' if cell.stream else ''}"
            line = f"{kind:<12}{where}: {levels}. {cell.evidence}"
            click.echo("".join(filter(str.isprintable, line)))
    counts = Counter(change.kind for change in changes)
    click.echo(", ".join(f"{counts[kind]} {kind}" for kind in KINDS if counts[kind]) or "No cell changed.")
    if counts["regressed"]:
        raise SystemExit(1)
