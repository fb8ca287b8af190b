import json
import os
import re
import shutil
import time
from pathlib import Path

import msgspec
import nbformat
import pandas as pd
import pytest
from click.testing import CliRunner

import capkit
from capkit.apis.answers import Answer
from capkit.apis.api import ToolCall
from capkit.cli import main
from capkit.config import load_config
from capkit.errors import CapkitError
from capkit.evals.evaluation import MAX_RUNS, evaluate
from capkit.evals.rule import stamp
from capkit.evals.tasks import read_tasks
from capkit.findings import Finding
from capkit.notebook import STARTER, example
from capkit.sandbox import serve_provider
from capkit.show import decision, evals

RULE = "[rule]\nmargin_points = 5\n"
SANDBOX = "[sandbox]\npace = 0\n"


def configure(text):
    Path("capkit.toml").write_text(text, encoding="utf-8")
    return load_config()


def task(number, question="Reply with exactly: secret-{}", **fields):
    messages = [{"role": "user", "content": question.format(number)}]
    request = {"model": "claude-sonnet-4-6", "max_tokens": 200, "messages": messages}
    return {"id": f"t{number}", "request": request, "expected": f"secret-{number}"} | fields


def write_tasks(tasks):
    Path("tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)), encoding="utf-8")
    return "tasks.jsonl"


def write_results(text=None, age_s=-60):
    rows = [f"{number},{route},1,1" for number in range(80) for route in ("direct", "gateway")]
    Path("r.csv").write_text(text or "\n".join(["task_id,route,run,passed", *rows]), encoding="utf-8")
    os.utime("r.csv", (time.time() - age_s,) * 2)
    return "r.csv"


def summary(evaluation):
    return json.loads((evaluation.scores.folder / "summary.json").read_bytes())


@pytest.fixture
def page(monkeypatch):
    """The notebook's sentences about an evaluation, as HTML."""

    def render(evaluation):
        shown = []
        monkeypatch.setattr("capkit.show.page.html", shown.append)
        for part in (decision.verdict, evals.gaps, evals.flips, evals.missing_answers):
            part(evaluation)
        decision.details(evaluation)
        evals.provenance(evaluation)
        return "\n".join(shown)

    return render


def code_cells():
    notebook = nbformat.read(STARTER / "notebooks" / "eval.ipynb", as_version=4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


@pytest.fixture
def run_cells(monkeypatch):
    """Run the notebook's code without a kernel, with `edit` applied to each cell. Returns its names and its HTML."""

    def run(edit=str, **parameters):
        names, shown = {}, []
        monkeypatch.setattr("capkit.show.page.html", shown.append)
        monkeypatch.setattr("capkit.show.start", lambda name: None)
        first, *rest = code_cells()
        exec(first, names)
        names |= parameters
        for source in rest:
            exec(edit(source), names)
        return names, "\n".join(shown)

    return run


def uneven_results():
    """Three routes and two workloads, with wrong answers, failed calls, and a task that one route lacks."""
    rows = [
        f"{number},{route},{run},{'' if (number + run) % 41 == len(route) else int(number * run % 7 != len(route))},"
        f"w{number % 2}"
        for number in range(90)
        for route in ("other", "direct", "gw")
        for run in (1, 2)
        if (number, route) != (5, "gw")
    ]
    return write_results("\n".join(["task_id,route,run,passed,workload", *rows]))


def test_evaluate_takes_the_notebooks_steps(run_cells):
    config, results = configure(RULE), uneven_results()
    cells, shown = run_cells(results=results, run_dir="cells")
    found = evaluate(config, results=results, run_dir="function")
    for name in ("trials", "rates", "pairs", "gaps"):
        pd.testing.assert_frame_equal(cells[name], getattr(found, name), check_like=True)
    for name in ("summary.json", "task_scores.csv"):
        assert Path("cells", name).read_bytes() == Path("function", name).read_bytes()
    assert {"eval_errors", "eval_unpaired"} <= {finding.code for finding in found.findings}
    assert "made elsewhere" in shown


@pytest.mark.parametrize(
    ("cell", "edited"),
    [
        ("trials = scores.trials", "trials = scores.trials[scores.trials.task.str.len() == 1]"),
        ("pairs.routed - pairs.baseline", "pairs.routed - pairs.baseline - 0.02"),
        ("gap_intervals(by_route.gap)", "gap_intervals(by_route.gap, 0.999)"),
    ],
)
def test_the_verdict_rests_on_the_notebooks_frames(run_cells, cell, edited):
    configure(RULE)
    assert "Migrate to gateway" in run_cells(results=write_results())[1]
    _, shown = run_cells(lambda source: source.replace(cell, edited), results=write_results())
    assert "Inconclusive for gateway" in shown


def test_the_manual_defines_what_the_notebook_uses_and_its_recipes_run(run_cells):
    configure(RULE)
    cells, _ = run_cells(results=uneven_results())
    manual = (Path(capkit.__file__).parent.parent / "docs" / "evals.md").read_text(encoding="utf-8")
    frames = [value.reset_index() for value in [*cells.values(), cells["found"].workloads] if hasattr(value, "columns")]
    columns = {column for frame in frames for column in frame} - {"index"}
    names = re.findall(r"\b(?:capkit|show|decision|evals|scores|found)\.(?!toml|csv)\w+", "\n".join(code_cells()))
    assert not [name for name in (*columns, *names) if not re.search(rf"`{name}\b", manual)]
    (recipes,) = re.findall(r"```py\n(.*?)```", manual, re.DOTALL)
    exec(recipes, cells)
    assert set(cells["behind"]["task"]) == set(cells["found"].findings[0].rows)


def test_tasks_run_three_times_and_a_finished_run_sends_nothing(page):
    config, tasks = configure(SANDBOX + RULE), write_tasks([*map(task, range(4)), task(4, expected="other")])
    first = evaluate(config, tasks=tasks, run_dir="run")
    written = summary(first)
    assert (written["simulated"], written["rule"]["timing"], written["findings"]) == (True, "before", [])
    gateway = written["routes"]["gateway"]
    assert (gateway["calls"], gateway["pass_rate"], gateway["gap"], gateway["decision"]) == (15, 0.8, 0, "inconclusive")
    assert "A new run" in page(first)
    assert not any(call.tagged for call in first.scores.run.calls)
    assert "secret" not in page(first) + json.dumps(written) + Path("run/task_scores.csv").read_text(encoding="utf-8")

    again = evaluate(configure(SANDBOX + "[rule]\nmargin_points = 90\n"), run_dir="run")
    gateway = summary(again)["routes"]["gateway"]
    assert (again.scores.run.starts, again.scores.rule_status.timing) == (1, "changed")
    assert (gateway["decision"], gateway["decision_under_first_rule"]) == ("migrate", "inconclusive")
    assert "The rule has changed since the data began" in page(again)
    assert "this is the stored run of" in page(again)


def test_stored_hashes_stay_valid():
    """These are the digests that format 1 stores for the examples."""
    config = load_config(example("demo.toml"))
    assert stamp(config).sha256 == "25285a3cda9b8289f14eb2338ec828c747a074fef63c7512abedebc067fddb00"
    assert read_tasks(example("tasks.jsonl"), config).answer_key == "7e5114e34ed9e112"


def test_the_number_of_runs_is_limited():
    config, tasks = configure(SANDBOX), write_tasks([task(0)])
    assert len(evaluate(config, tasks=tasks, runs=MAX_RUNS).trials) == 2 * MAX_RUNS
    for runs in (0, MAX_RUNS + 1):
        with pytest.raises(CapkitError, match="from 1 to 100"):
            evaluate(config, tasks=tasks, runs=runs)


@pytest.mark.parametrize(("is_watched", "advice"), [(True, "in the first cell"), (False, "-p baseline NAME")])
def test_advice_fits_where_it_is_read(monkeypatch, is_watched, advice):
    monkeypatch.setattr("capkit.notebook._shell", object)
    monkeypatch.setattr("capkit.notebook.is_watched", lambda: is_watched)
    with pytest.raises(CapkitError, match=advice):
        evaluate(configure(""), results=write_results(), baseline="absent")


def test_an_unexpected_error_over_answers_is_hidden_in_a_notebook(monkeypatch):
    monkeypatch.setattr("capkit.notebook._shell", object)
    monkeypatch.setattr("capkit.evals.tasks.read_answer", lambda body: int(str(body)))
    with pytest.raises(CapkitError, match="ValueError at") as hidden:
        evaluate(configure(SANDBOX), tasks=write_tasks([task(0)]))
    assert "secret" not in str(hidden.value)


ASK = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Why?"}]}


@pytest.mark.parametrize(
    "spelling",
    [
        {"Answer": "it is 42", "type": "arithmetic"},
        {"contains": "42"},
        {"check": "Includes", "target": 42},
        {"type": "contains", "expected": "42"},
        {"expect": {"regex": "42$"}},
        {"grader": {"type": "regexp", "pattern": "42"}},
        {"grader": {"name": "contains"}, "expected": "42"},
        {"assert": [{"type": "icontains", "value": "IT"}, {"type": "contains", "value": "42"}]},
        {"expected_tool": "find"},
        {"expected": {"tool": "find", "arguments": {"n": 42}}},
        {"grader": {"type": "tool-call", "name": "find"}},
        {"grader": "local_grader:ends", "expected": "42"},
        {"grader": {"type": "python", "function": "local_grader:ends"}, "expected": "42"},
    ],
)
def test_spellings_of_a_task_grade_alike_and_send_only_the_question(spelling):
    Path("local_grader.py").write_text("def ends(answer, expected): return answer.endswith(expected)", encoding="utf-8")
    forms = [{"request": ASK}, ASK, {"prompt": "Why?", "model": "m", "max_tokens": 9, "solution": "42"}]
    path = write_tasks(form | spelling | {"task_id": number, "workload": "w"} for number, form in enumerate(forms))
    tasks = read_tasks(Path(path), configure(""))
    assert [(row.id, row.workload, row.request) for row in tasks.sample.rows] == [(id, "w", ASK) for id in "012"]
    right, wrong = Answer(text="it is 42", tool_calls=(ToolCall("1", "find", {"n": 42}),)), Answer(text="it is 7")
    for _, grades in tasks.graders:
        assert [all(grade(answer) for grade in grades) for answer in (right, wrong)] == [True, False]


def test_tasks_from_a_spreadsheet():
    rows = "Question;Answer;Model\nReply with exactly: a;a;claude-sonnet-4-6\nReply with exactly: b;c;claude-sonnet-4-6"
    Path("tasks.csv").write_text(rows, encoding="utf-8-sig")
    assert list(evaluate(configure(SANDBOX), tasks="tasks.csv").rates["pass_rate"]) == [0.5, 0.5]


def test_an_approval_that_rests_on_one_of_many_routes_says_so(page):
    rows = [f"{number},{route},1" for number in range(70) for route in ("direct", "a", "b", "c")]
    evaluation = evaluate(configure(RULE), results=write_results("\n".join(["task_id,route,passed", *rows])))
    route = summary(evaluation)["routes"]["a"]
    assert (route["decision"], route["holds_among_routes"]) == ("migrate", False)
    assert route["gap_interval_among_routes"][0] < -0.05 < route["gap_interval"][0]
    assert "allow for 3 routes" in page(evaluation)


def test_a_status_column_tells_failed_calls_from_wrong_answers():
    rows = [f"{n},direct,0,{status}" for n, status in enumerate(["failed", "assertion_error", "API error", "429", ""])]
    evaluation = evaluate(configure(""), results=write_results("\n".join(["task_id,route,passed,status", *rows])))
    direct = summary(evaluation)["routes"]["direct"]
    assert (direct["tasks"], direct["errors"]) == (3, 2)


def test_a_response_cache_turns_three_runs_into_one():
    config = configure(SANDBOX + 'faults = ["response-cached"]\n[rule]\nmargin_points = 40\n')
    written = summary(evaluate(config, tasks=write_tasks(map(task, range(12)))))
    assert [(found["code"], found["route"]) for found in written["findings"]] == [("response_cached", "gateway")]
    assert (written["routes"]["gateway"]["cached"], written["routes"]["gateway"]["decision"]) == (24, "inconclusive")


@pytest.mark.parametrize(("gateway", "codes"), [("stored", ["response_cached"]), ("fresh", [])])
def test_a_cache_of_short_answers_under_new_ids(gateway, codes):
    source = """
import itertools
numbers = itertools.count()
def fresh(body, text=None):
    number = next(numbers)
    return {"id": f"a{number}", "choices": [{"message": {"content": text or f"{number}!"}, "finish_reason": "stop"}]}
def stored(body): return fresh(body, body["messages"][0]["content"] + "!")
"""
    Path("short_answers.py").write_text(source, encoding="utf-8")
    routes = "".join(
        f'[routes.{name}]\napi = "chat"\ncall = "short_answers:{function}"\n'
        for name, function in (("direct", "fresh"), ("gateway", gateway))
    )
    tasks = write_tasks(task(number, grader="contains", expected="!") for number in range(12))
    assert [finding.code for finding in evaluate(configure(routes), tasks=tasks).findings] == codes


def test_calls_that_the_cap_stopped_are_missing_not_wrong(page):
    config = configure(SANDBOX + "[replay]\nmax_usd = 0.02\n[rule]\nmargin_points = 40\n")
    evaluation = evaluate(config, tasks=write_tasks(map(task, range(100))))
    gateway = summary(evaluation)["routes"]["gateway"]
    assert evaluation.scores.run.spent_usd <= 0.02
    assert 100 < gateway["missing"] < 300
    assert "To finish, raise" in page(evaluation)
    assert (gateway["pass_rate"], gateway["errors"], gateway["decision"]) == (1, 0, "inconclusive")


def test_the_users_own_grader_and_its_errors():
    source = "def half(answer, expected): return 0.5 * (answer.text == expected)\ndef bad(a, e): int(a.text)"
    Path("own_graders.py").write_text(source, encoding="utf-8")
    config = configure(SANDBOX + '[eval.graders]\nhalf = "own_graders:half"\nbad = "own_graders:bad"\n')
    with pytest.raises(CapkitError, match="line 2: the grader raised ValueError") as refusal:
        evaluate(config, tasks=write_tasks([task(0), task(1, grader="bad")]), run_dir="run")
    assert "secret" not in str(refusal.value)
    fixed = evaluate(config, tasks=write_tasks([task(0), task(1, grader="half")]), run_dir="run")
    assert (list(fixed.rates["pass_rate"]), fixed.scores.run.starts) == ([0.75, 0.75], 1)
    assert [(finding.code, finding.rows) for finding in fixed.findings] == [("eval_regraded", ("t0", "t1"))]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (task(1, grader="regx"), "Did you mean `regex`"),
        (task(1, grader="regex", expected="("), "valid Python regular expression"),
        ({"request": task(1)["request"]}, "no `expected`"),
        ({"expected": "42"}, "not a task"),
        ({"prompt": "Why?", "expected": "42"}, "names no `model`"),
        (task(1, grader="shutil:copy"), "unknown `grader`"),
        (task(1, grader={"type": "exact", "ignore_case": True}), "an option that capkit lacks"),
    ],
)
def test_a_bad_task_is_refused_before_any_call(bad, message):
    with pytest.raises(CapkitError, match=f"line 2: .*{message}"):
        evaluate(configure(SANDBOX), tasks=write_tasks([task(0), bad]))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("age_s", "later", "timing", "words"),
    [
        (-60, "[rule]  # the same\nmargin_points = 5.0\n", "before", "before the data, going by"),
        (60, RULE, "after", "was not fixed before the data"),
        (-60, "[rule]\nmargin_points = 6\n", "changed", "has changed since"),
        (-60, RULE + '[eval]\nscore = "kinder"\n', "changed", "choice of score"),
        (-60, "", "changed", "no decision"),
    ],
)
def test_a_registered_rule_against_results_made_elsewhere(page, age_s, later, timing, words):
    configure(RULE)
    first, second = (CliRunner().invoke(main, ["register"]) for _ in range(2))
    assert (first.exit_code, first.output) == (0, second.output)
    evaluation = evaluate(configure(later), results=write_results(age_s=age_s))
    assert evaluation.scores.rule_status.timing == timing
    assert words in page(evaluation)


