"""The contract: what a workflow's owners expect to stay the same."""

from difflib import get_close_matches
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from capkit.apis.segments import BUILT_IN, parse_path
from capkit.errors import CapkitError
from capkit.files import FORMAT, StrPath, check_format, read_json

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=10**15)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Selector(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Where a segment is found in a request."""

    path: str | list[str]  # built-in segments or paths
    step: str | None = None  # only in this step's calls
    after: str = ""  # only the text between these two delimiters
    before: str = ""

    @property
    def paths(self) -> list[str]:
        """The path or paths, as a list."""
        return [self.path] if isinstance(self.path, str) else self.path


class Contract(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One workflow's cache contract. A limit that is left out is not checked."""

    contract_id: str
    workflow: str | None = None
    owner: str | None = None
    client_surface: str | None = None
    requested_model: str | None = None
    resolved_model_family: str | None = None
    pricing_source: str | None = None
    pricing_version: str | None = None
    pricing_checked_at: str | None = None
    effective_group: str | None = None
    stable_segments: list[str]
    variable_segments: list[str] = []
    segments: dict[str, str | list[str] | Selector] = {}
    minimum_cached_input_ratio: float
    threshold_reason: str | None = None
    maximum_output_tokens: Count | None = None  # in any one call
    maximum_retry_count: Count | None = None  # in the whole run
    allow_fallback: bool = False
    calls_per_day: Annotated[float, Meta(gt=0, le=1e12)] | None = None
    format: int = FORMAT

    def __post_init__(self) -> None:
        if not 0 <= self.minimum_cached_input_ratio <= 1:
            raise ValueError("minimum_cached_input_ratio is a share of 1: write 0.7 for 70%")
        if both := set(self.stable_segments) & set(self.variable_segments):
            raise ValueError(f"{min(both)} is listed as both stable and variable: keep one")
        for name, selector in self.selectors.items():
            try:
                for path in selector.paths:
                    parse_path(path)
            except ValueError as error:
                raise ValueError(f"segments.{name}: {error}") from None

    @property
    def selectors(self) -> dict[str, Selector]:
        """Where each listed segment is found. A name that is neither defined nor built in is found nowhere."""
        names = [*self.stable_segments, *self.variable_segments]
        given = {name: self.segments.get(name, name if name in BUILT_IN else []) for name in names}
        return {name: value if isinstance(value, Selector) else Selector(value) for name, value in given.items()}


def read_contract(path: StrPath) -> Contract:
    """Read a contract. Notes of the user's own may stand beside its keys, but a misspelt limit would go unchecked."""
    stored = read_json(path)
    if isinstance(stored, dict) and "totals" in stored:
        raise CapkitError(f"{path}: this is a run record. Name the contract first, then the candidate.")
    for key in stored if isinstance(stored, dict) else ():
        close = get_close_matches(key.lower(), Contract.__struct_fields__, n=1, cutoff=0.7)
        if close and key not in Contract.__struct_fields__:
            raise CapkitError(f"{path}: unknown key `{key}`. Did you mean `{close[0]}`?")
    return convert(stored, Contract, path, "contract")


def convert(stored: Any, kind: type[T], path: StrPath, noun: str) -> T:
    """Check stored JSON against a record's fields."""
    check_format(stored, path)
    try:
        return msgspec.convert(stored, kind, strict=False)
    except msgspec.ValidationError as error:
        raise CapkitError(f"{path}: not a valid {noun}: {error}. Mend that field, or name another file.") from None
