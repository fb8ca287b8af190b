"""The dollars of a replay that has no log behind it: `[traffic]` or an arrivals file says how calls arrive.

Most cases use a 30,000-token prefix, which costs USD 0.09 uncached, 0.009 to read and 0.1125 to write.
"""

import json
from math import exp

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated import gateways
from simulated.answers import chat_usage, messages_usage
from simulated.days import START_S
from simulated.gateways import chain, evicted_before, faithful, reports, strips_markers
from simulated.provider import CLAUDE, PRICES, Provider
from simulated.requests import as_rows, conversation, marked, request, rows, text, unmarked_request
from summaries import codes, findings, gap, gap_range, investigate, replay, with_responses

from capkit import CapkitError

LOSS_USD = 9716.9  # a month: the prefix is never cached, at 4,000 calls a day
FOUR_CACHES_USD = 9717 - 9324
CHAT = {"gateway": {"api": "chat"}}


def about(usd):
    """A route's tag adds a few tokens to each prompt."""
    return pytest.approx(usd, rel=0.002)


def gap_per_1000_calls(summary):
    return summary["routes"]["gateway"]["gap_usd_per_1000_calls"]


def recorded_loss(count, plain=10, output=50, **shape):
    """The standard case with its exact counts."""
    direct = [messages_usage(plain, 0, 30_000, output)] + [messages_usage(plain, 30_000, 0, output)] * (count - 1)
    stripped = [messages_usage(30_000 + plain, 0, 0, output)] * count
    return with_responses(rows(count, **shape), direct=direct, gateway=stripped)


def test_the_common_recipe_with_its_290_writes():
    summary = investigate(recorded_loss(20, plain=0, output=0), traffic={"calls_per_day": 4000, "writes_per_day": 290})
    assert [round(route["daily_usd"], 1) for route in summary["routes"].values()] == [66.0, 360.0]
    assert round(gap(summary)) == 8820


@pytest.mark.parametrize("count", [1, 2, 20])
def test_refresh_is_the_headline_and_the_fixed_lifetime_is_shown(count):
    summary = investigate(recorded_loss(count))
    assert round(gap(summary)) == round(findings(summary)[0]["monthly_usd"]) == 9717
    assert summary["routes"]["gateway"]["monthly_gap_usd_fixed_lifetime"] == pytest.approx(8884, abs=1)
    assert gap_range(summary)[1] == pytest.approx(9717, abs=1)


def test_a_fixed_lifetime_is_the_headline_if_the_config_says_so():
    assert gap(replay(rows(), strips_markers, traffic={"calls_per_day": 4000, "refresh": False})) == about(8884)


@pytest.mark.parametrize(("faults", "expected"), [(["marker-stripped"], LOSS_USD), ([], 0)])
def test_a_replay_in_the_sandbox_reaches_the_figure_from_measured_usage(faults, expected):
    summary = investigate(rows(12), sandbox={"faults": faults, "pace": 0})
    assert gap(summary) == pytest.approx(expected, rel=0.02, abs=1)


def test_without_traffic_costs_are_per_1000_calls():
    summary = replay(rows(), strips_markers, traffic=None)
    assert summary["routes"]["gateway"]["monthly_usd"] is gap(summary) is findings(summary)[0]["monthly_usd"] is None
    assert gap_per_1000_calls(summary) == about(81)


def test_longer_answers_do_not_move_the_gap():
    assert gap(replay(rows(), reports(lambda usage: usage | {"output_tokens": 4000}))) == 0


def test_failed_calls_do_not_move_the_gap():
    failing = chain(gateways.on_calls(range(1, 25, 2), gateways.overloaded), strips_markers)
    assert gap(replay(rows(), failing)) == about(LOSS_USD)


def test_a_route_that_is_down_has_no_cost():
    direct = [messages_usage(written=30_000)] + [messages_usage(read=30_000)] * 9
    summary = investigate(with_responses(rows(10), direct=direct, gateway=[None] * 10))
    assert gap(summary) is summary["routes"]["gateway"]["monthly_usd_range"] is None
    assert not findings(summary)


