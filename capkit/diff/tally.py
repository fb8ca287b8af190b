"""Group pairs by their shapes, and collect what became of each path, a column of values at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec

from capkit.diff.following import follow
from capkit.diff.hits import LIVE, SAME_CALL, SAME_TEXT, Group, Hit
from capkit.diff.matching import match_shapes
from capkit.diff.shapes import Shape, pair_ranks, shape_reader
from capkit.diff.structure import KnownChanges
from capkit.errors import CapkitError


class Tally(msgspec.Struct, frozen=True):
    """Hits by (event, change, pattern, destination's pattern, note), and the groups that they come from."""

    hits: dict[tuple[str, str, str, str, str], list[Hit]]
    groups: list[Group]
    possible: dict[str, int]  # in how many baseline payloads each pattern has a value
    size: int


def tally_pairs(pairs: Iterable[tuple[Any, Any]], requests: bool, trust_ids: bool = True) -> Tally:
    """Follow every leaf of every pair."""
    groups = _grouped(pairs, requests, trust_ids)
    hits: dict[tuple[str, str, str, str, str], list[Hit]] = defaultdict(list)
    possible: dict[str, int] = defaultdict(int)
    seen: KnownChanges = {}
    sizes: Counter[Shape] = Counter()
    for group in groups:
        group.before, group.after = (_columns(side, len(group.pairs)) for side in (group.before, group.after))
        sizes[group.shape] += len(group.pairs)
        for hit in follow(group, match_shapes(group.shape, group.routed_shape, requests, seen), requests):
            step = hit.step
            hits[step.event, step.change, step.leaf.pattern, step.to.pattern if step.to else "", step.note].append(hit)
    for shape, size in sizes.items():
        for pattern in {node.pattern for node in shape.nodes.values() if not node.empty}:
            possible[pattern] += size
    return Tally(hits, groups, possible, sizes.total())


def _columns(values: list[Any], rows: int) -> list[tuple[Any, ...]]:
    """Turn the values of payloads of one shape, laid end to end, into a column for each place."""
    # Tuples, because the garbage collector stops visiting one that holds only strings and numbers.
    flat, width = tuple(values), len(values) // rows
    return [flat[position::width] for position in range(width)] if rows > 1 else list(zip(flat))


def _grouped(pairs: Iterable[tuple[Any, Any]], requests: bool, trust_ids: bool) -> list[Group]:
    """Read the pairs into groups."""
    read, clues = shape_reader(requests), cache(_clues)
    groups: dict[tuple[Shape, Shape, int], Group] = {}
    for index, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and type(pair[0]) is type(pair[1]) is dict):
            raise CapkitError(
                f"Pair {index + 1} is not two JSON objects. Pass (baseline body, routed body) pairs of dicts; "
                "assemble_stream turns a stream into one."
            )
        shape, before = read(pair[0])
        routed, after = read(pair[1])
        if (requests or shape.api == routed.api) and (ranks := pair_ranks(shape, before, routed, after)):
            routed, after = read(pair[1], ranks)
        sameness = SAME_CALL if requests else _sameness(shape, clues(shape, routed, trust_ids), before, after)
        group = groups.get((shape, routed, sameness))
        if group is None:
            group = groups[shape, routed, sameness] = Group(shape, routed, sameness)
        group.pairs.append(index)
        group.before += before
        group.after += after
    return list(groups.values())


def _sameness(shape: Shape, clues: list[tuple[int, int, int]], before: list[Any], after: list[Any]) -> int:
    """Recognise one answer seen on both sides of a gateway, where nothing is left to chance."""
    for ours, theirs, sameness in clues:
        if sameness == LIVE:
            if before[ours] != after[theirs]:
                return LIVE
        elif before[ours] == after[theirs] and "redacted" not in str(before[ours]).lower():  # placeholders recur
            return sameness
    return LIVE if shape.api else SAME_CALL


def _clues(shape: Shape, routed: Shape, trust_ids: bool) -> list[tuple[int, int, int]]:
    """List the places to compare, in order: unequal lengths mean LIVE, and after that the first equal value decides."""
    roles: list[tuple[tuple[str, ...], int]] = [
        (("output_tokens",), LIVE),
        (("id",), SAME_CALL),
        (("signature",), SAME_CALL),
    ]
    if "output_tokens" in shape.roles and "output_tokens" in routed.roles:
        roles += [(("server_id", "tool_id"), SAME_CALL), (("text",), SAME_TEXT)]
    clues = []
    for names, sameness in roles:
        ours, theirs = ([leaf for name in names for leaf in side.roles.get(name, ())] for side in (shape, routed))
        if ours and theirs and (trust_ids or sameness != SAME_CALL):
            clues.append((ours[0].position, theirs[0].position, sameness))
    return clues
