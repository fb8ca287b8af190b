"""Put values into words. Light enough for the CI gate to import."""

import re


def usd(amount: float | None) -> str:
    """Money, to the precision that its size calls for."""
    if amount is None or amount != amount:
        return "unknown"
    size = abs(amount)
    number = f"{size:,.{0 if size >= 100 or size < 0.00005 else 2 if size >= 0.5 else 4}f}"
    return f"USD {'-' if amount < 0 and number != '0' else ''}{number}"


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 call", "1,200 calls"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def markdown_text(value: object) -> str:
    """Text that stays text in Markdown: no markup, link, mention, maths or table break."""
    return re.sub(
        r"[^\w\s,;%'\"/?=+-]|\b_|_\b",
        lambda mark: f"\\{mark[0]}" if mark[0].isascii() else mark[0],
        " ".join(str(value).split()),
    ).replace("@", "@\u200b")
