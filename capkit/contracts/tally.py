"""Turn a log, or one route of a run, into its record. Each call is reduced to counts and digests as it is read."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from capkit.apis.models import family_of, known_model, listed_family, model_facts, model_name, same_model
from capkit.apis.prompt import SEGMENTS, Request, common_start
from capkit.apis.values import as_dict
from capkit.calls import Call
from capkit.contracts.contract import Contract, Selector, find_segments, own_request
from capkit.contracts.markers import CallMarkers, call_markers, is_long, step_markings
from capkit.contracts.record import FINGERPRINT_METHOD, SEVERAL, Record, Reuse, Source, Step, add_up, first_value
from capkit.errors import CapkitError, suggest
from capkit.groups import grouped
from capkit.logs import read_logs
from capkit.logs.names import digest, shown_model
from capkit.runs import Run, load_run, recorded_run
from capkit.runs.folder import holds_run
from capkit.sample import read_sample

Digests = tuple[int, ...]

# A workload that a log does not name is called after its model and its prompt. A step must outlive a change of model.
_MODEL_IN_NAME = re.compile(r".+(?=-[0-9a-f]{6}$)")
_TEXTS_KEPT = 64  # bounds the prompt text held in memory
# Even digits and code take more bytes a token than this. With fewer, the tokens are not in the request's text.
_LEAST_BYTES_A_TOKEN = 1.5
# A call that repeats or reads less of its prompt than this is cold: a chat template or a greeting matches by itself.
_COLD_SHARE = 0.1


class Calls(NamedTuple):
    """A stream of calls, and the run and route that they came from unless that was a log."""

    stream: Iterator[Call]
    run: Run | None = None
    route: str | None = None


def read_calls(source: Source, *, compared: bool) -> Calls:
    """Open a log or a run. Of two routes, the second is the one `compared` and the first the one to compare with."""
    path, route = source.path, source.route
    first = first_value(path)
    if holds_run(path):
        run = load_run(path)
    elif len(as_dict(as_dict(first).get("responses"))) > 1:
        run = recorded_run(read_sample(path).rows)
    elif route:
        raise CapkitError(f"{path} is a log, which has no routes to choose from. Leave the route out.")
    else:
        return Calls(_logged(path) if first is not None or path.is_dir() else iter(()))
    names = list(run.routes)
    if route is None and compared and len(names) > 2:
        raise CapkitError(f"{path} has the routes {', '.join(names)}. Choose one: {source.advice('route', names[-1])}.")
    route = route or names[-1 if compared else 0]
    if route not in names:
        raise CapkitError(f"{path} has no route `{route}`. {suggest(route, names)}")
    return Calls(_replayed(run, route), run, route)


def _logged(path: Path) -> Iterator[Call]:
    for call in read_logs([path]):
        # With no request in the log, its `model` may be whatever the gateway answered.
        if not call.request and call.model == call.answered_by:
            call = replace(call, model=known_model(call.model or ""))
        if not call.response_cached:  # No model was called, and its counts are another call's.
            yield call


def _replayed(run: Run, route: str) -> Iterator[Call]:
    for call in run.calls:
        # The replay's own repeats would always hit, and the workflow never makes them.
        if call.route == route and not (call.repeat or call.response_cached):
            # The row's request rather than the one sent: capkit's translation is no change of the application's.
            api = call.api if route in call.row.requests else call.row.api
            yield replace(call, api=api, simulated=run.routes[route].simulated)


def step_of(call: Call) -> str:
    """The step of the workflow that a call belongs to."""
    return call.step or _MODEL_IN_NAME.sub("prompt", call.row.workload)


class _CallSummary(NamedTuple):
    call: Call  # without its request and its answer
    answered_by: str | None
    segments: dict[str, Digests] | None = None  # None where the log has no whole request
    last_block: int | None = None  # its digest, by which a retry is recognised
    repeated_share: float = 0
    marked_share: float = 0
    size_bytes: int = 0
    stable_bytes: int = 0
    markers: CallMarkers | None = None


def tally(contract: Contract, calls: Iterable[Call]) -> Record:
    """The record of these calls, or of those among them whose workload is the contract's workflow."""
    selectors, repeats = contract.selectors, _Repeats()
    everything = [_summarise(call, selectors, contract.stable_segments, repeats) for call in calls]
    summaries = [one for one in everything if one.call.row.workload == contract.workflow] or everything
    by_step = grouped(summaries, lambda one: step_of(one.call))
    answered = [one for one in summaries if not one.call.error]
    answered_blocks = {one.last_block for one in answered} - {None}
    counts_cache = any(one.call.usage.cache_read_tokens is not None for one in answered)
    steps = [_step(name, group, answered_blocks, counts_cache) for name, group in by_step.items()]
    requested = {one.call.model for one in summaries if one.call.model}
    resolved = {one.answered_by for one in answered if one.answered_by}
    weight = sum(one.call.row.weight for one in everything)
    fields: dict[str, Any] = _model_fields(contract, requested, resolved)
    markings = [
        marking
        for name, group in by_step.items()
        for marking in step_markings(name, [one.markers for one in group if one.markers and not one.call.error])
    ]
    return Record(
        contract_id=contract.contract_id,
        steps=steps,
        totals=add_up(steps),
        simulated=any(one.call.simulated for one in summaries),
        reuse=_reuse(by_step),
        markings=markings or None,
        traffic_share=min(1, sum(one.call.row.weight for one in summaries) / weight) if weight else 1,
        **fields,
        **_fingerprints(contract, [one.segments for one in summaries if one.segments is not None]),
    )


