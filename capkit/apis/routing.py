"""What a gateway's response headers disclose about how it served a call."""

from collections.abc import Mapping
from typing import NamedTuple


class Routing(NamedTuple):
    """Nothing disclosed reads as no model, no retries and no fallback."""

    model: str | None  # where the body names only the alias that was asked for
    retries: int
    fallback: bool


def read_routing(headers: Mapping[str, str]) -> Routing:
    """Read headers whose names are in lower case."""

    def value(*endings: str) -> str:
        return next((text for name, text in headers.items() if name.endswith(endings)), "")

    def count(*endings: str) -> int:
        text = value(*endings)
        return int(text) if text.isdecimal() and len(text) < 6 else 0

    model = value("-model-name").rpartition("/")[2] or None
    return Routing(model, count("-attempted-retries", "-retry-attempt-count"), count("-attempted-fallbacks") > 0)
