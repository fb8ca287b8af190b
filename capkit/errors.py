"""The one error that is meant for users to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class CapkitError(Exception):
    """Bad input or a stopped run. The message names the place and the remedy, and is safe to share."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would only bury the remedy."""
        return [f"{type(self).__name__}: {self}"]


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for a misspelt name: the closest known one, or else all of them."""
    names = sorted(known)
    close = get_close_matches(name.lower(), names, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Use one of: {', '.join(names)}."
