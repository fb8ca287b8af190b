import contextlib
import gzip
import json
import os
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from json_lines import as_lines

from capkit import evaluate
from capkit.config import Config
from capkit.config.sections import Eval
from capkit.errors import CapkitError
from capkit.evals.results import read_results
from capkit.files import parse_time

LOGS = Path(__file__).parent / "fixtures" / "evals"
CLEAN = "task_id,route,run,passed,workload\n1,direct,1,1,a\n1,gateway,1,0,a\n2,direct,1,0.5,b\n2,gateway,1,,b\n"


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else as_lines(content)
    path.write_bytes(text.encode())
    return path


def read(files, **choices):
    return read_results(files, Eval(**choices))[0]


def tally(trials):
    """Passes, answers and rows on each route."""
    return {route: (rows["score"].sum(), rows["score"].count(), len(rows)) for route, rows in trials.groupby("route")}


def lm_row(doc_id, score, name="strict-match", **more):
    row = {"doc_id": doc_id, "filtered_resps": ["7"], "filter": name, "metrics": ["exact_match"]}
    return row | {"doc_hash": f"hash{doc_id}", "exact_match": score} | more


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "excel.csv",
            "\ufeffEval results;;;;\r\n;;;;\r\nTask ID;Route;RUN;Passed;Workload\r\n1;direct;0;TRUE;a\r\n"
            "1;gateway;0;Fail;A\r\n;;;;\r\n2;Direct ;0;0,5;b\r\n2;gateway;0;#N/A;\r\n",
        ),
        (
            "typed.txt",
            "id\tsystem\tresult\tworkload\n1\tdirect\tPass\ta\n1\tgateway\tFALSE\ta\n2\tdirect\t50%\tb\n2\tgateway\terror\tb",
        ),
        (
            "rows.jsonl",
            [
                {"task_id": 1, "route": "direct", "run": 7, "passed": True, "workload": "a", "error": None},
                {"Task_ID": "1", "Route": "gateway", "Run": 7, "Passed": "no", "error": False},
                {"task_id": 2.0, "route": "direct", "run": 7, "passed": 0.5, "workload": "b"},
                {"task_id": 2, "route": "gateway", "run": 7, "passed": False, "error": {"status": 529}},
            ],
        ),
    ],
)
def test_ways_of_saving_give_the_same_trials(name, content):
    clean = read(write("clean.csv", CLEAN)).drop(columns="where")
    assert list(clean["status"]) == ["answered"] * 3 + ["error"]
    pd.testing.assert_frame_equal(read(write(name, content)).drop(columns="where"), clean, check_dtype=False)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,direct,1,private words,a", "line 2: `passed` is not a score"),
        ("1,direct,1,85,a", "line 2: `passed` is not a score"),
        ("1,direct,1,1,a\n,direct,1,1,a", "line 3: `task_id` is empty"),
        ("1,direct,1,1,a\n1,direct,1,0,a", "line 3: an earlier row has the same task"),
        ("1,direct,1,1,a\n1,gateway,1,1,b", "another workload"),
        ("", "holds no results"),
    ],
)
def test_bad_rows_are_refused_by_line(rows, message):
    with pytest.raises(CapkitError, match=message) as refusal:
        read(write("bad.csv", f"task_id,route,run,passed,workload\n{rows}\n"))
    assert "private" not in str(refusal.value)


@pytest.mark.parametrize(("column", "most"), [("route", 100), ("workload", 1000)])
def test_the_most_routes_and_workloads(column, most):
    rows = [f"task_id,passed,{column}", *(f"{number},1,n{number}" for number in range(most + 1))]
    assert read(write("most.csv", "\n".join(rows[:-1])))[column].nunique() == most
    with pytest.raises(CapkitError, match=f"{most + 1:,} {column}s"):
        read(write("more.csv", "\n".join(rows)))


def test_an_id_for_each_call_is_not_a_run_of_the_suite():
    assert list(read(write("r.csv", "task_id,run_id,passed\n1,a,1\n1,b,1\n2,c,1\n2,d,1\n"))["run"]) == [1, 2, 1, 2]


def test_workloads_may_number_their_tasks_alike():
    trials = read(write("r.csv", "task_id,route,run,passed,workload\n1,direct,1,1,a\n1,direct,1,0,b\n"))
    assert list(trials["task"]) == ["a/1", "b/1"]


@pytest.mark.parametrize(
    "files",
    [
        "direct=d/1.csv,d/2.csv, gateway=g.csv",
        "direct=d,gateway=g.csv",
        ["direct=d/*.csv", "gateway=g.csv"],
        {"direct": ["d/1.csv", "d/2.csv"], "gateway": Path("g.csv")},
    ],
)
def test_files_are_given_to_routes_and_their_runs_follow_on(files):
    for name in ("d/1.csv", "d/2.csv", "g.csv"):
        write(name, "task_id,passed\nx,1\n")
    assert read(files)[["route", "run"]].to_numpy().tolist() == [["direct", 1], ["direct", 2], ["gateway", 1]]


