"""Make, lock and append to a run folder."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
import orjson
from xxhash import xxh3_128_intdigest

from capkit.apis.values import Body
from capkit.calls import Row
from capkit.errors import CapkitError
from capkit.files import OWNER_ONLY, StrPath, replacing, write_json, write_text
from capkit.notebook import setting_advice
from capkit.runs.records import Entry, Exchange, Plan, Spans

PLAN, ROWS, CALLS, JOURNAL, BODIES = "plan.json", "rows.jsonl", "calls.jsonl", "journal.jsonl", "bodies.bin"
PROBE_MANIFEST = "probe.json"  # in place of a plan, in a folder whose stages are runs
SUMMARY, TRACE = "summary.json", "trace.npz"
FOLLOW_UPS, FOLLOW_UPS_DUE = "follow-ups", "follow-ups-due"  # a folder of small runs, and a flag until they are sent
_UNFINISHED = "unfinished-"  # with a hash of the work, a flag in a default folder
_CHUNK_BYTES = 2048

_defaults: dict[tuple[str, str, Path], Path] = {}


def default_folder(kind: str, key: Any) -> Path:
    """A private folder under runs/. In one process the same work gets the same one, and is not paid for twice."""
    name = f"{kind}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    return private_folder(_defaults.setdefault((kind, repr(key), Path.cwd()), Path("runs", name)))


def run_folder(run_dir: StrPath | None, kind: str, key: Any) -> Path:
    """The private folder that the user named, or else a default one: that of the same work, if left unfinished."""
    if run_dir:
        return private_folder(run_dir)
    flag = f"{_UNFINISHED}{sha256(repr(key).encode()).hexdigest()[:16]}"
    if left := [file.parent for file in sorted(Path("runs").glob(f"{kind}-*/{flag}")) if not _is_locked(file.parent)]:
        _defaults.setdefault((kind, repr(key), Path.cwd()), left[-1])
    is_new = (kind, repr(key), Path.cwd()) not in _defaults
    folder = default_folder(kind, key)
    if is_new:
        (folder / flag).touch(OWNER_ONLY)
    return folder


def mark_finished(folder: Path) -> None:
    """Let the same work get a new default folder the next time."""
    for flag in folder.glob(f"{_UNFINISHED}*"):
        flag.unlink()


def _is_locked(folder: Path) -> bool:
    try:
        with locked(folder):
            return False
    except CapkitError:
        return True


def holds_run(run_dir: StrPath | None) -> bool:
    """Whether a folder is named, and a run has begun in it."""
    return bool(run_dir) and Path(str(run_dir), PLAN).exists()


def refuse_changed(folder: Path, changed: str) -> None:
    """Refuse to take up a run if anything has `changed` since it began."""
    if changed:
        raise CapkitError(
            f"{folder} holds another run: {changed} changed since it began, and mixing the two would "
            "spoil both. Undo the change, or name a new run_dir."
        )


def outermost(folder: Path) -> Path:
    """The folder of a notebook's whole run, of which `folder` may hold one stage."""
    return next((above for above in reversed(folder.parents) if (above / ".lock").exists()), folder)


def private_folder(path: StrPath) -> Path:
    """Make a folder that only its owner can read and that git ignores."""
    folder = Path(str(path))
    ignore = folder / ".gitignore"
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        # Taking over a project or a home folder would hide it from git and from other users.
        ours = ignore.exists() and ignore.read_bytes() == b"*\n"
        if not ours and not holds_run(folder) and any(_is_foreign(item) for item in folder.iterdir()):
            raise CapkitError(f"{folder} holds files that are not a run's. Name a new or empty folder as run_dir.")
        folder.chmod(0o700)
        if not ours:
            write_text(ignore, "*\n", OWNER_ONLY)
    except OSError as error:
        raise CapkitError(f"{folder}: cannot be used as run_dir ({error.strerror}). Name another folder.") from None
    return folder


def _is_foreign(item: Path) -> bool:
    """papermill may already have saved its output here, and a file manager its own notes."""
    harmless = item.name.startswith((SUMMARY, ".DS_Store", ".ipynb_checkpoints", "..gitignore."))
    return not (harmless or item.suffix in (".ipynb", ".html"))


def serialise(body: Body) -> list[bytes]:
    """A body's JSON, in one piece per top-level field so that each field's shared start lines up."""
    pieces: list[bytes] = []
    for key, value in body.items():
        pieces += [(b"," if pieces else b"{") + orjson.dumps(key) + b":", orjson.dumps(value)]
    return [*pieces, b"}"] if pieces else [b"{}"]


