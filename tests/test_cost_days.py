"""From a day's log, through `capkit sample` and a replay, to the dollars that the simulated provider really bills."""

import shutil
from functools import cache
from pathlib import Path

import pytest
from simulated import days, gateways
from simulated.days import log_of, true_gap_usd, true_monthly_usd
from simulated.provider import Provider
from simulated.requests import request
from summaries import audit, codes, draw_sample, gap, gap_range, replay, replay_routes

SAMPLE_ROWS = 60
DAYS = {
    "shared prompt": (days.shared_prompt, "messages"),
    "tenants": (days.tenants, "messages"),
    "agent": (days.agent, "messages"),
    "common start": (days.gpt_common_start, "chat"),
}
GATEWAYS = {
    "direct": gateways.faithful,
    "stripped": gateways.strips_markers,
    "scattered": gateways.scatters(4),
    "volatile": gateways.adds_a_request_id,
    "inflated": gateways.adds_instructions(256),
}


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """A day's calls, and the summary of its sample's replay down every gateway."""

    @cache
    def replay_day(name):
        make, api = DAYS[name]
        day = make()
        sample = draw_sample(log_of(day), tmp_path_factory.mktemp("day"), SAMPLE_ROWS)
        return day, replay_routes(sample, GATEWAYS, api=api, traffic=None)

    return replay_day


def is_within(usd, ends, slack):
    """`slack` is a share of `usd`, for a route's tag and for the truth's own noise: an exact range is one point."""
    return ends[0] - slack * abs(usd) <= usd <= ends[1] + slack * abs(usd)


@pytest.mark.parametrize("route", list(GATEWAYS)[1:])
@pytest.mark.parametrize("name", DAYS)
def test_the_gap_is_the_true_one_and_its_range_holds_it(replayed, name, route):
    day, summary = replayed(name)
    plays, tolerance, slack = (12, 0.1, 0.03) if route == "scattered" else (1, 0.05, 0.01)
    true_usd = true_gap_usd(day, GATEWAYS[route], plays)
    assert gap(summary, route) == pytest.approx(true_usd, rel=tolerance)
    assert is_within(true_usd, gap_range(summary, route), slack)


@pytest.mark.parametrize("name", DAYS)
def test_the_range_holds_the_cost_of_round_robin(name, tmp_path):
    make, api = DAYS[name]
    sample = draw_sample(log_of(day := make()), tmp_path, SAMPLE_ROWS)
    summary = replay_routes(
        sample, {"direct": gateways.faithful, "gateway": gateways.rotates(4)}, api=api, traffic=None
    )
    assert is_within(true_gap_usd(day, gateways.rotates(4)), gap_range(summary, "gateway"), 0.03)


@pytest.mark.parametrize("name", DAYS)
def test_the_baseline_costs_what_the_log_was_billed_and_has_no_finding(replayed, name):
    day, summary = replayed(name)
    assert summary["routes"]["direct"]["monthly_usd"] == pytest.approx(true_monthly_usd(day), rel=0.05)
    assert not codes(summary, "direct")


@pytest.mark.parametrize(
    ("make", "visits", "calls_in_each"),
    [(days.shared_prompt, 300, 1), (days.tenants, 80, 4), (days.agent, 50, 6)],
    ids=["shared prompt", "tenants", "agent"],
)
def test_ten_times_the_logs_volume_costs_what_a_day_ten_times_as_dense_does(tmp_path, make, visits, calls_in_each):
    sample = draw_sample(log_of(make(visits)), tmp_path, SAMPLE_ROWS)
    summary = replay(sample, gateways.strips_markers, traffic={"calls_per_day": 10 * visits * calls_in_each})
    dense = make(10 * visits)
    true_usd = {name: true_monthly_usd(dense, GATEWAYS[name]) for name in ("direct", "stripped")}
    assert summary["routes"]["direct"]["monthly_usd"] == pytest.approx(true_usd["direct"], rel=0.1)
    assert gap(summary) == pytest.approx(true_usd["stripped"] - true_usd["direct"], rel=0.1)


def with_every_fifth_request_missing(log):
    return [line if number % 5 else gateways.without("request", line) for number, line in enumerate(log, 1)]


