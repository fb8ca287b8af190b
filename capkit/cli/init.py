"""Copy the notebooks and examples into a user's folder, and upgrade the copies. Each function yields what it did."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from capkit.errors import CapkitError
from capkit.files import replacing
from capkit.notebook import STARTER

NOTEBOOKS = ("replay", "eval", "cache", "probe", "contract")
_SHIPPED = [STARTER / "notebooks" / f"{name}.ipynb" for name in NOTEBOOKS]


def copy_starter(folder: Path) -> Iterator[str]:
    """Add the notebooks and examples that the folder lacks."""
    examples = sorted(
        path for path in (STARTER / "data").iterdir() if path.is_file() and not path.name.startswith("demo_")
    )
    for source in [*_SHIPPED, *examples]:
        yield _add(source, folder / source.name)
    yield "\nNext, in that folder:\n  papermill replay.ipynb out.ipynb -p sample s.jsonl\n  capkit report out.ipynb"


def upgrade_notebooks(folder: Path) -> Iterator[str]:
    """Replace the notebooks with this release's, after moving each that differs to a name that is free."""
    if not any((folder / source.name).exists() for source in _SHIPPED):
        raise CapkitError(f"{folder} holds none of capkit's notebooks. Name their folder, or leave out --upgrade.")
    any_moved = False
    for source in _SHIPPED:
        target = folder / source.name
        try:
            if target.exists() and target.read_bytes() != source.read_bytes():
                suffixes = (".old.ipynb" if number == 1 else f".old-{number}.ipynb" for number in count(1))
                copy = next(path for path in map(target.with_suffix, suffixes) if not path.exists())
                yield f"moved  {target} to {target.rename(copy)}"
                any_moved = True
        except OSError as error:
            raise CapkitError(f"{target}: cannot be replaced ({error.strerror}). Move it out of the way.") from None
        yield _add(source, target)
    if any_moved:
        yield "\nCopy your own parameters and cells from the moved notebooks. In JupyterLab, reload any that is open."


def _add(source: Path, target: Path) -> str:
    if target.exists():
        return f"kept   {target}"
    with replacing(target) as file:
        file.write(source.read_bytes())
    return f"wrote  {target}"
