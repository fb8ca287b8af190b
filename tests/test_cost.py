import json

import numpy as np
import pytest
from cache_runs import (
    MODEL,
    PRICES,
    START_S,
    chat_usage,
    codes,
    conversation,
    faithful,
    marked,
    rows,
    run_of,
    settings,
    stripped,
    studied,
    text,
    usage,
)
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from capkit import CapkitError, send
from capkit.config import Config, Route
from capkit.config.costs import Traffic
from capkit.config.sandbox import Sandbox
from capkit.cost import working
from capkit.cost.demand import read_demand
from capkit.cost.study import study
from capkit.sample import Row

LOSS = 9716.9  # USD a month: a 30k-token prefix, never cached, at 4,000 calls a day


def gap(found):
    return found.routes["gateway"]["monthly_gap_usd"]


def test_the_common_recipe_with_its_290_writes():
    bare = [
        [counts | {"input_tokens": counts["input_tokens"] - 10, "output_tokens": 0} for counts in route]
        for route in (faithful(), stripped())
    ]
    found = studied(rows(), *bare, settings(calls_per_day=4000, writes_per_day=290))
    assert [round(route["daily_usd"], 1) for route in found.routes.values()] == [66.0, 360.0]
    assert round(gap(found)) == 8820
    steps = working.working(found)["direct"]
    assert list(steps[3:8]) == pytest.approx([0.09, 0.009, 0.1125, 290, 3710])
    assert [round(steps[f"USD a day: {part}"], 1) for part in ("writes", "reads")] == [32.6, 33.4]


@pytest.mark.parametrize("count", [1, 2, 20])
def test_refresh_is_the_headline_and_the_fixed_lifetime_is_shown(count):
    found = studied(rows(count), faithful(count), stripped(count))
    assert round(gap(found)) == round(found.findings[0].monthly_usd) == 9717
    assert found.routes["gateway"]["monthly_gap_usd_range"] == pytest.approx([8884, 9717], abs=1)


@pytest.mark.parametrize(("faults", "expected"), [(("marker-stripped",), LOSS), ((), 0)])
def test_a_replay_reaches_the_figure_from_measured_usage(tmp_path, faults, expected):
    config = replace(settings(calls_per_day=4000), sandbox=Sandbox(faults=faults, pace=0))
    found = study(send(rows(12), config, tmp_path / "run"), config)
    assert gap(found) == pytest.approx(expected, rel=0.02, abs=1)


def test_without_traffic_costs_are_per_1000_calls():
    found = studied(rows(), faithful(), stripped(), settings())
    route = found.routes["gateway"]
    assert route["monthly_usd"] is route["monthly_gap_usd"] is found.findings[0].monthly_usd is None
    assert route["gap_usd_per_1000_calls"] == pytest.approx(81)


def test_longer_answers_and_failed_calls_do_not_move_the_gap():
    wordy = [counts | {"output_tokens": 4000} for counts in faithful()]
    assert gap(studied(rows(), faithful(), wordy)) == 0
    failing = [None if number % 2 else counts for number, counts in enumerate(stripped())]
    assert gap(studied(rows(), faithful(), failing)) == pytest.approx(LOSS, abs=1)


def test_a_route_that_is_down_has_no_cost():
    found = studied(rows(), faithful(), [None] * 20)
    assert gap(found) is found.routes["gateway"]["monthly_usd_range"] is None
    assert not found.findings


def test_an_unreported_cache_gives_a_range_and_no_figure():
    found = studied(rows(), faithful(), [chat_usage(30_010, None)] * 20)
    assert gap(found) is found.routes["gateway"]["monthly_usd"] is found.findings[0].monthly_usd is None
    assert found.routes["gateway"]["monthly_gap_usd_range"] == pytest.approx([0, LOSS], abs=1)


