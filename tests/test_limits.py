"""Files past the stated limits are refused by name, long before they have been unpacked."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
import zstandard

from capkit import CapkitError, files, load_config, read_sample, tables
from capkit.contracts.contract import read_contract
from capkit.evals import harnesses
from capkit.evals.results import read_results
from capkit.logs import read_logs

READERS = {
    "sample": read_sample,
    "log": lambda path: list(read_logs(path, on_skip=lambda reason, where: None)),
    "results": read_results,
    "contract": read_contract,
}
ROW = b'{"task_id": 1, "route": "a", "run": 1, "passed": true, "messages": []}\n'
HEADER = b"task_id,route,run,passed\n"


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    for module in (files, harnesses):
        monkeypatch.setattr(module, "MAX_DOCUMENT_BYTES", 2**22)
    for module in (files, tables):
        monkeypatch.setattr(module, "MAX_LINE_BYTES", 2**20)
    monkeypatch.setattr(files, "MAX_BLANK_LINES", 1000)


def bomb(name, start, filling, compress=gzip.compress):
    """A small file that unpacks to a gigabyte."""
    Path(name).write_bytes(compress(start) + compress(filling * (2**20 // len(filling))) * 2**10)
    return name


def refusal(read, path):
    """The error's text, and the most memory that it took in MB."""
    tracemalloc.start()
    try:
        with pytest.raises(CapkitError, match=path) as caught:
            read(path)
        return str(caught.value), tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("start", "filling"),
    [(b'{"a": "', b"a"), (b"[", b"0,"), (b"[\n", b"0,\n"), (ROW, b"a"), (ROW, b" "), (b"", b" "), (b"", b"\n")],
)
@pytest.mark.slow
def test_a_gzip_bomb_is_refused_in_little_memory(reader, start, filling):
    text, peak_mb = refusal(READERS[reader], bomb("big.jsonl.gz", start, filling))
    assert "over" in text
    assert peak_mb < 12


@pytest.mark.parametrize("compress", [bz2.compress, zstandard.compress, partial(lzma.compress, preset=0)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize(("start", "filling"), [('{"a": "', "a"), ('{\n"a": [\n', "0," * 50 + "\n"), ("", "\n")])
@pytest.mark.slow
def test_the_limits_hold_in_every_container(compress, encoding, start, filling):
    text, peak_mb = refusal(READERS["log"], bomb("big", start.encode(encoding), filling.encode(encoding), compress))
    assert "over" in text
    assert peak_mb < 16


def test_pretty_printed_objects_are_streamed_past_the_limit_of_a_document():
    Path("many.json").write_text((json.dumps({"a": "a" * 2**18}, indent=1) + "\n") * 40, encoding="utf-8")
    assert sum(1 for _ in files.json_rows("many.json")) == 40


@pytest.mark.parametrize("filling", [b"a", b"a,b,1,1\n", b"\n"])
def test_a_csv_bomb_is_refused_in_little_memory(filling):
    text, peak_mb = refusal(
        lambda path: tables.read_table(path, ["task_id"], max_lines=1000), bomb("big.csv.gz", HEADER, filling)
    )
    assert "over the limit" in text
    assert peak_mb < 12


def test_a_document_on_one_line_may_be_longer_than_a_line():
    values = ["a" * 2**19] * 5
    Path("one.json").write_text("\ufeff" + json.dumps(values), encoding="utf-8")
    assert [value for _, value in files.json_rows("one.json")] == values


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("inmost", [b"", b"NaN"])
def test_endless_nesting_is_refused(reader, inmost):
    Path("deep.json").write_bytes(b'{"messages":' + b"[" * 100_000 + inmost + b"]" * 100_000 + b"}")
    with pytest.raises(CapkitError, match=r"deep\.json"):
        READERS[reader]("deep.json")


def test_an_oversized_or_endlessly_nested_config_is_refused():
    assert "not a config" in refusal(load_config, bomb("big.toml", b"", b"#"))[0]
    Path("deep.toml").write_bytes(b"a = " + b"[" * 5000 + b"]" * 5000)
    assert "nested too deeply" in refusal(load_config, "deep.toml")[0]
