"""The only sender. Replays, eval runs and probes are all rows that pass through `send`."""

from capkit.replay.start import replay, send

__all__ = ["replay", "send"]
