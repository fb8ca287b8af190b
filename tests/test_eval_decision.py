import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capkit.config.sections import Rule
from capkit.evals.compare import consistency, gap_over, pair_tasks, pass_rates, workload_gaps
from capkit.evals.decision import decide
from capkit.evals.findings import route_findings, sharing_the_blame
from capkit.evals.replayed import NOT_REPLAYED, Replayed, WorkloadReplay
from capkit.evals.results import read_results
from capkit.evals.trials import Trial, trial_table
from capkit.findings import Finding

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
    return pair_tasks(trials(**workloads), "direct", "gateway")


def replay(**workloads):
    """Each workload is its extra cost and its losses."""
    costs = [cost for cost, _ in workloads.values()]
    losses = {loss: proven for _, seen in workloads.values() for loss, proven in seen.items()}
    whole = WorkloadReplay("", None if None in costs else sum(costs), losses)
    return Replayed([WorkloadReplay(name, *facts) for name, facts in workloads.items()], whole, [])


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
    rates = pass_rates(trials(a=[("111", "1ee"), ("0", "000"), ("1", "eee")]), ["route"]).set_index("route")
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
    workloads = [WorkloadReplay("a", 0, {}, (0, 0)), WorkloadReplay("b", sum(own) / 2, {}, own)]
    replayed = Replayed(workloads, WorkloadReplay("", sum(own) / 2, {}, total), [])
    assert causes(decide(good, LIMIT, replayed)) == expected


def test_a_route_that_the_replay_lacks_is_not_approved(good):
    assert decide(good, Rule(), NOT_REPLAYED).verdict == "inconclusive"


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
    assert (test.tasks, test.only_routed, test.only_baseline, round(test.p_value, 4)) == (26, 10, 2, 0.0193)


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
    table = trials(a=tasks)
    paired = pair_tasks(table, "direct", "gateway")
    found = route_findings("gateway", paired, workload_gaps(paired), consistency(table, "direct", "gateway"), Rule())
    assert [(finding.code, finding.severity) for finding in found] == expected


@pytest.mark.parametrize(("translated", "severity"), [("gateway", "review"), ("other", "loss")])
def test_a_route_is_not_blamed_for_what_translation_dropped(translated, severity):
    finding = Finding("eval_worse", "gateway", "loss", "Worse.")
    assert sharing_the_blame(finding, {translated: {"root['top_k']": 5}}).severity == severity


@pytest.fixture(scope="module")
def cruxeval(shared_data):
    return read_results(shared_data / "evals" / "cruxeval_output.csv")[0]


def test_every_published_system_against_its_own_other_runs(cruxeval):
    for _, system in cruxeval[cruxeval["run"] <= 6].groupby("route"):
        table = pair_tasks(system.assign(route=np.where(system["run"] <= 3, "direct", "gateway")), "direct", "gateway")
        assert (len(table), decide(table, Rule()).verdict) == (800, "migrate")
        assert decide(table.head(20), Rule()).verdict == "inconclusive"


def test_gpt_35_is_declined_against_gpt_4(cruxeval):
    table = pair_tasks(cruxeval[cruxeval["run"] <= 3], "gpt-4-0613_temp0.2", "gpt-3.5-turbo-0613_temp0.2")
    assert decide(table, Rule()).verdict == "decline"


def test_a_higher_temperature_is_less_consistent(cruxeval):
    test = consistency(cruxeval[cruxeval["run"] <= 3], "gpt-4-0613_temp0.2", "gpt-4-0613_temp0.8")
    assert (test.only_routed, test.only_baseline, round(test.p_value, 4)) == (36, 11, 0.0002)


def test_published_pass_rate(shared_data):
    rates = pass_rates(read_results(shared_data / "evals" / "taubench_airline.csv")[0], ["route"])
    assert rates.iloc[0][["tasks", "pass_rate"]].tolist() == [50, pytest.approx(0.42)]
