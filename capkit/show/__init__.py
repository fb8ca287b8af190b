"""What notebooks display. Every function here escapes its input, so a gateway's text stays text."""

from capkit.show.page import begin, findings_table, say, start, table
from capkit.text import percent, usd

__all__ = ["begin", "findings_table", "percent", "say", "start", "table", "usd"]