@pytest.mark.parametrize("make", [days.shared_prompt, days.agent])
def test_calls_logged_without_their_request_still_count_in_a_replay(tmp_path, make):
    day = make()
    sample = draw_sample(with_every_fifth_request_missing(log_of(day)), tmp_path, SAMPLE_ROWS)
    summary = replay(sample, gateways.strips_markers, traffic=None)
    # What those calls kept warm cannot be known, so the ranges must hold the truth and still say something.
    billed_usd, (low_usd, high_usd) = true_monthly_usd(day), summary["routes"]["direct"]["monthly_usd_range"]
    assert is_within(billed_usd, (low_usd, high_usd), slack=0.01)
    assert high_usd - low_usd < billed_usd
    assert is_within(true_gap_usd(day, gateways.strips_markers), gap_range(summary), slack=0.01)
    assert (codes(summary, "direct"), codes(summary, "gateway")) == (set(), {("cache_not_delivered", "loss")})


@pytest.mark.parametrize("make", [days.shared_prompt, days.agent])
def test_calls_logged_without_their_request_keep_their_cost_and_raise_no_alarm(make):
    day = make()
    summary = audit(with_every_fifth_request_missing(log_of(day)))
    billed_usd = sum(route["monthly_usd"] for route in summary["routes"].values())
    assert billed_usd == pytest.approx(true_monthly_usd(day), rel=0.01)
    assert not codes(summary)


def strips_at_random(request, provider):
    """Two upstreams, of which one takes no markers."""
    return provider.random.choice([gateways.faithful, gateways.strips_markers])(request, provider)


@pytest.mark.parametrize("make", [days.shared_prompt, days.agent])
def test_the_range_holds_a_route_that_caches_only_some_of_its_calls(tmp_path, make):
    day = make()
    summary = replay(draw_sample(log_of(day), tmp_path, SAMPLE_ROWS), strips_at_random, traffic=None)
    assert codes(summary) == {("cache_partial", "loss")}
    assert is_within(true_gap_usd(day, strips_at_random, plays=4), gap_range(summary), slack=0)


@pytest.mark.parametrize(
    "served_by",
    [gateways.adds_a_request_id, gateways.on_calls(range(4, 300, 5), gateways.misses)],
    ids=["never reads, so shows no lifetime", "misses by chance"],
)
def test_the_range_holds_what_the_log_leaves_open_of_a_best_effort_cache(tmp_path, served_by):
    day = days.gpt_agent()
    log = log_of(day, served_by)
    summary = replay(draw_sample(log, tmp_path, 12), api="chat", traffic=None)
    reads = any(line["response"]["usage"]["prompt_tokens_details"]["cached_tokens"] for line in log)
    [billed] = audit(log)["routes"].values()
    true_usd = billed["monthly_usd"] if reads else true_monthly_usd(day)
    assert is_within(true_usd, summary["routes"]["direct"]["monthly_usd_range"], slack=0.005)


def test_with_arrivals_alone_a_conversations_first_turn_bears_the_misses_of_its_system_prompt(tmp_path):
    day = days.agent()
    sample = draw_sample(log_of(day), tmp_path, SAMPLE_ROWS)
    sample.with_suffix(".trace.npz").unlink()
    summary = replay(sample, gateways.strips_markers, traffic=None)
    assert summary["routes"]["direct"]["monthly_usd"] == pytest.approx(true_monthly_usd(day), rel=0.04)


@pytest.mark.parametrize("has_run", [True, False], ids=["run folder", "sample"])
def test_files_of_format_1_with_arrivals_and_no_trace_get_the_true_figures(tmp_path, has_run):
    shutil.copytree(Path(__file__).parent / "fixtures/format-1/stripped", tmp_path, dirs_exist_ok=True)
    if not has_run:
        shutil.rmtree(tmp_path / "run")
    provider, day = Provider(), days.every(720, (request(number, 1200, ttl="1h") for number in range(120)))
    summary = replay(tmp_path / "s.jsonl", gateways.strips_markers, provider=provider, folder=tmp_path, traffic=None)
    assert (provider.calls == 0) == has_run
    assert summary["routes"]["direct"]["monthly_usd"] == pytest.approx(true_monthly_usd(day), rel=0.01)
    assert gap(summary) == pytest.approx(true_gap_usd(day, gateways.strips_markers), rel=0.01)
