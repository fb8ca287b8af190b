"""The run record, which is one run as counts and fingerprints with no prompt text, and the baseline file."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from capkit.contracts.contract import Count, convert
from capkit.errors import CapkitError
from capkit.files import FORMAT, StrPath, UnreadableError, json_rows, open_bytes, read_json
from capkit.prices.rates import Rates

Share = Annotated[float, Meta(ge=0, le=1)]

FINGERPRINT_METHOD = "capkit-1"
SEVERAL = ", "  # joins the models, or the families, of a run that met more than one


class Source(NamedTuple):
    """A run record, a run folder or a log, and what the user says about the run."""

    path: Path
    route: str | None = None
    run_id: str | None = None
    config: Path | None = None
    # Pricing evidence that only the user can know, under the record's field names.
    pricing_source: str | None = None
    pricing_version: str | None = None
    pricing_checked_at: str | None = None
    effective_group: str | None = None
    advice: Callable[[str, str], str] = "pass `--{} {}`".format  # how to give one of these a value, for messages


class Totals(Struct, frozen=True, kw_only=True):
    """Token buckets. None means not reported, which is not zero."""

    input_tokens: Count | None = None  # including cache reads and writes
    cached_input_tokens: Count | None = None
    output_tokens: Count | None = None
    retry_count: Count = 0

    @property
    def ratio(self) -> float | None:
        """The cached-input ratio."""
        if not self.input_tokens or self.cached_input_tokens is None:
            return None
        return self.cached_input_tokens / self.input_tokens


class Step(Totals, frozen=True, kw_only=True):
    """All the calls of one step of the workflow."""

    step_name: str = ""
    fallback_used: bool = False
    calls: Count = 1
    largest_output_tokens: Count | None = None
    unreported_calls: Count = 0  # succeeded without usable counts, and so add no tokens here
    failed_calls: Count = 0  # failed and were not tried again; not among `calls`
    smallest_input_tokens: Count | None = None
    stable_tokens: Count | None = None  # at least this many of each call's input tokens are in stable segments


class Reuse(Struct, frozen=True):
    """How much the requests themselves left for a cache to find, whatever the route delivered."""

    repeated_share: Share  # of prompt bytes, those that repeat the start of an earlier call
    marked_share: Share  # those of them that lie before a cache marker
    cold_start_ratio: Share  # the ratio without the reads that only an earlier run can have paid for
    long_lived: bool  # the cache was written at the longer lifetime
    warm_calls: Count  # the calls that could read the cache, and their tokens
    warm_input_tokens: Count
    warm_cached_tokens: Count
    warm_written_tokens: Count
    warm_long_written_tokens: Count
    short_lived: bool = False  # cold calls asked for the longer lifetime, and usage shows writes at the usual one


class Marker(Struct, frozen=True):
    """A place where a call asks for a cache entry to end, or where its provider ends one automatically."""

    place: Annotated[str, Meta(pattern=r"^[\w .\[\]]{1,100}\Z")]  # a block's path, or the setting that asks
    ttl_s: Annotated[int, Meta(gt=0, le=10**9)]
    segment: str | None  # the stable segment that it sits on
    covers: tuple[tuple[str, Count], ...]  # how many blocks of each stable segment lie before it
    stable_share: Share  # the same, of the bytes of them all
    shared: bool = True  # False behind text that varies, where only the same conversation reads the entry


class Marking(Struct, frozen=True):
    """The calls of one step that have the same markers."""

    step: str
    calls: Annotated[int, Meta(gt=0, le=10**15)]
    blocks: tuple[tuple[str, Count], ...]  # how many each stable segment has
    markers: tuple[Marker, ...]


class Record(Struct, frozen=True, kw_only=True):
    """A run record. The fields after `verdict` are capkit's own, and a record from elsewhere may lack them."""

    run_id: str = "unnamed"
    contract_id: str
    checked_at: str | None = None
    requested_model: str | None = None
    resolved_model: str | None = None
    provider_family: str | None = None
    pricing_source: str | None = None
    pricing_checked_at: str | None = None
    pricing_version: str | None = None
    effective_group: str | None = None
    segment_fingerprints: dict[str, str | int | None] = {}
    steps: list[Step] = []
    totals: Totals
    verdict: str | None = None
    format: int = FORMAT
    simulated: bool = False
    route: str | None = None
    fingerprint_method: str | None = None
    prompts_seen: bool = True
    varying_segments: dict[str, int] = {}  # how many different values each took
    missing_segments: dict[str, int] = {}  # from how many calls
    reuse: Reuse | None = None
    markings: list[Marking] | None = None  # None: not recorded
    incomplete: bool = False  # the run stopped early
    traffic_share: Share = 1.0  # this workflow's part of the calls that it was picked from
    rates: Rates | None = None
    copied_from_contract: list[str] = []  # pricing fields that nothing observed

    @property
    def calls(self) -> int:
        """The calls that succeeded."""
        return sum(step.calls for step in self.steps)

    @property
    def retry_count(self) -> int:
        """The retries of the whole run."""
        return max(self.totals.retry_count, sum(step.retry_count for step in self.steps))

    @property
    def fallback_used(self) -> bool:
        """Whether any step fell back to another route."""
        return any(step.fallback_used for step in self.steps)

    @property
    def largest_output_tokens(self) -> int:
        """The output of the longest answer. Tokens that no step accounts for count as one answer."""
        unaccounted = (self.totals.output_tokens or 0) - sum(step.output_tokens or 0 for step in self.steps)
        return max([unaccounted, *(step.largest_output_tokens or step.output_tokens or 0 for step in self.steps)])

    @property
    def cold_start_ratio(self) -> float:
        """The ratio that the run would have had if no earlier run had warmed the cache."""
        if self.reuse:
            return self.reuse.cold_start_ratio
        # Without the prompts, take a run in which every step read the cache to have started warm.
        reads = [step.cached_input_tokens or 0 for step in self.steps]
        first = reads[0] / self.steps[0].calls if len(reads) > 1 and all(reads) and self.steps[0].calls else 0
        return max(0, (self.totals.ratio or 0) - first / (self.totals.input_tokens or 1))