def test_an_unregistered_rule_came_after_and_no_rule_decides_nothing():
    assert evaluate(configure(RULE), results=write_results()).scores.rule_status.timing == "after"
    written = summary(evaluate(configure(""), results=write_results()))
    assert (written["rule"], written["routes"]["gateway"]["decision"], written["simulated"]) == (None, None, False)
    assert "no [rule]" in CliRunner().invoke(main, ["register"]).output


def test_the_baseline_is_never_guessed_from_results():
    results = write_results("task_id,route,passed\n1,new,0\n2,new,0\n1,Old,1\n2,Old,1\n")
    with pytest.raises(CapkitError, match="one of: new, Old"):
        evaluate(configure(""), results=results)
    assert evaluate(configure(""), results=results, baseline="old").comparisons["new"].gap.mean == -1
    assert evaluate(configure('[routes.old]\napi = "chat"\ncall = "a:b"'), results=results).baseline == "Old"


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("1,only,1,a\n2,only,0,a", "nothing is compared"),
        ("1,direct,1,a\n1,x,1,a\n1,y,1,a\n1,z,1,a", "None is cleared yet for x, y and z."),
        ("1,direct,1,a\n2,gateway,0,b", "under the same ids"),
        ("1,direct,1,a\n2,direct,1,a\n1,gateway,,a\n2,gateway,error,a", "2 of 2 calls failed"),
        ("1,direct,1,<b>$x^$\n2,direct,1,_\n1,<i>,1,<b>$x^$\n2,<i>,0,_\n1,third,1,<b>$x^$", "&lt;b&gt;$x^$"),
    ],
)
def test_odd_results_still_make_a_page(run_cells, rows, words):
    configure(RULE)
    cells, shown = run_cells(results=write_results(f"task_id,route,passed,workload\n{rows}"))
    evaluation = cells["found"]
    assert words in shown
    assert {route.get("decision") for route in summary(evaluation)["routes"].values()} <= {None, "inconclusive"}
    for plot in filter(None, (evals.gaps_plot(evaluation), evals.runs_plot(cells["rates"], cells["single_runs"]))):
        plot.draw_without_rendering()


