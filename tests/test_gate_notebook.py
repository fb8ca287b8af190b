"""contract.ipynb: the same verdict as the command, frames that the manual defines, and advice that fits."""

import json
import re
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest
from support_workflow import CONTRACT, capkit, request, write

from capkit import CapkitError, check_contract, hidden_error
from capkit.notebook import STARTER, example
from capkit.report import write_report

MANUAL = (Path(__file__).parents[1] / "docs" / "ci-gate.md").read_text(encoding="utf-8")
EXAMPLE, BASELINE = example("contract.json"), example("contract-baseline.json")
GOOD, BROKEN = example("contract-good-calls.jsonl"), example("contract-calls.jsonl")


def stored(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.parametrize(
    ("candidate", "baseline", "verdict"),
    [
        (GOOD, BASELINE, "pass"),
        (BROKEN, BASELINE, "fail"),
        (GOOD, "none.json", "review"),
        ("empty.jsonl", "none.json", "fail"),
        ("no-usage.jsonl", BASELINE, "fail"),
    ],
)
@pytest.mark.slow
def test_the_notebook_gives_the_commands_verdict(run_notebook, tmp_path, candidate, baseline, verdict):
    write("empty.jsonl")
    write("no-usage.jsonl", {"request": request(0)})
    printed = capkit("check", EXAMPLE, candidate, "--baseline", baseline, "--mode", "observe").json
    run_notebook("contract", tmp_path, contract=EXAMPLE, candidate=candidate, baseline=baseline, run_dir="out")

    times = dict.fromkeys(("checked_at", "pricing_checked_at"))
    summary = stored("out/summary.json")
    assert (summary["verdict"], summary["report"] | times) == (verdict, printed | times)
    page = write_report("out.ipynb").read_text(encoding="utf-8")
    assert page.index(f"<strong>{verdict.title()}: ") < page.index("<h2")
    assert all(issue["code"] in page for issue in printed["issues"])


def test_the_notebooks_example_blocks_and_still_has_its_report(run_notebook, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="gate failed"):
        run_notebook("contract", tmp_path, run_dir="out", mode="enforce")
    page = write_report("out.ipynb").read_text(encoding="utf-8")
    summary = stored("out/summary.json")
    assert (summary["simulated"], summary["verdict"]) == (True, "fail")
    assert summary["report"]["changed_segments"] == ["system_policy"]
    assert summary["report"]["monthly_usd"] > 0
    assert all(text in page for text in ("Simulated", "breaks its cache contract", "image/png", "They suggest 0.72"))
    assert "Exception" not in page and "refunds" not in Path("out.ipynb").read_text(encoding="utf-8")


def test_under_enforce_the_notebook_needs_a_baseline(run_notebook, tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="no baseline yet"):
        run_notebook("contract", tmp_path, contract=EXAMPLE, candidate=GOOD, mode="enforce")


def test_the_manual_defines_every_name_and_column_of_the_notebook():
    cells = nbformat.read(STARTER / "notebooks" / "contract.ipynb", as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    check = check_contract()
    names = {*re.findall(r"\b(?:capkit|contracts|show)\.\w+", code), *(f"check.{name}" for name in check._fields)}
    columns = {column for frame in check if isinstance(frame, pd.DataFrame) for column in frame}
    assert {"capkit.check_contract", "like_baseline"} <= names | columns
    assert not [name for name in names | columns if not re.search(rf"`{name}[`(]", MANUAL)]


def test_the_frames_agree_with_the_report():
    check = check_contract()
    tokens = check.steps.groupby("run")[["cached_input_tokens", "input_tokens"]].sum()
    ratios = (tokens.cached_input_tokens / tokens.input_tokens).round(4).to_dict()
    assert ratios == {
        "baseline": check.report.baseline_cached_input_ratio,
        "candidate": check.report.cached_input_ratio,
    }
    assert list(check.segments.query("stable and baseline != candidate").segment) == check.report.changed_segments
    assert repr(check) == "<Check of support_summary_cache: fail>"


def test_the_history_holds_each_earlier_run_once_and_marks_those_like_the_baseline():
    for name, candidate in (("good", GOOD), ("broken", BROKEN), ("broken", BROKEN)):
        capkit("check", EXAMPLE, candidate, "--run-id", name, "--out", f"runs/{len(list(Path().glob('runs/*')))}")
    history = check_contract(EXAMPLE, "runs/0/record.json", BASELINE).history
    assert history[["run_id", "like_baseline"]].values.tolist() == [["example-1", True], ["broken", False]]
    with pytest.raises(CapkitError, match="holds no run records"):
        check_contract(history=GOOD)


@pytest.fixture
def in_a_kernel(monkeypatch):
    monkeypatch.setattr("capkit.notebook._shell", object)


@pytest.mark.parametrize(("watched", "advice"), [(True, 'set `{} = "'), (False, "pass `-p {} ")])
def test_advice_fits_where_it_is_read(in_a_kernel, monkeypatch, watched, advice):
    monkeypatch.setattr("capkit.notebook.is_watched", lambda: watched)
    answer = {"choices": [{"message": {"role": "assistant", "content": "Yes."}}]}
    write("three.jsonl", {"request": request(0), "responses": dict.fromkeys("abc", answer)})
    write("contract.json", CONTRACT)
    for missing, inputs in {
        "contract": (None, "three.jsonl"),
        "candidate": ("contract.json", None),
        "route": ("contract.json", "three.jsonl"),
    }.items():
        with pytest.raises(CapkitError, match=advice.format(missing)):
            check_contract(*inputs)
    assert "pass `--route c`" in capkit("check", "contract.json", "three.jsonl").stderr


def test_an_error_among_the_prompts_is_hidden(in_a_kernel, monkeypatch):
    monkeypatch.setattr("capkit.contracts.tally.own_request", lambda *_: {}["private words"])
    with pytest.raises(CapkitError, match="KeyError") as raised:
        check_contract()
    assert "private" not in str(raised.value) and "private" in str(hidden_error())