def _model_fields(contract: Contract, requested: set[str], resolved: set[str]) -> dict[str, str | None]:
    """A record's models, under names that are safe to share. A digest in place of a name still shows a change."""
    shown = {
        name for name in requested if name == contract.requested_model or not shown_model(name).startswith("model-")
    }

    def label(name: str) -> str:
        if name in shown:
            return name
        if any(same_model(name, asked) for asked in shown):
            return model_name(name)
        return known_model(name) or digest(listed_family(name) or "unlisted", name, digits=8)

    def family(name: str) -> str:
        named = family_of(name) == family_of(contract.resolved_model_family or "")
        return family_of(name if named else label(name))

    return {
        "requested_model": _joined(map(label, requested)),
        "resolved_model": _joined(map(label, resolved)),
        "provider_family": _joined(map(family, resolved)),
    }


def _joined(names: Iterable[str]) -> str | None:
    return SEVERAL.join(sorted(set(names))) or None


class _Repeats:
    """How much of each prompt repeats the start of an earlier one: the most that any route could cache."""

    # Whole blocks match by `Request.prefixes`, as in a trace. A trace cannot give this share: it matches inside a block
    # only in coarse steps and for automatic caches, and stored baselines hold a share measured to the character.

    def __init__(self) -> None:
        self._sent: set[int] = set()
        self._next_text: dict[Digests, str] = {}

    def add(self, request: Request) -> tuple[float, float]:
        """Note a prompt. Return the share of it that was sent before, and the share that also lies before a marker."""
        chain, count = request.prefixes, len(request.blocks)
        while count and chain.digests[count] not in self._sent:
            count -= 1
        self._sent.update(chain.digests)
        repeated: float = chain.sizes[count]
        settings = {segment: request.settings_up_to(segment) for segment in SEGMENTS}
        for at, block in enumerate(request.blocks[count:], count):
            # A setting breaks the prefix where its segment starts, so the digest before that place leaves it out.
            place = (chain.digests[at], *settings[block.segment])
            share = self._shared_start(place, block.text) if block.text else 0
            if at == count:
                repeated += (chain.sizes[at + 1] - chain.sizes[at]) * share
        size, marked = chain.sizes[-1], chain.sizes[max(chain.marked, default=0)]
        return (repeated / size, min(repeated, marked) / size) if size else (0.0, 0.0)

    def _shared_start(self, place: Digests, text: str) -> float:
        """Automatic caches also match inside a block, so compare with the last text that stood in this place."""
        last = self._next_text.pop(place, "")
        self._next_text[place] = text
        if len(self._next_text) > _TEXTS_KEPT:
            del self._next_text[next(iter(self._next_text))]
        return common_start(text, last) / len(text)


def _summarise(call: Call, selectors: dict[str, Selector], stable: list[str], repeats: _Repeats) -> _CallSummary:
    bare = replace(call, row=replace(call.row, request={}, requests={}), body=None)
    if call.problem:
        return _CallSummary(bare, call.answered_by)
    request, step = own_request(call.api, call.request), step_of(call)
    of_step = {name: selector for name, selector in selectors.items() if selector.step in (None, step)}
    segments = find_segments(call.request, request, of_step)
    # The name that was asked for may be an alias, which says nothing of how the model caches.
    rule = model_facts(call.model if model_facts(call.model).caches else call.answered_by)
    return _CallSummary(
        bare,
        call.answered_by,
        {name: tuple(block.digest for block in of_segment) for name, of_segment in segments.items()},
        request.blocks[-1].digest if request.blocks else None,
        *((0.0, 0.0) if call.error else repeats.add(request)),
        sum(block.text_bytes for block in request.blocks),
        sum({block.path: block.text_bytes for name in stable for block in segments.get(name, ())}.values()),
        call_markers(request, {name: segments[name] for name in stable if name in segments}, rule),
    )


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