@pytest.fixture(scope="module")
def demo(tmp_path_factory, run_notebook):
    """The folder in which the example sample was replayed on the sandbox, with its config."""
    folder = tmp_path_factory.mktemp("demo")
    text = "[traffic]\ncalls_per_day = 4000\n[rule]\nmargin_points = 5\nmax_monthly_usd = 500"
    (folder / "capkit.toml").write_text(f"{text}\n{SANDBOX}", encoding="utf-8")
    run_notebook("replay", folder, run_dir="replay")
    return folder


def test_the_notebook_ends_in_a_decision_with_exceptions(demo, run_notebook):
    notebook = run_notebook("eval", demo, replay_run="replay", run_dir="eval", runs=2)
    gateway = json.loads((demo / "eval" / "summary.json").read_bytes())["routes"]["gateway"]
    assert (gateway["decision"], "triage" in gateway["migrate_workloads"]) == ("migrate_subset", True)
    exceptions = {stay["workload"]: stay for stay in gateway["exceptions"]}
    assert {"cause": "cache", "proven": True} in exceptions["support"]["objections"]
    assert {"cause": "reasoning", "proven": True} in exceptions["agent"]["objections"]
    assert exceptions["support"]["monthly_gap_usd"] > 0
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    assert shown.count("image/png") == 2
    assert "Simulated" in shown and "What is the value of" not in shown


