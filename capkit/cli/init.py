"""`capkit init`"""

from pathlib import Path

import click

from capkit.errors import CapkitError
from capkit.examples import STARTER

NOTEBOOKS = ("replay", "eval", "cache", "probe", "contract")


@click.command("init")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
def command(folder: Path) -> None:
    """Put the notebooks and example inputs into FOLDER. Nothing is overwritten."""
    sources = [STARTER / "notebooks" / f"{name}.ipynb" for name in NOTEBOOKS]
    sources += sorted(path for path in (STARTER / "data").iterdir() if path.is_file())
    for source in sources:
        target = folder / source.name
        try:
            folder.mkdir(parents=True, exist_ok=True)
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
