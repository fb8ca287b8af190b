"""The replay notebook and its report, through the commands that users type."""

import json
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from click.testing import CliRunner
from scripted import message, request_body, rows, serve, write_inputs

from capkit import CapkitError, investigate, load_config
from capkit.cli import main
from capkit.cli.init import NOTEBOOKS
from capkit.config import Config, Replay
from capkit.config.sections import Sandbox
from capkit.notebook import STARTER
from capkit.report import write_report


def capkit(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def papermill(*parameters):
    command = [sys.executable, "-m", "papermill", "replay.ipynb", "out.ipynb", *parameters]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")


def summary(run_dir="run"):
    return json.loads(Path(run_dir, "summary.json").read_bytes())


def test_init_then_the_one_command_then_the_report():
    Path("eval.ipynb").write_text("mine", encoding="utf-8")
    assert capkit("init", ".").exit_code == 0
    assert Path("eval.ipynb").read_text(encoding="utf-8") == "mine"
    assert load_config("capkit.example.toml").rule

    done = papermill("-p", "sample", "s.jsonl")
    assert done.returncode == 0, done.stderr
    assert "Expected spend" in done.stderr
    [run_dir] = Path("runs").iterdir()
    assert f"-p sample s.jsonl -p run_dir {run_dir}" in done.stderr
    found = summary(run_dir)
    assert found["simulated"]
    assert found["routes"]["gateway"]["monthly_usd"] is None
    assert found["routes"]["gateway"]["cached_share"] == 0 < found["routes"]["direct"]["cached_share"]
    harmed = {name for finding in found["findings"] if finding["severity"] == "loss" for name in finding["workloads"]}
    assert harmed == {"agent", "drafting", "support"}

    assert capkit("report", "out.ipynb").output == "out.html\n"
    page = Path("out.html").read_text(encoding="utf-8")
    assert "per 1,000 calls more than direct.</strong>" in page
    assert page.index("Simulated") < page.index("loses the prompt cache") < page.index("SHA-256")
    assert not any(text in page for text in ("<script", "http://", "https://", "investigate(", "$"))


def test_a_misspelt_parameter_is_an_error_and_its_report_says_so():
    capkit("init", ".")
    done = papermill("-p", "smaple", "s.jsonl")
    assert done.returncode and "no parameter `smaple`" in done.stderr, done.stderr
    assert not Path("runs").exists()
    assert "Did you mean `sample`?" in write_report("out.ipynb").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_shipped_notebooks_have_one_parameters_cell_and_no_outputs(name):
    path = STARTER / "notebooks" / f"{name}.ipynb"
    cells = nbformat.read(path, as_version=4).cells
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1
    with pytest.raises(CapkitError, match="has not been run"):
        write_report(path, "out.html")


def test_the_example_is_found_from_the_notebooks_folder_and_no_other(tmp_path, monkeypatch):
    config = Config(replay=Replay(max_usd=0.1), sandbox=Sandbox(pace=0))
    with pytest.raises(CapkitError, match="no such file"):
        investigate("s.jsonl", config)
    monkeypatch.chdir(STARTER / "notebooks")
    assert investigate("s.jsonl", config, tmp_path / "run").run.calls


def test_naming_only_a_finished_run_sends_nothing(tmp_path):
    with serve() as server:
        write_inputs(tmp_path, server, rows(6))
        investigate("s.jsonl", load_config(), "run")
        first, sent = summary(), len(server.seen)
        Path("s.jsonl").unlink()
        for config in (load_config(), Config()):
            investigate(None, config, "run")
            assert (summary(), len(server.seen)) == (first, sent)
    assert not first["simulated"]


def test_a_run_stopped_by_the_cap_reports_what_it_has():
    investigate(None, Config(replay=Replay(max_usd=0.3), sandbox=Sandbox(pace=0)), "run")
    assert summary()["stopped"] == "cap"
    assert 0 < sum(route["calls"] for route in summary()["routes"].values()) < summary()["planned_calls"]


def test_a_mistake_in_the_traffic_costs_nothing(tmp_path):
    with serve() as server, pytest.raises(CapkitError, match=r"absent\.csv"):
        write_inputs(tmp_path, server, rows(6), '[traffic]\nlog = "absent.csv"')
        investigate("s.jsonl", load_config())
    assert not server.seen


def test_recorded_responses_need_no_config_and_are_not_simulated():
    row = {"request": request_body("q"), "responses": {"before": message(), "after": {"error": {"message": "no"}}}}
    Path("s.jsonl").write_text(json.dumps(row), encoding="utf-8")
    investigate("s.jsonl", Config(), "run")
    assert not summary()["simulated"]
    assert {name: route["errors"] for name, route in summary()["routes"].items()} == {"before": 0, "after": 1}
    assert summary()["routes"]["after"]["gap_usd_per_1000_calls"] is None
