"""A line of the report, and summaries of values that show nobody's text."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec

from capkit.apis.correspondences import ENUMERATIONS
from capkit.diff.hits import Hit
from capkit.diff.matching import Step
from capkit.diff.shapes import Node


class Line(msgspec.Struct, frozen=True):
    """One line of the report before lines that say the same are added up."""

    change: str
    leaf: Node  # where it happened most often
    to: Node | None
    verdict: str
    note: str
    sure: bool  # chance cannot explain it
    hits: list[Hit]
    of_baseline: bool  # the path is the baseline's and has a value there
    values: str = ""


def line_of(hits: list[Hit], verdict: str, note: str = "", sure: bool = False, values: str = "") -> Line:
    """Make the line for some hits."""
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    steps: dict[tuple[str, str], Step] = {}
    for hit in hits:
        step = hit.step
        paths = step.leaf.path, step.to.path if step.to else ""
        sizes[paths] += len(hit.group.pairs if hit.offsets is None else hit.offsets)
        steps.setdefault(paths, step)
    step = steps[max(sizes, key=sizes.__getitem__)]
    to = step.to if step.event == "moved" else None
    return Line(step.change, step.leaf, to, verdict, note, sure, hits, step.event not in ("added", "empty"), values)


def size_text(typical: float, numbers: Sequence[float]) -> str:
    """Write a number exactly if it is small and always the same, otherwise to two figures, as in ~3.5k."""
    if abs(typical) < 1000 and numbers.count(typical) == len(numbers):
        return f"{typical:.6g}"
    rounded = float(f"{typical:.2g}") if abs(typical) < 1e300 else float("inf")
    scale, unit = next(((s, u) for s, u in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if abs(rounded) >= s), (1, ""))
    return f"~{rounded / scale:g}{unit}"


def mapping_text(before: str, after: str) -> str:
    """Write a mapping, showing only values from the allow-list."""
    shown = [
        value if value in ("True", "False") else repr(value) if value.lower() in ENUMERATIONS else "(text)"
        for value in (before, after)
    ]
    return " -> ".join(shown) if shown != ["(text)", "(text)"] else ""
