"""`capkit report`"""

import click

from capkit.report import write_report


@click.command("report")
@click.argument("notebook")
@click.option("-o", "--output", metavar="FILE", help="Where to write it; by default beside the notebook.")
def command(notebook: str, output: str | None) -> None:
    """Turn an executed NOTEBOOK into one shareable HTML file."""
    click.echo(write_report(notebook, output))
