"""What notebooks display. Every function here escapes its input, so a gateway's text stays text."""

from capkit.notebook import refuse_earlier_notebook
from capkit.show.page import findings_table, say, start, table
from capkit.text import percent, usd

__all__ = ["findings_table", "percent", "say", "start", "table", "usd"]

refuse_earlier_notebook()
