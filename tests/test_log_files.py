"""Logs in the containers and folders in which people keep them."""

import bz2
import gzip
import io
import json
import lzma
import math
import sqlite3
import subprocess
import sys
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path
from shutil import copy, copytree
from unittest.mock import patch

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from json_lines import as_lines

from capkit import CapkitError, files, load_config, read_sample
from capkit.files import json_rows, read_json
from capkit.logs import BROKEN, SKIPPED_FILE, folders, log_files, read_logs
from capkit.logs.formats import TEXT
from capkit.logs.sampling import sample_logs
from capkit.tables import read_table

DATA = Path(__file__).parent.parent / "data"
REQUEST = {"model": "gpt-5.4", "messages": [{"role": "user", "content": "Où est la commande 17 ? 📦"}]}
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstandard.compress]
LAYOUTS = [
    lambda value: json.dumps(value, ensure_ascii=False) + "\n",
    lambda value: json.dumps(value, indent=2) + "\n",
    lambda value: json.dumps(value, indent=0).replace("\n", "\r\n") + "\r\n\r\n",
    lambda value: json.dumps(value, indent="\t", separators=("\n,", "\n:")) + "\n",
]
NOISE = ["[INFO] starting", "[2027-01-01 09:00:00,123] ready", "[42] worker up", "Traceback (most recent call last):"]


def calls(*numbers):
    return [{"id": n, "timestamp": 1.8e9 + n, "request": REQUEST, "usage": {"prompt_tokens": n}} for n in numbers]


def save(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return name


def read(paths):
    """Each call's tokens, and what was skipped."""
    told = []
    return [call.usage.input_tokens for call in read_logs(paths, on_skip=lambda *skip: told.append(skip))], told


TEXTS = st.text('{}[],:"\\\n\u2028é📦 NaN', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
)


@given(
    st.lists(st.tuples(st.lists(st.sampled_from(NOISE), max_size=2), st.sampled_from(LAYOUTS), VALUES), min_size=1),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from([bytes, *COMPRESSORS]),
    st.sampled_from([0, math.nan, math.inf, -math.inf]),
    st.sampled_from([16, 50, 2**16]),
)
def test_every_value_comes_back_with_its_line_from_every_container(parts, encoding, compress, number, step_bytes):
    text, values, text_lines = "", [], []
    for noise, layout, value in parts:
        for line in noise:
            text += f"{line}\n"
            text_lines.append(text.count("\n"))
        values.append((text.count("\n") + 1, {"value": value, "number": None if number else 0}))
        text += layout({"value": value, "number": number})
    data, told = text.encode(encoding), []
    save("log.gz", compress(data[:40]) + compress(data[40:]))  # as `cat` joins two parts
    with patch.object(files, "_STEP_BYTES", step_bytes):
        assert list(json_rows("log.gz", on_text=told.append)) == values
    assert told == text_lines


@given(st.sampled_from(LAYOUTS[:2]), st.integers(1, 130))
def test_a_torn_entry_is_counted_and_costs_no_other(layout, kept):
    first, torn, *rest = map(layout, calls(1, 2, 3, 4))
    tokens, told = read(save("log", f"{first}{torn[:kept]}\n{''.join(rest)}"))
    assert (tokens, [reason for reason, _ in told]) == ([1, 3, 4], [BROKEN])


@given(st.sampled_from([bytes, *COMPRESSORS]), st.sampled_from(["utf-8", "utf-16"]), st.integers(0, 400), st.binary())
def test_damage_gives_calls_or_a_clear_error(compress, encoding, place, junk):
    data = compress(as_lines(calls(1, 2, 3)).encode(encoding))
    try:
        tokens, _ = read(save("log", data[:place] + junk + data[place + 1 :]))
    except CapkitError as error:
        assert str(error).startswith("log")
    else:
        assert tokens


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_compressed_data_that_is_cut_short_is_an_error_in_a_folder_too(compress):
    save("logs/a", as_lines(calls(1)))
    save("logs/b", compress(as_lines(calls(2, 3)).encode())[:-9])
    with pytest.raises(CapkitError, match="b: the data is cut short"):
        read("logs")


@pytest.mark.parametrize("separator", ["", " ", "\r", ",\n"])
def test_objects_run_together_each_get_a_number(separator):
    save("log", separator.join(map(json.dumps, calls(1, 2, 3))))
    assert list(json_rows("log")) == list(enumerate(calls(1, 2, 3), 1))


def test_arrays_may_follow_one_another_but_a_broken_one_is_an_error():
    pages = f"[INFO] starting\n{json.dumps(calls(1, 2), indent=1)}\n{json.dumps(calls(3), indent=1)}"
    assert read(save("log", pages)) == ([1, 2, 3], [(TEXT, "log, line 1")])
    with pytest.raises(CapkitError, match="not valid JSON"):
        read(save("log", pages[:-20]))


def test_nan_is_null_in_a_logged_body_but_refused_in_settings():
    answer = json.dumps({"choices": [{"logprobs": -math.inf}], "usage": {"prompt_tokens": 7}})
    assert read(save("log", as_lines([{"request": REQUEST, "response": answer}])))[0] == [7]
    with pytest.raises(CapkitError, match="line 2: not valid JSON"):
        read_json(save("contract.json", '{\n"maximum_retry_count": NaN}'))


def test_without_a_listener_text_is_reported_and_a_hidden_call_is_an_error(capsys):
    save("logs/README", "Rotated daily.")
    log = save("logs/a", "[INFO] starting\n" + as_lines(calls(1)))
    assert len(list(read_logs("logs"))) == 1
    assert capsys.readouterr().err.splitlines() == [
        f"Skipped {Path('logs/README')}: plain text, with no JSON or table of calls in it. Export the calls as JSON.",
        "Lines of plain text skipped in the log: 1.",
    ]
    with pytest.raises(CapkitError, match=r"line 2: not valid JSON \(other text stands before it"):
        list(read_logs(save(log, as_lines(calls(1)) + "INFO " + as_lines(calls(2)))))


def zipped(*names):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, as_lines(calls(1)))
    return data.getvalue()


