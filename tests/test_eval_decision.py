import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capkit.config.sections import Rule
from capkit.evals import decision as deciding
from capkit.evals.compare import (
    allow_for_translation,
    compare_trials,
    consistency,
    gap_over,
    route_findings,
    status_counts,
    trial_findings,
)
from capkit.evals.evidence import NOT_MEASURED, RouteEvidence, WorkloadEvidence, read_replay
from capkit.evals.results import read_results
from capkit.evals.trials import Trial, trial_table
from capkit.findings import CODES, Finding

STORED_REPLAY = Path(__file__).parent / "fixtures" / "format-1" / "replay" / "run"
MARKS = {"1": (1, "answered"), "0": (0, "answered"), "e": (None, "error"), "c": (1, "cached")}
SAME, LOST = ("111", "111"), ("111", "000")


def trials(**workloads):
    """Each task is the runs on direct and on the gateway, as strings of MARKS."""
    return trial_table(
        Trial(f"{workload}{number}", route, run, workload, *MARKS[mark], "")
        for workload, tasks in workloads.items()
        for number, task in enumerate(tasks)
        for route, marks in zip(("direct", "gateway"), task, strict=True)
        for run, mark in enumerate(marks, 1)
    )


def pairs(**workloads):
    return compare_trials(trials(**workloads), "direct")[1]


def decide(table, rule, replayed=None):
    return deciding.decide(table, gap_over(table), rule, replayed)


def findings(margin=0.05, routes=1, **workloads):
    table, flips = pairs(**workloads), consistency(trials(**workloads), "direct", "gateway")
    return route_findings(table, gap_over(table), flips, margin, routes)


def replay(**workloads):
    """Each workload is its extra cost and its losses."""
    costs = [cost for cost, _ in workloads.values()]
    losses = {loss: proven for _, seen in workloads.values() for loss, proven in seen.items()}
    whole = WorkloadEvidence("", None if None in costs else sum(costs), losses)
    return RouteEvidence([WorkloadEvidence(name, *facts) for name, facts in workloads.items()], whole, [])


def causes(decision):
    return {stay.workload: [(each.cause, each.proven) for each in stay.objections] for stay in decision.exceptions}


@pytest.mark.parametrize(
    ("tasks", "verdict"),
    [
        ([SAME] * 67, "migrate"),
        ([SAME] * 66, "inconclusive"),
        ([SAME], "inconclusive"),
        ([("000", "000")] * 100, "inconclusive"),
        ([SAME] * 46 + [LOST] * 4, "inconclusive"),
        ([SAME] * 80 + [LOST] * 20, "decline"),
        ([("111", "1")] * 100, "migrate"),  # fewer runs by design
        ([SAME] * 299 + [("111", "11e")], "migrate"),
        ([SAME] * 80 + [("111", "eee")] * 20, "inconclusive"),
        ([SAME] * 80 + [("eee", "000")] * 20, "inconclusive"),
        ([SAME] * 80 + [("111", "")] * 20, "inconclusive"),
        ([SAME] * 40 + [("111", "1")] * 60, "inconclusive"),
        ([("111", "1cc")] * 100, "inconclusive"),
        ([("111", "eee")] * 100, "inconclusive"),
    ],
)
def test_verdicts_on_answers_alone(tasks, verdict):
    assert decide(pairs(default=tasks), Rule()).verdict == verdict


def test_a_failed_call_is_not_a_wrong_answer_and_each_task_counts_once():
    table = trials(a=[("111", "1ee"), ("0", "000"), ("1", "eee")])
    rates = compare_trials(table, "direct")[0].join(status_counts(table, ["route"]))
    assert rates["pass_rate"].to_dict() == {"direct": pytest.approx(2 / 3), "gateway": 0.5}
    assert rates.loc["gateway", ["tasks", "calls", "error"]].tolist() == [2, 9, 5]


@settings(max_examples=25)
@given(lost=st.integers(0, 40), hidden=st.sampled_from([("111", "eee"), ("eee", "000"), ("111", ""), ("eee", "eee")]))
def test_hiding_losses_behind_failures_never_moves_more_traffic(lost, hidden):
    def moved(task):
        return set(decide(pairs(a=[SAME] * 70, b=[SAME] * 70, c=[SAME] * 30 + [task] * lost), Rule()).workloads)

    assert moved(hidden) <= moved(LOST)


