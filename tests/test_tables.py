import bz2
import gzip
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from capkit.errors import CapkitError
from capkit.tables import read_table

CLEAN = {"task_id": ["007", "NA"], "route": ["a", "b"]}


def read(tmp_path, content, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(path, {"task_id": ["task"], "route": []}, ["workload"], **options)


@pytest.mark.parametrize(
    "text",
    [
        "task_id,route\n007,a\nNA,b\n",
        "\ufeffsep=;\r\nResults, March;\r\n\r\nTask ID;ROUTE\r\n007;a\r\n;\r\nNA;b\r\n\r\n",
        "route\tnote\tTask\na\tx, y\t007\nb\t\tNA",
        ' task_id , "route"\r 007 , "a"\r  \rNA,b\xa0,\r',
        "task_id,route\n007,a\ntask_id,route\nNA,b\n",
        ",task_id,route,,\n,007,a,,\n,NA,b,,\n",
    ],
)
def test_ways_of_saving_give_one_table(tmp_path, text):
    assert read(tmp_path, text).to_dict("list") == CLEAN


def test_rows_keep_their_line_numbers(tmp_path):
    assert list(read(tmp_path, "Title\ntask_id,route\n\n1,a\n\n2,b\n").index) == [4, 6]


def test_numbers_are_parsed_only_where_asked_and_possible(tmp_path):
    assert list(read(tmp_path, "task_id,route\n1.5,2\n\n3,4\n", numbers=["task_id"]).iloc[0]) == [1.5, "2"]
    assert list(read(tmp_path, "task_id,route\n1.5,2\nx,4\n", numbers=["task_id"])["task_id"]) == ["1.5", "x"]


def test_header_alone_is_an_empty_table(tmp_path):
    assert read(tmp_path, "task_id,route\n").empty


@pytest.mark.parametrize("compress", [bytes, bz2.compress])
def test_a_table_from_powershell_or_with_padded_cells(compress):
    Path("t.txt").write_bytes(compress("task_id\troute\r\n1\0\0\té\0b\r\n".encode("utf-16")))
    assert read_table("t.txt", ["task_id", "route"]).to_numpy().tolist() == [["1", "é b"]]


def test_gzip(tmp_path):
    path = tmp_path / "table.csv.gz"
    path.write_bytes(gzip.compress(b"task_id,route\n007,a\nNA,b\n"))
    assert read_table(path, ["task_id", "route"]).to_dict("list") == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("task_id,model\n1,a\n", "no column `route`"),
        ("", "no column `task_id`, `route`"),
        ("task_id,route,Route\n1,a,b\n", "more than one column for `route`"),
        ("task_id,route\n1,a\n2,b,c\n", "line 3: more cells"),
        ("task_id,route\n1,a\n2,b,c,d\n", "line 3: more cells"),
        ("task_id,route\n2,b,c,d\n", "line 2: more cells"),
        ('task_id,route\n1,"a\n', "never closed"),
        ("task_id,route\n1,é\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, message):
    with pytest.raises(CapkitError, match=message):
        read(tmp_path, content)


def test_missing_file(tmp_path):
    with pytest.raises(CapkitError, match="no such file"):
        read_table(tmp_path / "absent.csv", ["task_id"])


@given(st.text(alphabet='a1,;"\n\r \0\t', max_size=40))
def test_junk_gives_a_table_or_a_message(tmp_path_factory, junk):
    try:
        table = read(tmp_path_factory.getbasetemp(), "task_id,route\n" + junk)
    except CapkitError:
        return
    assert list(table.columns) == ["task_id", "route"]
