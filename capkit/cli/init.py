"""`capkit init`"""

from itertools import count
from pathlib import Path

import click

from capkit.errors import CapkitError
from capkit.notebook import STARTER

NOTEBOOKS = ("replay", "eval", "cache", "probe", "contract")


@click.command("init")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option(
    "--upgrade", is_flag=True, help="Replace the notebooks with this release's, keeping a copy of each that differs."
)
def command(folder: Path, upgrade: bool) -> None:
    """Put the notebooks and example inputs into FOLDER. Nothing is lost."""
    sources = [STARTER / "notebooks" / f"{name}.ipynb" for name in NOTEBOOKS]
    sources += [] if upgrade else sorted(path for path in (STARTER / "data").iterdir() if path.is_file())
    for source in sources:
        target = folder / source.name
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if upgrade and target.exists() and target.read_bytes() != source.read_bytes():
                names = (target.with_suffix(f".old{f'-{number}' * (number > 1)}.ipynb") for number in count(1))
                copy = target.rename(next(name for name in names if not name.exists()))
                click.echo(f"moved  {target} to {copy}")
            with open(target, "xb") as file:
                file.write(source.read_bytes())
        except FileExistsError:
            click.echo(f"kept   {target}")
        except OSError as error:
            raise CapkitError(f"{target}: cannot be written ({error.strerror}). Name another folder.") from None
        else:
            click.echo(f"wrote  {target}")
    click.echo(
        "\nNext, in that folder:\n  papermill replay.ipynb out.ipynb -p sample s.jsonl\n  capkit report out.ipynb"
    )
