"""Give each tallied difference its verdict."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from capkit.diff.chance import UNLIKELY, chance, is_sure
from capkit.diff.endings import ending_flows, ending_lines
from capkit.diff.hits import SAME_CALL, SAME_TEXT, Hit, one_answer, pair_count
from capkit.diff.lines import Line, line_of
from capkit.diff.tally import Tally
from capkit.diff.values import value_lines


class Noise(msgspec.Struct, frozen=True):
    """The patterns at which the baseline differs from itself, out of `size` repeated calls."""

    size: int
    presence: set[str]
    values: set[str]
    order: set[str]
    endings: set[str]
    again: Tally  # the baseline's repeats against the route's: in no count, but they confirm or refute a difference


def noise_of(repeats: Tally, again: Tally) -> Noise:
    """Read the noise from the tally of the baseline against itself."""
    varying: dict[str, set[str]] = defaultdict(set)
    for (event, _, pattern, _, _), hits in repeats.hits.items():
        if event != "kept" or any(one != other for one, other in map(Hit.values, hits)):
            varying[event].add(pattern)
    presence = varying["missing"] | varying["added"] | varying["moved"] | varying["retyped"]
    endings = {ending for flow in ending_flows(repeats) if flow[0] != flow[1] for ending in flow}
    return Noise(repeats.size, presence, varying["kept"], varying["reordered"], endings, again)


def judge(tally: Tally, noise: Noise) -> Iterator[Line]:
    """Yield the report's lines; several may share a path and a verdict."""
    sides = _one_sided(tally, noise.again)
    compared: dict[tuple[str, str], list[Hit]] = defaultdict(list)
    for (event, _, pattern, _, note), hits in tally.hits.items():
        if event in ("kept", "moved"):
            compared[pattern, event].extend(hits)
        elif event == "empty":
            yield line_of(hits, "noise", "empty")
        elif event == "retyped":
            yield _retyped(hits, tally, noise)
        elif event == "reordered":
            yield _reordered(hits, noise)
        else:
            yield _unmatched(hits, event, note, tally, noise, sides)
    flows = ending_flows(tally, noise.again)
    for (pattern, _), hits in compared.items():
        if reasons := [hit for hit in hits if hit.step.leaf.role == "stop_reason"]:
            yield from ending_lines(reasons, flows, noise.endings, noise.size)
        if others := [hit for hit in hits if hit.step.leaf.role != "stop_reason"]:
            yield from value_lines(others, pattern in noise.values, noise.size)


def _one_sided(*tallies: Tally) -> dict[tuple[str, str], list[Hit]]:
    """Collect the hits in which only one side has each pattern or, across APIs, more of each feature."""
    sides: dict[tuple[str, str], list[Hit]] = defaultdict(list)
    for (event, _, pattern, _, note), hits in (entry for tally in tallies for entry in tally.hits.items()):
        if event in ("missing", "added"):
            sides[event, pattern] += hits
            if note and (feature := hits[0].step.leaf.feature):
                across = {hit.group: hit for hit in hits if hit.group.shape.api != hit.group.routed_shape.api}
                sides[event, f"{note} {feature}"] += across.values()
    return sides


def _unmatched(
    hits: list[Hit], event: str, note: str, tally: Tally, noise: Noise, sides: dict[tuple[str, str], list[Hit]]
) -> Line:
    """Judge a leaf that only one side has."""
    leaf, group = hits[0].step.leaf, hits[0].group
    if leaf.role in ("framing", "id", "time", "echo") and group.shape.api != group.routed_shape.api:
        return line_of(hits, "noise", "another API's framing")
    opposite = "added" if event == "missing" else "missing"
    count = pair_count(sides[event, leaf.pattern])
    against = pair_count(sides[opposite, leaf.pattern] + sides[opposite, f"{note} {leaf.feature}"])
    of = sum(one.possible[leaf.pattern] if event == "missing" else one.size for one in (tally, noise.again))
    varies = leaf.pattern in noise.presence
    # Two calls can give the same text and still differ in whether they call a tool.
    needed = SAME_CALL if leaf.feature == "tool_call" else SAME_TEXT
    certain = one_answer(hits, needed, varies or bool(against))
    doubted = bool(against) or varies or bool(note and noise.size and (count < of or count == 1))
    if doubted and not certain and chance(count, against) >= UNLIKELY:
        return line_of(hits, "noise", note)
    always = not note and not doubted and count == of and (count > 1 or not leaf.feature)
    sure = (certain and not against) or always or is_sure(count, against, of, varies)
    return line_of(hits, "lost" if event == "missing" else "added", note, sure)


def _retyped(hits: list[Hit], tally: Tally, noise: Noise) -> Line:
    """Judge a place that holds another type. Some fields have two types by design, and show it in the baseline."""
    leaf = hits[0].step.leaf
    changes = Counter(tuple(_type_names(hit)) for hit in hits for _ in hit.group.pairs)
    (before, after), count = changes.most_common(1)[0]
    natural = leaf.pattern in noise.presence or any(
        node.pattern == leaf.pattern and node.type_name == after and not node.empty
        for shape in {group.shape for group in tally.groups}
        for node in shape.nodes.values()
    )
    by_chance = natural and chance(count, changes[after, before]) >= UNLIKELY
    line = line_of(hits, "noise" if by_chance else "changed", "retyped", not natural)
    return msgspec.structs.replace(line, values=f"{before} -> {after}")


def _type_names(hit: Hit) -> Iterator[str]:
    """Yield Python's names for the types on the two sides."""
    for node, column in zip((hit.step.leaf, hit.step.to), hit.values(), strict=True):
        yield node.type_name if node and node.type_name != "number" else type(column[0]).__name__


def _reordered(hits: list[Hit], noise: Noise) -> Line:
    """Judge blocks that come in another order. A model orders parallel calls as it pleases."""
    step = hits[0].step
    if one_answer(hits):
        return line_of(hits, "changed", "reordered", True)
    orders: Counter[tuple[tuple[str, ...], ...]] = Counter()
    for hit in hits:
        lists = (hit.step.leaf.children, hit.step.to.children if hit.step.to else ())
        orders[tuple(tuple(item.pattern for item in items) for items in lists)] += len(hit.group.pairs)
    count, against = orders.total(), sum(min(size, orders[order[::-1]]) for order, size in orders.items())
    steady = chance(count - against // 2, against // 2) < UNLIKELY
    doubted = against or step.leaf.pattern in noise.order or (noise.size and count == 1)
    by_chance = step.note == "swapped" or (doubted and not steady)
    return line_of(hits, "noise" if by_chance else "changed", "reordered", steady and not by_chance)
