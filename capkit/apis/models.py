"""What a model's name says: what its provider documents, which model it is in another spelling, and its family."""

import re
import tomllib
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec

USUAL_TTL_S = 300

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_PUBLIC_START = re.compile("|".join(_TABLE["names"]["public_starts"]))
_SIZE_OR_VERSION = re.compile("|".join([r"[a-z]?\d{1,3}[a-z]?", *_TABLE["names"]["sizes"]]))
_FAMILY_BY_WORD = {word: family for family, words in _TABLE["families"].items() for word in words}
_NAME_PART = re.compile(r"[a-z]{1,9}\d{0,4}|[a-z]?\d{1,8}[a-z]{0,2}")
# Words of a name that do not make it another model, and the dates and revisions that snapshots add.
_IGNORED_WORDS = {"latest", "preview", "chat", "instruct", "regional", "global", "0"}
_SNAPSHOT = re.compile(r"[-@](20\d\d-?\d\d-?\d\d|\d\d-(20)?\d\d|\d{3,4})\b|-v\d+(:\d+)?$")
_DATE = r"20\d\d-?\d\d-?\d\d"

# What a request can ask that some model's own API answers with a 400.
Setting = Literal[
    "thinking budget",
    "adaptive thinking",
    "thinking disabled",
    "effort",
    "forced tool",
    "later system message",
    "open schema",  # an output schema that allows other properties, or bounds a number
    "sampling",  # a temperature, top_p or top_k other than the default
    "unsigned tool call",
    "max_tokens on Chat",
    "tools with reasoning on Chat",
]


class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a provider documents about a model. The defaults stand for one that models.toml does not list."""

    caches: Literal["at markers", "at messages", "any prefix"] | None = None  # where an entry can end
    min_tokens: int = 1024  # a shorter prefix is silently left uncached
    step_tokens: int = 1  # reads are rounded down to this
    look_back: int = 20  # the blocks, or messages, that are searched for an entry from each breakpoint
    ttl_s: float = USUAL_TTL_S  # the lifetime that applies unless another is asked for
    long_ttl_s: float | None = None  # the longer lifetime on offer
    refresh: bool = True  # whether a read restarts the lifetime
    best_effort: bool = False  # neither a hit nor the lifetime is promised
    ttl_documented: bool = True  # False where the lifetime or the refresh is capkit's assumption
    binds_signatures: bool = False  # signed reasoning is void once anything before it changes
    ignores_attribution: bool = False  # Claude Code's first system block is no part of the prompt
    long_write_factor: float | None = None  # the long lifetime's write rate, as a multiple of the input rate
    audio_as_text: bool = False  # audio input costs the text rate, unless another is listed
    regional_factor: float = 1.0  # what a host that keeps calls within a region multiplies its prices by
    one_search_fee: bool = False  # a call pays for one web search, however many it runs
    thinks_only_if_asked: bool = False
    refuses: frozenset[Setting] = frozenset()
    min_output_tokens: int = 1  # a lower limit can be refused
    max_output_tokens: int | None = None
    source: str = ""
    checked: date | None = None

    @property
    def automatic(self) -> bool:
        """Whether it is known to cache without being asked."""
        return self.caches in ("at messages", "any prefix")


@lru_cache(maxsize=1024)
def model_facts(model: str | None) -> Model:
    """A model's entry in the table of models."""
    name = model_name(model or "").replace(".", "-")
    tables = [table for table in _TABLE["model"] if re.match(table["match"], name)]
    return msgspec.convert({key: value for table in tables for key, value in table.items() if key != "match"}, Model)


def model_name(model: str) -> str:
    """A model's name in lower case, without the vendor or region that a gateway or a cloud puts before it."""
    return re.sub(r"^([a-z-]+\.)+(?=[a-z])", "", model.lower().rpartition("/")[2])


@lru_cache(maxsize=256)
def known_model(name: str) -> str | None:
    """Return a name without its vendor if it reads as a model of a known family. Only such names are shareable."""
    short = model_name(name)
    parts = re.split(r"[-._:@]", short)
    return short if _PUBLIC_START.match(short) and len(parts) <= 10 and all(map(_NAME_PART.fullmatch, parts)) else None


def same_model(one: str, other: str) -> bool:
    """Whether two names differ only by vendor prefix, snapshot, punctuation or word order."""
    return _identity(one) == _identity(other)


def _identity(name: str) -> tuple[list[str], list[str]]:
    """A name's words in any order, and its version digits in theirs."""
    words = [word for word in re.split(r"[-._:]", _SNAPSHOT.sub("", model_name(name))) if word not in _IGNORED_WORDS]
    return sorted(word for word in words if not word.isdigit()), [word for word in words if word.isdigit()]


@lru_cache(maxsize=1024)
def is_other_model(one: str | None, other: str | None) -> bool:
    """Say whether two names are surely different models. A name with no version may be an alias of anything."""
    ours, theirs = known_model(one or ""), known_model(other or "")
    if not (ours and theirs and re.search(r"\d", ours) and re.search(r"\d", theirs)) or same_model(ours, theirs):
        return False
    # One name may only add words that are no model's size, such as a deployment's region.
    extra = set(name_words(ours)) ^ set(name_words(theirs))
    undated = extra - set(re.findall(r"\d+", " ".join(re.findall(r"20\d\d-\d\d-\d\d|v\d+:\d+", f"{ours} {theirs}"))))
    return ours[:3] != theirs[:3] or not extra or any(map(_SIZE_OR_VERSION.fullmatch, undated - {"v1", "v2"}))


def are_siblings(one: str, other: str) -> bool:
    """Say whether two names of any family, such as acme-large and acme-small, each give another size or version."""
    ours, theirs = (name_words(re.sub(_DATE, "", model_name(name))) for name in (one, other))
    own = (set(ours) - set(theirs), set(theirs) - set(ours))
    return ours[0] == theirs[0] and all(any(map(_SIZE_OR_VERSION.fullmatch, words)) for words in own)


def name_words(name: str) -> list[str]:
    """Split a model's name."""
    return re.split(r"[-._:@/]", name.lower())


def snapshot_date(name: str) -> str | None:
    """Return the date in a model's name."""
    dated = re.search(_DATE, name)
    return dated[0].replace("-", "") if dated else None


def listed_family(name: str) -> str | None:
    """The well-known family that a model, a family or a maker names."""
    words = re.findall(r"[a-z]+", model_name(name))
    # A single letter, such as the "o" of o3, names a family only at the start.
    named = (word for at, word in enumerate(words) if not at or len(word) > 1)
    return next(filter(None, map(_FAMILY_BY_WORD.get, named)), None)


def family_of(name: str) -> str:
    """The family of any model."""
    return listed_family(name) or [*re.findall(r"[a-z]+", model_name(name)), name][0].capitalize()
