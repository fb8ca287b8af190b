"""Choose a minimum ratio from past runs."""

from math import floor

from capkit.contracts.record import Record

LEAST_MARGIN = 0.05


def propose_threshold(records: list[Record]) -> tuple[float, str] | None:
    """A minimum that an unchanged workflow clears from a cold cache, and why; None if next to nothing is cached."""
    runs = [record for record in records if record.totals.ratio is not None]
    ratios = [cold_start_ratio(record) for record in runs]
    if not runs:
        return None
    lowest, spread = min(ratios), max(ratios) - min(ratios)
    # One warm call's worth: two first calls may start together, or an entry may be evicted.
    one_more = max(ratio / max(record.calls - 1, 1) for ratio, record in zip(ratios, runs, strict=True))
    margin = max(LEAST_MARGIN, min(max(one_more, spread), lowest / 2))
    minimum = floor(round((lowest - margin) * 100, 6)) / 100
    if minimum <= 0:
        return None
    observed = "The one observed run has" if len(runs) == 1 else f"The lowest of {len(runs)} observed runs has"
    return minimum, (
        f"{observed} a ratio of {lowest:.2f} when its first calls are counted as cold. The minimum lies {margin:.2f} "
        f"below that, to allow for one more cold call and for differences between runs ({spread:.2f} so far)."
    )


def cold_start_ratio(record: Record) -> float:
    """The ratio that the run would have had if no earlier run had warmed the cache."""
    if record.reuse:
        return record.reuse.cold_start_ratio
    # Without the prompts, take a run in which every step read the cache to have started warm.
    reads = [step.cached_input_tokens or 0 for step in record.steps]
    first = reads[0] / record.steps[0].calls if len(reads) > 1 and all(reads) and record.steps[0].calls else 0
    return max(0, (record.totals.ratio or 0) - first / (record.totals.input_tokens or 1))
