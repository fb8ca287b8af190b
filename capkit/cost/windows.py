"""TTL windows: for each call and prefix, the chance that the entry is gone and must be written again."""

from collections.abc import Callable

import numpy as np

from capkit.cache.model import Cache, Play, starts_a_run
from capkit.cost.demand import Demand
from capkit.trace import Array

Chance = Callable[[int, float, float], float]  # of a group, a lifetime and a share

_DRAWN_CALLS = 64_000  # calls are dealt out over several caches this often in all, which settles a cost to about 1%
_MOST_DRAWS = 32  # bounds the time that a small trace takes; it decides no verdict
_SHARE_STEP = 1.1  # with real times each share of the traffic is simulated, so those this close are taken as one


def route_windows(play: Play, demand: Demand) -> dict[str, Array]:
    """Columns for each call and each prefix that it stores or looks up, with the tokens that the prefix adds."""
    ends = play.tokens(play.prefix, play.call).astype(np.float32)
    tokens = np.maximum(ends - np.where(starts_a_run(play.call), 0, np.roll(ends, 1)), 0)
    chance = _played(play, demand, ends, tokens) if demand.is_played else _assumed(play, demand, tokens)
    stored_share = play.by_behaviour(lambda one: np.float32(one.stored_share))[play.call]
    read_share = play.by_behaviour(lambda one: np.float32(min(1, one.read_share / (one.stored_share or 1))))[play.call]
    return {
        "call": play.call,
        "prefix": play.prefix,
        "tokens": (tokens * stored_share).astype(np.float32),
        "ttl_s": play.ttl_s,
        "long": play.long,
        "write_chance": (1 - (1 - chance) * read_share).astype(np.float32),
    }


