"""Compare raw payloads leaf by leaf, and count what happened at each path."""

from capkit.diff.report import diff_paths, diff_run, drill_down

__all__ = ["diff_paths", "diff_run", "drill_down"]
