"""Measure what an LLM gateway silently loses, and what that costs a month."""

from importlib import import_module
from typing import Any

# Loaded on first use, so that the CI gate never waits for pandas.
_NAMES = {
    "apis.streams": "assemble_stream",
    "apis.usage": "read_usage",
    "cache.arrivals": "cache_writes",
    "config": "load_config",
    "contracts.draft": "propose_minimum",
    "contracts.frames": "check_contract",
    "cost.audit": "audit read_log",
    "cost.model": "lifetime_costs monthly_costs ttl_windows",
    "diff": "diff_paths diff_run",
    "errors": "CapkitError",
    "evals.compare": "pair_tasks",
    "evals.evaluation": "conclude_eval evaluate score_routes",
    "frames": "calls_frame pairs_frame",
    "intervals": "gap_interval gap_intervals rate_interval rate_intervals single_run_band",
    "investigation": "behaviours conclude fit_routes investigate replay_sample",
    "notebook": "hidden_error",
    "probes.analysis": "conclude_probes probe_matrix run_probes",
    "probes.differences": "follow_sample probe_diffs",
    "probes.sending": "send_probes",
    "replay": "send",
    "runs": "load_run",
    "sample": "read_sample",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'capkit' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"capkit.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