def test_an_open_result_says_how_many_tasks_would_settle_it():
    assert decide(pairs(a=[SAME] * 20), Rule()).tasks_to_settle == 67


def test_a_loss_confined_to_one_workload_keeps_that_one_direct():
    decision = decide(pairs(a=[SAME] * 60, b=[SAME] * 60, c=[SAME] * 20 + [LOST] * 20), Rule())
    assert (decision.verdict, decision.workloads) == ("migrate_subset", ["a", "b"])
    assert causes(decision) == {"c": [("answers", True)]}
    assert decision.exceptions[0].gap.mean == -0.5


@pytest.mark.parametrize(("small", "cause"), [([LOST] * 10, "answers"), ([("111", "eee")] * 10, "missing_answers")])
def test_a_large_workload_does_not_carry_a_small_broken_one(small, cause):
    table = pairs(large=[SAME] * 900, small=small)
    assert gap_over(table).worst_low > -0.05
    assert causes(decide(table, Rule())) == {"small": [(cause, cause == "answers")]}


def test_a_small_workload_with_no_sign_of_harm_moves_with_the_rest():
    assert decide(pairs(large=[SAME] * 200, small=[SAME] * 5, single=[SAME]), Rule()).verdict == "migrate"


@pytest.fixture(scope="module")
def good():
    return pairs(a=[SAME] * 100, b=[SAME] * 100)


LIMIT = Rule(max_monthly_usd=500)
FREE = (0, {})


@pytest.mark.parametrize(
    ("rule", "replayed", "verdict", "expected"),
    [
        (LIMIT, replay(a=(200, {}), b=(300, {})), "migrate", {}),
        (LIMIT, replay(a=(300, {}), b=(301, {})), "migrate_subset", {"b": [("cost", True)]}),
        (LIMIT, replay(a=(-400, {}), b=(800, {})), "migrate", {}),
        (LIMIT, replay(a=FREE, B=(9000, {"cache": True})), "migrate_subset", {"b": [("cache", True), ("cost", True)]}),
        (LIMIT, replay(a=(None, {}), b=(None, {})), "inconclusive", {"a": [("cost", False)], "b": [("cost", False)]}),
        (LIMIT, None, "inconclusive", {"a": [("cost", False)], "b": [("cost", False)]}),
        (Rule(decline_on=("cache",)), None, "inconclusive", {"a": [("cache", False)], "b": [("cache", False)]}),
        (Rule(decline_on=()), replay(a=FREE, b=(9, {"cache": True})), "migrate", {}),
        (Rule(), replay(a=FREE, b=(0, {"reasoning": False})), "migrate_subset", {"b": [("reasoning", False)]}),
        (Rule(), replay(a=FREE, b=FREE, c=FREE), "migrate_subset", {"c": [("no_tasks", False)]}),
        (Rule(), replay(a=FREE), "migrate_subset", {"b": [("cache", False), ("reasoning", False)]}),
        (Rule(), replay(x=FREE, y=(0, {"cache": True})), "decline", {"a": [("cache", True)], "b": [("cache", True)]}),
        (LIMIT, replay(x=(200, {}), y=(200, {})), "migrate", {}),
    ],
)
def test_conditions_from_the_replay(good, rule, replayed, verdict, expected):
    decision = decide(good, rule, replayed)
    assert (decision.verdict, causes(decision)) == (verdict, expected)


@pytest.mark.parametrize(
    ("own", "total", "expected"),
    [
        ((300, 500), (300, 500), {}),
        ((300, 600), (300, 600), {"b": [("cost_range", False)]}),
        ((300, 450), (250, 550), {"b": [("cost_range", False)]}),
        ((501, 600), (501, 600), {"b": [("cost", True)]}),
    ],
)
def test_the_cost_limit_is_held_against_the_whole_range(good, own, total, expected):
    workloads = [WorkloadEvidence("a", 0, {}, (0, 0)), WorkloadEvidence("b", sum(own) / 2, {}, own)]
    replayed = RouteEvidence(workloads, WorkloadEvidence("", sum(own) / 2, {}, total), [])
    assert causes(decide(good, LIMIT, replayed)) == expected


