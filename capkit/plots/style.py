"""The look that every plot shares."""

from io import BytesIO
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#6b7280"
_LONGEST_LABEL = 40
_WIDTH_IN = 7.5
_DOTS_PER_INCH = 130


class Plot(Figure):
    """A figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png", dpi=_DOTS_PER_INCH)
        return image.getvalue()

    def __repr__(self) -> str:
        return ", ".join(filter(None, (axes.get_title(loc="left") or axes.get_xlabel() for axes in self.axes)))


def figure(height_in: float) -> tuple[Figure, Any]:
    """A figure and its axes. End a cell with the figure to show it."""
    plot = Plot(figsize=(_WIDTH_IN, height_in), layout="constrained")
    axes = plot.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.set_axisbelow(True)
    return plot, axes


def title(text: str, simulated: bool) -> str:
    """A title that owns up to the sandbox."""
    return f"{text} (simulated)" if simulated else text


def label(text: object) -> str:
    """A user's text as a label: short, never parsed as maths, and never hidden from a legend."""
    shown = " ".join(str(text).split())
    shown = shown if len(shown) <= _LONGEST_LABEL else shown[: _LONGEST_LABEL - 1] + "…"
    return (" " if shown.startswith("_") else "") + shown.replace("$", r"\$")
