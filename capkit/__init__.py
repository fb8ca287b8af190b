"""Measure what an LLM gateway silently loses, and what that costs a month."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that the CI gate never waits for pandas.
_HOMES = {
    "CapkitError": "errors",
    "assemble_stream": "apis.streams",
    "cache_writes": "cache.arrivals",
    "diff_paths": "diff",
    "evaluate": "evals.evaluation",
    "gap_interval": "intervals",
    "investigate": "investigation",
    "load_config": "config",
    "load_run": "runs",
    "rate_interval": "intervals",
    "read_sample": "sample",
    "read_usage": "apis.usage",
    "run_probes": "probes",
    "send": "replay",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'capkit' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"capkit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
