"""Compare two shapes with DeepDiff, once for each distinct difference."""

from collections.abc import Iterator
from typing import Any

from deepdiff import DeepDiff

from capkit.diff.shapes import Node, Shape

KnownChanges = dict[tuple[str, str, str], str]  # DeepDiff's name for a change, by the slot and its form on each side
# One value of its own type for each form. An object that is compared whole is not walked, so it is no dict here.
_STAND_INS: dict[str, Any] = {"{}": {}, "[]": [], "empty": None, "str": "", "number": 0, "bool": False}
_STAND_INS |= {"dict": b"", "list": ()}


def structural_changes(
    before: Shape, after: Shape, seen: KnownChanges
) -> Iterator[tuple[str, Node | None, Node | None]]:
    """Yield DeepDiff's name for each difference of structure, with the place on each side."""
    keys = list(_differing(before.nodes[""], after.nodes[""], before, after))
    # Shapes that differ as wholes mostly differ place by place in ways already seen.
    if unseen := [key for key in keys if key not in seen]:
        left = {index: _STAND_INS[form] for index, (_, form, _) in enumerate(unseen) if form}
        right = {index: _STAND_INS[form] for index, (_, _, form) in enumerate(unseen) if form}
        # Without the threshold, objects that have few keys in common count as one change.
        for change, levels in DeepDiff(left, right, view="tree", threshold_to_diff_deeper=0).items():
            seen.update({unseen[(level.up.t1_child_rel or level.up.t2_child_rel).param]: change for level in levels})
    for key in keys:
        change, old, now = seen[key], before.nodes.get(key[0]), after.nodes.get(key[0])
        if old and now:  # an empty string has a form of its own, but no other type
            yield "values_changed" if old.type_name == now.type_name else change, old, now
        elif place := old or now:
            yield change.replace("dictionary", "iterable") if place.is_item else change, old, now


def _differing(old: Node, now: Node, before: Shape, after: Shape) -> Iterator[tuple[str, str, str]]:
    """Leave out what DeepDiff need not walk: places alike on both sides, and the insides of those on only one."""
    for child in old.children:
        twin = after.nodes.get(child.slot)
        if twin is None or twin.form != child.form:
            yield child.slot, child.form, twin.form if twin else ""
        elif child.children or twin.children:
            yield from _differing(child, twin, before, after)
    for child in now.children:
        if child.slot not in before.nodes:
            yield child.slot, "", child.form