def test_an_unreported_cache_gives_a_range_and_no_figure():
    summary = replay(rows(), reports(gateways.without_counters), routes=CHAT)
    assert codes(summary) == {("cache_unreported", "review")}
    assert gap(summary) is summary["routes"]["gateway"]["monthly_usd"] is findings(summary)[0]["monthly_usd"] is None
    assert gap_range(summary) == about([0, LOSS_USD])


def test_unreported_writes_are_no_saving():
    reads_alone = reports(lambda usage: chat_usage(gateways.prompt_tokens(usage), usage["cache_read_input_tokens"]))
    assert gap(replay(rows(), reads_alone, routes=CHAT, traffic={"calls_per_day": 100})) == 0


def test_writing_every_time_costs_more_than_no_cache():
    summary = replay(rows(), gateways.adds_a_request_id)
    assert summary["routes"]["gateway"]["daily_usd"] == about(4000 * (0.1125 + (10 * 3 + 50 * 15) / 1e6))


def daily_writes(calls, ttl_s=300):
    """Of a prefix whose calls arrive at random, starting cold."""
    per_lifetime = calls * ttl_s / 86_400
    return calls * exp(-per_lifetime) + 1 - (1 + per_lifetime) * exp(-per_lifetime)


def test_sparse_production_is_not_priced_at_the_replays_hit_rate():
    # At 24 calls a day nearly every call writes, so the route that never caches is the cheaper one.
    saving = gap(replay(rows(), strips_markers, traffic={"calls_per_day": 24}))
    assert saving == about(30 * (24 * 0.081 - daily_writes(24) * 0.1035)) and saving < 0


@pytest.mark.parametrize(("weight", "shares"), [(9, {}), (1, {"big": 1, "small": 9})], ids=["weights", "config"])
def test_workloads_count_by_their_share_of_production(weight, shares):
    sample = rows(10, "big") + [row | {"weight": weight} for row in rows(10, "small", prefix=100)]
    summary = replay(sample, strips_markers, traffic={"calls_per_day": 40_000, "workloads": shares})
    by_workload = {w["workload"]: w["monthly_gap_usd"] for w in summary["workloads"] if w["route"] == "gateway"}
    assert (gap(summary), by_workload) == (about(LOSS_USD), about({"big": LOSS_USD, "small": 0}))


def test_a_misspelt_workload_is_refused_before_anything_is_sent():
    provider = Provider()
    with pytest.raises(CapkitError, match="defualt"):
        replay(rows(), provider=provider, traffic={"workloads": {"defualt": 1}})
    assert provider.calls == 0


def test_each_of_many_prefixes_gets_its_share_of_the_calls():
    sample = [row for letter in "abcdefghijklmnop" for row in rows(3, start=f"You sell {letter * 5}. ")]
    assert gap(replay(sample, strips_markers)) == about(4496)


def test_prefixes_seen_once_are_not_assumed_to_be_reused():
    sample = as_rows(request(start=f"You sell {goods}. ") for goods in ("hats", "cars", "figs", "maps"))
    summary = replay(sample, strips_markers)
    assert gap(summary) is findings(summary)[0]["monthly_usd"] is None  # a saving or a loss: the sample cannot say
    assert gap_range(summary) == about([-2700, LOSS_USD])


@pytest.mark.parametrize("evicted", ["direct", "gateway"])
def test_a_stray_miss_on_either_route_is_not_multiplied_by_a_month(evicted):
    summary = replay(rows(), **{evicted: evicted_before(14)})
    assert (codes(summary), gap(summary)) == (set(), 0)


def test_a_baseline_that_adds_its_own_markers_explains_the_gap():
    sample, marking = rows(make=unmarked_request), gateways.marks_the_system_prompt
    summary = replay(sample, faithful, direct=marking)
    assert (codes(summary), gap(summary)) == ({("cache_partial", "loss")}, about(LOSS_USD))
    assert not codes(replay(sample, marking, direct=marking))
    assert codes(replay(sample, marking, direct=faithful)) == {("cache_markers_changed", "info")}


