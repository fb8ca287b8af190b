"""A measured compatibility matrix. A probe is a few rows for the one sender, and a small judge."""

from typing import Any

__all__ = ["run_probes"]


def __getattr__(name: str) -> Any:
    if name != "run_probes":
        raise AttributeError(f"module 'capkit.probes' has no attribute {name!r}")
    from capkit.probes.analysis import run_probes  # loads pandas and aiohttp, which `capkit compare` does without

    return run_probes
