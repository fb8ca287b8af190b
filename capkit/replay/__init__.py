"""The only sender. Replays, eval runs and probes are all rows that pass through `send`."""

from capkit.replay.start import route_info, send

__all__ = ["route_info", "send"]