def test_a_route_that_the_replay_lacks_is_not_approved(good):
    assert decide(good, Rule(), NOT_MEASURED).verdict == "inconclusive"


def test_unlabelled_tasks_speak_for_every_workload_of_the_replay():
    decision = decide(pairs(default=[SAME] * 100), LIMIT, replay(a=(20, {}), b=(70, {"cache": True})))
    assert (decision.workloads, decision.monthly_gap_usd, decision.exceptions[0].monthly_gap_usd) == (["a"], 20, 70)


def test_a_proven_cost_declines_although_the_answers_are_open():
    assert decide(pairs(a=[SAME] * 20), LIMIT, replay(a=(9000, {}))).verdict == "decline"


@pytest.mark.parametrize(
    ("sound", "verdict", "doubts"), [(100, "inconclusive", ["cost"]), (10, "decline", ["cost", "answers"])]
)
def test_an_unmeasured_cost_decides_only_where_the_answers_would_allow_a_move(sound, verdict, doubts):
    decision = decide(pairs(a=[SAME] * sound, b=[LOST] * 40), LIMIT)
    assert (decision.verdict, causes(decision)["a"]) == (verdict, [(cause, False) for cause in doubts])


def test_what_is_left_must_be_good_enough_without_what_was_dropped():
    decision = decide(pairs(a=[SAME] * 10, b=[SAME] * 200), LIMIT, replay(a=(200, {}), b=(400, {})))
    assert (decision.verdict, causes(decision)) == ("inconclusive", {"a": [("answers", False)], "b": [("cost", True)]})


def test_flips_are_compared_on_equally_many_runs():
    tasks = (
        [("111", "101")] * 10 + [("010", "000")] * 2 + [("011", "110")] * 5 + [("11", "1110")] * 9 + [("111", "1cc")]
    )
    test = consistency(trials(a=tasks), "direct", "gateway")
    assert (test.tasks, len(test.only_routed), len(test.only_baseline), round(test.p_value, 4)) == (26, 10, 2, 0.0193)


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([SAME] * 80 + [("111", "101")] * 10 + [("101", "111")] * 10, []),
        ([SAME] * 80 + [LOST] * 20, [("eval_worse", "loss")]),
        ([SAME] * 92 + [LOST] * 8, [("eval_worse", "review")]),
        ([SAME] * 80 + [("111", "101")] * 8 + [("000", "010")] * 8, [("eval_less_consistent", "review")]),
        ([SAME] * 80 + [("111", "")], [("eval_unpaired", "review")]),
        ([("111", "1")] * 80, [("eval_unequal_runs", "info")]),
    ],
)
def test_findings(tasks, expected):
    found = findings(a=tasks)
    assert [(finding.code, finding.severity) for finding in found] == expected
    assert all(finding.remedy == CODES[finding.code].remedy for finding in found)


@pytest.mark.parametrize(
    ("odd", "code"),
    [
        (LOST, "eval_worse"),
        (("000", "010"), "eval_less_consistent"),
        (("111", ""), "eval_unpaired"),
        (("11", "111"), "eval_unpaired"),
        (("111", "1ee"), "eval_errors"),
        (("111", "1cc"), "response_cached"),
    ],
)
def test_a_finding_names_every_task_behind_it_and_no_other(odd, code):
    tasks = [odd] * 20 + [SAME] * 80
    (finding,) = findings(a=tasks) + trial_findings(trials(a=tasks))
    assert (finding.code, sorted(finding.rows)) == (code, sorted(f"a{number}" for number in range(20)))
    assert finding.examples == finding.rows[:3]


@pytest.mark.parametrize(
    ("lost", "routes", "severities"),
    [(5, 1, []), (6, 1, ["review"]), (13, 1, ["review"]), (14, 1, ["loss"]), (14, 2, ["review"])],
)
def test_the_levels_of_worse_answers(lost, routes, severities):
    found = findings(None, routes, a=[SAME] * (1000 - lost) + [LOST] * lost)
    assert [finding.severity for finding in found] == severities


@pytest.mark.parametrize(("flipping", "steady", "is_worse"), [(4, 50, False), (5, 50, True), (2, 0, False)])
def test_the_level_of_the_flips_test(flipping, steady, is_worse):
    table = trials(a=[("111", "101")] * flipping + [SAME] * steady)
    assert consistency(table, "direct", "gateway").is_worse == is_worse