class Change(Struct, frozen=True, kw_only=True):
    """Why a baseline was replaced, and by whom."""

    baseline_change_id: str = ""
    contract_id: str = ""
    reason: str = ""
    expected_effect: str = ""
    approved_by: str = ""
    pricing_version: str | None = None
    rollback_signal: str = ""
    blessed_at: str | None = None
    run_id: str | None = None
    seal: str | None = None  # of the record that was blessed
    replaced: Record | None = None


class _History(Struct):
    baseline_changes: list[Change] = []


def add_up(steps: list[Step]) -> Totals:
    """The totals of the steps that report their counts."""
    known = [step for step in steps if step.input_tokens is not None and step.cached_input_tokens is not None]
    outputs = [step.output_tokens for step in steps if step.output_tokens is not None]
    return Totals(
        input_tokens=sum(step.input_tokens or 0 for step in known) if known else None,
        cached_input_tokens=sum(step.cached_input_tokens or 0 for step in known) if known else None,
        output_tokens=sum(outputs) if outputs else None,
        retry_count=sum(step.retry_count for step in steps),
    )


def first_value(path: Path) -> Any:
    """The first JSON value in a file, which tells its kind. None for a folder or an empty file, and {} for CSV."""
    try:
        return None if path.is_dir() else next(json_rows(path, on_text=lambda line: None), (0, None))[1]
    except UnreadableError:
        from capkit.logs.rows import find_header  # A check of two records need not wait for the log readers.

        with open_bytes(path) as file:
            if find_header(file.peek()):
                return {}
        raise


def _is_record(stored: Any) -> bool:
    """Whether stored JSON is meant as a run record, rather than as a logged call."""
    return isinstance(stored, dict) and bool(stored.keys() & {"totals", "segment_fingerprints"})


def _parse_record(stored: Any, where: StrPath) -> Record:
    """Check a stored run record. A CI job's number may stand as its id."""
    if isinstance(stored, dict) and isinstance(stored.get("run_id"), int):
        stored = stored | {"run_id": str(stored["run_id"])}
    return convert(stored, Record, where, "run record")


def read_records(path: Path) -> list[Record]:
    """The run records in a file; none if it holds something else."""
    if not _is_record(first_value(path)):
        return []
    return [_parse_record(value, f"{path}, line {line}") for line, value in json_rows(path)]


def read_baseline(path: StrPath) -> tuple[Record | None, list[Change]]:
    """The approved record and its changes, oldest first; no record where the file does not exist yet."""
    if not Path(path).exists():
        return None, []
    if not _is_record(first_value(Path(path))):
        raise CapkitError(
            f"{path}: not a baseline. Name a file that `capkit bless` wrote, or a new one for it to write."
        )
    stored = read_json(path)
    return _parse_record(stored, path), convert(stored, _History, path, "baseline").baseline_changes


def read_change(path: StrPath) -> Change:
    """Read a change record that was written in advance."""
    return convert(read_json(path), Change, path, "baseline change record")
