"""Usage alone as evidence: the tree of prefixes that conversations, pauses and counters imply, and why calls missed."""

from bisect import bisect_right, insort
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from capkit.apis.models import Model
from capkit.apis.prompt import PLACES
from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cache.evidence import ROUNDING_TOKENS, USUAL_MISS_RATE
from capkit.cache.fit import BEST_EFFORT_MISS_RATE, BEST_EFFORT_TTLS_S
from capkit.cache.model import stable_order, starts_a_run
from capkit.changes import Change
from capkit.trace import MOSTLY, Array, Repair, Trace, most, nearest, only, places

REBUILT = Change("messages", "", "a rebuilt prefix")
CAUSES = ("first use", "expired", "rebuilt")
GROWING_TURNS = 0.8  # of turns: prompts of unrelated sizes grow half of the time, and a history until it is compacted
EXPLAINED_READ = 0.9  # of a read: an entry this close in size is its source, since a cache may round what it stores

_MOST_TOKENS = 2**26  # in a prompt; far above any context window


class Inferred(NamedTuple):
    """What the counters of one workload show."""

    tokens: Array  # by cause and call: what was cached and not read
    ttl_s: float | None  # of a best-effort cache, where the pauses show another than the documented one
    knows_pauses: bool  # it is known whose entry each call read, and so what a shorter lifetime would lose
    has_conversations: bool


class _Counts(NamedTuple):
    """One workload's calls in order of time."""

    time_s: Array
    conversation: Array
    inputs: Array
    read: Array
    stored: Array  # what is in the cache after the call
    slack: int  # counts that are this close are the same


class _Links(NamedTuple):
    """For each call, other calls; -1 for none."""

    source: Array  # whose entry it read
    before: Array  # whose prompt it continues
    is_guessed: Array  # only its size ties it to its source
    is_growing: bool  # conversations add to their prompts, turn by turn


def with_inferred_prefixes(trace: Trace, groups: list[int]) -> tuple[Trace, Inferred]:
    """Give one workload's calls, in place, the simplest prefixes and markers that would produce their counters."""
    is_own, rule = trace.is_of(groups), trace.rules[groups[0]]
    own, calls = places(is_own), only(trace.calls, is_own)
    counts = _counts(calls, rule)
    links = _links(counts, rule)
    source, before, read, stored = links.source, links.before, counts.read, counts.stored
    lost = np.where((before >= 0) & (before != source), np.maximum(stored[before] - read, 0), 0)
    pause_s = counts.time_s - counts.time_s[before]
    ttl_s = _lifetime_s(pause_s[before >= 0], lost[before >= 0] > 0, rule)
    is_long = _carried(
        calls["long_write_tokens"] >= calls["cache_write_tokens"], calls["cache_write_tokens"] > 0, before
    )
    expired = (lost > 0) & (pause_s >= np.where(is_long[before], rule.long_ttl_s or ttl_s, ttl_s))
    rebuilt = (lost > 0) & ~expired

    follows = np.where(rebuilt | (before < 0), source, before)
    root = _roots(follows)
    head_tokens = _head_sizes(counts, root, is_unsourced=source < 0, may_share=before < 0)
    head_is_long = _head_is_long(calls, counts, head_tokens)
    head_ttl_s = np.where(head_is_long, rule.long_ttl_s or ttl_s, ttl_s)
    head, head_expired, is_one_prefix = _heads(counts, root, head_tokens, head_ttl_s, _usual_rate(rule))
    sizes = np.zeros(head.max() + 1)
    sizes[head] = head_tokens
    first = len(trace.parent) - 1
    trace = _grafted(trace, np.zeros(len(sizes) - 1, np.int32), sizes[1:], np.zeros(len(sizes) - 1))
    head = np.where(head, head + first, 0)

    trace, prefixes = _with_histories(trace, counts, links, follows, head, rule)
    if rebuilt.sum() > _usual_rate(rule) * (before >= 0).sum():
        trace, steady = _with_histories(trace, counts, links, np.where(before >= 0, before, source), head, rule)
        trace = _with_repair(trace, groups[0], prefixes[:2].ravel(), steady[:2].ravel(), first + len(sizes))
    marked, end, earlier = prefixes
    markers = np.column_stack([head, marked * (marked != head)]) * (rule.caches != "any prefix")
    fields = {"end": end, "head": head, "earlier": earlier, "tools": 0, "conversation": counts.conversation[root]}
    for name, values in fields.items():
        trace.calls[name][own] = values
    trace.calls["markers"][own] = np.pad(markers, ((0, 0), (0, 2)))
    trace.calls["long"][own] = np.pad(np.column_stack([head_is_long, is_long]) & (markers > 0), ((0, 0), (0, 2)))
    trace.calls["places"][own, :2] = PLACES.index("system"), PLACES.index("messages")
    # The counters show every breakpoint that there was, so none is implied.
    explicit = rule.caches != "any prefix"
    named = [one._replace(explicit=explicit) if at in groups else one for at, one in enumerate(trace.groups)]

    expiries = lost * expired + (head_tokens - read) * head_expired
    tokens = np.stack([stored - read - expiries - lost * rebuilt, expiries, lost * rebuilt]).clip(min=0)
    guessed = read[links.is_guessed | ((follows < 0) & (not is_one_prefix))].sum()
    return replace(trace, groups=named), Inferred(
        tokens.astype(np.float32),
        ttl_s if ttl_s != rule.ttl_s else None,
        bool(guessed <= (1 - MOSTLY) * read.sum()),
        bool(np.bincount(counts.conversation).max() > 1),
    )


