"""Ready a trace for the cache model: give each group its provider's rule, and each prefix its size in tokens."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from capkit.apis.models import Model, model_facts
from capkit.apis.prompt import BYTES_PER_TOKEN
from capkit.apis.usage import TEMPLATE_TOKENS
from capkit.cache.model import Behaviour, Cache, Play, starts_a_run
from capkit.config.sections import Traffic
from capkit.trace import LONG_TTL_S, Array, Group, Trace

FRAMING_TOKENS = 8  # what a provider counts after the last block, to open the answer
MINIMUM_MARGIN = 1.15  # times the minimum: sizes are estimates, and a prefix just too short must raise no alarm
BEST_READS = 0.1  # even over ten caches, this share of a conversation's turns read all that they can
LEAST_OF_ESTIMATE = 0.5  # text is never this much denser than the rest of its prompt, so a lower count is a loss


def rule_from(model: str | None, calls: Array) -> Model:
    """A model's documented rule, corrected by what its calls show. An unlisted one caches unasked if it is seen to."""
    rule, read, written = model_facts(model), calls["cache_read_tokens"], calls["cache_write_tokens"]
    hit, writes = read > TEMPLATE_TOKENS, bool((written > 0).any())
    if rule.caches is None and ((hit & ~calls["markers"].any(axis=1)).any() or (hit.any() and not writes)):
        caches = "at messages" if writes else "any prefix"
        return replace(rule, caches=caches, min_tokens=2 * TEMPLATE_TOKENS, best_effort=True, ttl_documented=False)
    if rule.caches is None:
        rule = replace(rule, long_ttl_s=LONG_TTL_S, ttl_documented=False)
    return replace(
        rule, min_tokens=int((read + written)[(written > TEMPLATE_TOKENS) & (read >= 0)].min(initial=rule.min_tokens))
    )


def rule_for(group: Group, rule: Model, traffic: Traffic) -> Model:
    """A model's rule with the lifetime that a group's requests ask for, and `[traffic]` laid over it."""
    asked_s = group.ttl_s if (group.ttl_s or 0) < LONG_TTL_S else None
    given = {"ttl_s": traffic.ttl_s or asked_s, "refresh": traffic.refresh, "min_tokens": traffic.min_cache_tokens}
    return replace(rule, **{name: value for name, value in given.items() if value is not None})


def count_tokens(traces: Sequence[Trace], tree: Trace, tokens_per_byte: Array | float = 1 / BYTES_PER_TOKEN) -> Array:
    """The tokens in each prefix of a tree that several traces share. The first trace that shows a size is believed.

    A whole prompt has its input count. A shorter prefix has a count of reads or writes if one ends there, and else its
    share of the bytes. `tokens_per_byte`, for the calls of `tree`, serves where nothing was counted.
    """
    counted = np.full(len(tree.parent), np.nan)
    for trace in traces:
        plain = trace.calls[(trace.calls["input_tokens"] > 0) & (trace.calls["server_work"] == 0)]
        _fill(counted, plain["end"], plain["input_tokens"])
    tokens = counted.copy()
    _fill(tokens, tree.calls["end"], tree.size_bytes[tree.calls["end"]] * tokens_per_byte)
    _, prefix, repaired = tree.repaired.T
    _fill(tokens, repaired, tokens[prefix])
    tokens = _shared_out(tree, tokens)

    is_end = ~np.isnan(counted)
    tails = np.full(len(tokens), np.nan)
    cached, doubted = np.zeros(len(tokens), bool), np.full(len(tokens), np.inf)
    for trace in traces:
        play = Play(replace(trace, tokens=tokens), [Behaviour()] * len(trace.groups))
        hit = Cache(play, np.zeros(len(trace.calls), int), np.zeros(len(trace.calls))).hits()
        _fill(counted, *_counts_by_prefix(play, hit, is_end))
        _fill(tails, *_unread_tails(play, hit, is_end))
        total = (trace.calls["cache_read_tokens"] + np.nan_to_num(trace.calls["cache_write_tokens"]))[play.call]
        cached[play.prefix[total > TEMPLATE_TOKENS]] = True
        silent = total <= TEMPLATE_TOKENS
        doubted[play.prefix[silent]] = play.by_rule(lambda rule: rule.min_tokens)[play.call[silent]]
    for known in (counted, tails):
        _fill(known, repaired, known[prefix])
    cached[repaired[cached[prefix]]] = True
    tokens = np.where(np.isnan(counted), tokens, counted - np.nan_to_num(tails))
    tokens[0] = 0  # calls without a prompt end there
    return np.where(~cached & (tokens < MINIMUM_MARGIN * doubted), np.minimum(tokens, doubted - 1), tokens)


