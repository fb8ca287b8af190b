"""Propose a contract, and its minimum ratio, from runs that are known to be good."""

from collections import Counter
from collections.abc import Iterable
from math import floor
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from capkit.calls import Call
from capkit.contracts import read_candidate
from capkit.contracts.contract import Contract, Selector, built_in_segments, own_request, plain_path
from capkit.contracts.record import SEVERAL, Record, Source, read_records
from capkit.contracts.tally import read_calls, step_of
from capkit.errors import CapkitError, suggest

_SURFACES = {"messages": "anthropic-messages", "chat": "openai-compatible-chat", "responses": "openai-responses"}
_VARIABLE = ["user_question", "conversation_tail"]
# Answers vary far more in length than a few runs show, and the limit is there to catch a runaway one.
_OUTPUT_HEADROOM = 4
_LEAST_OUTPUT_LIMIT_TOKENS = 1000
_SPARE_RETRIES = 1  # any provider fails a call now and then
_LEAST_MARGIN = 0.05  # a few runs that agree do not show how far the next one may differ
_LARGEST_MARGIN_SHARE = 0.5  # of the lowest ratio; any wider, and a run that loses most of its cache would pass


class _Common(NamedTuple):
    """The blocks, as (path, digest), with which one part of the prompt has begun in every call so far."""

    blocks: list[tuple[str, int]]
    whole: bool  # nothing has ever followed them


Outline = dict[str, _Common]


def draft_contract(
    sources: list[Source], workflow: str | None = None, owner: str | None = None
) -> tuple[Contract, list[str]]:
    """A contract that every one of these runs meets, and notes on what its reviewer should look at."""
    stored = {source.path: read_records(source.path) for source in sources}
    raw = [source for source in sources if not stored[source.path]]
    segments, apis, notes = _propose_segments(raw, workflow)
    contract = Contract(
        contract_id=f"{workflow or 'workflow'}_cache",
        workflow=workflow,
        owner=owner,
        client_surface=SEVERAL.join(sorted(_SURFACES.get(api, api) for api in apis)) or None,
        stable_segments=list(segments),
        variable_segments=_VARIABLE,
        segments={name: selector for name, selector in segments.items() if selector != Selector(name)},
        minimum_cached_input_ratio=0,
    )
    records = [record for held in stored.values() for record in held]
    if not raw:
        if len({record.contract_id for record in records}) > 1:
            raise CapkitError("These records belong to several contracts. Name those of one workflow.")
        names = {name: _is_stable(name, records) for record in records for name in record.segment_fingerprints}
        stable = [name for name, same in names.items() if same]
        variable = [name for name in names if name not in stable]
        contract = replace(
            contract, contract_id=records[0].contract_id, stable_segments=stable, variable_segments=variable
        )
        notes.append("Records do not say where their segments lie: copy `segments` from the contract that made them.")
    records += [read_candidate(contract, source, compared=False) for source in raw]
    if not contract.stable_segments:
        notes.append("No part of the prompt was the same in every call, so only the ratio is guarded.")
    return _with_limits(contract, records, sources[0].path), notes


def propose_minimum(cold_start_ratios: Iterable[float], calls: Iterable[int]) -> tuple[float, str] | None:
    """A minimum that runs like these clear from a cold cache, and why; None if next to nothing is cached."""
    ratios = list(cold_start_ratios)
    if not ratios:
        return None
    lowest, spread = min(ratios), max(ratios) - min(ratios)
    # One warm call's worth: two first calls may start together, or an entry may be evicted.
    one_more = max(ratio / max(count - 1, 1) for ratio, count in zip(ratios, calls, strict=True))
    margin = max(_LEAST_MARGIN, min(max(one_more, spread), lowest * _LARGEST_MARGIN_SHARE))
    minimum = floor(round((lowest - margin) * 100, 6)) / 100
    if minimum <= 0:
        return None
    observed = "The one observed run has" if len(ratios) == 1 else f"The lowest of {len(ratios)} observed runs has"
    return minimum, (
        f"{observed} a ratio of {lowest:.2f} when its first calls are counted as cold. The minimum lies {margin:.2f} "
        f"below that, to allow for one more cold call and for differences between runs ({spread:.2f} so far)."
    )


def _is_stable(name: str, records: list[Record]) -> bool:
    same = len({record.segment_fingerprints.get(name) for record in records}) == 1
    return same and name not in _VARIABLE and not any(name in record.varying_segments for record in records)