def test_unreported_writes_are_no_saving():
    assert (
        gap(
            studied(
                rows(),
                faithful(),
                [chat_usage(30_010, 0)] + [chat_usage(30_010, 30_000)] * 19,
                settings(calls_per_day=100),
            )
        )
        == 0
    )


def test_writing_every_time_costs_more_than_no_cache():
    found = studied(rows(), faithful(), [usage(written=30_000)] * 20)
    assert working.working(found)["gateway"]["USD a day"] == pytest.approx(450 + 4000 * (10 * 3 + 50 * 15) / 1e6)


def test_sparse_production_is_not_priced_at_the_replays_hit_rate():
    # At 24 calls a day nearly every call writes, so the route that never caches is the cheaper one.
    assert gap(studied(rows(), faithful(), stripped(), settings(calls_per_day=24))) < 0


@pytest.mark.parametrize("given_by", ["weights", "config"])
def test_workloads_count_by_their_share_of_production(given_by):
    weight, shares = (9.0, {}) if given_by == "weights" else (1.0, {"big": 1, "small": 9})
    sample = rows(10, "big") + rows(10, "small", weight, prefix=100)
    found = studied(
        sample,
        faithful(10) + stripped(10, 100),
        stripped(10) + stripped(10, 100),
        settings(calls_per_day=40_000, workloads=shares),
    )
    assert gap(found) == pytest.approx(LOSS, abs=1)
    assert {w["workload"]: round(w["monthly_gap_usd"]) for w in found.workloads if w["route"] == "gateway"} == {
        "big": 9717,
        "small": 0,
    }


def test_each_of_many_prefixes_gets_its_share_of_the_calls():
    sample = [replace(row, id=f"{n}-{row.id}") for n in range(16) for row in rows(3, start=f"{n:02} ")]
    assert gap(studied(sample, faithful(3) * 16, stripped(48))) == pytest.approx(4496, abs=2)


def test_prefixes_seen_once_are_not_assumed_to_be_reused():
    sample = [replace(rows(1, start=f"{word} ")[0], id=word) for word in ("hats", "cars", "figs", "maps")]
    found = studied(sample, faithful(1) * 4, stripped(4))
    assert gap(found) is None and found.findings[0].monthly_usd is None  # a saving or a loss: the sample cannot say
    assert found.routes["gateway"]["monthly_gap_usd_range"] == pytest.approx([-2700, LOSS], abs=2)
    assert gap(studied(sample, [usage(read=30_000)] * 4, stripped(4))) == pytest.approx(LOSS, abs=2)  # reuse is proven


def test_a_repeat_that_meets_a_cold_host_counts_towards_the_hosts():
    config = settings(calls_per_day=4000)
    run = run_of(rows(), config, direct=faithful(), gateway=faithful(1) * 3 + faithful()[3:])
    again = run_of(rows(1), config, direct=faithful(2)[1:], gateway=faithful(1)).calls
    run.calls.extend(replace(call, repeat=1, started_s=START_S + 0.5, body={"id": "again"}) for call in again)
    assert gap(study(run, config)) == pytest.approx(9717 - 9324, abs=2)


def test_a_stray_miss_on_either_route_is_not_multiplied_by_a_month():
    once = faithful(12) + faithful(8)
    for direct, routed in ((faithful(), once), (once, faithful())):
        found = studied(rows(), direct, routed)
        assert not codes(found) and gap(found) == 0


def test_a_baseline_that_adds_its_own_markers_explains_the_gap():
    sample = [replace(row, request=row.request | {"system": text(30_000)}) for row in rows()]
    found = studied(sample, faithful(), stripped())
    assert codes(found) == {("cache_partial", "loss")} and gap(found) == pytest.approx(LOSS, abs=2)
    assert not codes(studied(sample, faithful(), faithful())) and not codes(studied(sample, stripped(), faithful()))


