"""Draw a stratified sample from a stream of calls, in one pass and bounded memory.

Every run of consecutive turns gets a random priority, and the lowest priorities are kept: a few in each stratum, so
that rare shapes survive, and the rest across the whole log. Within a stratum all calls are equally likely to be kept.
"""

import random
from collections import Counter, defaultdict
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct

from capkit.apis.outline import turn_keys
from capkit.apis.requests import Body

RUN_TURNS = 4
_OPEN_CONVERSATIONS = 200_000


class Stratum(Struct, frozen=True, cache_hash=True, gc=False):
    """Calls of one shape."""

    workload: str
    api: str
    model: str | None
    features: frozenset[str]


class Conversation(Struct, gc=False):
    """A conversation so far, with the priority of its current run of turns."""

    number: int
    turns: int = 0
    priority: float = 0.0


class Conversations:
    """Follows conversations through a log: by their id, or else by each request continuing an earlier one."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random
        self._open: dict[Any, Conversation] = {}
        self._count = 0

    def follow(self, workload: str, named: str | None, request: Body | None) -> Conversation:
        """The conversation that a call belongs to, with that call counted."""
        known = self._open
        conversation = known.get(named)
        if conversation is None and request is not None:
            own, earlier = turn_keys(request)
            # In a log that lists the newest call first, a turn waits for the one before it.
            conversation = known.pop(hash((workload, earlier)), None) if earlier is not None else None
            waiting = conversation is None
            conversation = conversation or known.pop(hash((own, workload)), None) or self._new()
            known[hash((workload, own))] = conversation
            if waiting and earlier is not None:
                known[hash((earlier, workload))] = conversation
        conversation = conversation or self._new()
        if named is not None:
            known[named] = conversation
        if len(known) > _OPEN_CONVERSATIONS:
            self._open = dict(islice(known.items(), len(known) // 2, None))
        if conversation.turns % RUN_TURNS == 0:
            conversation.priority = self._random()
        conversation.turns += 1
        return conversation

    def _new(self) -> Conversation:
        self._count += 1
        return Conversation(self._count)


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