def test_a_cache_that_the_replay_could_not_verify_holds_its_workload_back(demo, page):
    path = Path(shutil.copytree(demo / "replay", "replay"), "summary.json")
    unverified = Finding(
        "cache_unverified", "gateway", "review", "", remedy="Use two workspaces.", workloads=("agent",)
    )
    path.write_bytes(msgspec.json.encode(json.loads(path.read_bytes()) | {"findings": [unverified]}))
    workloads = ("agent", "drafting", "support", "triage")
    tasks = write_tasks(task(number, workload=workloads[number % 4]) for number in range(40))
    evaluation = evaluate(configure(SANDBOX + "[rule]\nmargin_points = 40"), tasks=tasks, runs=1, replay_run="replay")
    (held,) = summary(evaluation)["routes"]["gateway"]["exceptions"]
    assert (held["workload"], held["objections"]) == ("agent", [{"cause": "cache", "proven": False}])
    assert "Use two workspaces." in page(evaluation) and "Replay more" not in page(evaluation)


def test_a_simulated_replay_supports_no_real_results(demo):
    with pytest.raises(CapkitError, match="is simulated and these scores are real"):
        evaluate(configure(RULE), results=write_results(), replay_run=demo / "replay")


def test_a_replay_of_other_routes_is_refused_before_any_call(demo):
    plan_path = Path(shutil.copytree(demo / "replay", "replay"), "plan.json")
    plan_path.write_bytes(plan_path.read_bytes().replace(b'"simulated": true', b'"simulated": false'))
    with pytest.raises(CapkitError, match="is of other routes"):
        evaluate(configure(RULE), results=write_results(), baseline="gateway", replay_run="replay")
    with serve_provider(record=True) as provider:
        routes = "".join(
            f'[routes.{name}]\napi = "messages"\nbase_url = "{provider.url}"\n' for name in ("direct", "gateway")
        )
        with pytest.raises(CapkitError, match="is of another route `direct`"):
            evaluate(configure(routes), tasks=write_tasks(map(task, range(2))), replay_run="replay")
        assert provider.exchanges == []