@pytest.mark.parametrize(
    ("files", "message"),
    [("a=r.csv", "several routes"), ("r.csv,r.csv", "named twice"), ("a=absent.csv", "no such file"), (",", "no file")],
)
def test_unclear_naming_is_refused(files, message):
    write("r.csv", CLEAN)
    with pytest.raises(CapkitError, match=message):
        read(files)


def test_current_inspect_logs():
    assert {member.compress_type for member in zipfile.ZipFile(LOGS / "inspect_direct.eval").infolist()} == {93}
    trials, sources = read_results({"direct": LOGS / "inspect_direct.eval", "gateway": LOGS / "inspect_gateway.eval"})
    assert tally(trials) == {"direct": (9, 12, 12), "gateway": (5, 9, 12)}
    assert (set(trials["run"]), set(trials["workload"])) == ({1, 2, 3}, {"odd", "even"})
    assert (sources[0].made_s, sources[0].dated) == (parse_time("2027-01-02T05:25:07Z"), True)


def test_inspect_scorer_must_be_chosen_and_be_the_same_on_both_routes():
    files = {"direct": LOGS / "inspect_direct.eval", "gateway": LOGS / "inspect_two_scorers.json"}
    with pytest.raises(CapkitError, match="one of includes, match"):
        read(files)
    with pytest.raises(CapkitError, match="cannot be paired"):
        read(files, score=("includes", "match"))
    assert tally(read(files, score="match"))["gateway"] == (5, 9, 12)


@pytest.mark.parametrize(
    ("name", "statuses"),
    [("inspect_aborted.eval", {"missing": 8, "answered": 2, "error": 2}), ("inspect_cached.eval", {"cached": 12})],
)
def test_inspect_samples_that_are_no_fresh_answers(name, statuses):
    assert read(LOGS / name)["status"].value_counts().to_dict() == statuses


@pytest.mark.parametrize(("value", "score"), [("P", 0.5), ("N", 0), ("yes", 1), ("0.25", 0.25), (float("nan"), -1)])
def test_inspect_values(value, score):
    log = json.loads((LOGS / "inspect_two_scorers.json").read_bytes())
    log["samples"][0]["scores"]["match"]["value"] = value
    assert read(write("log.json", [log]), score="match")["score"].fillna(-1)[0] == score


def test_the_most_epochs_that_a_stopped_inspect_log_may_plan():
    log = json.loads((LOGS / "inspect_two_scorers.json").read_bytes()) | {"status": "cancelled"}
    log["eval"]["config"]["epochs"] = 1000
    assert read(write("log.json", [log]), score="match")["run"].max() == 1000
    log["eval"]["config"]["epochs"] = 1001
    with pytest.raises(CapkitError, match="epochs"):
        read(write("log.json", [log]), score="match")


def test_unknown_inspect_value_is_refused_not_zero():
    text = (LOGS / "inspect_two_scorers.json").read_text(encoding="utf-8").replace('"value":"C"', '"value":"great"')
    with pytest.raises(CapkitError, match="sample 1, epoch 1"):
        read(write("log.json", text), score="match")


def test_unfinished_inspect_log_is_read_from_its_journal():
    log = json.loads((LOGS / "inspect_two_scorers.json").read_bytes())
    with zipfile.ZipFile("log.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_journal/start.json", json.dumps({"eval": log["eval"]}))
        archive.writestr("_journal/summaries/1.json", json.dumps(log["samples"][:2]))
    assert read("log.eval", score="match")["status"].value_counts().to_dict() == {"missing": 10, "answered": 2}


def test_a_workbook_is_told_from_a_log():
    with zipfile.ZipFile("results.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    with pytest.raises(CapkitError, match="CSV UTF-8"):
        read("results.xlsx")


@pytest.fixture
def promptfoo_rows():
    return json.loads((LOGS / "promptfoo_repeat.json").read_bytes())["results"]["results"]


def test_current_promptfoo_repeats(promptfoo_rows):
    for path in (LOGS / "promptfoo_repeat.json", write("rows.jsonl", promptfoo_rows[::-1])):
        trials = read(path)
        assert tally(trials) == {"direct": (9, 12, 12), "gateway": (5, 9, 12)}
        assert (trials["task"].nunique(), set(trials["run"]), set(trials["workload"])) == (
            4,
            {1, 2, 3},
            {"odd", "even"},
        )


def test_promptfoo_providers_without_labels_are_not_merged(promptfoo_rows):
    rows = [row | {"provider": {"id": "openai:chat:m", "label": ""}} for row in promptfoo_rows]
    with pytest.raises(CapkitError, match="Give each a `label`"):
        read(write("rows.jsonl", rows))


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"response": {"cached": True}}, "cached"),
        ({"response": {"tokenUsage": {"cached": 900}}}, "answered"),
        ({"gradingResult": {"reason": "No assertions"}}, "ungraded"),
        ({"success": False, "failureReason": None, "error": "timeout", "gradingResult": None}, "error"),
        ({"success": False, "failureReason": None, "error": "did not contain"}, "answered"),
        ({"success": False, "gradingResult": {"componentResults": [{"metadata": {"graderError": True}}]}}, "error"),
    ],
)
def test_promptfoo_statuses(promptfoo_rows, change, status):
    assert list(read(write("rows.jsonl", [promptfoo_rows[0] | change]))["status"]) == [status]