def test_differences_between_workloads_are_no_sampling_error():
    summary = replay(rows(5, "big") + rows(5, "small", prefix=3000, start="Other. "), strips_markers)
    assert gap_range(summary)[1] == about(gap(summary))


def test_upstream_caches_are_declared_or_inferred():
    declared = replay(rows(), traffic={"calls_per_day": 4000, "caches": {"gateway": 4}})
    assert gap(declared) == pytest.approx(FOUR_CACHES_USD, abs=2)
    assert gap(replay(rows(40), gateways.scatters(4))) == pytest.approx(FOUR_CACHES_USD, rel=0.1)


@pytest.mark.parametrize(("kept", "read_thousands"), [(slice(None), 12), (slice(2, 3), 14)], ids=["whole", "last turn"])
def test_a_conversation_reads_its_history_even_where_the_sample_holds_one_turn_of_it(kept, read_thousands):
    sample = [row for name in "abcd" for row in conversation(name, 3)[kept]]
    summary = replay(sample, strips_markers, traffic=None)
    assert gap_per_1000_calls(summary) == pytest.approx(read_thousands * 2.7 - 2 * 0.75, rel=0.01)


def test_a_partial_loss_is_priced_by_the_history_that_goes_unread():
    summary = replay([conversation(name, 4)[-1] for name in "abcdef"], gateways.strips_message_markers)
    assert gap(summary) == pytest.approx(120_000 * (8000 * 3 - 6000 * 0.3 - 2000 * 3.75) / 1e6, rel=0.02)


def test_pauses_within_conversations_come_from_the_samples_times():
    def usd_per_1000_calls(pause_s):
        turns = (enumerate(conversation(name, 2)) for name in "ab")
        sample = [row | {"timestamp": START_S + number * pause_s} for each in turns for number, row in each]
        return replay(sample, traffic=None)["routes"]["direct"]["usd_per_1000_calls"]

    # After the longer pause, every second call writes 2,000 tokens that it would have read.
    assert usd_per_1000_calls(400) - usd_per_1000_calls(200) == pytest.approx(2 * (3.75 - 0.3) / 2, rel=0.01)


def test_a_downgraded_lifetime_is_priced_by_the_pauses():
    summary = replay(rows(ttl="1h"), gateways.drops_the_hour, traffic={"calls_per_day": 288})
    expected = about(30 * (daily_writes(288) * 0.1035 - daily_writes(288, 3600) * 0.171))
    assert (gap(summary), findings(summary)[0]["monthly_usd"]) == (expected, expected)


def test_the_findings_and_the_fee_add_up_to_the_gap():
    gateway = chain(gateways.adds_instructions(500), strips_markers)
    summary = replay(rows(), gateway, routes={"gateway": {"prices": {"fee_percent": 10}}})
    parts = {finding["code"]: finding["monthly_usd"] for finding in findings(summary)}
    assert parts == about({"cache_not_delivered": LOSS_USD, "prompt_inflated": 180})
    assert gap(summary) == about(LOSS_USD + 180 + summary["routes"]["gateway"]["monthly_usd"] / 11)


def test_each_row_is_priced_by_its_own_model_and_an_unpriced_one_is_left_out_and_counted():
    sample = recorded_loss(5) + recorded_loss(5, workload="other", model="claude-mine")
    doubled = {"claude-mine": {kind: 2 * rate for kind, rate in PRICES[CLAUDE].items()}}
    assert gap_per_1000_calls(investigate(sample, traffic=None, prices=PRICES | doubled)) == about(1.5 * 81)
    part = investigate(sample, traffic=None)
    assert (gap_per_1000_calls(part), part["routes"]["gateway"]["priced_share"]) == (about(81), 0.5)


