"""The one kind of finding that every check reports."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Severity = Literal["loss", "review", "info"]
SEVERITIES: tuple[Severity, ...] = ("loss", "review", "info")
MAX_EXAMPLES = 3


class Finding(Struct, frozen=True):
    """Something that a route does differently. Every field is safe to share."""

    code: str
    route: str
    severity: Severity
    message: str
    count: int | None = None
    of: int | None = None  # the calls or pairs in which it could have happened
    path: str | None = None
    monthly_usd: float | None = None
    remedy: str | None = None
    examples: tuple[str, ...] = ()  # row ids
    workloads: tuple[str, ...] = ()
    stream: bool | None = None  # None: streamed and unstreamed calls alike


def rank(findings: Iterable[Finding]) -> list[Finding]:
    """Losses first, then the dearest, then named faults before bare paths, then the most frequent."""
    return sorted(
        findings,
        key=lambda f: (
            SEVERITIES.index(f.severity),
            -(f.monthly_usd or 0),
            f.code in ("field_lost", "type_changed"),
            -(f.count or 0),
        ),
    )