def test_a_key_in_a_promptfoo_provider_url_is_dropped(promptfoo_rows):
    row = promptfoo_rows[0] | {"provider": {"id": "https://me:secret@example.com/secret/v1?key=secret"}}
    assert list(read(write("rows.jsonl", [row]))["route"]) == ["https://example.com"]


def test_lm_eval_documents_count_once_under_the_chosen_filter():
    rows = [lm_row(0, 1.0), lm_row(1, 0.0), lm_row(0, 1.0, "flexible"), lm_row(1, 1.0, "flexible")]
    write("model/samples_sums_2026-03-01T10-00-00.123.jsonl", rows)
    write("model/results_2026-03-01T10-00-00.123.json", [{"results": {}}])
    with pytest.raises(CapkitError, match="one of flexible, strict-match"):
        read("model")
    assert tally(read("model", filter="strict-match")) == {"model": (1, 2, 2)}


def test_lm_eval_ids_of_different_documents_are_not_paired():
    write("a/samples_sums_2026-03-01T10-00-00.jsonl", [lm_row(0, 1)])
    write("b/samples_sums_2026-03-01T11-00-00.jsonl", [lm_row(0, 1, doc_hash="other")])
    with pytest.raises(CapkitError, match="cannot be paired"):
        read("a,b")


@pytest.mark.parametrize(
    ("pattern", "expected", "tasks"),
    [
        ("inspect/log_streaming.eval", [(3, 4, 4)], 2),
        ("inspect/popularity.json", [(2, 3, 3)], 3),
        ("lm_eval/*13-31*.jsonl", [(1, 3, 3)], 3),
        ("lm_eval/*13-42*.jsonl", [(2, 3, 3)], 3),
        ("lm_eval", [(3, 6, 6)], 3),
        ("promptfoo/simple-cli.v3.json", [(8, 8, 8)], 8),
        ("promptfoo/node-package.legacy.json", [(4, 8, 8), (4, 8, 8)], 8),
    ],
)
def test_published_logs(shared_data, pattern, expected, tasks):
    trials = read(os.path.join(shared_data, "eval-logs", pattern))
    assert (list(tally(trials).values()), trials["task"].nunique()) == (expected, tasks)


junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("tool", ["plain", "promptfoo", "inspect", "lm_eval"])
@settings(max_examples=40)
@given(choice=st.integers(0, 1000), value=junk)
def test_a_junk_field_gives_trials_or_a_message(promptfoo_rows, tool, choice, value):
    log = json.loads((LOGS / "inspect_two_scorers.json").read_bytes())
    plain = {"task_id": 1, "route": "a", "run": 1, "passed": 1, "workload": "w", "error": None}
    row = dict({"plain": plain, "promptfoo": promptfoo_rows[0], "inspect": log["samples"][0]}.get(tool, lm_row(0, 1)))
    row[list(row)[choice % len(row)]] = value
    with contextlib.suppress(CapkitError):
        scores = read(
            write("junk.json", [log | {"samples": [row]} if tool == "inspect" else row]), score=("match", "exact_match")
        )["score"]
        assert scores.dropna().between(0, 1).all()


@given(place=st.integers(1, 3000), byte=st.integers(0, 255))
def test_a_damaged_archive_gives_the_same_trials_or_a_message(place, byte):
    shutil.copyfile(LOGS / "inspect_direct.eval", "log.eval")
    with open("log.eval", "r+b") as file:
        file.seek(-place, os.SEEK_END)
        file.write(bytes([byte]))
    with contextlib.suppress(CapkitError):
        assert list(tally(read("log.eval")).values()) == [(9, 12, 12)]


def test_a_folders_compressed_results_are_read_and_other_files_are_named(capsys):
    Path("res").mkdir()
    Path("res/a.csv").write_text("task_id,route,score\nt,direct,1\n", encoding="utf-8")
    Path("res/b.CSV.gz").write_bytes(gzip.compress(b"task_id,route,score\nt,gateway,0\n"))
    Path("res/notes.txt").write_text("Ran on Monday.", encoding="utf-8")
    assert set(evaluate(Config(), results="res").scores.trials["route"]) == {"direct", "gateway"}
    assert "notes.txt" in capsys.readouterr().err