def _usual_rate(rule: Model) -> float:
    return BEST_EFFORT_MISS_RATE if rule.best_effort else USUAL_MISS_RATE


def _counts(calls: Array, rule: Model) -> _Counts:
    inputs, read, written = (
        np.nan_to_num(calls[f"{kind}_tokens"]).clip(max=_MOST_TOKENS // 4).astype(np.int64)
        for kind in ("input", "cache_read", "cache_write")
    )
    stored = read + written
    if rule.caches == "any prefix":  # it keeps every prompt, and bills no write
        stored = np.maximum(read, inputs // rule.step_tokens * rule.step_tokens * (inputs >= rule.min_tokens))
    read, stored = (each * (each > TEMPLATE_TOKENS) for each in (read, stored))
    slack = ROUNDING_TOKENS + rule.step_tokens
    return _Counts(calls["time_s"].copy(), calls["conversation"].astype(np.int64), inputs, read, stored, slack)


def _links(counts: _Counts, rule: Model) -> _Links:
    """A call continues the one whose entry it reads, which tells apart agents that share a conversation."""
    _, conversation, inputs, read, stored, slack = counts
    last = _last_alike(conversation)
    source = np.where((last >= 0) & (read > 0) & (np.abs(read - stored[last]) <= slack), last, -1)
    at = np.flatnonzero((last >= 0) & (read > 0) & (source < 0))
    latest = _latest(conversation * _MOST_TOKENS + stored, conversation[at] * _MOST_TOKENS + read[at], at)
    fits = (latest >= 0) & (conversation[latest] == conversation[at]) & (stored[latest] >= EXPLAINED_READ * read[at])
    source[at[fits]] = latest[fits]
    before = np.where(_last_alike(source) < 0, source, -1)  # any later reader has gone back to an earlier turn

    grew = (inputs > inputs[np.where(before >= 0, before, last)])[last >= 0]
    is_growing = grew.sum() > GROWING_TURNS * len(grew)
    uncached = (last >= 0) & (stored == 0) & (stored[last] == 0)
    before[uncached] = last[uncached]
    missed, turn = _missed_turns(counts, before, (last >= 0) & (before < 0) & (stored > 0))
    if not is_growing:  # such calls share at most a fixed part, and only a marker gives that a size
        same = (stored[missed] == stored[turn]) & (rule.caches != "any prefix")
        missed, turn = missed[same], turn[same]
    before[missed] = turn

    # Where no id joins them, a turn still reads just what the last one stored. A shared prefix has more readers.
    at = np.flatnonzero((before < 0) & (source < 0) & (read > 0) & (stored > read))
    written = np.where(stored > read, stored, 0)
    latest = _latest(written, read[at], at)
    fits = (latest >= 0) & (written[latest] == read[at]) & (_times(read[at], read[at]) <= _times(written, read[at]))
    source[at[fits]] = before[at[fits]] = latest[fits]
    return _Links(source, before, np.isin(np.arange(len(read)), at[fits]), bool(is_growing))


def _missed_turns(counts: _Counts, before: Array, unexplained: Array) -> tuple[Array, Array]:
    """Pair calls with the longest entry of their conversation that nothing has read, and that they could hold."""
    is_unread = (counts.stored > 0) & np.isin(counts.conversation, counts.conversation[unexplained])
    is_unread[before[before >= 0]] = False
    at = np.flatnonzero(is_unread | unexplained)
    columns = (counts.conversation, counts.stored, counts.read + counts.slack, unexplained, is_unread)
    unread: dict[int, list[tuple[int, int]]] = {}
    pairs = []
    for call, conversation, stored, read, seeks, waits in zip(
        at.tolist(), *(c[at].tolist() for c in columns), strict=True
    ):
        entries = unread.setdefault(conversation, [])
        if seeks and (place := bisect_right(entries, (stored, call))) and entries[place - 1][0] > read:
            pairs.append((call, entries.pop(place - 1)[1]))
        if waits:
            insort(entries, (stored, call))
    missed, turn = np.array(pairs, np.int64).reshape(-1, 2).T
    return missed, turn


def _last_alike(keys: Array) -> Array:
    """For each call, the last before it with the same key."""
    order, last = stable_order(keys), np.empty(len(keys), np.int64)
    last[order] = np.where(starts_a_run(keys[order]), -1, np.roll(order, 1))
    return last


def _latest(keys: Array, wanted: Array, at: Array) -> Array:
    """The last call before each of `at` that has the wanted key, or else the last with the next lower key."""
    if not len(at):
        return at
    order, count = stable_order(keys), len(keys)
    keys = keys[order]
    start = np.searchsorted(keys, wanted)
    packed = np.maximum.accumulate(np.arange(count) * starts_a_run(keys)) * count + order
    place = np.searchsorted(packed, start * count + at * (keys[start.clip(max=count - 1)] == wanted)) - 1
    return np.where((place >= 0) & (order[place] < at), order[place], -1)


def _times(values: Array, wanted: Array) -> Array:
    """How often each wanted value occurs."""
    values = np.sort(values)
    return np.searchsorted(values, wanted, "right") - np.searchsorted(values, wanted)


def _roots(follows: Array) -> Array:
    return nearest(follows, follows < 0)


def _carried(values: Array, is_known: Array, before: Array) -> Array:
    """Each call's value, or that of the last turn which has one. Failing that, the workload's usual one."""
    return np.where(is_known, values, most(values[is_known]))[nearest(before, is_known | (before < 0))]


def _lifetime_s(pauses_s: Array, missed: Array, rule: Model) -> float:
    """The documented lifetime, or for a best-effort cache the one that best parts the hits from the misses."""
    candidates = (rule.ttl_s, *BEST_EFFORT_TTLS_S) if rule.best_effort else (rule.ttl_s,)
    return min(candidates, key=lambda ttl_s: ((pauses_s >= ttl_s) != missed).sum())


def _head_sizes(counts: _Counts, root: Array, *, is_unsourced: Array, may_share: Array) -> Array:
    """The tokens that each call shares with other conversations: what it read of theirs, or else a nearby call did."""
    shows, size = np.flatnonzero(is_unsourced & (counts.read > 0)), np.zeros(len(root), np.int64)
    if len(shows):
        size[root[shows[::-1]]] = counts.read[shows[::-1]]
        at = np.flatnonzero(may_share & (size == 0))
        nearby = counts.read[shows[(np.searchsorted(shows, at) - 1).clip(min=0)]]
        size[at] = np.where(np.isin(counts.stored[at], counts.read[shows]), counts.stored[at], nearby)
    return np.where(size <= counts.stored, size, 0)[root]


def _head_is_long(calls: Array, counts: _Counts, head_tokens: Array) -> Array:
    """Longer lifetimes come first, so a call that wrote its head and any long-lived token wrote that for long."""
    wrote, is_long = calls["cache_write_tokens"] > 0, calls["long_write_tokens"] > 0
    kind = np.unique(head_tokens, return_inverse=True)[1]
    of_head, of_any = (
        np.bincount(kind, each * (2 * is_long - 1)) for each in (wrote & (counts.read < head_tokens), wrote)
    )
    return (np.where(of_head, of_head, of_any) > 0)[kind]


def _heads(counts: _Counts, root: Array, sizes: Array, ttl_s: Array, usual_rate: float) -> tuple[Array, Array, bool]:
    """Number the shared prefixes, find the calls that came after theirs expired, and say if a size names a prefix.

    It does not if calls that come in time miss more often than eviction explains, as those of tenants would.
    """
    last, opens = _last_alike(sizes), (root == np.arange(len(root))) & (sizes > 0)
    missed = opens & (counts.read < sizes - counts.slack) & (last >= 0)
    in_time = opens & (last >= 0) & (counts.time_s - counts.time_s[last] < ttl_s)
    is_one_prefix = bool((missed & in_time).sum() <= usual_rate * in_time.sum())
    expired = missed & ~in_time & is_one_prefix
    is_new = (sizes > 0) & ((last < 0) | (missed & ~expired))
    number = (np.cumsum(is_new) * is_new)[nearest(last, is_new | (last < 0))]
    return number[root], expired, is_one_prefix


def _with_histories(
    trace: Trace, counts: _Counts, links: _Links, follows: Array, head: Array, rule: Model
) -> tuple[Trace, Array]:
    """Add what each call stored, and its whole prompt. Return those prefixes, and its unmarked history."""
    _, _, inputs, _, stored, slack = counts
    first, before = len(trace.parent), links.before
    marked = first + 2 * np.arange(len(head))
    base = np.where(follows >= 0, marked[follows], head)
    adds = stored > np.where(follows >= 0, stored[follows], trace.tokens[head])
    has_tail = (stored == 0) | ((inputs > stored + slack) & (rule.caches != "any prefix"))
    # Input that grows while the cached part does not is a history that nothing marks.
    continues = links.is_growing & (before >= 0) & (follows == before) & ~adds & (inputs > inputs[before])
    parent = np.append(trace.parent, np.column_stack([base, np.where(continues, marked[before] + 1, marked)]))
    is_kept = np.append(np.ones(first, bool), np.column_stack([adds, has_tail | continues]))
    number = (np.cumsum(is_kept, dtype=np.int32) - 1)[nearest(parent, is_kept)]
    new, kept = is_kept[first:], np.flatnonzero(is_kept)[first:]
    earlier = (marked[before] + 1) * continues
    prefixes = number[np.stack([marked, marked + 1, earlier])]
    parent = number[parent[kept]]
    # A turn is known to find the one before it, and nothing shows that it would find an older one.
    position = _depths(parent, first) * (rule.look_back - 1)
    return _grafted(trace, parent, np.column_stack([stored, inputs]).ravel()[new], position), prefixes


def _depths(parent: Array, first: int) -> Array:
    """How many steps each new prefix is from the old tree."""
    above = np.append(0, (parent - first + 1).clip(min=0))
    depth = np.append(0, np.ones(len(parent), np.int32))
    while above.any():
        depth, above = depth + depth[above], above[above]
    return depth[1:]


def _grafted(trace: Trace, parent: Array, tokens: Array, position: Array) -> Trace:
    added = {"parent": parent, "tokens": tokens, "position": position, "size_bytes": np.zeros(len(parent))}
    arrays = {name: getattr(trace, name) for name in added}
    return replace(trace, **{name: np.append(old, added[name].astype(old.dtype)) for name, old in arrays.items()})


def _with_repair(trace: Trace, group: int, prefixes: Array, steady: Array, first_own: int) -> Trace:
    """Note what conversations' own prefixes would be, had no turn rebuilt them."""
    rows = np.column_stack([np.full(len(steady), len(trace.repairs)), prefixes, steady])[prefixes >= first_own]
    repair = Repair(*trace.groups[group][:2], (len(trace.changes),))
    repaired = np.vstack([trace.repaired, rows.astype(np.int32)])
    return replace(trace, changes=[*trace.changes, REBUILT], repairs=[*trace.repairs, repair], repaired=repaired)
