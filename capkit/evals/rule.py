"""Fix a rule before the data arrives, and tell afterwards whether that was done."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from capkit.config import Config
from capkit.config.sections import Rule
from capkit.errors import CapkitError
from capkit.files import FORMAT, check_format, parse_time, read_json, write_json


class Registration(Struct, frozen=True):
    """A rule as it stood at one moment. The hash also covers the choice of score and filter."""

    rule: Rule
    sha256: str
    registered_at: str


class RuleStatus(Struct, frozen=True):
    """Today's rule against the one in force when the data began."""

    timing: Literal["before", "after", "changed", "none"]
    sha256: str | None
    in_force: Registration | None


def stamp(config: Config) -> Registration | None:
    """The config's rule, hashed and dated now. Layout, comments and the order of keys do not count."""
    if config.rule is None:
        return None
    rule = {key: value for key, value in asdict(config.rule).items() if key != "accept" or value}  # keeps older hashes
    content = msgspec.json.encode([rule, config.eval.score, config.eval.filter], order="sorted")
    return Registration(config.rule, hashlib.sha256(content).hexdigest(), datetime.now(UTC).isoformat())


def register_path(config_path: Path) -> Path:
    """Where a config's registered rules are kept: `capkit.rules.json` beside `capkit.toml`."""
    return config_path.with_suffix(".rules.json")


def read_register(path: Path) -> list[Registration]:
    """Every rule registered in a file, oldest first; none if there is no such file."""
    if not path.exists():
        return []
    stored = read_json(path)
    check_format(stored, path)
    return parse_registrations(stored.get("rules"), path)


def parse_registrations(stored: Any, path: Path) -> list[Registration]:
    """Stored registrations, checked and oldest first."""
    try:
        return sorted(msgspec.convert(stored, list[Registration]), key=lambda entry: parse_time(entry.registered_at))
    except (msgspec.ValidationError, ValueError):
        raise CapkitError(f"{path}: its record of the rule is damaged. Restore the file.") from None


def register(entry: Registration, path: Path) -> Registration:
    """Add a rule to a register and return its entry. An unchanged rule keeps its first date."""
    entries = read_register(path)
    if entries and entries[-1].sha256 == entry.sha256:
        return entries[-1]
    write_json(path, {"format": FORMAT, "rules": msgspec.to_builtins([*entries, entry])})
    return entry


def in_force_at(entries: list[Registration], moment_s: float) -> Registration | None:
    """The last rule registered by that moment."""
    return next((entry for entry in reversed(entries) if parse_time(entry.registered_at) <= moment_s), None)


def rule_status(now: Registration | None, in_force: Registration | None) -> RuleStatus:
    """Whether today's rule was fixed before the data, written after it, or changed (or removed) since."""
    sha256 = now.sha256 if now else None
    if in_force is None:
        return RuleStatus("after" if now else "none", sha256, None)
    return RuleStatus("before" if sha256 == in_force.sha256 else "changed", sha256, in_force)
