"""`capkit register`"""

from pathlib import Path

import click

from capkit.config import DEFAULT_NAME, load_config
from capkit.errors import CapkitError
from capkit.evals.rule import register, register_path, stamp


@click.command("register")
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path), default=DEFAULT_NAME)
def command(config: Path) -> None:
    """Hash and date the [rule] in CONFIG, before you run an eval with another tool."""
    entry = stamp(load_config(config))
    if entry is None:
        raise CapkitError(f"{config} has no [rule]. Add one, with at least `margin_points = 5`.")
    path = register_path(config)
    entry = register(entry, path)
    click.echo(f"Rule {entry.sha256[:12]} stands since {entry.registered_at}. Commit {path}, so others can check that.")