def _fill(tokens: Array, prefix: Array, counts: Array) -> None:
    """Give the prefixes that have no size yet the median of their counts."""
    unknown = np.isnan(tokens[prefix]) & ~np.isnan(counts)
    order = np.lexsort((counts[unknown], prefix[unknown]))
    prefix, counts = prefix[unknown][order], counts[unknown][order].astype(float)
    first = np.flatnonzero(starts_a_run(prefix))
    last = np.append(first[1:], len(prefix))[: len(first)] - 1
    tokens[prefix[first]] = (counts[(first + last) // 2] + counts[(first + last + 1) // 2]) / 2


def _shared_out(tree: Trace, tokens: Array) -> Array:
    """Size each remaining prefix by its bytes, at the density of the shortest longer prefix that has a size."""
    density = tokens / tree.size_bytes.clip(min=1)
    sized = np.flatnonzero(~np.isnan(density))
    while len(sized := sized[np.isnan(density[tree.parent[sized]])]):
        sized = sized[np.argsort(-tree.size_bytes[sized], kind="stable")]
        density[tree.parent[sized]] = density[sized]
        sized = np.unique(tree.parent[sized])
    return np.where(np.isnan(tokens), np.nan_to_num(density, nan=1 / BYTES_PER_TOKEN) * tree.size_bytes, tokens)


def _unread_tails(play: Play, hit: Array, is_end: Array) -> tuple[Array, Array]:
    """Whole prompts, each with the tokens at its end that its model never reads. Some keep only whole units."""
    trace, tails = play.trace, np.full(len(hit), np.nan)
    due, read = play.tokens(hit), trace.calls["cache_read_tokens"]
    hits = is_end[hit] & (read > LEAST_OF_ESTIMATE * due) & play.by_rule(lambda rule: rule.caches == "any prefix")
    models = trace.per_call(np.unique([group.model for group in trace.groups], return_inverse=True)[1])
    for model in np.unique(models[hits]):
        tails[models == model] = max(0, np.quantile((due - read)[hits & (models == model)], BEST_READS))
    known = is_end[trace.calls["end"]] & ~np.isnan(tails)
    return trace.calls["end"][known], tails[known]


def _counts_by_prefix(play: Play, hit: Array, is_end: Array) -> tuple[Array, Array]:
    """Match counts of cached tokens with the prefix that each most nearly fits, unless a whole prompt explains it."""
    calls = play.trace.calls
    read = np.where(is_end[hit] | (hit == 0), np.nan, calls["cache_read_tokens"])
    stored = np.where(calls["cache_write_tokens"] > 0, calls["cache_read_tokens"] + calls["cache_write_tokens"], np.nan)
    stored[stored >= calls["input_tokens"] - FRAMING_TOKENS] = np.nan
    counted = []
    for counts, longest in ((stored, calls["end"]), (read, hit)):
        open_ = play.stores & ~is_end[play.prefix] & (play.prefix <= longest[play.call])
        call, prefix = play.call[open_], play.prefix[open_]
        ratio = counts[call] / play.trace.tokens[prefix].clip(min=1)
        fits = np.flatnonzero((ratio >= LEAST_OF_ESTIMATE) & (calls["server_work"][call] == 0))
        nearest_first = fits[np.argsort(np.abs(np.log(ratio[fits])))]
        best = nearest_first[np.unique(call[nearest_first], return_index=True)[1]]
        # A count is rounded down to the provider's step, and within that step the estimate knows better.
        step, count = play.by_rule(lambda rule: rule.step_tokens)[call[best]], counts[call[best]]
        counted.append((prefix[best], np.clip(play.trace.tokens[prefix[best]], count, count + step - 1)))
    return np.concatenate([prefix for prefix, _ in counted]), np.concatenate([count for _, count in counted])