def tarred():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.add(save("llm.jsonl", as_lines(calls(1))))
    return data.getvalue()


def database():
    with closing(sqlite3.connect("db")) as connection:
        connection.execute("create table calls (request)")
    return Path("db").read_bytes()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: zipped("[Content_Types].xml", "xl/workbook.xml"), "a workbook.*Export"),
        (lambda: zipped("[Content_Types].xml", "word/document.xml"), "an Office document"),
        (lambda: zipped("llm.jsonl"), "a zip archive.*Unpack"),
        (lambda: zipped("password/llm.jsonl"), "a zip archive.*Unpack"),
        (tarred, "a tar archive.*Unpack"),
        (database, "an SQLite database.*Export"),
        (lambda: b"PAR1\x15\x04", "a Parquet file.*Export"),
        (lambda: b"%PDF-1.7\n", "a PDF"),
        (lambda: b"\x7fELF\x02\x01\x01\0", "binary data"),
    ],
)
@pytest.mark.parametrize("reader", [read, read_sample, read_json, lambda path: read_table(path, ["task_id"])])
def test_another_format_is_named_as_what_it_is(reader, make, message):
    with pytest.raises(CapkitError, match=f"^export: {message}"):
        reader(save("export", make()))


def test_text_that_starts_like_another_format_is_read():
    assert read(save("log", "PAR1 starting\n" + as_lines(calls(1))))[0] == [1]


def test_a_config_may_be_in_utf16():
    assert load_config(save("c.toml", "[replay]\r\nmax_usd = 3".encode("utf-16"))).replay.max_usd == 3


@pytest.fixture
def rotated():
    save("logs/llm.jsonl", as_lines(calls(5, 6)))
    save("logs/llm.jsonl.1", as_lines(calls(4)))
    save("logs/llm.jsonl.2.gz", gzip.compress(as_lines(calls(3)).encode()))
    save("logs/old.json/llm.log-20270101", as_lines(calls(1, 2)))


@pytest.mark.usefixtures("rotated")
def test_every_file_in_a_folder_is_read_oldest_first_or_named():
    assert read("logs") == ([1, 2, 3, 4, 5, 6], [])
    others = {"a.zip": zipped("a"), "empty": "", "notes.json": '{"a": 1}', "report.csv": "a,b\n1,2\n"}
    for name, data in others.items():
        save(f"logs/{name}", data)
    save("logs/.ipynb_checkpoints/llm-checkpoint.jsonl", as_lines(calls(5, 6)))
    tokens, told = read("logs")
    assert tokens == [1, 2, 3, 4, 5, 6]
    assert sorted(told) == [(SKIPPED_FILE, str(Path("logs", name))) for name in [".ipynb_checkpoints", *others]]


@pytest.mark.usefixtures("rotated")
@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_links_are_followed_once():
    save("elsewhere/llm", as_lines(calls(7)))
    for name, target in {"loop": ".", "current": "llm.jsonl", "more": "../elsewhere", "gone": "absent"}.items():
        Path("logs", name).symlink_to(target)
    assert read("logs") == ([1, 2, 3, 4, 5, 6, 7], [(SKIPPED_FILE, "logs/gone")])


@pytest.mark.usefixtures("rotated")
def test_what_capkit_wrote_in_the_folder_is_no_traffic():
    copytree(Path(__file__).parent / "fixtures" / "format-1" / "replay" / "run", "logs/runs/replay")
    for name in ("contract.json", "contract-baseline.json", "contract-history.jsonl"):
        copy(DATA / name, "logs")
    assert [sample_logs("logs", "logs/s.jsonl").calls for _ in range(2)] == [6, 6]
    assert log_files("logs").skipped[str(Path("logs/s.jsonl"))] == folders.OWN_SAMPLE
    assert folders.OWN_RUN in log_files("logs").skipped.values()
    assert sample_logs(sorted(Path("logs").iterdir()), "wildcard.jsonl").calls == 6
    assert sample_logs(["logs/s.jsonl", "wildcard.jsonl"], "again.jsonl").calls == 12


def test_a_folder_without_a_log_says_what_it_holds():
    save("logs/calls.parquet", b"PAR1\x15")
    with pytest.raises(CapkitError, match=r"no log found.*calls\.parquet: a Parquet file"):
        read("logs")


def test_standard_input_can_be_read_again(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(bz2.compress(as_lines(calls(1, 2)).encode()))))
    assert next(json_rows("-")) == (1, calls(1)[0])
    assert read("-") == ([1, 2], [])


def test_plain_json_does_not_wait_for_the_decompressors():
    code = "import sys, capkit.files as f; f.read_json(sys.argv[1]); sys.exit('xopen' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, DATA / "contract.json"]).returncode == 0
