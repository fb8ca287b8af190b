"""Compare two probe runs, as before and after a gateway upgrade."""

from pathlib import Path
from typing import NamedTuple

import msgspec

from capkit.errors import CapkitError
from capkit.files import StrPath, check_format, read_json
from capkit.probes.records import LEVELS, Cell

KINDS = ("regressed", "unconfirmed", "improved", "new", "gone")


class Change(NamedTuple):
    """A cell that differs. `unconfirmed` worked before and could not be shown again, with nothing against it."""

    kind: str
    before: Cell | None
    after: Cell | None


class _Summary(msgspec.Struct, frozen=True):
    matrix: list[Cell]
    method: str


def compare_runs(before: StrPath, after: StrPath) -> list[Change]:
    """The cells that differ between two run folders or summary.json files, regressions first."""
    old, new = _read(before), _read(after)
    if old.method != new.method:
        raise CapkitError(
            f"{before} used the {old.method} probes and {after} the {new.method} ones. Compare like runs."
        )
    was, now = ({(c.route, c.api, c.model, c.stream, c.capability): c for c in one.matrix} for one in (old, new))
    # The baselines alone always match, and comparing only those would report that nothing regressed.
    if not {key for key in was.keys() & now.keys() if key[0] != old.matrix[0].route}:
        raise CapkitError(f"{before} and {after} share no gateway cell. Keep the route's name, API and model the same.")
    changes = [Change(kind, was.get(k), now.get(k)) for k in was | now if (kind := _kind(was.get(k), now.get(k)))]
    return sorted(changes, key=lambda change: KINDS.index(change.kind))


def _kind(before: Cell | None, after: Cell | None) -> str | None:
    if before is None or after is None:
        return "gone" if before else "new"
    harm, harm_before = ((None, "review", "loss").index(cell.severity) for cell in (after, before))
    if harm > harm_before:
        return "regressed"
    if before.level == after.level:
        return "improved" if harm < harm_before else None
    if after.level == "not_verified":
        return "unconfirmed"
    if before.level == "not_verified" or LEVELS.index(after.level) > LEVELS.index(before.level):
        return "improved"
    return "regressed" if after.severity or after.level == "rejected" else "unconfirmed"


def _read(path: StrPath) -> _Summary:
    file = Path(path, "summary.json") if Path(path).is_dir() else Path(path)
    stored = read_json(file)
    check_format(stored, file)
    try:
        summary = msgspec.convert(stored, _Summary)
    except msgspec.ValidationError:
        summary = None
    if summary is None or not summary.matrix or any(cell.severity == "info" for cell in summary.matrix):
        raise CapkitError(f"{file} holds no probe matrix. Name a run_dir of probe.ipynb, or its summary.json.")
    return summary
