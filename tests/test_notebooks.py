"""What an analyst relies on: documented names and columns, the recipes, what-ifs, and knowing which run is shown."""

import ast
import json
import re
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest
from json_lines import write_lines
from scripted import request_body, rows, serve, write_inputs

import capkit
from capkit.cli.init import NOTEBOOKS
from capkit.config import Config
from capkit.config.sections import Sandbox, Traffic
from capkit.logs.sampling import sample_logs
from capkit.notebook import STARTER, example
from capkit.runs import folder
from capkit.show import replay

DOCS = STARTER / "docs"
CONFIG = Config(sandbox=Sandbox(pace=0), traffic=Traffic(calls_per_day=400))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return capkit.investigate(example("s.jsonl"), CONFIG, tmp_path_factory.mktemp("run"))


def notebook(name):
    return nbformat.read(STARTER / "notebooks" / f"{name}.ipynb", as_version=4)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_uses_only_documented_names(name):
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    nodes = list(ast.walk(ast.parse("\n".join(c.source for c in notebook(name).cells if c.cell_type == "code"))))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("capkit")]
    assert {node.module for node in imports} <= {"capkit", "capkit.show"}
    modules = {"capkit": "capkit"} | {one.asname or one.name: one.name for node in imports for one in node.names}
    used = {
        f"{modules[node.value.id]}.{node.attr}"
        for node in nodes
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
    }
    assert used
    assert {one for one in used if not re.search(rf"\b{re.escape(one)}\b", manual)} == set()


