"""Turn the calls of a run into its record. Each call is reduced to counts and digests as it goes by."""

from collections import Counter
from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec.structs import replace

from capkit.apis.prompt import Block, Request, common_start
from capkit.apis.segments import BUILT_IN, built_in_segments, own_request, select, text_between
from capkit.calls import Call
from capkit.contracts.calls import step_of
from capkit.contracts.contract import Contract, Selector
from capkit.contracts.labels import model_fields
from capkit.contracts.record import FINGERPRINT_METHOD, Record, Reuse, Step, add_up
from capkit.groups import grouped

Digests = tuple[int, ...]

_TEXTS_KEPT = 64  # bounds the prompt text held in memory
_LEAST_BYTES_A_TOKEN = 1.5
_COLD_SHARE = 0.1  # a call that repeats less of an earlier one than this has next to nothing to read


class _Digested(NamedTuple):
    call: Call  # without its request and its answer
    answered_by: str | None
    segments: dict[str, Digests] | None = None  # None where the log has no whole request
    ending: int | None = None  # the digest of the last block, by which a retry is known
    repeated_share: float = 0
    marked_share: float = 0
    size_bytes: int = 0
    stable_bytes: int = 0


def tally(contract: Contract, calls: Iterable[Call]) -> Record:
    """The record of these calls, or of those among them whose workload is the contract's workflow."""
    selectors, repeats = contract.selectors, _Repeats()
    everything = [_reduce(call, selectors, contract.stable_segments, repeats) for call in calls]
    digested = [one for one in everything if one.call.row.workload == contract.workflow] or everything
    by_step = grouped(digested, lambda one: step_of(one.call))
    answered = [one for one in digested if not one.call.error]
    endings = {one.ending for one in answered} - {None}
    counts_cache = any(one.call.usage.cache_read_tokens is not None for one in answered)
    steps = [_step(name, group, endings, counts_cache) for name, group in by_step.items()]
    requested = {one.call.model for one in digested if one.call.model}
    resolved = {one.answered_by for one in answered if one.answered_by}
    weight = sum(one.call.row.weight for one in everything)
    fields: dict[str, Any] = model_fields(contract, requested, resolved)
    return Record(
        contract_id=contract.contract_id,
        steps=steps,
        totals=add_up(steps),
        simulated=any(one.call.simulated for one in digested),
        reuse=_reuse(by_step),
        traffic_share=min(1, sum(one.call.row.weight for one in digested) / weight) if weight else 1,
        **fields,
        **_fingerprints(contract, [one.segments for one in digested if one.segments is not None]),
    )


class _Repeats:
    """How much of each prompt repeats the start of an earlier one: the most that any route could cache."""

    def __init__(self) -> None:
        self._sent: set[int] = set()
        self._next_text: dict[int, str] = {}

    def add(self, request: Request) -> tuple[float, float]:
        """Note a prompt. Return the share of it that was sent before, and the share of that kind before a marker."""
        chain, count = request.prefixes, len(request.blocks)
        while count and chain.digests[count] not in self._sent:
            count -= 1
        self._sent.update(chain.digests)
        repeated: float = chain.sizes[count]
        for at, block in enumerate(request.blocks[count:], count):
            share = self._shared_start(chain.digests[at], block.text) if block.text else 0
            repeated += (chain.sizes[at + 1] - chain.sizes[at]) * share * (at == count)
        size, marked = chain.sizes[-1], chain.sizes[max(chain.marked, default=0)]
        return (repeated / size, min(repeated, marked) / size) if size else (0.0, 0.0)

    def _shared_start(self, place: int, text: str) -> float:
        """Automatic caches also match inside a block, so compare with the last text that stood in this place."""
        last = self._next_text.pop(place, "")
        self._next_text[place] = text
        if len(self._next_text) > _TEXTS_KEPT:
            del self._next_text[next(iter(self._next_text))]
        return common_start(text, last) / len(text)


def _reduce(call: Call, selectors: dict[str, Selector], stable: list[str], repeats: _Repeats) -> _Digested:
    bare = replace(call, row=replace(call.row, request={}, requests={}), body=None)
    if call.problem:
        return _Digested(bare, call.answered_by)
    request, step = own_request(call.api, call.request), step_of(call)
    segments = _segments(call, request, {name: s for name, s in selectors.items() if s.step in (None, step)})
    return _Digested(
        bare,
        call.answered_by,
        {name: tuple(block.digest for block in found) for name, found in segments.items()},
        request.blocks[-1].digest if request.blocks else None,
        *((0.0, 0.0) if call.error else repeats.add(request)),
        sum(block.text_bytes for block in request.blocks),
        sum({block.path: block.text_bytes for name in stable for block in segments.get(name, ())}.values()),
    )


def _segments(call: Call, request: Request, selectors: dict[str, Selector]) -> dict[str, list[Block]]:
    """Each segment's blocks. A built-in segment leaves out what a path has claimed for another."""
    paths = {path for selector in selectors.values() for path in selector.paths}
    found = {path: select(call.request, request.blocks, path) for path in paths if path not in BUILT_IN}
    whole = [s for s in selectors.values() if not (s.after or s.before)]
    claimed = {block.path for selector in whole for path in selector.paths for block in found.get(path, ())}
    for name, own in built_in_segments(request.blocks, with_pack="knowledge_pack" in paths).items():
        found[name] = [block for block in own if block.path not in claimed] or own
    segments = {}
    for name, selector in selectors.items():
        chosen = [block for path in selector.paths for block in found.get(path, ())]
        if selector.after or selector.before:
            chosen = text_between(chosen, selector.after, selector.before)
        if "cache_settings" in selector.paths:
            chosen.append(Block("other", "", "", request.settings_digest(), 0, None, None))
        segments[name] = chosen
    return segments


