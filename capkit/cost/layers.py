"""Split each prompt into layers by who else reuses them: other calls, its own conversation, or nobody seen."""

from collections import defaultdict

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from capkit.apis.caching import TEMPLATE_TOKENS
from capkit.cache.breaks import ID, TIMESTAMP
from capkit.cache.calls import Seen
from capkit.cost.demand import Clock, Demand, Reuse
from capkit.sample import Row

MAX_LAYERS = 4


class Layers(Struct, frozen=True):
    """For each row, the layers of its prompt that production could read from a cache, outermost first."""

    sizes: NDArray[np.float64]  # rows by layers: where each ends, in bytes; the last is repeated to fill the row
    clock_of: NDArray[np.intp]  # rows by layers: a place in `clocks`
    clocks: list[Clock]
    weights: NDArray[np.float64]  # each row's share of production


class _Node(Struct, gc=False):
    """A prefix that some request stores."""

    workload: str | None
    conversation: object  # None once a second conversation uses it
    first_row: int
    weight: float = 0.0


def find_layers(rows: list[Row], calls: dict[int, Seen], demand: Demand) -> Layers:
    """Work out the layers from the requests. `calls` holds one call for each row that was answered, by position."""
    totals: dict[str, float] = defaultdict(float)
    for row in rows:
        totals[row.workload] += row.weight
    weights = np.array([row.weight / totals[row.workload] * demand.shares[row.workload] for row in rows])
    calls = dict(sorted(calls.items()))
    conversations = _conversations(rows, calls)
    stored = {
        key for call in calls.values() for key, ttl_s in zip(call.ask.keys, call.ask.ttls_s, strict=True) if ttl_s
    }

    nodes: dict[int, _Node] = {}
    answered: dict[str | None, float] = defaultdict(float)
    speakers: dict[str, set[object]] = defaultdict(set)
    for place, call in calls.items():
        weight, conversation = float(weights[place]), conversations[place]
        answered[call.workload] += weight
        answered[None] += weight
        speakers[call.workload].add(conversation)
        for key in call.ask.keys:
            if key in stored:
                node = nodes.get(key) or nodes.setdefault(key, _Node(call.workload, conversation, place))
                node.weight += weight
                node.workload = node.workload if node.workload == call.workload else None
                node.conversation = node.conversation if node.conversation == conversation else None

    # Where no conversation is seen to reuse a head that holds a time or an id, it changes with every call.
    continued = {call.workload for place, call in calls.items() if _own_reuse(place, call, nodes)}
    volatile = {c.workload for c in calls.values() if c.change and c.change.kind in (TIMESTAMP, ID)} - continued

    sizes = np.zeros((len(rows), MAX_LAYERS))
    clock_of = np.zeros((len(rows), MAX_LAYERS), dtype=np.intp)
    clocks: dict[Clock, int] = {}
    begun: set[object] = set()
    for place, call in calls.items():
        opens = conversations[place] not in begun
        begun.add(conversations[place])
        alone, stable = len(speakers[call.workload]) == 1, call.workload not in volatile
        layers = _layers(
            place,
            call,
            nodes,
            answered,
            alone=alone,
            resumes=opens and stable,
            one_offs=stable or demand.names_prefixes,
        )
        while len(layers) > MAX_LAYERS:  # the thinnest joins the layer inside it
            del layers[min(range(len(layers) - 1), key=lambda at: layers[at][0] - (layers[at - 1][0] if at else 0))]
        layers += layers[-1:] * (MAX_LAYERS - len(layers))
        sizes[place] = [size for size, _ in layers]
        clock_of[place] = [clocks.setdefault(clock, len(clocks)) for _, clock in layers]
    return Layers(sizes, clock_of, list(clocks), weights)


def _conversations(rows: list[Row], calls: dict[int, Seen]) -> dict[int, object]:
    """Each row's conversation: the one it names, or that of an earlier row whose whole prompt it continues."""
    found: dict[int, object] = {}
    by_prompt: dict[int, object] = {}
    for place, call in calls.items():
        keys = call.ask.keys
        earlier = next((by_prompt[key] for key in reversed(keys[:-1]) if key in by_prompt), place)
        found[place] = rows[place].conversation or (earlier if call.prompt.earlier_size else place)
        if keys:
            by_prompt[keys[-1]] = found[place]
    return found