def test_every_column_is_defined(found):
    parts = re.split(r"^### (\w+)\n", (DOCS / "frames.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    frames = {name: getattr(found, name) for name in ("calls", "usage", "prefixes", "windows", "costs", "gaps")}
    frames |= {"behaviours": capkit.behaviours(found.study.model), "choices": capkit.lifetime_costs(found.study.model)}
    for name, frame in frames.items():
        assert len(frame), name
        assert {c for c in frame if f"`{c}`" not in sections[name]} <= {"route", "workload", "model"}, name
    assert {column.removeprefix("base_") for column in found.pairs} == {*found.calls, "call"}


def test_no_frame_or_repr_holds_a_prompt(found):
    prompt = next(block.text for block in found.run.rows[0].parsed().blocks if block.text)[:30]
    frames = (found.calls, found.pairs, found.prefixes, found.windows, found.costs, found.diffs)
    reprs = [repr(one) for one in (found, found.run, found.run.calls[0], found.run.rows[0], found.study)]
    assert not any(prompt in text for text in [*reprs, *(frame.to_csv() for frame in frames)])
    assert max(map(len, reprs)) < 200


def test_the_recipes_answer_their_questions_in_five_lines(found):
    text = (DOCS / "recipes.md").read_text(encoding="utf-8")
    answers = {}
    for heading, code in re.findall(r"^## (.*?)\n.*?^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        *steps, last = code.splitlines()
        assert len(steps) < 5
        names = {"found": found}
        exec("\n".join(steps), names)
        answers[heading] = eval(last, names)
    assert answers["The slow end of the wait for a first token"].gt(0).all(axis=None)
    assert answers["The ten most expensive calls"].cost_usd.iloc[0] == found.calls.cost_usd.max()
    assert answers["The gap at ten times the traffic"].gap_usd["gateway"] > 10 * found.gaps.gap_usd["gateway"]
    assert answers["Other prices, or the longer lifetime"].cost_usd["gateway"] == pytest.approx(
        0.8 * found.gaps.cost_usd["gateway"], rel=1e-4
    )
    behind = answers["Every call behind one finding"]
    assert len(behind.query("repeat == 0")) == found.findings[0].count > len(found.findings[0].examples)


def test_a_what_if_leaves_the_run_as_it_is(found):
    before = {path: path.read_bytes() for path in found.run.path.rglob("*") if path.is_file()}
    gaps = found.gaps
    other = found.what_if(calls_per_day=40, lifetime="long", prices={"fee_percent": 10})
    assert other.gaps.cost_usd["direct"] < gaps.cost_usd["direct"] / 5
    assert {path: path.read_bytes() for path in found.run.path.rglob("*") if path.is_file()} == before
    pd.testing.assert_frame_equal(found.gaps, gaps)
    with pytest.raises(capkit.CapkitError, match="Did you mean `calls_per_day`"):
        found.what_if(call_per_day=40)
    with pytest.raises(capkit.CapkitError, match="Did you mean `claude-sonnet-4-6`"):
        found.what_if(prices={"claude-sonet-4-6": {"input": 1}})
    pd.testing.assert_frame_equal(other.what_if(calls_per_day=pd.Series([40]).sum()).gaps, other.gaps)


def test_a_cost_that_hidden_counters_leave_open_is_never_shown_as_a_number(run_notebook, tmp_path):
    Path("capkit.toml").write_text('[sandbox]\nfaults = ["cache-usage-hidden"]\npace = 0', encoding="utf-8")
    cells = run_notebook("replay", tmp_path, run_dir="run").cells
    table = next(cell for cell in cells if cell.source.startswith("totals =")).outputs[-1].data["text/plain"]
    assert re.search(r"support .* unknown +unknown", table) and not re.search("triage.*unknown", table)
    assert json.loads(Path("run/summary.json").read_bytes())["routes"]["gateway"]["gap_usd_per_1000_calls_range"][1] > 0


def test_the_notebook_and_investigate_agree(run_notebook, tmp_path):
    config = example("demo.toml")
    run_notebook("replay", tmp_path, sample=example("s.jsonl"), config=config, run_dir="run")
    shared = [path for path in Path("run").iterdir() if path.suffix == ".csv" or path.name == "summary.json"]
    by_notebook = {path: path.read_bytes() for path in shared}
    for path in shared:
        path.unlink()
    capkit.investigate(example("s.jsonl"), capkit.load_config(config), "run")
    assert {path: path.read_bytes() for path in shared} == by_notebook
    assert json.loads(by_notebook[Path("run/summary.json")])["findings"]


def test_a_run_says_whether_it_is_new_resumed_or_stored_and_a_restart_pays_nothing_twice(tmp_path):
    def after_a_restart(more=""):
        folder._defaults.clear()
        write_inputs(tmp_path, server, rows(30), more)
        return capkit.investigate("s.jsonl", capkit.load_config()).run

    with serve() as server:
        first = after_a_restart("[replay]\nmax_usd = 0.04")
        assert first.stopped == "cap" and first.origin.startswith("A new run")
        second = after_a_restart()
        assert second.path == first.path and f"with {len(first.calls)} of 70 done" in second.origin
        stored = capkit.investigate("s.jsonl", capkit.load_config()).run
        assert "stored run of 20" in stored.origin and "To send afresh, pass `run_dir=" in stored.origin
        assert len(server.seen) == 70
        assert after_a_restart().path != first.path


def test_an_error_in_a_users_own_cell_is_shown():
    mine = notebook("replay")
    mine.cells[3:] = [nbformat.v4.new_code_cell("{}['no such key']")]
    with pytest.raises(papermill.PapermillExecutionError, match="no such key"):
        papermill.execute_notebook(mine, "out.ipynb", progress_bar=False)


def test_an_earlier_releases_notebook_is_told_how_to_upgrade():
    earlier = notebook("replay")
    earlier.cells[2].source = 'from capkit import show\nfrom capkit.plots import costs\n\nshow.begin("replay")'
    with pytest.raises(papermill.PapermillExecutionError, match="capkit init --upgrade"):
        papermill.execute_notebook(earlier, "out.ipynb", progress_bar=False)


@pytest.mark.parametrize(("redact", "said"), [(True, "e-mail address 1"), (False, "was not redacted")])
def test_the_report_says_whether_the_sample_was_redacted(redact, said, capsys):
    write_lines("log.jsonl", [request_body("Write to ann@shop.example.")])
    sample_logs("log.jsonl", "s.jsonl", redact=redact)
    replay.data_sent(capkit.investigate("s.jsonl", CONFIG, "run"))
    assert said in capsys.readouterr().out
    assert said in json.loads(Path("run/summary.json").read_bytes())["redaction"]