def _fingerprints(contract: Contract, calls: list[dict[str, Digests]]) -> dict[str, Any]:
    """One fingerprint a segment, of every value that it took in any order, and where the stable ones were not."""
    fingerprints, varying, missing = {}, {}, {}
    for name in contract.selectors:
        values = Counter(call[name] for call in calls if name in call)
        absent = values.pop((), 0)
        if values:
            fingerprints[name] = sha256(repr(sorted(values)).encode()).hexdigest()
        if name in contract.stable_segments and len(values) > 1:
            varying[name] = len(values)
        if name in contract.stable_segments and absent:
            missing[name] = absent
    return {
        "segment_fingerprints": fingerprints,
        "fingerprint_method": FINGERPRINT_METHOD,
        "prompts_seen": bool(calls),
        "varying_segments": varying,
        "missing_segments": missing,
    }


def _step(name: str, group: list[_Digested], answered_endings: set[int | None], counts_cache: bool) -> Step:
    answered = [one for one in group if not one.call.error]
    usages = [one.call.usage for one in answered]
    known = [usage for usage in usages if usage.cached_share is not None]
    if counts_cache:
        # Some servers leave out a counter that is zero, which is to be believed of as many calls as were cold.
        cold = sum(one.segments is not None and one.repeated_share < _COLD_SHARE for one in answered)
        known += [usage for usage in usages if usage.input_tokens and usage.cache_read_tokens is None][:cold]
    outputs = [usage.output_tokens for usage in usages if usage.output_tokens is not None]
    tried_again = sum(bool(one.call.error) and one.ending in answered_endings for one in group)
    return Step(
        step_name=name,
        input_tokens=sum(usage.input_tokens or 0 for usage in known) if known else None,
        cached_input_tokens=sum(usage.cache_read_tokens or 0 for usage in known) if known else None,
        output_tokens=sum(outputs) if outputs else None,
        retry_count=tried_again + sum(one.call.attempts - 1 + one.call.route_retries for one in group),
        fallback_used=any(one.call.fallback for one in group),
        calls=len(answered),
        largest_output_tokens=max(outputs, default=None),
        unreported_calls=len(answered) - len(known),
        failed_calls=len(group) - len(answered) - tried_again,
        smallest_input_tokens=min((usage.input_tokens for usage in known if usage.input_tokens), default=None),
        stable_tokens=_stable_tokens(answered),
    )


def _stable_tokens(calls: list[_Digested]) -> int | None:
    """A low estimate of the tokens in a step's stable segments. Each bound is too high in some case; rarely all."""
    bounds = []
    for one in calls:
        usage = one.call.usage
        if usage.input_tokens and one.size_bytes:
            bounds += [usage.input_tokens * one.stable_bytes / one.size_bytes, one.stable_bytes / _LEAST_BYTES_A_TOKEN]
        if usage.cache_read_tokens and (usage.cached_share or 0) > _COLD_SHARE:
            bounds.append(usage.cache_read_tokens if one.size_bytes else 0)
    return int(min(bounds, default=0)) or None


def _reuse(by_step: dict[str, list[_Digested]]) -> Reuse | None:
    groups = [
        [one for one in group if not one.call.error and one.call.usage.input_tokens] for group in by_step.values()
    ]
    calls = [one for group in groups for one in group]
    if not calls or any(one.segments is None for one in calls):
        return None

    def share(of: Callable[[_Digested], float]) -> float:
        weights = [one.call.usage.input_tokens or 0 for one in calls]
        return min(
            1, round(sum(of(one) * weight for one, weight in zip(calls, weights, strict=True)) / sum(weights), 4)
        )

    # A log need not be in order, so the call that read least stands for each step's cold first call.
    ranked = [sorted((one.call.usage for one in group), key=lambda usage: usage.cached_share or 0) for group in groups]
    warm = [usage for group in ranked for usage in group[1:] or group]
    # Only a cold call writes the prefix, and so shows whether it was asked to live long.
    long_lived = any(one.call.usage.long_write_tokens for one in calls)
    repeated_share = share(lambda one: one.repeated_share)
    marked_share = share(lambda one: one.marked_share)
    input_tokens = sum(one.call.usage.input_tokens or 0 for one in calls)
    cached, unearned = sum(usage.cache_read_tokens or 0 for usage in warm), 0
    cold_start_ratio = share(lambda one: one.call.usage.cached_share or 0)
    began_warm = all((one.call.usage.cached_share or 0) > _COLD_SHARE for one in calls)
    if began_warm:
        cold_start_ratio = round(cold_start_ratio * (1 - 1 / len(calls)), 4)
    # Where stored files or state hold most of the tokens, shares of bytes say nothing about them.
    if began_warm and sum(one.size_bytes for one in calls) >= _LEAST_BYTES_A_TOKEN * input_tokens:
        cold_start_ratio = min(cold_start_ratio, repeated_share)
        if repeated_share > _COLD_SHARE:
            # An earlier run of the same requests warmed even the parts that production sends only once.
            unearned = max(0, cached - round(repeated_share * input_tokens))
    return Reuse(
        repeated_share=repeated_share,
        marked_share=marked_share,
        cold_start_ratio=cold_start_ratio,
        long_lived=long_lived,
        warm_calls=len(warm),
        warm_input_tokens=sum(usage.input_tokens or 0 for usage in warm),
        warm_cached_tokens=cached - unearned,
        warm_written_tokens=sum(usage.cache_write_tokens or 0 for usage in warm) + (unearned if marked_share else 0),
        warm_long_written_tokens=sum(usage.long_write_tokens or 0 for usage in warm),
    )