def _played(play: Play, demand: Demand, ends: Array, tokens: Array) -> Array:
    """Play the trace at its own times. A trace that is repeated all day starts cold only once."""
    count, caches = len(play.trace.calls), play.by_behaviour(lambda one: one.caches)
    draws = int(np.clip(_DRAWN_CALLS // max(count, 1), 2, _MOST_DRAWS)) if (caches > 1).any() else 1
    random, delay_s = np.random.default_rng(0), np.nan_to_num(play.trace.calls["ttft_s"])
    starts: list[tuple[Array, tuple[Array, ...]]] = [(np.ones(count), ())]
    if demand.rounds is not None and demand.period_s is not None:
        starts = [(1 / demand.rounds, ()), (1 - 1 / demand.rounds, (demand.period_s, _is_shared(play, demand)))]
    written, in_turn = np.zeros_like(ends), play.by_behaviour(lambda one: one.round_robin)
    for draw in range(draws):
        # Three and a half caches are three in half of the draws, and four in the others.
        whole = np.floor(caches + draw / draws)
        cache = np.where(in_turn, (np.cumsum(in_turn) + draw) % whole, random.random(count) * whole).astype(np.int32)
        for share, before in starts:
            read = play.tokens(Cache(play, cache, delay_s, *before).hits())
            written += share[play.call] * np.clip(ends - read[play.call], 0, tokens)
    return written / draws / tokens.clip(min=1)


def _keys(play: Play) -> Array:
    """A number for each entry that the play can leave."""
    return np.unique(play.key(play.prefix, play.call, np.zeros(len(play.trace.calls), int)), return_inverse=True)[1]


def _is_shared(play: Play, demand: Demand) -> Array:
    """Which prefixes recur outside their own conversation."""
    calls, key = play.trace.calls, _keys(play)
    conversation = np.zeros(len(key), np.int32)
    conversation[key] = calls["conversation"][play.call]
    shared = np.bincount(key, conversation[key] != calls["conversation"][play.call])[key] > 0
    # Tools and a system prompt that a workload never goes without are its own, however few conversations show it.
    workload = demand.line_of[calls["group"]]
    in_head = (play.prefix <= calls["head"][play.call]) & (play.variant[play.call] == 0)
    shared |= in_head & (np.bincount(key)[key] >= np.bincount(workload)[workload[play.call]])
    return shared | (demand.reused & _is_opening(play))


def _is_opening(play: Play) -> Array:
    """Breakpoints ahead of the question, such as a tenant's instructions or a document, that stay stable."""
    stable = (play.variant[play.call] == 0) | (play.prefix <= play.stable[play.call])
    calls = play.trace.calls
    return (
        play.stores
        & stable
        & (
            (play.prefix <= calls["head"][play.call])
            | (calls["earlier"][play.call] == 0) & (play.prefix < calls["end"][play.call])
        )
    )


def _assumed(play: Play, demand: Demand, tokens: Array) -> Array:
    """A shared prefix recurs in proportion, and a conversation reads its previous turn. Nothing else is read."""
    trace, production, call = play.trace, demand.production, play.call
    if not len(call):
        return np.zeros(0)
    calls, key, group = trace.calls, _keys(play), trace.calls["group"][call]
    share = calls["weight"] / production.period_calls
    of_key = np.bincount(key, share[call] * play.stores)[key]
    if demand.reused:
        of_line = np.bincount(demand.line_of[calls["group"]], share)[demand.line_of[group]]
        of_key = np.where(_is_opening(play), np.maximum(of_key, of_line), of_key)

    def by_kind(chosen: Array, amount: Array, chance_of: Chance) -> Array:
        """A chance for the chosen prefixes, worked out once for those alike; 1 for the others."""
        kinds, kind = np.unique(np.column_stack([group, play.ttl_s, amount])[chosen], axis=0, return_inverse=True)
        chance = np.ones(len(call))
        chance[chosen] = np.array([chance_of(int(at), ttl_s, each) for at, ttl_s, each in kinds.tolist()] + [1.0])[kind]
        return chance

    def of_shared(at: int, ttl_s: float, its_share: float) -> float:
        own, caches = trace.groups[at], play.behaviours[at].caches
        return production.write_chance(own.workload, its_share, ttl_s, trace.rules[at].refresh, caches)

    def of_named(at: int, ttl_s: float, _: float) -> float:
        spread, ttl_s = 1 / play.behaviours[at].caches, ttl_s * production.denser
        workload, refresh = trace.groups[at].workload, trace.rules[at].refresh
        missed = arrivals.miss_rate(workload, "prefix", ttl_s, refresh, spread) if arrivals else None
        return np.nan if missed is None else missed

    def of_pause(at: int, ttl_s: float, _: float) -> float:
        # Each turn makes a new entry, so only the pause since the last turn counts, whichever the rule.
        return (demand.turns and demand.turns.miss_rate(trace.groups[at].workload, "conversation", ttl_s, True)) or 0.0

    arrivals = production.arrivals
    rounded = _SHARE_STEP ** np.rint(np.log(of_key.clip(min=1e-12)) / np.log(_SHARE_STEP)) if arrivals else of_key
    chance = by_kind(_is_shared(play, demand) & (of_key > 0), np.where(of_key > 0.999, 1, rounded), of_shared)
    if arrivals and arrivals.has("prefix") and production.traffic.writes_per_day is None:
        named = _is_opening(play) & (play.prefix == _named_prefix(play)[call])
        logged = by_kind(named, 0 * of_key, of_named)
        chance = np.where(named & ~np.isnan(logged), logged, chance)

    kept_in_turn = play.by_behaviour(lambda one: one.unstable == "attribution") | (play.variant == 0)
    history = (play.prefix <= calls["earlier"][call]) & (kept_in_turn[call] | (play.prefix <= play.stable[call]))
    history_read = (1 - by_kind(history, 0 * of_key, of_pause)) * _history_kept(play, tokens)
    # Reading a longer prefix reads the shorter ones with it.
    in_turn = np.minimum.accumulate((np.minimum(chance, 1 - history_read) + 2 * call)[::-1])[::-1] - 2 * call
    if not arrivals or production.traffic.writes_per_day is not None:
        return in_turn
    # Real times give a head's misses over all calls. Those that later turns avoid are put on the opening turns.
    weight, is_later = share[call] * (play.prefix <= calls["head"][call]) * (chance < 1), calls["earlier"][call] > 0
    avoided, opening = (np.bincount(group, weight * each) for each in ((chance - in_turn) * is_later, ~is_later))
    return np.minimum(1, in_turn + (avoided / np.where(opening, opening, 1))[group] * (weight > 0) * ~is_later)


def _named_prefix(play: Play) -> Array:
    """The prefix that an arrivals file names: the marked tools and system prompt, or else the first marked part."""
    in_head = play.longest(play.stores & (play.prefix <= play.trace.calls["head"][play.call]))
    first = np.zeros_like(in_head)
    first[play.call[play.stores][::-1]] = play.prefix[play.stores][::-1]
    return np.where(in_head, in_head, first)


def _history_kept(play: Play, tokens: Array) -> Array:
    """The share of its history that a turn finds, if each earlier turn went to one of several caches at random."""
    trace, call = play.trace, play.call
    elsewhere = 1 - 1 / play.by_behaviour(lambda one: one.caches)[call]
    ends, earlier = trace.calls["end"][call], trace.calls["earlier"][call]
    turns = np.maximum(1, tokens / (trace.tokens[ends] - trace.tokens[earlier]).clip(min=1))
    turns = np.where(play.prefix == earlier, turns, 1)
    reach = np.minimum(turns, play.look_back[call] / (trace.position[ends] - trace.position[earlier]).clip(min=1))
    within = elsewhere * (1 - elsewhere**reach) / (1 - elsewhere)
    return 1 - (within + (turns - reach) * elsewhere**reach) / turns