def _step(name: str, group: list[_CallSummary], answered_blocks: set[int | None], counts_cache: bool) -> Step:
    answered = [one for one in group if not one.call.error]
    usages = [one.call.usage for one in answered]
    known = [usage for usage in usages if usage.cached_share is not None]
    if counts_cache:
        # Some servers leave out a counter that is zero. Accept that for as many calls as were cold.
        cold = sum(one.segments is not None and one.repeated_share < _COLD_SHARE for one in answered)
        known += [usage for usage in usages if usage.input_tokens and usage.cache_read_tokens is None][:cold]
    outputs = [usage.output_tokens for usage in usages if usage.output_tokens is not None]
    tried_again = sum(bool(one.call.error) and one.last_block in answered_blocks for one in group)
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


def _stable_tokens(calls: list[_CallSummary]) -> int | None:
    """A low estimate of the tokens in a step's stable segments. Each bound is too high in some case; rarely all."""
    bounds = []
    for one in calls:
        usage = one.call.usage
        if usage.input_tokens and one.size_bytes:
            bounds += [usage.input_tokens * one.stable_bytes / one.size_bytes, one.stable_bytes / _LEAST_BYTES_A_TOKEN]
        if usage.cache_read_tokens and (usage.cached_share or 0) > _COLD_SHARE:
            bounds.append(usage.cache_read_tokens if one.size_bytes else 0)
    return int(min(bounds, default=0)) or None


def _reuse(by_step: dict[str, list[_CallSummary]]) -> Reuse | None:
    groups = [
        [one for one in group if not one.call.error and one.call.usage.input_tokens] for group in by_step.values()
    ]
    calls = [one for group in groups for one in group]
    if not calls or any(one.segments is None for one in calls):
        return None

    input_tokens = sum(one.call.usage.input_tokens or 0 for one in calls)

    def share(of: Callable[[_CallSummary], float]) -> float:
        return min(1, round(sum(of(one) * (one.call.usage.input_tokens or 0) for one in calls) / input_tokens, 4))

    # A log need not be in order, so the call that read least stands for each step's cold first call.
    ranked = [sorted((one.call.usage for one in group), key=lambda usage: usage.cached_share or 0) for group in groups]
    warm = [usage for group in ranked for usage in group[1:] or group]
    # Only a cold call writes the prefix, and so shows whether it was asked to live long.
    long_lived = any(one.call.usage.long_write_tokens for one in calls)
    asked_long = [one.call.usage for one in calls if one.markers and any(is_long(m) for m, _ in one.markers.markers)]
    cold_writes = [usage for usage in asked_long if usage.cache_write_tokens and not usage.cache_read_tokens]
    repeated_share = share(lambda one: one.repeated_share)
    marked_share = share(lambda one: one.marked_share)
    cached, prewarmed = sum(usage.cache_read_tokens or 0 for usage in warm), 0
    cold_start_ratio = share(lambda one: one.call.usage.cached_share or 0)
    began_warm = all((one.call.usage.cached_share or 0) > _COLD_SHARE for one in calls)
    if began_warm:
        cold_start_ratio = round(cold_start_ratio * (1 - 1 / len(calls)), 4)
    # Where stored files or state hold most of the tokens, shares of bytes say nothing about them.
    if began_warm and sum(one.size_bytes for one in calls) >= _LEAST_BYTES_A_TOKEN * input_tokens:
        cold_start_ratio = min(cold_start_ratio, repeated_share)
        if repeated_share > _COLD_SHARE:
            # An earlier run of the same requests warmed even the parts that production sends only once.
            prewarmed = max(0, cached - round(repeated_share * input_tokens))
    return Reuse(
        repeated_share=repeated_share,
        marked_share=marked_share,
        cold_start_ratio=cold_start_ratio,
        long_lived=long_lived,
        warm_calls=len(warm),
        warm_input_tokens=sum(usage.input_tokens or 0 for usage in warm),
        warm_cached_tokens=cached - prewarmed,
        warm_written_tokens=sum(usage.cache_write_tokens or 0 for usage in warm) + (prewarmed if marked_share else 0),
        warm_long_written_tokens=sum(usage.long_write_tokens or 0 for usage in warm),
        short_lived=not long_lived and {usage.long_write_tokens for usage in cold_writes} == {0},
    )
