"""The only sender. Whatever a notebook sends, it sends as rows through `send`."""

from capkit.replay.start import route_info, send

__all__ = ["route_info", "send"]