def _with_limits(contract: Contract, records: list[Record], path: Path) -> Contract:
    counted = [record for record in records if record.totals.ratio is not None]
    proposal = propose_minimum([record.cold_start_ratio for record in counted], [record.calls for record in counted])
    if proposal is None:
        raise CapkitError(
            f"{path}: from a cold start next to nothing is reported as cached, so there is no ratio to guard. Draft "
            "from runs of several calls that share a prefix, on a route that reports its cached tokens."
        )
    last, longest = records[-1], max(record.largest_output_tokens for record in records)
    return replace(
        contract,
        requested_model=last.requested_model,
        resolved_model_family=last.provider_family,
        pricing_source=last.pricing_source,
        pricing_version=last.pricing_version,
        effective_group=last.effective_group,
        minimum_cached_input_ratio=proposal[0],
        threshold_reason=proposal[1],
        maximum_output_tokens=max(_LEAST_OUTPUT_LIMIT_TOKENS, _OUTPUT_HEADROOM * longest) if longest else None,
        maximum_retry_count=max(record.retry_count for record in records) + _SPARE_RETRIES,
        allow_fallback=any(record.fallback_used for record in records),
    )


def _propose_segments(sources: list[Source], workflow: str | None) -> tuple[dict[str, Selector], set[str], list[str]]:
    """What stayed the same in all calls, or failing that in all calls of a step; the APIs met; and notes."""
    outlines: dict[tuple[str, str], Outline] = {}
    counts: Counter[str] = Counter()
    apis: dict[str, set[str]] = {}
    for source in sources:
        for call in read_calls(source, compared=False).stream:
            if not call.problem:
                key = call.row.workload, step_of(call)
                outlines[key] = _common([_outline(call), *filter(None, [outlines.get(key)])])
                counts[step_of(call)] += 1
                apis.setdefault(call.row.workload, set()).add(call.api)
    if workflow in apis:
        apis = {workflow: apis[workflow]}
    elif workflow and len(apis) > 1 and counts.keys() == apis.keys():
        raise CapkitError(f"No calls are of the workload `{workflow}`. {suggest(workflow, apis)}")
    kept = [(step, outline) for (workload, step), outline in outlines.items() if workload in apis]
    by_step = {step: _common([outline for name, outline in kept if name == step]) for step, _ in kept}
    shared = _stable(_common(list(by_step.values())), None) if by_step else {}
    segments, notes = dict(shared), []
    for step, outline in by_step.items():
        own = _stable(outline, step) if counts[step] > 1 else {}
        segments |= {f"{step}.{name}": selector for name, selector in own.items() if _adds(selector, shared.get(name))}
        for name in ("tool_schema", "system_policy"):
            if not outline[name].whole:
                notes.append(
                    f"In step {step}, {name} differs between calls, so nothing after that place can be cached."
                )
    return segments, set().union(*apis.values()), notes


def _adds(own: Selector, shared: Selector | None) -> bool:
    return shared is None or own.path != shared.path


def _outline(call: Call) -> Outline:
    blocks = own_request(call.api, call.request).blocks
    parts = built_in_segments(blocks, with_pack=False)
    # Only what comes before the question can be context that every call shares.
    end = blocks.index(parts["user_question"][0]) if parts["user_question"] else len(blocks)
    parts["knowledge_pack"] = [block for block in blocks[:end] if block.segment == "messages"]
    names = ("tool_schema", "system_policy", "knowledge_pack")
    return {name: _Common([(plain_path(block), block.digest) for block in parts[name]], True) for name in names}


def _common(outlines: list[Outline]) -> Outline:
    common = {}
    for name, first in outlines[0].items():
        parts = [outline[name] for outline in outlines]
        rows = zip(*(part.blocks for part in parts), strict=False)
        differs = [len({digest for _, digest in row}) > 1 for row in rows]
        length = [*differs, True].index(True)
        common[name] = _Common(first.blocks[:length], all(part.whole and len(part.blocks) == length for part in parts))
    return common


def _stable(outline: Outline, step: str | None) -> dict[str, Selector]:
    """A built-in segment where the whole of it is stable, and otherwise the paths of its stable start."""
    return {
        name: Selector(name if whole and name != "knowledge_pack" else [path for path, _ in blocks], step)
        for name, (blocks, whole) in outline.items()
        if blocks
    }
