"""The run folder: a plan written before the first call, and append-only raw evidence."""

from capkit.calls import Call
from capkit.runs.folder import default_folder, private_folder
from capkit.runs.load import Run, load_plan, load_run, recorded_run
from capkit.runs.records import Plan, RouteInfo

__all__ = [
    "Call",
    "Plan",
    "RouteInfo",
    "Run",
    "default_folder",
    "load_plan",
    "load_run",
    "private_folder",
    "recorded_run",
]
