"""The `[rule]` and `[eval]` sections."""

from typing import Literal, get_args

from capkit.config.section import Section

Loss = Literal["cache", "reasoning"]


class Rule(Section, frozen=True):
    """What a route must show before traffic moves to it."""

    margin_points: float = 5.0
    """How far the route's pass rate may fall below the baseline's, in points of 100."""
    max_monthly_usd: float | None = None
    """How much more than the baseline the migrated traffic may cost a month."""
    decline_on: tuple[Loss, ...] | None = None
    """Losses that keep a workload direct. Naming any demands a replay; unset means both, if there is a replay."""

    def __post_init__(self) -> None:
        if not 0 <= self.margin_points < 100:
            raise ValueError("margin_points must be from 0 to under 100: 5 lets the route be five points worse")
        if self.max_monthly_usd is not None and not abs(self.max_monthly_usd) < float("inf"):
            raise ValueError("max_monthly_usd must be a finite number; leave it out for no limit")

    def losses(self, replayed: bool) -> list[Loss]:
        """The kinds of loss that have to be ruled out."""
        return [loss for loss in get_args(Loss) if (replayed if self.decline_on is None else loss in self.decline_on)]


class Eval(Section, frozen=True):
    """How answers are graded, and which score is read from a log that holds several."""

    graders: dict[str, str] = {}
    """The user's own graders: the name that tasks use, and its `module:function`."""
    score: str | tuple[str, ...] = ()
    """The Inspect scorer or lm-evaluation-harness metric; of several, the first that a file has."""
    filter: str | tuple[str, ...] = ()
    """The lm-evaluation-harness filter; of several, the first that a file has."""