def test_an_untagged_turn_after_a_tagged_one_starts_cold_on_whichever_route_goes_first():
    sample, untagged = conversation("a", 2), {"tagged": False}
    opening = usage(written=12_000)
    first, second = [opening, (usage(written=14_000), untagged)], [opening, (usage(read=14_000), untagged)]
    tagged = studied(sample, *[[opening, usage(read=12_000, written=2000)]] * 2).routes["direct"]["monthly_usd"]
    for found in (studied(sample, first, second), studied(sample, second, first)):
        assert not codes(found) and gap(found) == 0
        assert found.routes["direct"]["monthly_usd"] == pytest.approx(tagged, rel=0.01)


def test_a_partial_loss_is_priced_although_the_route_never_had_to_write():
    sample = [conversation(name, 4)[-1] for name in "abc"]
    direct = [usage(written=18_000), *[usage(read=10_000, written=8000)] * 2]
    routed = [usage(plain=8010, read=10_000)] * 3
    config = settings(calls_per_day=4000)
    run = run_of(sample, config, direct=direct, gateway=routed)
    again = run_of(sample, config, direct=[usage(read=18_000)] * 3, gateway=routed).calls
    run.calls.extend(replace(call, repeat=1, started_s=call.started_s + 9) for call in again)
    run.calls[:] = [replace(call, tagged=False) for call in run.calls]
    assert gap(study(run, config)) == pytest.approx(120_000 * (8000 * 3 - 6000 * 0.3 - 2000 * 3.75) / 1e6, rel=0.02)


def test_differences_between_workloads_are_no_sampling_error():
    sample = rows(5, "big") + rows(5, "small", prefix=3000, start="Other. ")
    found = studied(sample, faithful(5) + faithful(5, 3000), stripped(5) + stripped(5, 3000))
    assert found.routes["gateway"]["monthly_gap_usd_range"][1] == pytest.approx(gap(found))


def test_arrivals_that_are_only_part_of_production(tmp_path):
    thinned = arrivals_file(tmp_path / "a.csv", np.arange(288) * 600)
    assert gap(studied(rows(), faithful(), stripped(), settings(log=str(thinned)))) < 0
    everything = settings(log=str(thinned), calls_per_day=4000)
    assert gap(studied(rows(), faithful(), stripped(), everything)) == pytest.approx(LOSS, rel=0.01)
    shift = settings(log=str(arrivals_file(tmp_path / "b.csv", np.arange(4000) * 7.2)))
    ends = studied(rows(), faithful(), stripped(), shift).routes["gateway"]["monthly_gap_usd_range"]
    assert ends == pytest.approx([LOSS, 3 * LOSS], rel=0.04)  # eight hours may be the whole day, or a third of it
    assert read_demand(settings(log=str(arrivals_file(tmp_path / "c.csv", range(9)))), rows()).calls_per_day is None


def test_upstream_caches_are_declared_or_inferred_from_misses_that_die_out():
    declared = studied(rows(), faithful(), faithful(), settings(calls_per_day=4000, caches={"gateway": 4}))
    inferred = studied(rows(), faithful(), [usage(written=30_000)] * 4 + faithful()[4:])
    assert gap(declared) == pytest.approx(gap(inferred)) == pytest.approx(9717 - 9324, abs=2)


def growing(turn, first=False):
    return usage(0, 0, 12_000) if first else usage(0, 10_000 + 2000 * turn, 2000)


def test_a_growing_conversation_reads_its_history_even_where_the_sample_holds_one_turn_of_it():
    whole = [row for name in "abcd" for row in conversation(name, 3)]
    direct = [growing(turn, first=name + str(turn) == "a0") for name in "abcd" for turn in range(3)]
    found = studied(whole, direct, [usage(12_000 + 2000 * turn) for _ in "abcd" for turn in range(3)], settings())
    assert found.routes["gateway"]["gap_usd_per_1000_calls"] == pytest.approx(12 * 2.7 - 2 * 0.75, rel=0.01)
    last_turns = [usage(0, 0, 16_000)] + [usage(0, 10_000, 6000)] * 3
    found = studied(whole[2::3], last_turns, [usage(16_000)] * 4, settings())
    assert found.routes["gateway"]["gap_usd_per_1000_calls"] == pytest.approx(14 * 2.7 - 2 * 0.75, rel=0.01)