def _own_reuse(place: int, call: Seen, nodes: dict[int, _Node]) -> int:
    """The size of the longest prefix that only this row's conversation has sent before."""
    for key, size in zip(reversed(call.ask.keys), reversed(call.ask.sizes), strict=True):
        node = nodes.get(key)
        if node and size <= call.ask.size and node.conversation is not None and node.first_row < place:
            return size
    return 0


def _layers(
    place: int,
    call: Seen,
    nodes: dict[int, _Node],
    answered: dict[str | None, float],
    *,
    alone: bool,
    resumes: bool,
    one_offs: bool,
) -> list[tuple[int, Clock]]:
    """One row's layers.

    `alone`: its workload has no other conversation. `resumes`: turns that the sample lacks may have cached its history.
    `one_offs`: a prefix seen only here may be reused in production.
    """
    ask, prompt, rule = call.ask, call.prompt, call.ask.rule

    def layer(size: int, kind: Reuse, workload: str | None, share: float, is_head: bool) -> tuple[int, Clock]:
        ttl_s = next(
            (ttl_s for end, ttl_s in zip(ask.sizes, ask.ttls_s, strict=True) if ttl_s and end >= size), rule.ttl_s
        )
        share = float(f"{share:.3g}")
        return size, Clock(kind, workload, share, is_head, ttl_s, rule.ttl_s, rule.long_ttl_s, rule.refresh)

    points = [
        (size, nodes[key]) for key, size in zip(ask.keys, ask.sizes, strict=True) if key in nodes and size <= ask.size
    ]
    if not points:  # a route may still cache what was never asked for
        return [layer(0, "shared", call.workload, 1.0, False)]
    in_head = [point for point in points if point[0] <= prompt.head_size]
    head_size, head = in_head[-1] if in_head else points[0]
    # An arrivals file names the head, or where that has no marker a marked document after it.
    first_marked = next((size for size, mark in zip(ask.sizes, prompt.points[2::3], strict=True) if mark > 0), 0)
    is_named = bool(in_head) or prompt.head_size < first_marked == head_size < prompt.size
    named = points[0][1] if rule.any_prefix else head

    layers: list[tuple[int, Clock]] = []
    # A call that read its head although the sample shows nobody writing it proves that others reuse it.
    proven = not call.warm_size and call.read > max(TEMPLATE_TOKENS, call.tokens(head_size) / 2)
    proven = proven and (call.time_s is None or not call.shares_cache)
    for (size, node), (_, inner) in zip(points, [*points[1:], (0, None)], strict=True):
        if node.conversation is not None and not (size <= head_size and (alone or proven)):
            break
        if inner is None or inner.weight != node.weight or inner.conversation is not None:
            is_head = is_named and node.weight == named.weight
            share = 1.0 if proven and node.conversation is not None else node.weight / (answered[node.workload] or 1)
            layers.append(layer(size, "shared", node.workload, share, is_head))
    shared = layers[-1][0] if layers else 0

    own = _own_reuse(place, call, nodes)
    if own or resumes:
        follows = rule.any_prefix or ask.size > prompt.head_size or head_size > shared
        own = max(own, min(prompt.earlier_size, ask.size) if follows else 0)
    if own > shared:
        layers.append(layer(own, "conversation", call.workload, 1.0, False))
    elif one_offs:  # what is marked ahead of the question is meant for reuse, though the sample shows none
        marked = max((size for size, _ in points if size < prompt.size and not rule.any_prefix), default=0)
        for size in sorted({head_size if is_named else 0, marked}):
            if size > shared:
                is_head = is_named and size == head_size and head is named
                layers.append(layer(size, "one-off", call.workload, 1.0, is_head))
    return layers or [layer(0, "shared", call.workload, 1.0, False)]