def write_arrivals(path, count, pause_s, prefix=lambda number: 0):
    lines = [f"{START_S + number * pause_s},default,p{prefix(number)},{number}" for number in range(count)]
    path.write_text("\n".join(["timestamp,workload,prefix,conversation", *lines]), encoding="utf-8")
    return str(path)


@pytest.mark.parametrize(("prefixes", "writes"), [(1, 1), (10, 10), (20, 4000)])
def test_arrivals_beside_the_sample_give_volume_and_timing(tmp_path, prefixes, writes):
    write_arrivals(tmp_path / "s.arrivals.csv", 4000, 21.6, lambda number: number % prefixes)
    summary = replay(rows(8), strips_markers, folder=tmp_path, traffic=None)
    assert gap(summary) == about(30 * (4000 * 0.081 - writes * 0.1035))


def test_arrivals_that_are_only_part_of_production(tmp_path):
    thinned = {"log": write_arrivals(tmp_path / "a.csv", 288, 600)}
    assert gap(replay(rows(8), strips_markers, traffic=thinned)) < 0
    everything = replay(rows(8), strips_markers, traffic=thinned | {"calls_per_day": 4000})
    assert gap(everything) == pytest.approx(LOSS_USD, rel=0.01)


def test_eight_hours_of_arrivals_may_be_the_whole_day_or_a_third_of_it(tmp_path):
    summary = replay(rows(8), strips_markers, traffic={"log": write_arrivals(tmp_path / "a.csv", 4000, 7.2)})
    assert gap_range(summary) == pytest.approx([LOSS_USD, 3 * LOSS_USD], rel=0.04)


def test_a_short_stretch_of_arrivals_is_no_monthly_volume_unless_the_config_says_so(tmp_path):
    an_hour = write_arrivals(tmp_path / "s.arrivals.csv", 361, 10)
    assert gap(replay(rows(8), strips_markers, folder=tmp_path, traffic=None)) is None
    told = replay(rows(8), strips_markers, traffic={"log": an_hour, "hours_per_day": 8})
    assert gap(told) == pytest.approx(30 * 361 * 8 * 0.081, rel=0.01)
    assert gap(replay(rows(8), strips_markers, traffic={"log": write_arrivals(tmp_path / "a.csv", 9, 1)})) is None


def test_documents_seen_once_in_the_sample_take_their_timing_from_the_arrivals(tmp_path):
    def asks_about(subject):
        content = [marked(text(30_000, subject)), {"type": "text", "text": "Why?"}]
        return {"model": CLAUDE, "max_tokens": 99, "messages": [{"role": "user", "content": content}]}

    # Each document gets four questions in a row, so one call in four writes.
    arrivals = write_arrivals(tmp_path / "a.csv", 4000, 21.6, lambda number: number // 4)
    summary = replay(as_rows(map(asks_about, ("hats", "cars", "figs"))), strips_markers, traffic={"log": arrivals})
    assert gap(summary) == about(30 * (4000 * 0.081 - 1000 * 0.1035))


COUNT = st.sampled_from([None, 0, 3, 900, 12_000, 30_000])
USAGE = st.none() | st.fixed_dictionaries(dict.fromkeys(messages_usage(), COUNT) | {"cost": st.none() | st.just(0.01)})


@settings(max_examples=10)
@given(st.lists(st.tuples(USAGE, USAGE), min_size=6, max_size=6), st.sampled_from([None, {"calls_per_day": 500}]))
def test_any_counts_give_finite_figures_and_a_route_never_differs_from_itself(usages, traffic):
    direct, other = zip(*usages, strict=True)
    sample = with_responses(rows(3, ttl="1h") + conversation("a", 3), direct=direct, same=direct, other=other)
    summary = investigate(sample, traffic=traffic)
    json.dumps(summary, allow_nan=False)
    assert summary["routes"]["same"]["gap_usd_per_1000_calls"] in (0, None)
    assert all((route["usd_per_1000_calls"] or 0) >= 0 for route in summary["routes"].values())