def fingerprint(value: Any) -> str:
    """A short hash of settings, in whatever order their keys were written."""
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


def rows_sha256(rows: list[Row]) -> str:
    """A hash of what the rows say, however their file was laid out."""
    digest, encode = sha256(), msgspec.json.Encoder().encode
    for row in rows:
        digest.update(xxh3_128_intdigest(encode(row)).to_bytes(16))
    return digest.hexdigest()


class Appender:
    """Appends to one file. What `append` returned from survives a killed process."""

    def __init__(self, path: Path, lines: bool = True) -> None:
        self.file = open(path, "a+b", buffering=0, opener=partial(os.open, mode=OWNER_ONLY))  # noqa: SIM115
        self.size = self.file.seek(0, os.SEEK_END)
        if lines and self.size:
            self.file.seek(-1, os.SEEK_END)
            if self.file.read(1) != b"\n":
                self.append(b"\n")  # close a torn line, which readers skip

    def append(self, data: bytes) -> int:
        """Write all of `data` and return its offset."""
        offset, rest = self.size, memoryview(data)
        while rest:
            written = self.file.write(rest)
            self.size += written
            rest = rest[written:]
        return offset


class Writer:
    """The append-only files of a locked run folder."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder = folder
        self._calls, self._journal = Appender(folder / CALLS), Appender(folder / JOURNAL)
        self._bodies = Appender(folder / BODIES, lines=False)
        for appender in (self._calls, self._journal, self._bodies):
            stack.enter_context(appender.file)
        self._stored: dict[int, Spans] = {}
        self._encode = msgspec.json.Encoder().encode

    def begin(self, plan: Plan, rows: list[Row]) -> None:
        """Store the rows, then the plan, whose presence says that the folder holds a run."""
        with replacing(self.folder / ROWS, OWNER_ONLY) as file:
            for row in rows:
                fields = msgspec.structs.asdict(row)
                fields["request"] = self.store(serialise(row.request))
                fields["requests"] = {route: self.store(serialise(body)) for route, body in row.requests.items()}
                file.write(self._encode(fields) + b"\n")
        write_json(self.folder / PLAN, msgspec.to_builtins(plan), OWNER_ONLY)

    def store(self, pieces: list[bytes]) -> Spans:
        """Store a body. Chunks that are already in bodies.bin are only pointed to."""
        spans: Spans = []
        fresh = bytearray()

        def place(data: bytes | memoryview) -> Spans:
            digest = xxh3_128_intdigest(data)
            if digest not in self._stored:
                if len(data) <= _CHUNK_BYTES:
                    self._stored[digest] = [(self._bodies.size + len(fresh), len(data))]
                    fresh.extend(data)
                else:
                    view = memoryview(data)
                    chunks = (view[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
                    self._stored[digest] = _merged([place(chunk)[0] for chunk in chunks])
            return self._stored[digest]

        small = b""
        for piece in pieces:
            if len(piece) < _CHUNK_BYTES:
                small += piece
            else:
                spans += place(small) + place(piece)
                small = b""
        spans += place(small)
        self._bodies.append(bytes(fresh))
        return _merged(spans)

    def record(self, exchange: Exchange) -> int:
        """Append a call and return its offset."""
        return self._calls.append(self._encode(exchange) + b"\n")

    def note(self, entry: Entry) -> None:
        """Append to the journal."""
        self._journal.append(self._encode(entry) + b"\n")


def _merged(spans: Spans) -> Spans:
    merged: Spans = []
    for offset, length in spans:
        if merged and sum(merged[-1]) == offset:
            merged[-1] = (merged[-1][0], merged[-1][1] + length)
        else:
            merged.append((offset, length))
    return merged


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder against other processes."""
    from filelock import FileLock, Timeout  # slow to import, and reading a run needs no lock

    try:
        with FileLock(folder / ".lock", timeout=0, mode=OWNER_ONLY):
            yield
    except Timeout:
        raise CapkitError(f"{folder} is in use by another process. Wait for it, or name another run_dir.") from None


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Lock a run folder and append to it."""
    try:
        with locked(folder), ExitStack() as stack:
            yield Writer(folder, stack)
    except OSError as error:
        raise CapkitError(
            f"{folder}: cannot be written ({error.strerror}). Recorded calls are safe: free some space, "
            f"then {setting_advice('run_dir', str(outermost(folder)))} and run again."
        ) from None
