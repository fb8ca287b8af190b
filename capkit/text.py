"""Put values into words. Light enough for the CI gate to import."""

from collections.abc import Sequence
from math import isnan
from unicodedata import normalize

_UNSEEN_SHARE = 0.001  # a range this narrow is only the rounding of token counts


def usd(amount: float | None) -> str:
    """Money, to the precision that its size calls for."""
    if amount is None or isnan(amount):
        return "unknown"
    size = abs(amount)
    number = f"{size:,.{0 if size >= 100 or size < 0.00005 else 2 if size >= 0.5 else 4}f}"
    return f"USD {'-' if amount < 0 and number != '0' else ''}{number}"


def usd_range(amount: float | None, ends: Sequence[float] | None) -> str:
    """Money with its range, where that shows; the range alone, where only that is known."""
    shown = list(dict.fromkeys(usd(end).removeprefix("USD ") for end in ends or () if not isnan(end)))
    if amount is None or isnan(amount):
        return f"USD {' to '.join(shown)}" if shown else "not measured"
    is_wide = ends is not None and len(shown) > 1 and max(ends) - min(ends) > _UNSEEN_SHARE * abs(amount)
    return f"{usd(amount)} ({' to '.join(shown)})" if is_wide else usd(amount)


def printable(line: str) -> str:
    """A line without the control characters by which a user's or a gateway's text could steer a terminal."""
    return "".join(filter(str.isprintable, line))


def is_nothing(*amounts: float) -> bool:
    """Whether each sum of money is shown as zero."""
    return all(usd(amount) == usd(0) for amount in amounts)


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 call", "1,200 calls"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float | None, decimals: int = 1) -> str:
    """A share of 1 as people read it."""
    return "unknown" if share is None or isnan(share) else f"{share:.{decimals}%}"


def duration(seconds: float) -> str:
    """A length of time as people say it."""
    amount, unit = (seconds / 3600, "hour") if seconds >= 3600 else (seconds / 60, "minute")
    return f"{round(amount, 1):g} {unit}{'' if round(amount, 1) == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """Names in a sentence: "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def folded(name: str) -> str:
    """Equal for names that differ only in case or Unicode form, as typed ones do."""
    return normalize("NFKC", name).casefold()
