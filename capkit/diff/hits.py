"""Pairs of the same two shapes, held as columns, and the part of them to which a step applies."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import msgspec

from capkit.diff.matching import Step
from capkit.diff.shapes import Shape

# How much two payloads are known to have had in common before the route touched one of them.
LIVE, SAME_TEXT, SAME_CALL = 0, 1, 2


class Group(msgspec.Struct, eq=False):
    """The pairs that have the same two shapes. `before[node.position]` is one value for each pair."""

    shape: Shape
    routed_shape: Shape
    sameness: int
    pairs: list[int] = []
    before: list[Any] = []
    after: list[Any] = []


class Hit(msgspec.Struct, frozen=True, gc=False):
    """A step, and the pairs of a group to which it applies: all, or those at `offsets`."""

    group: Group
    step: Step
    offsets: list[int] | None = None

    def pick(self, column: Sequence[Any]) -> Sequence[Any]:
        """Return this hit's part of one of the group's columns."""
        return column if self.offsets is None else [column[offset] for offset in self.offsets]

    def places(self) -> Sequence[int]:
        """Return the offsets in the group to which this hit applies."""
        return range(len(self.group.pairs)) if self.offsets is None else self.offsets

    def where(self, wanted: Iterable[Any]) -> "Hit":
        """Narrow this hit to the pairs for which `wanted` is true."""
        offsets = list(compress(self.places(), wanted))
        return self if len(offsets) == len(self.places()) else Hit(self.group, self.step, offsets)

    def split(self, *columns: Sequence[Any]) -> dict[tuple[str, ...], "Hit"]:
        """Split this hit by the values in `columns`, taken as text."""
        if all(column.count(column[0]) == len(column) for column in columns):
            return {tuple(str(column[0]) for column in columns): self}
        offsets = defaultdict(list)
        for offset, key in zip(self.places(), zip(*(map(str, column) for column in columns), strict=True), strict=True):
            offsets[key].append(offset)
        return {key: Hit(self.group, self.step, same) for key, same in offsets.items()}

    def values(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the values on both sides of a step that has a destination."""
        to = self.step.to or self.step.leaf
        return self.pick(self.group.before[self.step.leaf.position]), self.pick(self.group.after[to.position])


def one_answer(hits: Iterable[Hit], needed: int = SAME_CALL, erratic: bool = False) -> bool:
    """Say whether some hit is on one answer seen twice. The same text shows that only if the model is steady."""
    return any(hit.group.sameness >= (SAME_CALL if erratic else needed) for hit in hits)


def pair_count(hits: Sequence[Hit]) -> int:
    """Count the pairs to which any of the hits applies."""
    whole = {hit.group for hit in hits if hit.offsets is None}
    parts: dict[Group, set[int]] = defaultdict(set)
    for hit in hits:
        if hit.offsets and hit.group not in whole:
            parts[hit.group].update(hit.offsets)
    return sum(len(group.pairs) for group in whole) + sum(map(len, parts.values()))
