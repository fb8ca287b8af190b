"""What `capkit check`, `bless` and `draft` share."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import msgspec

from capkit.contracts import Pricing, Source
from capkit.errors import CapkitError

PATH = click.Path(path_type=Path)


def source_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The options that describe a run; `source_of` takes them."""
    options = [
        click.option("--route", help="Of a run folder. Default: the second of two for a check, otherwise the first."),
        click.option("--run-id", help="A name for this run, such as the CI job's number."),
        click.option("--pricing-source", help="Your own price list, if you do not use capkit's."),
        click.option("--pricing-version", help="That list's version, as read for this run."),
        click.option("--pricing-checked-at", help="When it was read."),
        click.option("--group", "effective_group", help="The account group that this run was billed to."),
        click.option("--config", type=PATH, help="For [prices] and [traffic]. Default: capkit.toml, if there is one."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def source_of(path: Path, route: str | None, run_id: str | None, config: Path | None, **pricing: str | None) -> Source:
    """A run as the command line describes it."""
    return Source(path, route, run_id, Pricing(**pricing), config)


def print_json(value: Any) -> None:
    """Print a record as UTF-8, whatever the console's encoding."""
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


@contextmanager
def crashes_as_errors() -> Iterator[None]:
    """Python ends a crash with exit code 1, which here means a failed gate. The message might quote a prompt."""
    try:
        yield
    except CapkitError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise CapkitError(f"Stopped without a result by {type(error).__name__} in {place}.") from None
