"""Each of the gate's thresholds, just inside and just outside."""

import pytest
from msgspec.structs import replace
from support_workflow import CONTRACT, capkit, write

from capkit import CapkitError, propose_minimum
from capkit.apis.usage import Usage
from capkit.calls import Call, Row
from capkit.contracts.compare import Issue, build_report, details, find_issues
from capkit.contracts.contract import Contract, read_contract
from capkit.contracts.pricing import MonthlyCost
from capkit.contracts.record import Record, Reuse, Step, add_up
from capkit.contracts.tally import tally

STRICT = Contract(contract_id="c", stable_segments=[], minimum_cached_input_ratio=0.95)


def record(cached=8000, repeated=0.9, marked=0.9, model="m", **counts):
    steps = [Step(input_tokens=10_000, cached_input_tokens=cached, **counts)]
    reuse = Reuse(repeated, marked, cached / 10_000, False, 1, 10_000, cached, 0, 0)
    return Record(contract_id="c", resolved_model=model, steps=steps, totals=add_up(steps), reuse=reuse)


def report(baseline, candidate, contract=STRICT):
    issues = find_issues(contract, baseline, candidate)
    return build_report(contract, baseline, candidate, issues, MonthlyCost(None, ""), "observe")


@pytest.mark.parametrize(("cached", "cause"), [(7800, "threshold"), (7799, "route")])
def test_a_fall_of_two_points_is_no_fall(cached, cause):
    assert report(record(8000), record(cached)).cause == cause


@pytest.mark.parametrize(("cached", "blamed"), [(7800, False), (7799, True)])
def test_a_changed_segment_explains_only_a_fall_of_more_than_two_points(cached, blamed):
    contract = replace(STRICT, stable_segments=["s"])
    sides = (replace(record(count), segment_fingerprints={"s": count}) for count in (8000, cached))
    assert ("ratio fell" in report(*sides, contract).explanation) == blamed


@pytest.mark.parametrize("share", ["repeated", "marked"])
@pytest.mark.parametrize(("left", "cause"), [(0.75, "route"), (0.7499, "requests")])
def test_the_requests_are_blamed_for_more_than_half_of_a_fall(share, left, cause):
    assert report(record(7500, **{share: 1}), record(2500, **{share: left})).cause == cause


@pytest.mark.parametrize(
    ("model", "billed", "dropped"), [("m", 900, False), ("m", 899, True), ("other", 600, False), ("other", 599, True)]
)
def test_the_least_that_an_intact_prefix_is_billed(model, billed, dropped):
    issues = find_issues(STRICT, record(stable_tokens=1000), record(model=model, smallest_input_tokens=billed))
    assert ("prefix_dropped" in {issue.code for issue in issues}) == dropped


def tally_of(*calls):
    """The record of calls given as (prompt, input tokens, cached tokens)."""

    def call(text, tokens, cached):
        row = Row("r", "chat", {"messages": [{"role": "user", "content": text}]})
        return Call(row=row, route="direct", api="chat", usage=Usage(tokens, cached))

    return tally(replace(STRICT, stable_segments=["user_question"]), (call(*each) for each in calls))


@pytest.mark.parametrize(("shared", "unreported"), [(9, 0), (10, 1)])
def test_a_missing_counter_is_zero_only_for_a_call_that_repeats_under_a_tenth(shared, unreported):
    first, second = "a" * 100, "a" * shared + "b" * (100 - shared)
    steps = tally_of((first, 50, None), (second, 50, None), (first, 50, 50)).steps
    assert steps[0].unreported_calls == unreported


@pytest.mark.parametrize(("cached", "cold_start_ratio"), [(100, 0.1), (101, 0.0505)])
def test_a_run_began_warm_if_every_call_read_over_a_tenth(cached, cold_start_ratio):
    assert tally_of(*[("a", 1000, cached)] * 2).cold_start_ratio == cold_start_ratio


@pytest.mark.parametrize(("size_bytes", "cold_start_ratio"), [(150, 0), (149, 0.4)])
def test_bytes_bound_the_ratio_only_where_they_can_hold_the_tokens(size_bytes, cold_start_ratio):
    assert tally_of(*[(letter * size_bytes, 100, 80) for letter in "ab"]).cold_start_ratio == cold_start_ratio


@pytest.mark.parametrize(("size_bytes", "stable_tokens"), [(150, 100), (149, 99)])
def test_stable_tokens_are_no_more_than_their_bytes_can_hold(size_bytes, stable_tokens):
    assert tally_of(("a" * size_bytes, 100, 0)).steps[0].stable_tokens == stable_tokens


@pytest.mark.parametrize(
    ("ratios", "calls", "minimum"),
    [
        ([0.8, 0.85], 101, 0.75),  # the least margin
        ([0.8, 0.86], 101, 0.74),  # the spread, once it is wider
        ([0.8], 9, 0.7),  # one more cold call
        ([0.4, 0.59], 101, 0.21),
        ([0.4, 0.61], 101, 0.2),  # never more than half of the lowest
        ([0.06], 101, 0.01),
        ([0.059], 101, None),
    ],
)
def test_the_margin_below_the_lowest_run(ratios, calls, minimum):
    assert (propose_minimum(ratios, [calls] * len(ratios)) or [None])[0] == minimum


@pytest.mark.parametrize(("longest", "limit"), [(249, 1000), (250, 1000), (251, 1004)])
def test_a_drafts_limits_leave_room(longest, limit):
    totals = {"input_tokens": 100, "cached_input_tokens": 80, "output_tokens": longest, "retry_count": 2}
    drafted = capkit("draft", write("record.json", {"contract_id": "c", "totals": totals})).json
    assert (drafted["maximum_output_tokens"], drafted["maximum_retry_count"]) == (limit, 3)


def test_a_key_close_to_a_known_one_is_refused_and_any_other_is_a_note():
    assert read_contract(write("note.json", CONTRACT | {"owner_mail": "x"})).owner == CONTRACT["owner"]
    with pytest.raises(CapkitError, match="Did you mean `owner`"):
        read_contract(write("misspelt.json", CONTRACT | {"owner_ids": "x"}))


@pytest.mark.parametrize("length", [200, 201])
def test_a_long_name_is_cut_in_a_comment(length):
    assert details(Issue("review", "code", "", observed="x" * length)).count("x") == 200