def test_pauses_within_conversations_come_from_the_samples_times():
    def cost(pause_s):
        sample = [
            replace(row, timestamp_s=START_S + n * pause_s)
            for name in "ab"
            for n, row in enumerate(conversation(name, 2))
        ]
        answers = [growing(0, first=True), growing(1), growing(0), growing(1)]
        return studied(sample, answers, answers, settings()).routes["direct"]["usd_per_1000_calls"]

    assert cost(400) - cost(200) == pytest.approx(2 * (3.75 - 0.3) / 2, rel=0.01)


def test_routes_that_shared_a_cache_get_no_credit_for_each_others_writes():
    untagged = {"tagged": False}
    first = [(growing(turn, first=turn == 0), untagged) for turn in range(4)]
    second = [(usage(0, 12_000 + 2000 * turn), untagged) for turn in range(4)]
    for direct, gateway in ((first, second), (second, first)):
        found = studied(conversation("a", 4), direct, gateway)
        assert (gap(found), codes(found)) == (0, set())


def test_a_downgraded_lifetime_is_priced_by_the_pauses_and_the_cheaper_lifetime_is_named():
    found = studied(rows(ttl="1h"), faithful(long=1), faithful(long=0), settings(calls_per_day=288))
    writes = 288 * np.exp(-1) + 1 - 2 * np.exp(-1)
    assert (
        round(gap(found), 2)
        == found.findings[0].monthly_usd
        == pytest.approx(30 * (writes * 0.1035 - 1.002 * 0.171), abs=0.05)
    )
    assert list(working.lifetime_choice(found)["cheapest"]) == ["1 hour"]
    dense = studied(rows(ttl="1h"), faithful(long=1), faithful(long=1), settings(calls_per_day=40_000))
    assert list(working.lifetime_choice(dense)["cheapest"]) == ["5 minutes"]


def test_the_parts_add_up_to_the_gap():
    routes = {"gateway": Route("messages", "http://127.0.0.1:1", prices={"fee_percent": 10})}
    found = studied(rows(), faithful(), stripped(prefix=30_500), Config(routes, prices=PRICES, traffic=Traffic(4000)))
    parts = working.gap_parts(found).iloc[0]
    assert (parts["cache delivery"], parts["extra input"]) == pytest.approx((LOSS, 180), abs=1)
    assert parts["rates and fees"] == pytest.approx(found.routes["gateway"]["monthly_usd"] / 11)
    assert parts["gap"] == pytest.approx(gap(found))


def test_each_row_is_priced_by_its_own_model_and_an_unpriced_one_voids_the_total():
    sample = rows(5, "a") + rows(5, "b", model="claude-mine")
    for prices, expected in (
        ({"claude-mine": {name: rate * 2 for name, rate in PRICES.items()}}, 3 * 81 / 2),
        ({}, None),
    ):
        found = studied(sample, faithful(5) * 2, stripped(10), Config(prices={MODEL: PRICES} | prices))
        assert found.routes["gateway"]["gap_usd_per_1000_calls"] == pytest.approx(expected)


def arrivals_file(path, times, prefixes=1):
    lines = [f"{START_S + time},default,p{n % prefixes},{n}" for n, time in enumerate(times)]
    path.write_text("\n".join(["timestamp,workload,prefix,conversation", *lines]), encoding="utf-8")
    return path


