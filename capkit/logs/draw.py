"""Draw a stratified sample from a stream of calls, in one pass and bounded memory.

Every run of consecutive turns gets a random priority, and the lowest priorities are kept: a few in each stratum, so
that rare shapes survive, and the rest across the whole log. Within a stratum all calls are equally likely to be kept.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from capkit.trace import Conversation

RUN_TURNS = 4


class Stratum(Struct, frozen=True, cache_hash=True, gc=False):
    """Calls of one shape."""

    workload: str
    api: str
    model: str | None
    features: frozenset[str]


def priority(conversation: Conversation, seed: int) -> float:
    """A seeded number from 0 to 1, the same for each run of a conversation's turns."""
    run = b"%d %d %d" % (seed, conversation.number, (conversation.turns - 1) // RUN_TURNS)
    return xxh3_64_intdigest(run) / 2**64


class Drawn(NamedTuple):
    """A call that is in the sample so far."""

    priority: float
    position: int
    stratum: Stratum
    item: Any


class Draw:
    """The sample so far. Ask `wants` for every call, and `add` those that it wants."""

    def __init__(self, size: int) -> None:
        self.calls: defaultdict[Stratum, float] = defaultdict(float)
        self._size = size
        self._held: list[Drawn] = []
        self._prune_at = size
        self._cut = 1.0
        self._stratum_cuts: dict[Stratum, float] = {}

    def wants(self, stratum: Stratum, priority: float) -> bool:
        """Whether a call could be in the final sample."""
        return priority < self._cut or priority < self._stratum_cuts.get(stratum, 1.0)

    def add(self, drawn: Drawn) -> None:
        """Hold a call until better ones displace it."""
        self._held.append(drawn)
        if len(self._held) > self._prune_at:
            ranked = self._ranked()
            self._held = [drawn for at, (rank, drawn) in enumerate(ranked) if at < self._size or rank < RUN_TURNS]
            self._cut = ranked[self._size - 1][1].priority
            self._stratum_cuts = {drawn.stratum: drawn.priority for rank, drawn in ranked if rank == RUN_TURNS - 1}
            self._prune_at = len(self._held) * 9 // 8 + 8

    def _ranked(self) -> list[tuple[int, Drawn]]:
        """The calls held, best first, each with its rank in its stratum."""
        counts: Counter[Stratum] = Counter()
        ranked = []
        for drawn in sorted(self._held, key=lambda drawn: drawn[:2]):
            ranked.append((counts[drawn.stratum], drawn))
            counts[drawn.stratum] += 1
        return ranked

    def chosen(self) -> list[Drawn]:
        """The final sample, in the order of the log."""
        # Rare shapes may take up to half of the rows, or one each where that is more.
        floor = max(1, min(RUN_TURNS, self._size // (2 * len(self.calls) or 1)))
        # With more strata than rows, every workload's commonest shape comes before any workload's second.
        shapes: Counter[str] = Counter()
        turn = {}
        for place, stratum in enumerate(sorted(self.calls, key=lambda stratum: -self.calls[stratum])):
            turn[stratum] = (shapes[stratum.workload], place)
            shapes[stratum.workload] += 1
        ranked = self._ranked()
        assured = sorted((drawn for rank, drawn in ranked if rank < floor), key=lambda drawn: turn[drawn.stratum])
        rest = [drawn for rank, drawn in ranked if rank >= floor]
        return sorted((assured + rest)[: self._size], key=lambda drawn: drawn.position)
