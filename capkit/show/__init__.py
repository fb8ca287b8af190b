"""What notebooks display. Every function here escapes its input, so a gateway's text stays text."""

from capkit.show.page import answer, begin, findings_table, html, provenance, run_facts, say, table
from capkit.text import usd

__all__ = ["answer", "begin", "findings_table", "html", "provenance", "run_facts", "say", "table", "usd"]
