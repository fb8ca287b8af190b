"""Compare two shapes with DeepDiff, once for each distinct difference."""

from collections.abc import Iterator
from typing import Any

from deepdiff import DeepDiff

from capkit.diff.shapes import Items, Node, Shape

Seen = dict[tuple[str, str, str], list[tuple[str, str]]]  # DeepDiff's (change, slot) results, by top-level member
_ABSENT = object()


def structural_changes(before: Shape, after: Shape, seen: Seen) -> Iterator[tuple[str, Node | None, Node | None]]:
    """Yield DeepDiff's name for each difference of structure, with the place on each side."""
    left, right = _differing(before.skeleton, after.skeleton)
    # Shapes that differ as wholes mostly differ member by member in ways already seen.
    keys = {slot: (slot, repr(left.get(slot, _ABSENT)), repr(right.get(slot, _ABSENT))) for slot in {**left, **right}}
    if unseen := {slot for slot, key in keys.items() if key not in seen}:
        seen.update({keys[slot]: [] for slot in unseen})
        sides = ({slot: member for slot, member in side.items() if slot in unseen} for side in (left, right))
        for member, change, slot in _deep_diff(*sides):
            seen[keys[member]].append((change, slot))
    for key in keys.values():
        for change, slot in seen[key]:
            old, now = before.nodes.get(slot), after.nodes.get(slot)
            # In a skeleton, an empty string has a type of its own.
            yield "values_changed" if old and now and old.type_name == now.type_name else change, old, now


def _deep_diff(left: dict[str, Any], right: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield the top-level member, the change and the slot of each difference."""
    # Without the threshold, objects that have few keys in common count as one change.
    for change, levels in DeepDiff(left, right, view="tree", threshold_to_diff_deeper=0).items():
        for level in levels:
            member, slot = ((step.t1_child_rel or step.t2_child_rel).param for step in (level.all_up, level.up))
            yield member, change.replace("dictionary", "iterable") if type(level.up.t1) is Items else change, slot


def _differing(before: dict[str, Any], after: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Drop what DeepDiff need not walk: members alike on both sides, and the insides of those on only one."""
    left, right = type(before)(), type(after)()
    for slot, one in before.items():
        other = after.get(slot, _ABSENT)
        if other is _ABSENT:
            left[slot] = None
        elif type(one) is not type(other):
            left[slot], right[slot] = type(one)(), type(other)()
        elif isinstance(one, dict) and any(inner := _differing(one, other)):
            left[slot], right[slot] = inner
    right.update({slot: None for slot in after if slot not in before})
    return left, right
