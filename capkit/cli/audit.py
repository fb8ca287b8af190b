"""`capkit audit`: the answer of cache.ipynb in the terminal."""

import gc
import os
from pathlib import Path

import click

from capkit.text import printable


@click.command()
@click.argument("logs", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="For [prices] and [traffic]. Default: capkit.toml, if there is one.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary.json that cache.ipynb would write.")
def audit(logs: tuple[Path, ...], config: Path | None, as_json: bool) -> None:
    """Say what the calls in production LOGS cost, what to change about their caching, and what that saves.

    Nothing is sent, and no file is written. The exit code is 0 whatever is found.
    """
    # Nothing here multiplies matrices, and idle threads or collections of modules would take a fifth of the time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    import orjson

    from capkit.config import load_config
    from capkit.cost.answer import answer_of
    from capkit.cost.audit import audit_logs

    gc.freeze()
    gc.enable()
    audited = audit_logs(logs, load_config(config))
    if as_json:
        click.echo(orjson.dumps(audited.summary, option=orjson.OPT_INDENT_2).decode())
        for line in audited.unread:
            click.echo(line, err=True)
    else:
        click.echo("\n".join(map(printable, answer_of(audited).lines())))