@pytest.mark.parametrize(("prefixes", "writes"), [(1, 1), (10, 10), (20, 4000)])
def test_real_arrivals_beside_the_sample_give_volume_and_timing(tmp_path, prefixes, writes):
    arrivals_file(tmp_path / "s.arrivals.csv", np.arange(4000) * 21.6, prefixes)
    run = run_of(rows(), settings(), direct=faithful(), gateway=stripped())
    found = study(run, demand=read_demand(settings(), run.rows, tmp_path / "s.jsonl"))
    assert gap(found) == pytest.approx(30 * (4000 * 0.081 - writes * 0.1035))


def test_an_hour_of_arrivals_is_no_monthly_volume_unless_the_config_says_so(tmp_path):
    path = arrivals_file(tmp_path / "s.arrivals.csv", np.arange(361) * 10)
    assert read_demand(settings(), rows(), tmp_path / "s.jsonl").calls_per_day is None
    assert read_demand(settings(log=str(path), hours_per_day=8), rows()).calls_per_day == 361 * 8


def test_a_misspelt_workload_is_refused_before_anything_is_sent():
    with pytest.raises(CapkitError, match="defualt"):
        read_demand(settings(workloads={"defualt": 1}), rows())


def test_documents_seen_once_in_the_sample_take_their_timing_from_the_arrivals(tmp_path):
    def asks_about(word):
        content = [marked(text(30_000, word)), {"type": "text", "text": "Why?"}]
        return Row(word, "messages", {"model": MODEL, "messages": [{"role": "user", "content": content}]})

    # Each document gets four questions in a row, so one call in four writes.
    lines = [f"{START_S + 21.6 * n},Default,document-{n // 4}" for n in range(4000)]
    (tmp_path / "a.csv").write_text("\n".join(["timestamp,workload,prefix", *lines]), encoding="utf-8")
    sample, config = [*map(asks_about, ("hats", "cars", "figs"))], settings(log=str(tmp_path / "a.csv"))
    assert gap(studied(sample, faithful(1) * 3, stripped(3), config)) == pytest.approx(30 * (324 - 1000 * 0.1035))


COUNT = st.sampled_from([None, 0, 3, 900, 12_000, 30_000])
ANSWER = st.none() | st.fixed_dictionaries(dict.fromkeys(usage(), COUNT) | {"cost": st.none() | st.just(0.01)})


@given(st.lists(st.tuples(ANSWER, ANSWER), min_size=6, max_size=6), st.booleans())
def test_any_counts_give_finite_figures_and_a_route_never_differs_from_itself(answers, with_traffic):
    sample = rows(3, ttl="1h") + conversation("a", 3)
    direct, other = map(list, zip(*answers, strict=True))
    config = settings(calls_per_day=500) if with_traffic else settings()
    found = study(run_of(sample, config, direct=direct, same=direct, other=other), config)
    json.dumps([found.routes, found.workloads, [f.monthly_usd for f in found.findings]], allow_nan=False)
    assert found.routes["same"]["gap_usd_per_1000_calls"] in (0, None)
    assert all((route["usd_per_1000_calls"] or 0) >= 0 for route in found.routes.values())
    for table in (working.working, working.gap_parts, working.lifetime_choice, working.lifetime_rules):
        table(found)


@pytest.mark.parametrize("resumed_at", [(1, 2), (2, 1)])
def test_a_resume_between_the_calls_of_a_pair_makes_no_gap(resumed_at):
    system = {"role": "system", "content": text(30_000)}
    bodies = [{"model": "gpt-4o", "messages": [system, {"role": "user", "content": f"Q{n}?"}]} for n in range(2)]
    sample = [Row(str(n), "chat", body) for n, body in enumerate(bodies)]

    def answers(first_after_resume):
        """The second row reads the first one's entry, unless a resume came between them."""
        cold = first_after_resume == 1
        return [chat_usage(30_010, 0), (chat_usage(30_010, 0 if cold else 29_952), {"sitting": int(cold)})]

    found = studied(sample, *map(answers, resumed_at))
    assert found.routes["gateway"]["monthly_gap_usd"] == 0
    assert not codes(found)