@pytest.mark.parametrize(("failed", "kept"), [(2, {}), (3, {"b": [("missing_answers", False)]})])
def test_a_workload_may_lack_answers_up_to_the_margin(failed, kept):
    table = pairs(a=[SAME] * 900, b=[SAME] * (40 - failed) + [("111", "eee")] * failed)
    assert causes(decide(table, Rule())) == kept


def test_a_route_is_not_approved_without_paired_answers():
    table = pairs(a=[("eee", "111")] * 200)
    assert (gap_over(table).worst_low > -0.05, gap_over(table).outcome(0.05)) == (True, "open")


def replay_with(*found):
    """The stored replay, as it would read with only these findings on the gateway."""
    path = Path(shutil.copytree(STORED_REPLAY, "replay"), "summary.json")
    rows = [{"route": "gateway", "workload": name, "pairs": 9} for name in "ab"]
    listed = [{"route": "gateway", "message": "", "workloads": ["b"]} | one for one in found]
    path.write_text(json.dumps({"format": 1, "routes": {}, "workloads": rows, "findings": listed}), encoding="utf-8")
    return read_replay(path.parent)[1].evidence("gateway")


@pytest.mark.parametrize(
    ("code", "severity", "count", "expected"),
    [
        ("cache_partial", "loss", 2, [("cache", True)]),
        ("cache_partial", "loss", 1, [("cache", False)]),
        ("cache_partial", "review", 9, [("cache", False)]),
        ("cache_ttl_downgraded", "loss", 2, [("cache", True)]),
        ("signature_lost", "loss", 2, [("reasoning", True)]),
        ("cache_unverified", "review", 9, [("cache", False)]),
        ("cache_unreported", "review", 9, [("cache", False)]),
        ("errors_higher", "loss", 9, [("loss", True), ("cache", False), ("reasoning", False)]),
        ("errors_higher", "info", 9, None),
        ("stream_buffered", "loss", 9, [("loss", True)]),
        ("stream_buffered", "review", 9, None),
        ("from_another_release", "loss", 9, [("loss", True)]),
    ],
)
def test_what_a_replays_finding_does_to_its_workload(good, code, severity, count, expected):
    replayed = replay_with({"code": code, "severity": severity, "count": count})
    assert causes(decide(good, Rule(), replayed)) == ({"b": expected} if expected else {})


@pytest.mark.parametrize(("translated", "severity"), [("gateway", "review"), ("other", "loss")])
def test_a_route_is_not_blamed_for_what_translation_dropped(translated, severity):
    finding = Finding("eval_worse", "gateway", "loss", "Worse.")
    assert allow_for_translation(finding, {translated: {"root['top_k']": 5}}).severity == severity


@pytest.fixture(scope="module")
def cruxeval(shared_data):
    return read_results(shared_data / "evals" / "cruxeval_output.csv")[0]


def test_every_published_system_against_its_own_other_runs(cruxeval):
    for _, system in cruxeval[cruxeval["run"] <= 6].groupby("route"):
        table = compare_trials(system.assign(route=np.where(system["run"] <= 3, "direct", "gateway")), "direct")[1]
        assert (len(table), decide(table, Rule()).verdict) == (800, "migrate")
        assert decide(table.head(20), Rule()).verdict == "inconclusive"


def test_gpt_35_is_declined_against_gpt_4(cruxeval):
    table = compare_trials(cruxeval[cruxeval["run"] <= 3], "gpt-4-0613_temp0.2")[1]
    assert decide(table[table["route"] == "gpt-3.5-turbo-0613_temp0.2"], Rule()).verdict == "decline"


def test_a_higher_temperature_is_less_consistent(cruxeval):
    test = consistency(cruxeval[cruxeval["run"] <= 3], "gpt-4-0613_temp0.2", "gpt-4-0613_temp0.8")
    assert (len(test.only_routed), len(test.only_baseline), round(test.p_value, 4)) == (36, 11, 0.0002)


def test_published_pass_rate(shared_data):
    table = read_results(shared_data / "evals" / "taubench_airline.csv")[0]
    rates = compare_trials(table, table["route"][0])[0]
    assert rates.iloc[0][["tasks", "pass_rate"]].tolist() == [50, pytest.approx(0.42)]
