"""Where the shipped notebooks and example inputs are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel carries them inside the package; a checkout keeps them beside it.
STARTER = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent


def example(name: str) -> Path:
    """The path of a shipped example input."""
    return STARTER / "data" / name
